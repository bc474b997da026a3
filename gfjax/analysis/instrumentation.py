"""`telemetry`: what each layer's roundings do to the values that they meet.

What is measured of one array is a vector that adds up over arrays. A model has hundreds of
roundings, and each compiles its own tally, so that is one scatter into rows of 256 bins, one for
each float32 exponent:

    rows 0 to 15    counts, by which of the four events befell the element
    rows 16 and 17  the squared mantissas of the values, and of the errors
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.analysis.display import ByLayer
from gfjax.display import Rows
from gfjax.errors import GfjaxError, warn_of
from gfjax.policy import Plan, PolicyLike, Rounders, as_policy
from gfjax.policy.precision import BACKWARD_MATMULS, SHORTHANDS
from gfjax.policy.rounders import Kinds
from gfjax.rounding.bits import INF, MAGNITUDE, MANTISSA, ONE, to_bits, to_float
from gfjax.rounding.blocks import Axes
from gfjax.rounding.quantizer import FLOAT32
from gfjax.rounding.rounder import Measure, Rounder, Tap, with_key
from gfjax.rounding.taps import events
from gfjax.transform.calls import Argnums

SHARES = ("overflow", "underflow", "subnormal", "nonfinite")
LOWEST_EXPONENT = -127  # of the histogram's first bin, which holds float32's subnormal numbers
_SIGNAL, _NOISE, _BINS = 16, 17, 256
SIZE = 18 * _BINS
_RUN = 2**16  # elements that share a float32 sum
_IN_ORDER = (
    *("embeddings", "keys", "values", "weights", "activations"),
    *("accumulator", "arithmetic", "outputs", "residual"),
)
# What is measured, in the order in which one layer computes it: (role, whether backward).
FORWARD = {name: (name, False) for name in _IN_ORDER}
BACKWARD = {
    "residual.backward": ("residual", True),
    "outputs.backward": ("outputs", True),
    "arithmetic.backward": ("arithmetic", True),
    "gradients": ("gradients", True),
    "input_grad": ("input_grad", True),
    "weight_grad": ("weight_grad", True),
    "accumulator.backward": ("accumulator", True),
}
Tallies = dict[str, dict[str, jax.Array]]  # by layer and by what is measured
Facts = dict[str, dict[str, dict[str, jax.Array]]]  # by layer, by what is measured and by name
T = TypeVar("T")


@functools.partial(jax.jit, static_argnums=2)
def tally(x: jax.Array, rounder: Rounder, axes: Axes | None) -> jax.Array:
    x = x.astype(jnp.float32)
    found, rounded = events(x, rounder, axes), rounder.apply(x, axes)
    masks = (found.overflow, found.underflow, found.subnormal, ~jnp.isfinite(rounded))
    row = sum(mask.astype(jnp.int32) << i for i, mask in enumerate(masks))
    places = [row * _BINS + jnp.where(found.size == 0, _BINS - 1, found.size >> 23)]
    amounts = [jnp.ones_like(x)]
    for row, value in ((_SIGNAL, x), (_NOISE, rounded - x)):
        size = jnp.where(jnp.isfinite(x), jnp.minimum(to_bits(value) & MAGNITUDE, INF), 0)
        places.append(row * _BINS + (size >> 23))
        is_zero = size == 0
        amounts.append(jnp.where(is_zero, 0, jnp.square(to_float((size & MANTISSA) | ONE))))
    return _table(places, amounts, x, rounder)


@functools.partial(jax.jit, static_argnums=2)
def tally_sums(peaks: jax.Array, rounder: Rounder, axes: Axes | None) -> jax.Array:
    """Of an integer adder's `Peaks`. Both squares go into the last bin, so the SQNR is NaN."""
    row = jnp.where(peaks < 0, 1, jnp.where(jnp.isnan(peaks), 8, 0))
    size = to_bits(peaks) & MAGNITUDE
    last = jnp.full_like(size, _BINS - 1)
    places = [row * _BINS + jnp.where(size == 0, last, size >> 23)]
    places += [_SIGNAL * _BINS + last, _NOISE * _BINS + last]
    counted = (size != INF).astype(jnp.float32)
    nonzero = jnp.where(size == 0, 0, counted)
    return _table(places, [counted, nonzero, nonzero], peaks, rounder)


