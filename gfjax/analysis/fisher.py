"""`sensitivity`: the KL from each layer alone in each format, from one backward pass.

To second order, a change d in a layer's result costs a KL of E[(g · d)²] / 2, where g is a random
cotangent of the logits, with the Fisher information as its covariance, pulled back to that result.
As in telemetry, each g · d comes out as the gradient of a dummy input, the layer's sink.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gfjax.analysis.display import ByLayer
from gfjax.analysis.probes import are_logits, described, mean_kl, named_output
from gfjax.analysis.roles import has_role, precision_of
from gfjax.display import Rows
from gfjax.errors import GfjaxError, check_choice, check_count, located, warn_of
from gfjax.policy import ROLES, Policy, Rounders
from gfjax.policy.precision import SHORTHANDS
from gfjax.rounding.binding import vary_together
from gfjax.rounding.quantizer import FLOAT32, Quantizer, QuantizerLike, as_quantizer
from gfjax.rounding.rounder import refuse_stateful, with_key
from gfjax.transform.calls import Argnums
from gfjax.transform.model import Multiply, ObservedProduct, Observer

SERVED_ROLES = ("matmul", "weights", "activations")
LARGE_KL = 0.05  # above it the second order no longer holds, so an entry is measured
_FAINT = 1e-6  # below it, float32's own noise may count
_NO_CHANGE = 1e-12  # below it, the format holds the operands as they are, or all but a few
_STRETCHES = 6  # of the model, in each of which that noise is measured once
_SAMPLES = 2048  # predictions times draws
_MOST_DRAWS = 32
Table = dict[str, Array]  # by layer, a KL for each candidate; NaN where no gradient gives one


def check_served(role: str) -> None:
    check_choice("role", role, (*SHORTHANDS, *ROLES))
    if role not in SERVED_ROLES:
        other = "does not change the predictions" if role == "gradients" else "acts elsewhere too"
        raise GfjaxError(
            f"gradients give the KL from rounding a matmul's operands, and `{role}` {other}; use "
            f"one of the roles {', '.join(SERVED_ROLES)}, or measure it with "
            "gf.runner.sensitivity or `gfjax sensitivity`, and the scan `direct`"
        )


def candidates_of(role: str, formats: Iterable[Quantizer], key: Array) -> list[Rounders]:
    """Seeded, and without `gradients`, which changes no prediction."""
    plain = [Rounders.of(precision_of(role, q))._replace(gradients=None) for q in formats]
    refuse_stateful(plain, "a single pass")
    return with_key(plain, key)


def draws_for(predictions: int) -> int:
    return min(max(math.ceil(_SAMPLES / predictions), 2), _MOST_DRAWS)


@functools.partial(jax.jit, static_argnames="draws")
def fisher_cotangents(logits: Array, key: Array, draws: int) -> Array:
    """[draws, *logits.shape], each row with mean zero and covariance diag(p) - p pᵀ.

    The gradient of a sampled label's log-probability has the same two moments. But where p is near
    1, its variance lies in labels that are too rare to be drawn, and random signs miss nothing.
    """
    p = jax.nn.softmax(logits)
    classes = logits.shape[-1]
    words = jax.random.bits(key, (draws, *logits.shape[:-1], math.ceil(classes / 32)), jnp.uint32)
    bits = (
        words[..., None] >> lax.broadcasted_iota(jnp.uint32, (*words.shape, 32), words.ndim)
    ) & 1
    is_negative = bits.reshape(*words.shape[:-1], -1)[..., :classes] == 1
    roots = jnp.where(is_negative, -jnp.sqrt(p)[None], jnp.sqrt(p)[None])
    return roots - p[None] * roots.sum(-1, keepdims=True)


def pull_back(
    run: Callable[[Observer, Any], Array],
    x: Any,
    cotangents: Callable[[Array], Array],
    layers: Iterable[str],
    candidates: Sequence[Rounders],
    predictions: int,
) -> tuple[Table, Any]:
    """The layers' KL per prediction, and the draws' cotangents of x, for the model's earlier part.

    `run(observer, x)` is the model or a part of it, and `cotangents` gives the draws' cotangents
    of its result.
    """

    def observed(sinks: Mapping[str, Array], x: Any) -> Array:
        def observer(names: Sequence[str], index: int | Array, found: ObservedProduct) -> Array:
            if not any(name in sinks for name in names):
                return found.result
            sink = jnp.stack([sinks.get(name, empty) for name in names])[index]
            rows = functools.partial(_sink_rows, found.multiply, found.features, predictions)

            @jax.custom_gradient
            def project(y: Array, sink: Array, *rest: Any) -> tuple[Array, Callable[..., Any]]:
                return y, lambda g: (g, rows(g, y, *rest), None, None)

            seeded = list(map(found.own_noise, candidates))
            return project(*vary_together(found.result, sink), found.operands, seeded)

        return run(observer, x)

    empty = jnp.zeros((len(candidates), predictions + 2), jnp.float32)
    result, backward = jax.vjp(observed, dict.fromkeys(layers, empty), x)
    sinks, earlier = jax.vmap(backward)(cotangents(result))
    return {layer: _read(sink) for layer, sink in sinks.items()}, earlier


@jax.jit
def _read(sink: Array) -> Array:
    """For each draw and candidate, a sink holds a row of `_sink_rows`, summed over the uses."""
    sums, squares, is_reached = sink[..., :-2], sink[..., -2], sink[..., -1].any()
    kl = (jnp.square(sums).sum(-1) + squares).mean(0) / (2 * sums.shape[-1])
    return jnp.where(is_reached, kl, jnp.nan)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sink_rows(
    multiply: Multiply,
    features: Sequence[Sequence[int]],
    predictions: int,
    g: Array,
    y: Array,
    operands: Sequence[Array],
    candidates: list[Rounders],
) -> Array:
    """One loop serves all candidates, and the draws, which are mapped, share its matmuls."""
    is_reached, axes = (g != 0).any(), list(range(g.ndim))

    def row(index: Array) -> Array:
        """g · d for each prediction; a sum of squares, for rows that belong to none; and a flag."""
        d = multiply(Rounders.choose(candidates, index), *operands) - y
        kept = ([axis for axis in axes if axis not in each] for each in features)
        readings = [jnp.einsum(g, axes, d, axes, out, precision="highest") for out in kept]
        found = [_by_prediction(rows, predictions) for rows in readings]
        if options := [each for each in found if each is not None]:
            # Attention's scores can be read by query or by key. Only the first keeps together the
            # errors that cancel in the softmax, which makes it the smaller.
            stacked = jnp.stack(options)
            sums, squares = stacked[jnp.square(stacked).sum(1).argmin()], jnp.zeros(())
        else:
            sums = jnp.zeros(predictions)
            squares = jnp.stack([jnp.square(rows).sum() for rows in readings]).min()
        return jnp.concatenate([sums, squares[None], is_reached[None]], dtype=jnp.float32)

    return lax.map(row, jnp.arange(len(candidates), dtype=jnp.int32))


def _by_prediction(rows: Array, count: int) -> Array | None:
    """Sums the rows that feed one prediction, such as an image's pixels: their errors are alike."""
    axes = range(rows.ndim)
    for kept in itertools.chain(*(itertools.combinations(axes, n) for n in range(rows.ndim + 1))):
        if math.prod(rows.shape[axis] for axis in kept) == count:
            return rows.sum([axis for axis in axes if axis not in kept]).reshape(count)
    return rows.reshape(count, -1).sum(1) if rows.ndim == 1 and rows.size % count == 0 else None


