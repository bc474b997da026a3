"""Follows weights through a program: the origin of each result, and each matmul's roles."""

import math
from collections.abc import Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from gfjax.transform.constants import inside_jit
from gfjax.transform.jaxprs import dtype_of, is_real, opened, shape_of
from gfjax.transform.primitives import PASS, RESHAPE, is_learnable_rounding
from gfjax.transform.scope import Scope
from gfjax.transform.values import Address, Kind, Origin, origin_of_constant

_LOOKUPS = ("gather", "dynamic_slice")
_FILLS = ("select_n", "concatenate", "dynamic_update_slice", "scatter")
_ROUNDINGS = ("gfjax_round", "gfjax_round_cotangent")
_MOVES = (RESHAPE | PASS) - {"max", "min"}
_KEEP_WHOLE = (PASS - {"max", "min"}) | {"transpose", "squeeze", "reshape"}
_ROLES = {Kind.COTANGENT: "gradients", Kind.TANGENT: "tangent"}


def follow(scope: Scope, eqn: JaxprEqn, origins: Sequence[Origin]) -> Origin:
    """The origin of the results of an equation that is no matmul and no control flow."""
    name = eqn.primitive.name
    if name == "jit" and len(eqn.outvars) == 1:
        return _through_jit(scope, eqn, origins)
    if name in _ROUNDINGS or is_learnable_rounding(eqn):  # the other operands are a format
        rounded = origins[eqn.params.get("num_consts", 0)]
        return rounded._replace(is_whole=False, is_mask=False, factors="")
    result = _join(scope, eqn, origins)
    if name == "mul":
        result = result._replace(factors=_factors(eqn, origins))
    return scope.resolver.on_result(scope, eqn, origins, result)


def _through_jit(scope: Scope, eqn: JaxprEqn, origins: Sequence[Origin]) -> Origin:
    scope, (inner, constants) = inside_jit(scope, eqn), opened(eqn.params["jaxpr"])
    given = [*map(origin_of_constant, constants), *origins]
    known = dict(zip([*inner.constvars, *inner.invars], given, strict=True))

    def read(atom: Var | Literal) -> Origin:
        return origin_of_constant(atom.val) if isinstance(atom, Literal) else known[atom]

    for number, each in enumerate(inner.eqns):
        origin = follow(scope.at(number), each, list(map(read, each.invars)))
        known.update(dict.fromkeys(each.outvars, origin))
    return read(inner.outvars[0])


def _size(atom: Var | Literal) -> int:
    return math.prod(shape_of(atom))


def _is_matrix(shape: Sequence[int]) -> bool:
    return sum(n > 1 for n in shape) > 1


def _selectors(name: str, count: int) -> Sequence[int]:
    """The operands that only say which elements to take, or where to put them."""
    if name in _LOOKUPS or name == "dynamic_update_slice":
        return range(1 if name in _LOOKUPS else 2, count)
    return [0] if name == "select_n" else [1] if name.startswith("scatter") else []


