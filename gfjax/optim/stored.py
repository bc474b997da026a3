"""Parameters and optimizer state that are stored in a format, for any Optax optimizer."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from gfjax.errors import GfjaxError, check_choice, check_count, warn_of
from gfjax.optim.storage import Storage, StorageByLeaf, StorageRounders
from gfjax.optim.weights import rounded_weights
from gfjax.policy import Plan, PolicyLike, as_policy
from gfjax.policy.evidence import requests
from gfjax.policy.paths import key_names, leaf_paths
from gfjax.policy.precision import STORED
from gfjax.rounding.bits import multiply_add, to_bits, to_float
from gfjax.rounding.quantize import as_floats
from gfjax.rounding.rounder import Rounder, needs_key, with_key
from gfjax.transform.jaxprs import is_real

T = TypeVar("T")
_SETTINGS = ("ns_coeffs", "weights_memory")  # vectors that may have any length
_SCALING_ERROR = 2.0**-20  # relative: what float32 makes of a code times its scale, divided again


class StoredState(NamedTuple):
    """The state of `simulate`. The shares are those of the last step.

    Attributes:
        count: The number of steps so far.
        inner: The wrapped optimizer's state, rounded by the `optimizer` role.
        remainders: By parameter, what Kahan summation has yet to add.
        underflow: By field of the inner state, such as Adam's `nu`, the share rounded to zero.
        stalled: The share of parameters that had an update and kept their code. A scale may
            have moved beneath them.

    >>> tx = gf.optim.simulate(optax.adam(1.0), gf.Precision(storage="bf16"))
    >>> state = tx.init(jnp.ones(1))
    >>> int(state.count), sorted(state.underflow)
    (0, ['mu', 'nu'])
    """

    count: jax.Array  # type: ignore[assignment]
    inner: optax.OptState
    remainders: dict[str, jax.Array]
    underflow: dict[str, jax.Array]
    stalled: jax.Array


def simulate(
    tx: optax.GradientTransformation,
    policy: PolicyLike | Plan,
    key: jax.Array | None = None,
    steps: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optimizer so that it applies a policy's `params` and `optimizer` roles.

    The optimizer computes in float32. Its new state is then rounded, and each update is replaced
    by the one that takes the parameter to round(parameter + update), rounded once.

    Args:
        tx: Any Optax optimizer.
        policy: Rules match a parameter's path. A `gf.plan` knows each parameter's depth.
        key: For stochastic rounding. Each step draws its own noise from it.
        steps: The length of the run, for rules with a `time`.

    >>> tx, w = gf.optim.simulate(optax.sgd(1.0), gf.Precision(storage="bf16")), jnp.ones(1)
    >>> updates, state = tx.update(jnp.array([-0.001]), tx.init(w), w)
    >>> optax.apply_updates(w, updates).tolist(), float(state.stalled)
    ([1.0], 1.0)
    """
    timed = any(rule.time != (0, 1) for rule in as_policy(policy).about(STORED).rules)  # type: ignore[arg-type]
    _warn_unless_set(policy, STORED)
    if steps is not None:
        check_count("steps", steps)
    elif timed:
        raise GfjaxError(
            "a rule for stored values has a `time`; pass steps=, the length of the run"
        )

    def transform(params: optax.Params) -> optax.GradientTransformationExtraArgs:
        if params is None:
            raise GfjaxError(
                "stored formats need the parameters: call tx.update(grads, state, params)"
            )
        storage = Storage.of(policy, params)

        def stores_at(count: jax.Array) -> StorageByLeaf:
            time = jnp.minimum(count.astype(jnp.float32) / steps, 1) if timed and steps else 0.0
            stores = storage.at(time)
            if key is None or not needs_key(stores):
                return with_key(stores, None)
            return with_key(stores, jax.random.fold_in(key, count))

        return stored(tx, stores_at, storage.compensated)

    def init(params: optax.Params) -> StoredState:
        state = transform(params).init(params)
        Storage.of(policy, params).check_fields(state.underflow)
        asked = {name for rule in as_policy(policy).rules for name in requests(rule.precision)}  # type: ignore[arg-type]
        if "optimizer" in asked and not state.underflow:
            warn_of(["`optimizer` rounds nothing here: this optimizer keeps no state"])
        return state

    def update(
        updates: optax.Updates, state: StoredState, params: optax.Params = None, **extra: object
    ) -> tuple[optax.Updates, StoredState]:
        return transform(params).update(updates, state, params, **extra)

    return optax.GradientTransformationExtraArgs(init, update)