def predict(
    run: Callable[[Observer | None], Array],
    layers: Sequence[str],
    candidates: Sequence[Rounders],
    key: Array,
    draws: int | None = None,
) -> Array:
    """[layer, candidate] for a whole model. `run(observer)` gives its logits in float32."""
    logits = jax.eval_shape(lambda: run(None))
    if not are_logits(logits):
        raise GfjaxError(
            "a KL needs a function that returns the logits, alone or under that name, with the "
            f"classes on the last axis; this one returns {described(logits)}. For any other "
            "result, use gf.runner.sensitivity"
        )
    count = math.prod(logits.shape[:-1])
    cotangents = functools.partial(fisher_cotangents, key=key, draws=draws or draws_for(count))
    try:
        table, _ = pull_back(lambda o, _: run(o), None, cotangents, layers, candidates, count)
    except GfjaxError:
        raise
    except (ValueError, NotImplementedError) as error:  # the forward pass has been traced above
        cause = str(error).partition(". ")[0]
        warn_of([f"the function has no backward pass, so every entry is measured: {cause}"])
        return jnp.full((len(layers), len(candidates)), jnp.nan)
    return jnp.stack([table[layer] for layer in layers])


@jax.jit
def to_measure(predicted: Array) -> Array:
    """The entries that are large or missing, and those that show float32's own noise."""
    return ~(predicted <= LARGE_KL) | _faintest(predicted)