def _join(scope: Scope, eqn: JaxprEqn, origins: Sequence[Origin]) -> Origin:
    if not origins or not eqn.outvars:
        return Origin(Kind.CONSTANT)
    name, kind = eqn.primitive.name, max(origin.kind for origin in origins)
    if kind > Kind.ACTIVATION:
        return Origin(kind)
    selectors = _selectors(name, len(origins))
    values = [i for i in range(len(origins)) if i not in selectors]
    weights = [i for i, origin in enumerate(origins) if origin.kind.from_weights]
    if weights:
        main = max(
            [i for i in weights if i in values] or weights, key=lambda i: _size(eqn.invars[i])
        )
        others = (i for i in range(len(origins)) if i != main)
        kind = max([origins[main].kind, *(_effect(eqn, origins, main, i) for i in others)])
    elif kind == Kind.POSITION and name == "gather" and is_real(eqn.invars[0].aval):
        kind = Kind.ACTIVATION  # from an embedding table that the function closes over
    is_spread = all(origins[i].is_spread or not shape_of(eqn.invars[i]) for i in weights or values)
    if name in ("broadcast_in_dim", "tile"):
        is_spread |= _size(eqn.outvars[0]) > _size(eqn.invars[0])
    loops: tuple[Address, ...] = ()
    if kind == Kind.CONSTANT or kind.from_weights:
        loops = tuple(sorted({loop for origin in origins for loop in origin.loops}))
    if kind.from_weights:
        # Data that picks, masks or scales a weight does not become a part of it.
        parts = [i for i in weights if i == main or not _steers(eqn, origins, main, i)]
        lookups = frozenset().union(*(origins[i].lookups for i in parts))
        if all(origins[i].kind == Kind.WEIGHT for i in parts) and kind > Kind.WEIGHT:
            lookups |= {scope.address}
        moved = _moved(eqn, origins, main)
        return moved._replace(kind=kind, loops=loops, is_spread=is_spread, lookups=lookups)
    inputs = [i for i in values if not origins[i].kind.from_weights]
    is_raw = inputs and all(origins[i].leaf != -1 for i in inputs if origins[i].kind > Kind.WEIGHT)
    leaf = origins[max(inputs, key=lambda i: _size(eqn.invars[i]))].leaf if is_raw else -1
    is_mask = name in _MOVES and (origins[0].is_mask or dtype_of(eqn.invars[0].aval) == np.bool_)
    lookups = frozenset().union(*(origin.lookups for origin in origins))
    return Origin(kind, leaf, loops=loops, is_spread=is_spread, is_mask=is_mask, lookups=lookups)


def _steers(eqn: JaxprEqn, origins: Sequence[Origin], main: int, other: int) -> bool:
    """Whether an operand only picks among the elements of `main`, or scales it as a matrix."""
    name = eqn.primitive.name
    if other in _selectors(name, len(origins)):
        return True
    is_matrix = _is_matrix(shape_of(eqn.invars[main])) and not origins[main].is_spread
    is_smaller = _size(eqn.invars[other]) < _size(eqn.invars[main]) or origins[other].is_spread
    return name in ("mul", "div") and is_matrix and is_smaller


def _effect(eqn: JaxprEqn, origins: Sequence[Origin], main: int, other: int) -> Kind:
    """The kind that one operand leaves to a result whose `main` operand comes from weights."""
    name, origin = eqn.primitive.name, origins[other]
    size, own_size = _size(eqn.invars[other]), _size(eqn.invars[main])
    selects = other in _selectors(name, len(origins))
    if selects and name in _LOOKUPS:
        if origin.kind == Kind.CONSTANT and name == "dynamic_slice":  # as by a loop's counter
            return Kind.WEIGHT
        return Kind.MASKED if _is_matrix(eqn.params["slice_sizes"]) else Kind.LOOKED_UP
    steers = _steers(eqn, origins, main, other)
    if origin.kind.from_weights and not (steers and origin.kind == Kind.LOOKED_UP):
        return origin.kind
    is_matrix = _is_matrix(shape_of(eqn.invars[main])) and not origins[main].is_spread
    covers = own_size >= _size(eqn.outvars[0]) and not origins[main].is_spread
    if origin.kind == Kind.CONSTANT:  # a large one may be data that the function closes over
        return Kind.WEIGHT if size <= own_size or origin.is_spread else Kind.LOOKED_UP
    if selects or (name == "mul" and origin.is_mask):
        return (Kind.WEIGHT if is_matrix else Kind.MASKED) if covers else Kind.LOOKED_UP
    may_mask = origin.kind == Kind.POSITION or (name == "mul" and origin.leaf != -1)
    if covers and (may_mask or steers):
        return Kind.MASKED if is_matrix else Kind.LOOKED_UP
    is_filled_in = name in _FILLS and origin.leaf != -1 and size <= own_size
    may_look_up = origin.kind < Kind.ACTIVATION or (is_matrix and (may_mask or is_filled_in))
    return Kind.LOOKED_UP if may_look_up else Kind.ACTIVATION


