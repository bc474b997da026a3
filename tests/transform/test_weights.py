"""Whatever a model does to a weight, `simulate` rounds it as by hand, or says that it cannot."""

import functools
import random

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax

import gfjax as gf
from tests.support import assert_same_bits, exact, normal, sweep

W = gf.Precision(weights="e2m1")
X, MASK, ORDER = normal(0, 4, 4), normal(1, 4, 4) > 0, np.array([2, 0, 3, 1])
GIVEN = {"mask": MASK, "ones": MASK.astype(np.float32), "order": ORDER, "i": np.int32(1)}
GIVEN["gain"] = np.float32(0.5)
PARAMS = {name: {"w": normal(i + 2, 4, 4)} for i, name in enumerate("abc")}

# Each takes a weight [4, 4], the other arguments and the activations, and gives a weight.
TOUCHES = {
    "transposed": lambda w, a, x: w.T,
    "cast": lambda w, a, x: gf.quantize(w, "bf16"),
    "masked": lambda w, a, x: jnp.where(a["mask"], w, 0),
    "masked by data": lambda w, a, x: w * (x.sum() > 0).astype(w.dtype),
    "masked by floats": lambda w, a, x: w * a["ones"],
    "scaled by an argument": lambda w, a, x: w * a["gain"],
    "pruned": lambda w, a, x: jnp.where(jnp.abs(w) > 0.5, w, 0),
    "permuted": lambda w, a, x: w[a["order"]],
    "taken": lambda w, a, x: jnp.take(w, a["order"], axis=1),
    "chosen by data": lambda w, a, x: jnp.stack([w, -w])[(x.sum() > 0).astype(int)],
    "joined": lambda w, a, x: jnp.concatenate([w[2:], w[:2]]),
    "rolled": lambda w, a, x: jnp.roll(w, a["i"], 0),
    "cut": lambda w, a, x: lax.dynamic_slice(jnp.pad(w, 1), (a["i"], 0), (4, 4)),
    "overwritten": lambda w, a, x: jnp.asarray(w).at[a["i"]].set(0),
    "branched": lambda w, a, x: lax.cond(x.sum() > 0, lambda: w, lambda: w[::-1]),
    "normalised": lambda w, a, x: w / jnp.abs(w).max(0, keepdims=True),
    "quantized at a given scale": lambda w, a, x: gf.quantize(w, "int8", scale=a["gain"] / 16),
    "filled in": lambda w, a, x: jnp.where(a["mask"], w, a["ones"]),
    "extended": lambda w, a, x: jnp.concatenate([w, a["ones"]])[1:5],
    "iterated": lambda w, a, x: lax.fori_loop(0, 2, lambda i, w: w[::-1] * 0.5, w * 4),
    "gated by data": lambda w, a, x: w * jnp.sign(x[:1]),
    "triangular": lambda w, a, x: jnp.tril(w),
}
AROUND = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda w, a, x: lax.map(lambda x: f(w, a, x), x[None])[0],
    "vmap": lambda f: lambda w, a, x: jax.vmap(lambda x: f(w, a, x))(x[None])[0],
}


def layer(matmul, touches, w, given, x):
    for touch in touches:
        w = TOUCHES[touch](w, given, x)
    return matmul(x, w)


@pytest.mark.parametrize("touch", TOUCHES)
def test_a_weight_keeps_its_role_and_its_name(touch):
    def model(p, given, x):
        return layer(jnp.matmul, [touch], p["a"]["w"], given, x)

    plan = gf.plan(model, W, PARAMS, GIVEN, X)
    assert list(plan.layers) == ["a"] and not plan.warnings()
    assert "activation (fp32) @ weight (e2m1)" in str(plan)
    expected = layer(lambda x, w: x @ gf.quantize(w, "e2m1"), [touch], PARAMS["a"]["w"], GIVEN, X)
    assert_same_bits(gf.simulate(model, W)(PARAMS, GIVEN, X), expected)


