"""Chips and aligned adders in policies: what is refused, shown and stored, and where they act."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax.cli import main
from gfjax.policy.export import as_data
from gfjax.policy.policy import Syntax
from gfjax.testing.sums import matmul_exact
from tests.support import FIXED_TEXT, assert_same_bits, normal

A, P, Q = gf.Accumulator, gf.Precision, gf.Quantizer
X, W = normal(0, 4, 12), normal(1, 12, 3)
TILES = Q("e4m3", scale=gf.Scale((128, 128)))
ALIGNED = A("fp32", chunk=32, align=13)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"align": 30}, "the nearest is align=29"),
        ({"align": 9, "chunk": 5000}, "the nearest is chunk=4096"),
        ({"align": 9, "chunk": 32, "promote": 100}, "the nearest that fits is promote=96"),
        ({"align": 9, "product": "bf16"}, "has no `product`"),
        ({"align": 9, "inner": "bf16"}, "has no `inner`"),
        ({"promote": 64}, "add `align`"),
        ({"format": "h100", "chunk": 8}, "h100 has its own `chunk`"),
        ({"format": "h100", "promote": 100}, "promote=96"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_nearest(options, message):
    with pytest.raises(gf.GfjaxError, match=message):
        A(**{"format": "fp32"} | options)


@pytest.mark.parametrize(
    ("precision", "message"),
    [
        (P(matmul="gf16", accumulator="h100"), "gf16 × gf16.*toward_zero.*chunk=16, align=25"),
        (P(matmul="e4m3", accumulator="a100"), "a100 has no tensor core for e4m3"),
        (P(accumulator="h100"), "fp32 × fp32"),
        (P(matmul="bf16", weights="fp16", accumulator="h100"), "bf16 × fp16"),
        (P(matmul="e4m3", accumulator=A("h100", promote=48)), "promote=64"),
        (P(matmul=TILES, accumulator="h100"), "use promote=128"),
        (P(matmul=TILES, accumulator=A("h100", promote=96)), "use promote=(64|128)"),
        (P(matmul="mxfp8", accumulator="h100"), "use promote=32, or spell out"),
        (P(matmul="nvfp4", accumulator=ALIGNED), "use chunk=16 and promote=16"),
        (P(matmul="mxfp8", accumulator=ALIGNED, backward="reuse"), "use backward='afresh'"),
        (P(weights=Q("int8", scale=np.ones(3)), accumulator=ALIGNED), "use one fixed number"),
    ],
    ids=str,
)
def test_operands_that_an_adder_cannot_take_are_refused_in_a_plan_too(precision, message):
    with pytest.raises(gf.GfjaxError, match=message):
        jax.eval_shape(lambda: gf.matmul(X, W, precision))
    with pytest.raises(gf.GfjaxError, match=message):
        gf.plan(lambda w, x: x @ w, precision, W, X)


def test_a_backward_matmul_is_refused_only_once_it_is_needed():
    precision = P(weights="e4m3", activations="e4m3", accumulator="h100")
    jax.eval_shape(lambda: gf.matmul(X, W, precision))
    with pytest.raises(gf.GfjaxError, match="gradients @ weights: h100 has no tensor core"):
        jax.eval_shape(jax.grad(lambda x: gf.matmul(x, W, precision).sum()), X)
    shown = str(gf.plan(lambda w, x: x @ w, precision, W, X))
    assert "summed in e8m13/toward_zero(chunk=32, align=13), input_grad refused" in shown


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(arguments))
    captured = capsys.readouterr()
    return stop.value.code, captured.out + captured.err


def test_a_configs_plan_spells_each_adder_out_and_refuses_before_training(capsys):
    arm = "{matmul: e4m3, accumulator: h200, weight_grad: {matmul: bf16, accumulator: h100}}"
    status, text = command(capsys, "plan", "quickstart", f"arms={{a: {arm}}}")
    assert status == 0 and "summed in e8m13/toward_zero(chunk=32, align=13)" in text
    assert "weight_grad summed in fp32/toward_zero(chunk=16, align=25)" in text
    assert "accumulator in embed, blocks.*.attn.{norm,softmax}" in text  # is left in float32
    arm = "{matmul: e4m3, gradients: bf16, accumulator: h100}"
    status, text = command(capsys, "plan", "quickstart", f"arms={{a: {arm}}}")
    assert status == 2 and "the input_grad matmul: h100 has no tensor core for bf16 × e4m3" in text


def test_the_table_is_listed(capsys):
    status, text = command(capsys, "chips")
    assert status == 0 and "h100 e4m3, e5m2 32 13 -133 e8m13 measured" in " ".join(text.split())
    rows = json.loads(command(capsys, "chips", "--json")[1])["chips"]
    nvidia, amd = {"v100", "a100", "ada", "h100", "b200"}, {"mi100", "mi200", "mi300"}
    assert {row["chip"] for row in rows} == nvidia | amd


@pytest.mark.parametrize(
    "adder",
    [
        A("int32"),
        A(Q("int16", overflow="wrap"), chunk=16),
        A("exact", chunk=8),
        A("gf16", chunk=4, inner="bf16", tree=True),
        A("mi300", promote=16),
    ],
    ids=str,
)
def test_each_kind_of_adder_is_stored_shown_and_pickled_whole(adder, tmp_path):
    policy = gf.Policy(P(accumulator=adder))
    policy.save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml") == policy
    assert eval(repr(adder), vars(gf)) == adder == pickle.loads(pickle.dumps(adder))


def test_adders_are_stored_as_they_are_read_and_old_ones_as_before():
    old = {"format": "gf16", "chunk": 1, "inner": "fp32"}
    assert as_data(A("gf16")) == old
    assert as_data(A("L40S", promote=64)) == {"format": "ada", "promote": 64}
    for adder in (A("h100"), A("h100", promote=128), A("gf16", chunk=4, align=0, promote=8)):
        assert Syntax().accumulator(as_data(adder)) == adder
    own = Syntax().with_formats({"h100": {"exp_bits": 6, "man_bits": 9}})
    assert own.accumulator("h100") == A("gf16")
    with pytest.raises(gf.GfjaxError, match="`rounding` cannot change it"):
        Syntax().accumulator({"format": "h100", "rounding": "up"})


def test_a_chip_leaves_reductions_in_float32_and_a_spelled_out_adder_does_not():
    with pytest.warns(gf.PolicyWarning, match="`accumulator` rounds nothing"):
        assert_same_bits(gf.ops.softmax(X, precision=P(accumulator="h100")), gf.ops.softmax(X))
    coarse = A("fp32", chunk=4, align=3)
    total = gf.simulate(lambda x: x.sum(1), P(accumulator=coarse))(X)
    assert_same_bits(total, matmul_exact(X, np.ones((12, 1)), coarse)[:, 0])


@pytest.mark.filterwarnings("ignore::gfjax.PolicyWarning")
def test_layers_and_simulate_agree_with_the_reference_in_both_passes():
    """Attention's product takes `activations` twice, so the weights' format must not count."""
    precision = P(matmul="fp16", weights="e4m3", accumulator="v100")
    x, w = (np.asarray(gf.quantize(v, "fp16")) for v in (X, W))
    y = matmul_exact(x, w, "v100", "fp16")
    dx = matmul_exact(np.asarray(gf.quantize(y, "fp16")), w.T, "v100", "fp16")
    layer = gf.nn.attention.Product("ik,kj->ij")
    gf.nn.set_policy(layer, precision)
    simulated = gf.simulate(lambda _, x, w: x @ w, precision)
    for function in (lambda x: layer(x, W), lambda x: simulated({}, x, W)):
        found, back = jax.vjp(function, X)
        assert_same_bits(found, y)
        assert_same_bits(back(y)[0], dx)


def test_a_convolution_sums_its_window_and_then_its_channels():
    kernel, image = normal(2, 3, 4, 3), normal(3, 1, 6, 4)
    numbers = ("NWC", "WIO", "NWC")

    def convolve(w, x):
        return jax.lax.conv_general_dilated(x, w, (1,), "VALID", dimension_numbers=numbers)

    found = gf.simulate(convolve, P(matmul="fp16", accumulator="v100"))(kernel, image)
    w, x = (np.asarray(gf.quantize(v, "fp16")) for v in (kernel, image))
    patches = np.stack([x[0, i : i + 3].ravel() for i in range(4)])
    assert_same_bits(found[0], matmul_exact(patches, w.reshape(12, 3), "v100", "fp16"))


def test_a_traced_time_switches_between_chips_formats_and_scales():
    first = P(matmul="fp16", accumulator="v100")
    second = P(matmul=Q("e4m3", scale=0.25), accumulator=A("bf16", chunk=2, align=4))
    policy = gf.Policy(first, gf.Rule("*", second, time=(0.5, 1)))
    at = jax.jit(lambda time: gf.simulate(lambda w, x: x @ w, policy, time=time)(W, X))
    x, w = (np.asarray(gf.quantize(v, "fp16")) for v in (X, W))
    assert_same_bits(at(0.0), matmul_exact(x, w, "v100", "fp16"))
    x, w = (np.asarray(gf.quantize(v * 4, "e4m3")) for v in (X, W))
    assert_same_bits(at(0.75), matmul_exact(x, w, second.accumulator, "e4m3") / 16)


@pytest.mark.slow
def test_a_search_chooses_among_adders_and_its_policy_gives_what_it_measured(tmp_path):
    def model(params, x):
        return jnp.tanh(x @ params["a"]["kernel"] * 100) @ params["b"]["kernel"]

    params = {"a": {"kernel": normal(0, 16, 16) / 1000}, "b": {"kernel": normal(1, 16, 16) / 4}}
    chip = "{matmul: e4m3, accumulator: ada}"
    formats = f"[{chip}, {{format: e8m15, chunk: 4, align: 15}}, fp32]"
    options = {"args": (params, normal(2, 8, 16)), "role": "accumulator", "progress": False}
    for scan in ("estimate", "direct"):
        scanned = gf.runner.sensitivity(
            model,
            tmp_path / scan,
            args=options["args"],
            roles=["accumulator"],
            formats=formats,
            scan=scan,
            progress=False,
        )
    damage = scanned["sensitivity"]["roles"]["accumulator"]["damage"]
    budget = (damage["a"][0] * damage["b"][0]) ** 0.5
    found = gf.runner.search(model, tmp_path, max_kl=budget, formats=formats, **options)
    assert found["arms"]["matmul=e4m3, accumulator=ada"]["bits"] == 22
    assert found["schedule"]["b"] == "matmul=e4m3, accumulator=ada" != found["schedule"]["a"]
    policy = gf.Policy.load(tmp_path / "policy.yaml")
    assert str(policy.precision("a").weights) == "fp32"
    assert policy.precision("b").accumulator == A("ada")
    with pytest.raises(gf.GfjaxError, match="give them too"):
        gf.runner.search(model, tmp_path / "bare", max_kl=1, formats=["h100"], **options)


@pytest.mark.slow
def test_an_h100_arm_trains_and_reports_with_and_without_promotion(tmp_path):
    fp8 = {"matmul": {"format": "e4m3", "scale": "delayed"}}
    config = {
        "data": {"path": FIXED_TEXT, "eval_tokens": 64},
        "model": {"layers": 2, "width": 16, "heads": 2, "context": 16},
        "train": {"steps": 8, "batch": 8, "lr": 1e-2, "warmup": 0},
        "seeds": 1,
        "arms": {
            "fp8": fp8,
            "h100": fp8 | {"accumulator": "h100"},
            "promoted": fp8 | {"accumulator": {"format": "h100", "promote": 32}},
        },
    }
    arms = gf.runner.run(config, tmp_path, progress=False)["arms"].values()
    losses = [arm["val_loss"][0] for arm in arms]
    assert all(arm["status"] == "ok" for arm in arms) and len(set(losses)) == 3
    assert np.ptp(losses) < 0.1 and (tmp_path / "report.html").exists()


@pytest.mark.slow
def test_a_search_takes_the_narrowest_integer_total_that_does_not_overflow(tmp_path):
    int8 = Q("int8", scale="channel")
    formats = [*(P(matmul=int8, accumulator=f"int{n}") for n in (12, 20, 32)), "exact"]
    formats.append(P(matmul="bf16", accumulator="mi300"))
    options = {"args": ({"a": {"kernel": W}}, X), "role": "accumulator", "progress": False}

    def model(params, x):
        return x @ params["a"]["kernel"]

    gf.runner.search(model, tmp_path, max_kl=1e-3, formats=formats, **options)
    assert gf.Policy.load(tmp_path / "policy.yaml").precision("a").accumulator == A("int20")
    with pytest.raises(gf.GfjaxError, match="give them too"):
        gf.runner.search(model, tmp_path / "bare", max_kl=1, formats=["int16"], **options)
