"""Area, energy and size in results and reports, and the searches that go by them."""

import csv
import itertools
import json
import shutil

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gfjax as gf
from gfjax.analysis.probes import kl_divergence
from gfjax.reports.costs import unbeaten
from gfjax.reports.display import shown
from gfjax.results.runs import RunResults
from gfjax.results.scores import EvalResults
from tests.checkpoints import write_checkpoint
from tests.support import ROOT, normal

STORED = ROOT / "tests/promises/schema-1"
SIZES = {"a": (16, 48), "b": (48, 8), "c": (8, 24)}
WORK = [rows * columns for rows, columns in SIZES.values()]
PARAMS = {
    name: {"kernel": normal(i, *shape) / shape[0] ** 0.5}
    for i, (name, shape) in enumerate(SIZES.items())
}
X = normal(9, 128, 16)
FORMATS = {"e5m2": 8, "bf16": 16, "fp16": 16}
NO_MEMORY = {"sram": 0, "dram": 0}


def mlp(params, x):
    for name in "ab":
        x = jnp.tanh(x @ params[name]["kernel"])
    return 3 * x @ params["c"]["kernel"]


def search(out, **options):
    given = {"args": (PARAMS, X), "formats": list(FORMATS), "progress": False} | options
    return gf.runner.search(mlp, out, **given)


def cost(name):
    return gf.hardware.cost(gf.Precision(matmul=name))


def kl_of(formats, *, with_activations):
    """In NumPy."""
    x = exact = X
    for name, fmt in zip(SIZES, formats, strict=True):
        kernel = PARAMS[name]["kernel"]
        x = np.asarray(gf.quantize(x, fmt)) if with_activations else x
        x, exact = x @ np.asarray(gf.quantize(kernel, fmt)), exact @ kernel
        x, exact = (each if name == "c" else np.tanh(each) for each in (x, exact))
        x, exact = (3 * each if name == "b" else each for each in (x, exact))
    return kl_divergence(exact, x).mean()


@pytest.mark.parametrize("kind", ["area", "energy"])
def test_a_search_finds_the_enumerated_least_silicon(kind, tmp_path):
    budget = 0.6 * kl_of(["bf16"] * 3, with_activations=True)
    every = itertools.product(FORMATS, repeat=3)
    within = [each for each in every if kl_of(each, with_activations=True) <= budget]

    def price(formats):
        total = np.dot([getattr(cost(name), kind) for name in formats], WORK)
        return total / sum(WORK) if kind == "area" else total

    best = min(within, key=price)
    found = search(tmp_path, max_kl=budget, cost=kind, memory=NO_MEMORY, export="csv")
    assert tuple(found["schedule"].values()) == best and set(best) == {"bf16", "fp16"}
    assert found[kind] == pytest.approx(price(best)) and found["bits"] == 16
    assert (found["cost"], found["energy_per"]) == (kind, "example")
    assert [unit["area"] for unit in found["units"]] == [cost("fp16").area, cost("bf16").area]
    (row,) = (row for row in gf.runner.table(tmp_path) if row["arm"] == "searched")
    assert row["area_of_units"] == cost("fp16").area + cost("bf16").area
    with (tmp_path / "export/results.csv").open(encoding="utf-8") as file:
        prices = [float(record[kind]) for record in csv.DictReader(file)]
    assert prices == sorted(prices) and found[kind] in prices