@pytest.mark.parametrize("seed", sweep(range(24), quick=np.s_[:8]))
def test_random_models_under_random_policies_give_the_bits_of_rounding_by_hand(seed):
    draw = random.Random(seed)
    # The first layer has no weight, and the last shares the second's.
    layers = {"matmul1": None, "a": "a", "b": "b", "a.reuse1": "a"}
    touches = {name: draw.sample(list(TOUCHES), 2) for name in layers}
    around = {name: AROUND[draw.choice(list(AROUND))] for name in layers}
    roles = {name: draw.choice([["weights"], ["activations"], ["matmul"]]) for name in layers}
    own = {name: {role: draw.choice(["e2m1", "e3m2"]) for role in roles[name]} for name in layers}
    unset = {"weights": "fp32", "activations": "fp32", "gradients": "fp32"}
    precisions = {
        name: gf.Precision(**each if "matmul" in each else unset | each)
        for name, each in own.items()
    }

    def by_hand(name, x, w):
        left = precisions[name].activations
        return gf.quantize(x, left) @ gf.quantize(
            w, precisions[name].weights if layers[name] else left
        )

    def model(matmul, p, given, x):
        x = matmul("matmul1", x, x.T)
        for name in list(layers)[1:]:
            one = functools.partial(layer, functools.partial(matmul, name), touches[name])
            x = around[name](one)(p[layers[name]]["w"], given, x) / 4
        return x

    policy = gf.Policy(*(gf.Rule(name, precision) for name, precision in precisions.items()))
    low = gf.simulate(functools.partial(model, lambda name, x, w: x @ w), policy)
    if "weights" in own["matmul1"]:
        with pytest.warns(gf.PolicyWarning, match="`weights` rounds nothing in matmul1"):
            actual = jax.jit(low)(PARAMS, GIVEN, X)
    else:
        actual = jax.jit(low)(PARAMS, GIVEN, X)
    expected = jax.jit(functools.partial(model, by_hand))(PARAMS, GIVEN, X)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)  # for the order of sums


@pytest.mark.parametrize("touch", TOUCHES)
def test_a_weight_keeps_its_role_where_the_data_is_an_embedding(touch):
    def model(matmul, p, given):
        x = p["b"]["w"][given["order"]]
        return layer(matmul, [touch], p["a"]["w"], given, x)

    expected = model(lambda x, w: x @ gf.quantize(w, "e2m1"), PARAMS, GIVEN)
    assert_same_bits(gf.simulate(functools.partial(model, jnp.matmul), W)(PARAMS, GIVEN), expected)


def test_experts_that_a_router_chooses_from_embeddings_are_weights():
    def model(p, tokens):
        x = p["b"]["w"][tokens]
        return jnp.einsum("td,tdf->tf", x, p["experts"][(x @ p["a"]["w"]).argmax(-1)])

    roles = roles_in(model, PARAMS | {"experts": normal(9, 4, 4, 4)}, ORDER)
    assert roles == dict.fromkeys(["a", "experts"], ("activations", "weights"))


def roles_in(model, *args):
    plan = gf.plan(model, "gf16", *args)
    return {name: row[0][4:6] for name, row in plan.evidence.workload.items()}


def test_an_embedding_is_data_and_its_rows_are_weights_where_they_score_other_data():
    def model(p, tokens, candidates):
        e = p["a"]["w"][tokens] * 2 + p["c"]["w"]
        pooled = jax.nn.softmax(e @ p["b"]["w"]) @ e
        return pooled @ p["a"]["w"][candidates].T

    assert roles_in(model, PARAMS, ORDER, ORDER[:3]) == {
        "b": ("activations", "weights"),
        "matmul1": ("activations", "activations"),
        "a.reuse1": ("activations", "weights"),
    }


@pytest.mark.parametrize(
    "inputs",
    [
        lambda p, a, x: x * p["b"]["w"],
        lambda p, a, x: x * p["b"]["w"][:1],
        lambda p, a, x: x + p["b"]["w"],
        lambda p, a, x: jnp.where(a["mask"][:, :1], p["b"]["w"][:1], p["c"]["w"][:1]),
        lambda p, a, x: p["b"]["w"].reshape(4, 2, 2)[a["order"]].reshape(4, 4),
    ],
)
def test_data_that_has_met_a_parameter_is_still_data(inputs):
    def model(p, given, x):
        h = inputs(p, given, x) @ p["a"]["w"]
        return h @ h.T

    roles = list(roles_in(model, PARAMS, GIVEN, X).values())
    assert roles == [("activations", "weights"), ("activations", "activations")]


def lora(p, base, x):
    return x @ base["q"]["kernel"] + x @ p["q"]["a"] @ p["q"]["b"]