def _stretches(count: int) -> np.ndarray:
    """[stretch, layer, 1]: which layers are in each of a few stretches of the model."""
    own = np.arange(count) * _STRETCHES // count
    return (np.unique(own)[:, None] == own)[..., None]


def _faintest(predicted: Array) -> Array:
    """Each stretch's smallest entry that changes anything, if float32's noise might hide it."""
    is_faint = (predicted > _NO_CHANGE) & (predicted < _FAINT)
    faint = jnp.where(_stretches(len(predicted)) & is_faint[None], predicted[None], jnp.inf)
    places = faint.reshape(len(faint), -1).argmin(1)
    is_least = jnp.arange(predicted.size)[None] == places[:, None]
    return (is_least.reshape(faint.shape) & jnp.isfinite(faint)).any(0)


@jax.jit
def corrected(predicted: Array, measured: Array) -> Array:
    """The table, given measurements of the entries `to_measure`.

    Any change to a layer, however small, gives every later float32 operation other rounding errors.
    Their KL is a floor that no gradient sees, so what the faintest entries show of it is added.
    """
    is_noise = _faintest(predicted) & (measured > 2 * predicted) & (measured < 10 * _FAINT)
    stretches = _stretches(len(predicted))
    excess = jnp.where(stretches & is_noise[None], (measured - predicted)[None], 0)
    floor = jnp.where(stretches, excess.sum((1, 2), keepdims=True), 0).sum(0)
    estimates = predicted + jnp.where(predicted > _NO_CHANGE, floor, 0)
    return jnp.where(to_measure(predicted), measured, estimates)


def _measure(
    wanted: Array,
    run: Callable[[Mapping[str, Rounders]], Array],
    layers: Sequence[str],
    candidates: Sequence[Rounders],
) -> Array:
    """The wanted entries, in one compiled loop. `run` takes some layers' rounders."""
    table = jnp.zeros(wanted.shape, jnp.float32)
    is_traced = isinstance(wanted, jax.core.Tracer)
    rows, columns = np.nonzero(np.ones(wanted.shape) if is_traced else wanted)
    if not len(rows):
        return table

    def measure(reference: Array, row: Array, column: Array) -> tuple[Array, Array]:
        options = [Rounders(), Rounders.choose(candidates, column)]
        chosen = {layers[i]: Rounders.choose(options, jnp.int32(row == i)) for i in np.unique(rows)}
        logits = run(chosen)
        kl = mean_kl(reference, logits).astype(jnp.float32)
        return jnp.where(row < 0, logits, reference), jnp.where(jnp.isnan(kl), jnp.inf, kl)

    def step(reference: Array, place: tuple[Array, Array]) -> tuple[Array, Array]:
        is_due = (place[0] < 0) | wanted[place]
        return lax.cond(is_due, measure, lambda x, *_: (x, jnp.float32(0)), reference, *place)

    # The first turn rounds no layer, so that the reference comes from the same program.
    places = jnp.array([-1, *rows], jnp.int32), jnp.array([0, *columns], jnp.int32)
    _, found = lax.scan(step, jnp.zeros_like(jax.eval_shape(lambda: run({}))), places)
    return table.at[rows, columns].set(found[1:])


class Sensitivities(ByLayer):
    def _rows(self) -> Rows:
        formats = list(dict.fromkeys(name for row in self.values() for name in row))
        rows = [
            (layer, *(f"{float(row[name]):.1e}" for name in formats)) for layer, row in self.items()
        ]
        return Rows(("layer", *(f"KL {name}" for name in formats)), rows, (0,))