def _moved(eqn: JaxprEqn, origins: Sequence[Origin], main: int) -> Origin:
    """A weight's origin after an operation, with where its axes have gone."""
    name, params, origin = eqn.primitive.name, eqn.params, origins[main]
    before, after = shape_of(eqn.invars[main]), shape_of(eqn.outvars[0])
    axes = list(origin.axes) if len(origin.axes) == len(before) else [None] * len(before)
    origin = origin._replace(is_whole=origin.is_whole and name in _KEEP_WHOLE, factors="")
    cut = [i for i, n in enumerate(before) if len(after) == len(before) and after[i] != n]
    if len(cut) == 1 and after[cut[0]] == 1 and len(before) > 1:  # one layer of a stack?
        layer = origin._replace(stack_axis=axes[cut[0]], is_whole=origins[main].is_whole)
        if name == "slice" and cut == [0] and origin.row is None:
            origin = layer._replace(row=int(params["start_indices"][0]))
        elif name == "dynamic_slice" and origins[1 + cut[0]].loops:
            origin = layer
    if name == "transpose":
        axes = [axes[i] for i in params["permutation"]]
    elif name == "squeeze":
        axes = [axis for i, axis in enumerate(axes) if i not in params["dimensions"]]
    elif name == "rev":
        axes = [
            ~a if i in params["dimensions"] and a is not None else a for i, a in enumerate(axes)
        ]
    elif name == "broadcast_in_dim":
        placed = dict(zip(params["broadcast_dimensions"], axes, strict=True))
        axes = [placed.get(i) for i in range(len(after))]
    elif name == "reshape" and after != before:  # row-major order keeps the first axis first
        axes = [*axes[:1], *[None] * len(after)][: len(after)]
        origin = origin._replace(is_whole=False)
    elif len(after) != len(before) or name in ("gather", "sort"):
        axes = [None] * len(after)
    return origin._replace(axes=tuple(axes))


def _factors(eqn: JaxprEqn, origins: Sequence[Origin]) -> str:
    """Of data by a weight, or of every element of one operand by every one of the other's."""
    if max(origin.kind for origin in origins) <= Kind.WEIGHT:
        return ""
    for origin, atom in zip(origins, eqn.invars, strict=True):
        if origin.kind in (Kind.WEIGHT, Kind.MASKED) and _size(atom) > 1:
            return "a matrix of weights" if _is_matrix(shape_of(atom)) else "a vector of weights"
    is_outer = all(_size(atom) < _size(eqn.outvars[0]) for atom in eqn.invars)
    return "activations" if is_outer and min(o.kind for o in origins) > Kind.POSITION else ""


def roles_of(left: Origin, right: Origin) -> tuple[str, str]:
    """Those of a matmul's operands. The one that is the more plainly a weight is the weight."""

    def is_weight(own: Origin, other: Origin) -> bool:
        if own.kind in (Kind.MASKED, Kind.LOOKED_UP):
            if own.lookups & other.lookups:  # it has fed the other operand, so it is data
                return False
            if own.kind == other.kind == Kind.LOOKED_UP:
                return own is right
            return not other.kind.from_weights or own.kind <= other.kind
        return own.kind == Kind.WEIGHT

    def role(own: Origin, other: Origin) -> str:
        return "weights" if is_weight(own, other) else _ROLES.get(own.kind, "activations")

    return role(left, right), role(right, left)


def origin_of_product(origins: Sequence[Origin], roles: Sequence[str], larger: int) -> Origin:
    """A product of weights is a weight, named after the `larger` of them."""
    kind = max(origin.kind for origin in origins)
    data = [origin for origin, role in zip(origins, roles, strict=True) if role != "weights"]
    if all(origin.kind in (Kind.WEIGHT, Kind.MASKED) for origin in origins):
        loops = tuple(sorted({loop for origin in origins for loop in origin.loops}))
        lookups = origins[0].lookups | origins[1].lookups
        return origins[larger]._replace(
            kind=kind, loops=loops, axes=(), is_whole=False, lookups=lookups
        )
    lookups = frozenset().union(*(origin.lookups for origin in data))
    return Origin(max(kind, Kind.ACTIVATION), lookups=lookups)