def test_a_search_within_a_size_finds_the_enumerated_least_damage(tmp_path):
    sizes = {
        each: np.dot([FORMATS[name] for name in each], WORK) / 8
        for each in itertools.product(FORMATS, repeat=3)
    }
    for limit in (sum(WORK) + WORK[1], sum(WORK) + WORK[1] - 1, sum(WORK)):
        fitting = [each for each in sizes if sizes[each] <= limit]
        best = min(fitting, key=lambda each: kl_of(each, with_activations=False))
        found = search(tmp_path, max_mb=limit / 1e6, held_out=[(PARAMS, X), (PARAMS, X)])
        assert found["met"] and found["weight_bytes"] == sizes[best]
        assert found["kl"] == pytest.approx(kl_of(best, with_activations=False), rel=0.02)

    found = search(tmp_path, max_mb=(sum(WORK) - 1) / 1e6)
    assert not found["met"] and found["finding"].startswith("Nothing fits in")
    assert [path.name for path in tmp_path.glob("*.yaml")] == ["closest.yaml"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_mb": 1, "max_kl": 1}, "give one budget"),
        ({"max_mb": 1, "cost": "area"}, "leave `cost=` out"),
        ({"max_mb": 1, "role": "activations"}, "does not change the model's size"),
        ({"max_kl": 1, "cost": "area", "role": "outputs"}, "all have float32's area"),
        ({"max_kl": 1, "memory": "{drams: 1}"}, "did you mean 'dram'"),
        ({"max_kl": 1, "memory": {"batch": 0}}, "`memory=`: batch must be"),
        ({"max_mb": 1, "calibration": "other.txt"}, "`calibration=` has no meaning for a function"),
        ({"max_mb": 1, "formats": "{format: mxfp4, rounding: gptq}"}, "statistics from a text"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(gf.GfjaxError, match=message):
        search(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_the_unbeaten_are_those_that_no_other_dominates():
    for seed in range(20):
        points = dict(enumerate(map(tuple, np.random.default_rng(seed).integers(0, 5, (8, 2)))))
        expected = {
            name
            for name, own in points.items()
            if not any(p != own and p[0] <= own[0] and p[1] <= own[1] for p in points.values())
        }
        assert set(unbeaten(points)) == expected


def test_a_wide_table_prints_in_two_parts_and_loses_no_column():
    results = EvalResults.model_validate(json.loads((STORED / "eval/results.json").read_text()))
    for arm in results.arms.values():
        arm.area, arm.energy, arm.kv_bytes_per_token = 8202.4, 3.5e8, 24576
    accuracy, costs, *_ = repr(shown(results)).split("\n\n")
    assert "verdict" in accuracy and "top-1" in accuracy and "area" not in accuracy
    assert costs.split("\n")[0].split()[-4:] == ["KV", "B/token", "area", "µJ/token"]
    assert costs.split("\n")[1].split()[-3:] == ["24,576", "8,202", "350"]


@pytest.mark.slow
def test_a_stored_fine_tune_gains_its_prices_and_its_loss_before_training(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    assert {row["area"] for row in gf.runner.table("fine-tune")} == {None}
    found = gf.runner.report("fine-tune", export="tex,svg", progress=False)
    windows, model = np.load(next((tmp_path / "stored/fine-tune/held-out").iterdir())), "tiny"
    model = gf.models.load_pretrained(model)
    for name, arm in RunResults.model_validate(found).arms.items():
        gf.nn.set_policy(model, {"fp32": "fp32", "golden": gf.Policy.golden()}[name])
        logits = model(windows[:, :-1])
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()
        assert arm.initial_loss == pytest.approx(float(loss), abs=1e-4)
    assert found["arms"]["fp32"]["area"] == cost("fp32").area
    latex = (tmp_path / "stored/fine-tune/export/results.tex").read_text("utf-8")
    assert all(column in latex for column in ("& loss before &", "& MB &", "& area &", "J/token"))
    figures = {path.stem for path in (tmp_path / "stored/fine-tune/export").glob("cost-*.svg")}
    assert figures == {"cost-area", "cost-energy", "cost-size"}


@pytest.mark.slow
def test_a_run_is_priced_over_its_phases_and_its_memory_trains_nothing_again(tmp_path):
    late = [{"format": "gf16"}, {"time": [0.75, 1], "format": "bf16"}]
    config = {
        "model": {"layers": 1, "width": 16, "heads": 2, "context": 8},
        "train": {"steps": 4, "telemetry_every": 0},
        "seeds": 1,
        "arms": {"gf16": "gf16", "late": late},
    }
    first = gf.runner.run(config, tmp_path, progress=False)
    arm = first["arms"]["late"]
    assert arm["area"] == pytest.approx(0.75 * cost("gf16").area + 0.25 * cost("bf16").area)
    assert len(arm["units"]) == 2 and "their sum" in repr(first)

    gf.runner.run(config | {"memory": NO_MEMORY}, tmp_path, progress=False)
    again = gf.runner.report(tmp_path, progress=False)["arms"]["gf16"]
    weights = sum(
        x.size
        for path, x in nnx.to_flat_state(nnx.state(gf.runner.load_model(tmp_path), nnx.Param))
        if path[-1] == "kernel"
    )
    attention = 2 * 8 * 16
    assert again["energy"] == pytest.approx((weights + attention) * cost("gf16").energy)
    assert again["energy"] < first["arms"]["gf16"]["energy"]
    assert again["runs"] == first["arms"]["gf16"]["runs"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_neox", "gpt2"])
def test_with_a_calibration_text_the_winner_has_the_gptq_weights_of_eval(family, tmp_path):
    folder = write_checkpoint(tmp_path / "model", family)
    words = (folder / "text.txt").read_text().split()
    (other := tmp_path / "other.txt").write_text(
        " ".join(np.random.default_rng(0).choice(words, 900))
    )
    text = {"text": folder / "text.txt", "tokens": 128, "context": 16, "progress": False}
    formats = [{"format": f"int{bits}", "scale": "channel"} for bits in (3, 5)]
    options = text | {"formats": formats, "out": tmp_path / "out"}
    plain = gf.runner.search(folder, max_mb=1, **options)
    small, large = (plain["arms"][name]["weight_bytes"] for name in plain["sensitivity"]["formats"])
    options["max_mb"] = (small + large) / 2e6
    nearest = gf.runner.search(folder, **options)
    found = gf.runner.search(folder, calibration=other, **options)
    assert small < found["weight_bytes"] <= (small + large) / 2
    assert len({name for name in found["schedule"].values() if "gptq" in name}) == 2
    assert found["kl"] < nearest["kl"]
    assert found["arms"]["searched"]["kl"] < nearest["arms"]["searched"]["kl"]

    policies = {"found": str(tmp_path / "out/policy.yaml")}
    scored = gf.runner.evaluate(folder, policies=policies, calibration=other, **text)["arms"][
        "found"
    ]
    assert [scored[key] for key in ("weight_bytes", "area")] == [
        found["weight_bytes"],
        found["area"],
    ]
    assert scored["energy"] == found["energy"]
    assert scored["kl"] == pytest.approx(found["kl"], rel=0.3)  # on other windows of the text