def merged(p, base, x):
    return x @ (base["q"]["kernel"] + p["q"]["a"] @ p["q"]["b"])


ADAPTER = {"q": {"a": normal(5, 4, 2), "b": normal(6, 2, 4)}}
BASE = {"q": {"kernel": normal(7, 4, 4)}}


@pytest.mark.parametrize("model", [lora, merged])
def test_a_frozen_base_in_another_argument_is_pointed_out(model):
    with pytest.warns(gf.PolicyWarning, match=r"argument 1\.q\.kernel .*weight_argnums"):
        gf.simulate(model, W)(ADAPTER, BASE, X)
    with pytest.warns(gf.PolicyWarning, match="closes over .*weight_argnums"):
        gf.simulate(lambda p, x: lora(p, BASE, x), W)(ADAPTER, X)
    assert not gf.plan(model, "e2m1", ADAPTER, BASE, X).warnings()  # either role rounds it alike


def test_weight_argnums_names_more_weights():
    rounded = jax.tree.map(lambda w: gf.quantize(w, "e2m1"), (ADAPTER, BASE))
    low = gf.simulate(lora, W, weight_argnums=(0, 1))
    assert_same_bits(low(ADAPTER, BASE, X), lora(*rounded, X))
    names = ["q.kernel", "q.a", "q.b"]
    assert list(gf.plan(lora, W, ADAPTER, BASE, X, weight_argnums=(0, 1)).layers) == names
    watch = gf.analysis.telemetry(lambda *a: lora(*a).sum(), W, weight_argnums=(0, 1))
    assert list(jax.eval_shape(watch, ADAPTER, BASE, X)) == names
    twins = gf.plan(
        lambda x, a, b: x @ a["w"] @ b["w"], W, X, *[{"w": X}] * 2, weight_argnums=(1, 2)
    )
    assert list(twins.layers) == ["w", "arg2"]
    with pytest.raises(gf.GfjaxError, match="from 0 to 2"):
        gf.simulate(lora, W, weight_argnums=3)(ADAPTER, BASE, X)


@pytest.mark.parametrize("wrap", [jax.vmap, functools.partial])
def test_a_module_whose_weights_a_wrapper_hides_is_pointed_out(wrap):
    module = eqx.nn.Linear(4, 4, use_bias=False, key=jax.random.key(0))
    with pytest.warns(gf.PolicyWarning, match="simulate the module and wrap that"):
        gf.simulate(wrap(module), W)(X)


def test_data_that_a_loss_closes_over_is_no_cause_for_a_warning():
    assert not gf.plan(lambda w: ((X @ w - X) ** 2).mean(), W, X).warnings()


class Experts(linen.Module):
    @linen.compact
    def __call__(self, x):
        gates, chosen = lax.top_k(linen.Dense(4, name="router")(x), 2)
        up = self.param("up", linen.initializers.normal(0.5), (4, 4, 8))
        down = self.param("down", linen.initializers.normal(0.5), (4, 8, 4))
        h = jax.nn.relu(jnp.einsum("td,tkdf->tkf", x, up[chosen]))
        return jnp.einsum(
            "tk,tkd->td", jax.nn.softmax(gates), jnp.einsum("tkf,tkfd->tkd", h, down[chosen])
        )