def _table(
    places: list[jax.Array], amounts: list[jax.Array], x: jax.Array, rounder: Rounder
) -> jax.Array:
    runs = max(math.ceil(x.size / _RUN), 1)
    index = jnp.stack(places).reshape(3, -1)
    index += (jnp.arange(x.size, dtype=jnp.int32) // _RUN * SIZE)[None]  # a table for each run
    table = jnp.zeros(runs * SIZE, jnp.float32)
    table = table.at[index].add(
        jnp.stack(amounts).reshape(3, -1), mode="promise_in_bounds", wrap_negative_indices=False
    )
    table = table.reshape(runs, SIZE).sum(0)
    if rounder.tap and rounder.tap.expert:  # its padding has been counted among the zeros
        table = table.at[_BINS - 1].add(-rounder.tap.expert.padding(x))
    return table


def read(vector: np.ndarray | jax.Array) -> dict[str, Any]:
    """Counts, shares, the signal-to-noise ratio and the histogram. It may be traced."""
    xp: Any = np if isinstance(vector, np.ndarray) else jnp
    table = vector.reshape(-1, _BINS)
    rows = table[:_SIGNAL].sum(1)
    facts = {"count": rows.sum()}
    for i, name in enumerate(SHARES):
        count = xp.where(np.arange(_SIGNAL) >> i & 1, rows, 0).sum()
        facts |= {name: count, f"{name}_share": count / xp.maximum(facts["count"], 1)}

    def level_db(squares: np.ndarray | jax.Array) -> jax.Array:
        """Relative to the highest bin in use: the squares themselves leave float32's range."""
        bins = np.arange(_BINS, dtype=np.float32)
        top = xp.where(squares > 0, bins, 0).max()
        total = (squares * xp.exp2(2 * xp.minimum(bins - top, 0))).sum()
        return xp.where(top == _BINS - 1, xp.inf, 10 * xp.log10(total) + 20 * math.log10(2) * top)

    with np.errstate(all="ignore"):
        ratio = level_db(table[_SIGNAL]) - level_db(table[_NOISE])
    has_signal = table[_SIGNAL].any()
    facts["all_zero"] = (facts["count"] > 0) & (facts["nonfinite"] == 0) & ~has_signal
    facts["sqnr_db"] = xp.where(has_signal, xp.where(table[_NOISE].any(), ratio, xp.inf), xp.nan)
    return facts | {"exponents": table[:_SIGNAL, :-1].sum(0)}


class Telemetry(ByLayer):
    def _rows(self) -> Rows:
        rows = [
            (
                *(layer, role, f"{int(facts['count']):,}"),
                *(f"{100 * float(facts[f'{name}_share']):.3g}%" for name in SHARES),
                "all zero" if facts["all_zero"] else _decibels(float(facts["sqnr_db"])),
            )
            for layer, roles in jax.device_get(self._plain()).items()
            for role in FORWARD | BACKWARD
            if (facts := roles.get(role))
        ]
        return Rows(("layer", "role", "count", *SHARES, "SQNR dB"), rows, (0, 1))


def _decibels(ratio: float) -> str:
    return "–" if math.isnan(ratio) else f"{ratio:.1f}"


def telemetry(
    loss_fn: Callable[..., Any],
    policy: PolicyLike | Plan,
    *,
    time: float | jax.Array = 0.0,
    key: jax.Array | None = None,
    weight_argnums: Argnums = 0,
    has_aux: bool = False,
) -> Callable[..., Any]:
    """A function that runs `loss_fn` forward and backward under a policy, and measures it.

    It takes `loss_fn`'s arguments, and can be jitted. If the first is a model of `gf.nn` layers,
    the policy applies as in `set_policy`; else as in `gf.simulate`. Nothing is changed.

    It returns {layer: {role: facts}}, with layers in running order. The facts are `count`,
    `overflow`, `underflow`, `subnormal`, `nonfinite`, `overflow_share` and so on, `all_zero`,
    `sqnr_db` and `exponents`. The manual's section on telemetry defines them.

    Args:
        loss_fn: Takes the model or its parameters first, and returns one number.
        policy: A `Policy`, a `Precision`, a bare format or a plan.
        time: step / steps. It may be traced.
        key: For stochastic rounding.
        weight_argnums: As for `gf.simulate`.
        has_aux: Whether `loss_fn` returns (loss, anything else). As with `jax.grad`, the result is
            then (the facts, that).

    >>> loss = lambda params, x: (x @ params["layer"]["kernel"]).sum()
    >>> params, x = {"layer": {"kernel": jnp.ones(4)}}, jnp.array([0, -1e-20, 1e-20, 1])
    >>> float(gf.analysis.telemetry(loss, "gf16")(params, x)["layer"]["activations"]["underflow"])
    2.0
    """
    policy = as_policy(policy)  # type: ignore[arg-type]

    def measured(*args: object, **kwargs: object) -> Any:
        from gfjax.nn.program import program_of  # Flax is slow to import

        program = program_of(loss_fn, args, kwargs, weight_argnums)
        warn_of((plan := program.plan(policy)).shortfalls())

        def run(rounders: Mapping[str, Rounders]) -> tuple[jax.Array, object]:
            result = program.run(rounders, update=False)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise GfjaxError("with has_aux, the function must return (loss, anything else)")
            return result if has_aux else (result, None)

        vectors, aux = measure(run, with_key(plan.rounders(time), key))
        kept = in_use(vectors, plan)
        read = _read_all(kept)
        facts = Telemetry((layer, read[layer]) for layer in kept)
        return (facts, aux) if has_aux else facts

    return measured


@jax.jit
def _read_all(vectors: Tallies) -> Facts:
    leaves, structure = jax.tree.flatten(vectors)
    facts = jax.vmap(read)(jnp.stack(leaves))
    each = [{key: column[i] for key, column in facts.items()} for i in range(len(leaves))]
    return jax.tree.unflatten(structure, each)


def measure(
    run: Callable[[dict[str, Any]], tuple[jax.Array, T]],
    rounders: Mapping[str, Rounders | Kinds],
    *,
    backward: bool = True,
    gauge: Measure = tally,
    size: int = SIZE,
) -> tuple[Tallies, T]:
    """Sums `gauge`'s vectors, of `size` numbers, for every role of every layer.

    `run` returns the loss and anything else. Without `backward`, the loss may be any array.
    """

    def loss(sinks: Tallies) -> tuple[jax.Array, T]:
        tapped = {
            layer: _tapped(own, sinks[layer], gauge, backward) for layer, own in rounders.items()
        }
        result, aux = run(tapped)
        if backward and not (isinstance(result, jax.Array) and result.shape == ()):
            raise GfjaxError(
                "telemetry differentiates the function, so it must return one number; "
                "if it returns (loss, anything else), pass has_aux=True"
            )
        return result.sum(), aux

    def has(own: Rounders, role: str, is_backward: bool) -> bool:
        if role != "accumulator":
            return bool(getattr(own, role))
        parts = (own.input_grad or own, own.weight_grad or own) if is_backward else (own,)
        adders = filter(None, (part.accumulator for part in parts))
        return gauge is tally and any(adder.has_integer_total for adder in adders)

    def sinks_for(own: Rounders | Kinds) -> dict[str, jax.Array]:
        options, rows = (own.options, (len(own.kind),)) if isinstance(own, Kinds) else ([own], ())
        names = FORWARD | BACKWARD if backward else FORWARD
        used = (name for name in names if any(has(each, *names[name]) for each in options))
        return dict.fromkeys(used, jnp.zeros((*rows, size), jnp.float32))

    return jax.grad(loss, has_aux=True)({layer: sinks_for(own) for layer, own in rounders.items()})


def _tapped(
    rounders: Rounders | Kinds, sinks: Mapping[str, jax.Array], gauge: Measure, backward: bool
) -> Any:
    if isinstance(rounders, Kinds):
        options = tuple(_tapped(each, sinks, gauge, backward) for each in rounders.options)
        return dataclasses.replace(rounders, options=options)
    named = {meaning: sinks.get(name) for name, meaning in (FORWARD | BACKWARD).items()}

    sums = Tap(sinks.get("accumulator"), sinks.get("accumulator.backward"), tally_sums)
    is_tally = gauge is tally

    def with_tap(role: str, own: Any) -> Any:
        tap = Tap(named.get((role, False)), named.get((role, True)), gauge)
        if role == "accumulator":
            return own.with_tap(sums) if own and own.has_integer_total and is_tally else own
        if role not in BACKWARD_MATMULS:
            return dataclasses.replace(own, tap=tap)
        cotangent = own.gradients or Rounder.of(FLOAT32)
        gradients = dataclasses.replace(cotangent, tap=tap)
        return own._replace(
            gradients=gradients, accumulator=with_tap("accumulator", own.accumulator)
        )

    used = {role: own for role, _ in named if (own := getattr(rounders, role))}
    tapped = {role: with_tap(role, own) for role, own in used.items()}
    if rounders.accumulator and not backward:  # it may refuse gradients, which then go unused
        tapped |= dict.fromkeys(BACKWARD_MATMULS, Rounders())
    return rounders._replace(**tapped)


def in_use(vectors: Tallies, plan: Plan) -> Tallies:
    """In running order, and without the roles that a layer has no use for."""
    assert plan.evidence is not None
    kept = {}
    for layer, precisions in plan.layers.items():
        useful = plan.evidence.roles[layer] | {"outputs"}
        if plan.weights:  # under `simulate`, any layer may be charged with intermediate results
            useful |= {"arithmetic"}
        shown = useful & {*SHORTHANDS["compute"], *(r for p in precisions for r in p.settings)}
        if shown & set(BACKWARD_MATMULS):  # which may have accumulators of their own
            shown |= {"accumulator"}
        kept[layer] = {
            name: vectors[layer][name]
            for name, (role, _) in (FORWARD | BACKWARD).items()
            if role in shown and name in vectors[layer]
        }
    return kept


def first_nonfinite(layers: Mapping[str, Mapping[str, Any]]) -> dict[str, str] | None:
    """The layer and role that first gave Inf or NaN, through the forward pass and then back."""
    order = [(layer, name) for layer in layers for name in FORWARD]
    order += [(layer, name) for layer in reversed(list(layers)) for name in BACKWARD]
    for layer, name in order:
        if name in layers[layer] and layers[layer][name]["nonfinite"]:
            return {"layer": layer, "role": name}
    return None