def round_params(
    params: T,
    policy: PolicyLike | Plan,
    *,
    time: float | jax.Array = 0.0,
    key: jax.Array | None = None,
    role: str = "params",
) -> T:
    """The parameters as the policy's `params` role stores them: the initial weights of a run.

    Args:
        params: Any pytree of arrays. Those that are not floating-point stay as they are.
        policy: Rules match a parameter's path. A `gf.plan` knows each parameter's depth.
        time: step / steps. It may be traced.
        key: For stochastic rounding.
        role: With `weights`, and a `gf.plan`, the parameters as the forward matmuls see them.
            Scale blocks then run along each matmul's summed axis, and not along the last.

    >>> gf.optim.round_params({"w": jnp.array([0.1])}, gf.Precision(params="e4m3"))["w"].tolist()
    [0.1015625]
    """
    check_choice("role", role, ("params", "weights"))
    _warn_unless_set(policy, [role])
    if role == "weights":
        return rounded_weights(params, policy, time, key)
    return rounded_params(params, with_key(Storage.of(policy, params).at(time), key))


def _warn_unless_set(policy: PolicyLike | Plan, roles: Sequence[str]) -> None:
    rules = as_policy(policy).rules  # type: ignore[arg-type]
    asked = {role for rule in rules for each in requests(rule.precision).values() for role in each}
    if asked and not asked & set(roles):
        message = f"the policy rounds nothing here: it sets no `{'` or `'.join(roles)}` role"
        warn_of([f"{message}. Name it, as in gf.Precision({roles[0]}=...)"])


def _by_path(params: optax.Params) -> list[tuple[str, jax.Array]]:
    return list(zip(leaf_paths(params), jax.tree.leaves(params), strict=True))


def rounded_params(params: T, stores: StorageByLeaf) -> T:
    def store(path: str, x: jax.Array) -> jax.Array:
        if path not in stores:
            return x
        given = as_floats(x, None if stores[path].rows else stores[path].params)
        return _each_layer(lambda store, x: store.params.fold(1).apply(x), stores[path], given)

    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(structure, map(store, leaf_paths(params), leaves))


def stored(
    tx: optax.GradientTransformation,
    stores_at: Callable[[jax.Array], StorageByLeaf],
    compensated: Collection[str],
) -> optax.GradientTransformationExtraArgs:
    """`simulate`, with the formats as data: `stores_at` gives them, seeded, for a step."""
    inner = optax.with_extra_args_support(tx)

    def init(params: optax.Params) -> StoredState:
        count, leaves = jnp.int32(0), dict(_by_path(params))
        stores = stores_at(count)
        for path in stores:
            if leaves[path].dtype.itemsize < 4:
                raise GfjaxError(
                    f"parameter {path!r} is {leaves[path].dtype}, which would round on top of the "
                    "policy; convert the parameters with gf.optim.round_params"
                )
        state, underflow = _round_state(inner.init(params), params, stores, inner)
        remainders = {path: jnp.zeros_like(leaves[path]) for path in sorted(compensated)}
        return StoredState(count, state, remainders, underflow, jnp.float32(0))

    def update(
        grads: optax.Updates, state: StoredState, params: optax.Params, **extra: object
    ) -> tuple[optax.Updates, StoredState]:
        updates, new = inner.update(grads, state.inner, params, **extra)
        stores = stores_at(state.count)
        new, underflow = _round_state(new, params, stores, inner)
        steps, structure = jax.tree.flatten(updates)
        remainders, stalled = dict(state.remainders), []
        for i, (path, old) in enumerate(_by_path(params)):
            if path not in stores:
                continue
            moved, remainder = _each_layer(_move, stores[path], old, steps[i], remainders.get(path))
            stayed = _each_layer(_keeps_code, stores[path], old, moved)
            stalled.append(((steps[i] != 0) & stayed, stores[path]))
            steps[i] = moved - old
            if remainder is not None:
                remainders[path] = remainder
        after = StoredState(state.count + 1, new, remainders, underflow, _share(stalled))
        return jax.tree.unflatten(structure, steps), after

    return optax.GradientTransformationExtraArgs(init, update)


def _each_layer(
    function: Callable[..., T], store: StorageRounders, x: jax.Array, *rest: jax.Array | None
) -> T:
    """`function(store, x, *rest)`, for each layer where a leaf stacks layers."""
    if not store.rows:
        return function(store, x, *rest)
    if not _has_rows(x, store):
        raise GfjaxError(
            f"an array of shape {x.shape} belongs to {store.rows[0]} scanned layers, which "
            "do not lie along one of its axes; pass the policy in place of the plan"
        )
    axes = [store.axis] * (1 + len(rest))
    return jax.vmap(function, (0, *axes), store.axis)(store, x, *rest)


def _has_rows(x: jax.Array, store: StorageRounders) -> bool:
    return x.shape[store.axis : store.axis + 1] == store.rows