class Vision(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.Conv(4, (1, 2), (1, 2), name="patches")(x.reshape(4, 2, 2, 1)).reshape(4, 2, 4)
        token = jnp.tile(self.param("token", linen.initializers.normal(), (1, 1, 4)), (4, 1, 1))
        x = jnp.concatenate([token, x], 1) + self.param(
            "at", linen.initializers.normal(), (1, 3, 4)
        )
        x += linen.MultiHeadAttention(2, name="attn")(linen.LayerNorm()(x))
        return linen.Dense(4, name="head")(x[:, 0])


class Adapted(nnx.Module):
    def __init__(self):
        self.q = nnx.LoRALinear(4, 4, lora_rank=2, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.q(x)


def as_function(module):
    if isinstance(module, linen.Module):
        return module.apply, jax.jit(module.init)(jax.random.key(0), X)
    graph, state = nnx.split(module)
    return lambda state, x: nnx.merge(graph, state)(x), state


@pytest.mark.parametrize(
    ("build", "weighted"),
    [
        (Experts, ["router", "up", "down"]),
        (Vision, ["patches", "attn.query", "attn.key", "attn.value", "attn.out", "head"]),
        (Adapted, ["q", "q.lora.lora_a", "q.lora.lora_b"]),
    ],
)
def test_usual_models_plan_and_train_as_with_their_weights_rounded_by_hand(build, weighted):
    apply, params = as_function(build())
    policy = gf.Precision(weights="e3m2")
    plan = gf.plan(apply, policy, params, X)
    assert [name for name, own in plan.evidence.roles.items() if "weights" in own] == weighted
    assert not plan.warnings()

    def by_hand(params, x):
        def rounded(path, w):
            is_weight = any(k in str(path) for k in ("kernel", "'up'", "'down'", "lora_"))
            return gf.quantize(w, "e3m2") if is_weight else w

        return apply(jax.tree.map_with_path(rounded, params), x)

    def trained(model):
        def step(params, _):
            loss, grads = jax.value_and_grad(lambda p: ((model(p, X) - X) ** 2).mean())(params)
            return optax.apply_updates(params, optax.tree.scale(-0.1, grads)), loss

        return lax.scan(step, params, length=20)[1]

    losses = trained(gf.simulate(apply, policy))
    np.testing.assert_allclose(losses, trained(by_hand), rtol=1e-4)
    assert losses[-1] < 0.8 * losses[0]


def scanned(arrange):
    return lambda p, x: lax.scan(lambda x, w: (x @ w, None), x, arrange(p["layers"]["w"]))[0]


STACK = {"layers": {"w": normal(8, 4, 4, 4)}}


@pytest.mark.parametrize(
    ("model", "third"),
    [
        (scanned(lambda w: jnp.moveaxis(w, 1, 0)), np.s_[:, 3]),
        (scanned(lambda w: w.T * 2), np.s_[..., 3]),
        (scanned(lambda w: w[::-1]), np.s_[0]),
        (lambda p, x: lax.fori_loop(0, 4, lambda i, x: x @ p["layers"]["w"][:, i], x), np.s_[:, 3]),
    ],
)
def test_a_stacked_layer_is_stored_in_its_format_along_whichever_axis_it_lies(model, third):
    plan = gf.plan(model, gf.Rule("layers.3", gf.Precision(storage="e2m1")), STACK, X)
    expected = STACK["layers"]["w"].copy()
    expected[third] = exact(expected[third], "e2m1")
    assert_same_bits(gf.optim.round_params(STACK, plan)["layers"]["w"], expected)
    tx = gf.optim.simulate(optax.sgd(1.0, 0.9), plan)
    assert_same_bits(
        tx.update(STACK, tx.init(STACK), STACK)[1].inner[0].trace["layers"]["w"], expected
    )


def test_a_stack_whose_layers_cannot_be_found_again_is_refused():
    model = scanned(lambda w: w[ORDER])
    plan = gf.plan(model, gf.Rule("layers.3", gf.Precision(params="e2m1")), STACK, X)
    with pytest.raises(gf.GfjaxError, match="rearranged"):
        gf.optim.round_params(STACK, plan)


@pytest.mark.parametrize(
    ("model", "params"),
    [
        (lambda p, x: x @ p["a"]["w"] @ p["b"]["w"].T + p["c"]["w"], PARAMS),
        (scanned(lambda w: jnp.moveaxis(w, 1, 0)), STACK),
        (
            lambda p, x: functools.reduce(jnp.matmul, [p["layers"]["w"][i] for i in range(4)], x),
            STACK,
        ),
    ],
)
def test_one_call_gives_the_weights_as_the_forward_matmuls_see_them(model, params):
    policy = gf.Precision(weights=gf.Quantizer("e2m1", scale=gf.Scale(2, "e8m0")))
    seen = gf.optim.round_params(params, gf.plan(model, policy, params, X), role="weights")
    assert_same_bits(model(seen, X), gf.simulate(model, policy)(params, X))
    with pytest.raises(gf.GfjaxError, match="only a plan knows"):
        gf.optim.round_params(params, policy, role="weights")
    cut = gf.plan(lambda w, x: x[:, :2] @ w[1:3], policy, X, X)
    with pytest.raises(gf.GfjaxError, match="reshaped, cut or changed"):
        gf.optim.round_params(X, cut, role="weights")
