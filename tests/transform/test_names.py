"""Layer names, depths and roles under `simulate`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gfjax as gf
from gfjax.transform.simulation import Program
from tests.support import assert_same_bits, exact, normal, on_grid

STACKED = {
    "embed": {"table": normal(0, 7, 4)},
    "blocks": {
        "qk": {"w": normal(1, 5, 4, 4)},
        "out": {"w": normal(2, 5, 4, 4) / 4, "b": normal(3, 5, 4)},
    },
}
TOKENS = np.array([1, 5, 2])


def block(x, p):
    return x + (jnp.tanh(x @ p["qk"]["w"] @ x.T) @ x) @ p["out"]["w"] + p["out"]["b"][None]


def scanned(p, x):
    return lax.scan(lambda x, p: (block(x, p), None), x, p)[0]


def counted(p, x):
    return lax.fori_loop(0, 5, lambda i, x: block(x, jax.tree.map(lambda w: w[i], p)), x)


def unrolled(p, x):
    for i in range(5):
        x = block(x, jax.tree.map(lambda w, i=i: w[i], p))
    return x


def language_model(stack):
    return lambda p, tokens: stack(p["blocks"], p["embed"]["table"][tokens]) @ p["embed"]["table"].T


@pytest.mark.parametrize("stack", [scanned, counted, unrolled])
def test_the_golden_schedule_follows_the_iteration_of_stacked_blocks(stack):
    plan = gf.plan(language_model(stack), "golden", STACKED, TOKENS)
    inner = ("qk", "matmul1", "matmul2", "out")
    assert list(plan.layers) == [
        *(f"blocks.{i}.{name}" for i in range(5) for name in inner),
        "embed.reuse1",
    ]
    formats = ["fp16", "gf16", "gf16", "gf16", "bf16"]
    assert [str(row[0]) for row in plan.layers.values()] == [*np.repeat(formats, 4), "bf16"]

    x, table = STACKED["embed"]["table"][TOKENS], STACKED["embed"]["table"]
    for i, fmt in enumerate(formats):
        p = jax.tree.map(lambda w, i=i: w[i], STACKED["blocks"])
        scores = gf.matmul(gf.matmul(x, p["qk"]["w"], fmt), x.T, fmt)
        x = (
            x
            + gf.matmul(gf.matmul(jnp.tanh(scores), x, fmt), p["out"]["w"], fmt)
            + p["out"]["b"][None]
        )
    assert_same_bits(
        gf.simulate(language_model(stack), plan)(STACKED, TOKENS), gf.matmul(x, table.T, "bf16")
    )


def test_iterations_of_a_scan_may_differ_in_more_than_format():
    precisions = [
        gf.Precision(matmul="mxfp4"),
        gf.Precision("gf16", accumulator="e5m2"),
        gf.Precision(gf.Quantizer("e4m3", rounding="up"), arithmetic="e5m1"),
    ]
    weights, x = {"layers": {"w": normal(0, 3, 4, 4)}}, normal(1, 2, 4)

    def model(p, x):
        return lax.scan(lambda x, w: ((x * 1.1) @ w, None), x, p["layers"]["w"])[0]

    actual = gf.simulate(model, gf.Policy.per_block(precisions))(weights, x)
    for w, precision in zip(weights["layers"]["w"], precisions, strict=True):
        x = gf.matmul(
            gf.ops.scale(1.1, x, precision=gf.Precision(arithmetic=precision.arithmetic)),
            w,
            precision,
        )
    assert_same_bits(actual, x)


def test_a_plan_tells_the_optimizer_the_depth_of_each_stacked_parameter():
    policy = gf.Policy.per_block([gf.Precision(storage=f"e5m{m}") for m in range(1, 6)])
    plan = gf.plan(language_model(scanned), policy, STACKED, TOKENS)
    rounded = gf.optim.round_params(STACKED, plan)
    assert_same_bits(rounded["embed"]["table"], exact(STACKED["embed"]["table"], "e5m1"))
    tx = gf.optim.simulate(optax.sgd(0.1, momentum=0.9), plan)
    updates, state = jax.jit(tx.update)(STACKED, tx.init(rounded), rounded)
    for i in range(5):
        for key in ("w", "b"):
            expected = exact(STACKED["blocks"]["out"][key][i], f"e5m{i + 1}")
            assert_same_bits(
                [rounded["blocks"]["out"][key][i], state.inner[0].trace["blocks"]["out"][key][i]],
                [expected] * 2,
            )
        assert on_grid(optax.apply_updates(rounded, updates)["blocks"]["qk"]["w"][i], f"e5m{i + 1}")


W = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("params", "names", "blocks"),
    [
        (W, ["weight"], [0]),
        ({"w1": W, "w2": W}, ["w1", "w2"], [0, 1]),
        ([W, W], ["0", "1"], [0, 1]),
        ({"layers": [W, W]}, ["layers.0", "layers.1"], [0, 1]),
        (
            {"params": {"Dense_0": {"kernel": W}, "Dense_1": {"kernel": W}}},
            ["Dense_0", "Dense_1"],
            [0, 1],
        ),
        (
            {f"Block_{i}": {f"Dense_{j}": {"k": W} for j in (0, 1)} for i in (0, 1)}
            | {"Dense_0": {"k": W}},
            ["Block_0.Dense_0", "Block_0.Dense_1", "Block_1.Dense_0", "Block_1.Dense_1", "Dense_0"],
            [0, 0, 1, 1, 1],
        ),
    ],
)
def test_names_and_blocks_come_from_the_weights_paths(params, names, blocks):
    def model(p, x):
        for w in jax.tree.leaves(p):
            x = x @ w
        return x

    plan = gf.plan(model, "gf16", params, W)
    assert (list(plan.layers), list(plan.blocks)) == (names, blocks)


@pytest.mark.parametrize(
    ("model", "roles"),
    [
        (lambda p, x: (p["a"] * 2 + p["b"]).T @ x, [("weights", "activations")]),
        (lambda p, x: x @ (p["a"] @ p["b"]), [("weights", "weights"), ("activations", "weights")]),
        (
            lambda p, x: W @ p["a"] @ p["b"],
            [("activations", "weights")] * 2,
        ),  # data that it closes over
        (lambda p, x: p["a"][np.array([1, 0, 1])] @ p["b"], [("activations", "weights")]),
        (lambda p, x: x @ (p["a"] * np.tri(2, dtype=np.float32)), [("activations", "weights")]),
    ],
)
def test_a_weight_is_what_is_computed_from_weights_alone(model, roles):
    workload = Program(model, ({"a": W, "b": W}, W), {}).layout.workload
    assert [(work.left, work.right) for row in workload.values() for work in row] == roles