def sensitivity(
    function: Callable[..., Any],
    formats: Sequence[QuantizerLike],
    role: str = "matmul",
    *,
    key: Array | None = None,
    draws: int | None = None,
    weight_argnums: Argnums = 0,
) -> Callable[..., dict[str, dict[str, Any]]]:
    """A function that estimates the KL from float32 when one layer alone takes each format.

    It takes `function`'s arguments, and can be jitted. If the first is a model of `gf.nn` layers,
    the layers are those of `set_policy`; else those of `gf.simulate`. Nothing is changed.

    One backward pass serves all layers, and each format costs one more matmul in each layer.
    Doubtful entries are measured instead. An entry is Inf if the format gives Inf or NaN.

    Args:
        function: As for `gf.simulate`. It returns logits, alone or under that name, with the
            classes on the last axis.
        formats: The candidates: names, formats or quantizers.
        role: `matmul`, `weights` or `activations`.
        key: For the random cotangents, and for stochastic rounding. By default a fixed one.
        draws: How many random cotangents share the backward pass. By default 2048 divided by the
            number of predictions, and from 2 to 32. Raise it if the result varies with the key.
        weight_argnums: As for `gf.simulate`.

    Returns:
        A function that returns {layer: {format's name: KL}}, in nats per prediction. It has the
        layers whose matmuls have an operand in this role, in running order.

    >>> def model(params, x):
    ...     return jnp.tanh(x @ params["up"]["kernel"]) @ params["head"]["kernel"]
    >>> up, head, x = jax.random.normal(jax.random.key(0), (3, 32, 32)) / 3
    >>> params = {"up": {"kernel": up}, "head": {"kernel": head}}
    >>> kl = gf.analysis.sensitivity(model, ["e4m3", "gf16"], key=jax.random.key(1))(params, x)
    >>> list(kl), kl["up"]["gf16"] < 1e-6 < kl["up"]["e4m3"]
    (['up', 'head'], True)
    """
    check_served(role)
    named = _by_name(formats)
    draws = None if draws is None else check_count("draws", draws)
    rounded = {name: quantizer for name, quantizer in named.items() if quantizer != FLOAT32}
    noise_key, sign_key = jax.random.split(jax.random.key(0) if key is None else key)
    candidates = candidates_of(role, rounded.values(), noise_key)

    def estimated(*args: object, **kwargs: object) -> dict[str, dict[str, Any]]:
        from gfjax.nn.program import program_of  # Flax is slow to import

        program = program_of(function, args, kwargs, weight_argnums)
        narrowest = min(named.values(), key=lambda quantizer: quantizer.format.bits)
        plan = program.plan(Policy(precision_of(role, narrowest)))
        workload = program.evidence.workload
        layers = [name for name in plan.layers if has_role(workload.get(name, ()), role)]
        if not layers:
            raise GfjaxError(f"the function has no matmul for the role {role!r} to act on")
        warn_of(plan.shortfalls())

        def run(chosen: Mapping[str, Rounders], observer: Observer | None = None) -> Array:
            rounders = {name: chosen.get(name, Rounders()) for name in plan.layers}
            return named_output(program.run(rounders, update=False, observer=observer), "logits")

        rows: Any = [()] * len(layers)
        if candidates:
            table = predict(functools.partial(run, {}), layers, candidates, sign_key, draws)
            table = corrected(table, _measure(to_measure(table), run, layers, candidates))
            rows = table if isinstance(table, jax.core.Tracer) else table.tolist()
        found = (dict(zip(rounded, row, strict=True)) for row in rows)
        ordered = collections.OrderedDict  # which `jit` does not sort
        entries = (ordered((name, row.get(name, 0.0)) for name in named) for row in found)
        return Sensitivities(zip(layers, entries, strict=True))

    return estimated


def _by_name(formats: Any) -> dict[str, Quantizer]:
    """A format that is given by name keeps that name, even if it is an alias."""
    named: dict[str, Quantizer] = {}
    with located("formats"):
        for given in formats if isinstance(formats, list | tuple) else [formats]:
            quantizer = as_quantizer(given)
            name = given if isinstance(given, str) else str(quantizer)
            if named.setdefault(name, quantizer) != quantizer:
                raise GfjaxError(f"two different formats are named {name!r}; rename one")
        if not named:
            raise GfjaxError('name at least one, as in ["mxfp8", "gf16"]')
    return named