def _move(
    store: StorageRounders, old: jax.Array, step: jax.Array, remainder: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """round(old + step), and Kahan's remainder: the part of the step that the rounding lost."""
    step = step.astype(old.dtype) if remainder is None else step.astype(old.dtype) + remainder
    new = _add(store.params, old, step)
    if remainder is None:
        return new, None
    return new, jnp.where(store.kahan, store.params.fold(0).apply(step - (new - old)), 0)


def _keeps_code(store: StorageRounders, old: jax.Array, new: jax.Array) -> jax.Array:
    """A scale follows its block's largest weight, and moves values whose codes stay."""

    def compare(rounder: Rounder) -> jax.Array:
        if not rounder.scaled:
            return old == new
        before, after = (
            to_float(rounder.scale_down(to_bits(x.astype(jnp.float32)), None)) for x in (old, new)
        )
        return (old == new) | (jnp.abs(after - before) <= _SCALING_ERROR * jnp.abs(before))

    return store.params.switch(compare) if store.params.scaled else old == new


def _add(rounder: Rounder, x: jax.Array, y: jax.Array) -> jax.Array:
    """x + y, rounded once. A float32 sum would round first, and could move a tie."""
    if x.dtype == jnp.float64:
        return rounder.apply(x + y)
    return rounder.apply_to_bits(*multiply_add(to_bits(x), to_bits(jnp.float32(1)), to_bits(y)))


def _owners(
    state: object, params: optax.Params, tx: optax.GradientTransformation
) -> list[tuple[str, int | None]]:
    """For each leaf of the state: its field, and the number of the parameter that it belongs to.

    That is the parameter whose path ends its own, apart from any indices of a list.
    """
    if jax.tree_util.all_leaves([params]):  # a lone array has no path to be found by
        params = {"parameter": params}
        state = jax.eval_shape(tx.init, params)
    numbers = {tuple(key_names(k)): i for i, (k, _) in enumerate(jax.tree.leaves_with_path(params))}

    def owner(words: list[str]) -> tuple[str, int | None]:
        indexed = len(list(itertools.takewhile(str.isdecimal, reversed(words))))
        ends = range(len(words), len(words) - indexed - 1, -1)
        spans = ((cut, tuple(words[cut:end])) for cut in range(len(words) + 1) for end in ends)
        cut, path = next((span for span in spans if span[1] in numbers), (len(words), None))
        field = next((word for word in reversed(words[:cut]) if not word.isdecimal()), "state")
        return field, numbers.get(path)  # type: ignore[arg-type]

    return [owner(key_names(keys)) for keys, _ in jax.tree.leaves_with_path(state)]


def _round_state(
    state: T, params: optax.Params, stores: StorageByLeaf, tx: optax.GradientTransformation
) -> tuple[T, dict[str, jax.Array]]:
    """The optimizer's state rounded, and the share of each of its fields that underflowed.

    What belongs to no parameter, such as a learning rate or Muon's coefficients, stays float32.
    """
    if not stores:
        return state, {}
    named, lost = _by_path(params), dict[str, list[tuple[jax.Array, StorageRounders]]]()
    size = sum(jnp.size(x) for _, x in named)

    def store(number: int, x: jax.Array, field: str, owner: int | None) -> jax.Array:
        if not is_real(x):
            return x
        if owner is None:
            if jnp.shape(x) == (size,) and field not in _SETTINGS:
                raise GfjaxError(
                    f"the optimizer's state {field!r} belongs to no one parameter, so no rule can "
                    "name it; put optax.flatten and the like outside gf.optim.simulate"
                )
            return x
        path, parameter = named[owner]
        if path not in stores or (not jnp.ndim(x) and jnp.ndim(parameter)):
            return x
        own = stores[path]
        if own.rows and not _has_rows(x, own):
            own = jax.tree.map(lambda rows: rows[0], own)
        rounded = _each_layer(lambda s, x: s.state(field).fold(number).apply(x), own, as_floats(x))
        lost.setdefault(field, []).append(((x != 0) & (rounded == 0), own))
        return rounded.astype(x.dtype)

    leaves, structure = jax.tree.flatten(state)
    owned = zip(leaves, _owners(state, params, tx), strict=True)
    rounded = [store(number, x, *owner) for number, (x, owner) in enumerate(owned)]
    underflow = {field: _share(masks) for field, masks in lost.items()}
    return jax.tree.unflatten(structure, rounded), underflow


def _share(masks: list[tuple[jax.Array, StorageRounders]]) -> jax.Array:
    """The share of True among the elements of the layers that are `counted`."""
    found = total = jnp.float32(0)
    for mask, store in masks:
        axes = [axis for axis in range(mask.ndim) if not store.rows or axis != store.axis]
        counted = jnp.asarray(store.counted, jnp.float32)
        found += (counted * mask.sum(axes, dtype=jnp.int32).astype(jnp.float32)).sum()
        total += counted.sum() * float(math.prod(mask.shape[axis] for axis in axes))
    return found / jnp.maximum(total, 1)
