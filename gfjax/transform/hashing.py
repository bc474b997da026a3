"""The hash of a traced program: of what it computes, and not of its names, lines or addresses."""

import dataclasses
import enum
import functools
import hashlib
import re
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Var, jaxprs_in_params

from gfjax.display import full_repr
from gfjax.transform.jaxprs import JaxprLike, equations, opened

_LABELS = ("name", "debug_info", "name_and_src_info")  # of a function that an equation calls


def program_hash(jaxpr: JaxprLike) -> str:
    return _Walk().program(jaxpr)


def rounding_kernels(jaxpr: ClosedJaxpr) -> list[str]:
    """What gfjax's own primitives keep in tree structures, which `program_hash` passes over."""
    inner = (each for eqn in jaxpr.eqns for each in equations(eqn))
    ours = (eqn for eqn in inner if eqn.primitive.name.startswith("gfjax_"))
    return [re.sub(r"0x[0-9a-f]+", "", full_repr(eqn.params)) for eqn in ours]


def calls_python(jaxpr: ClosedJaxpr) -> bool:
    """Whether some of its values come from a callback, whose work no trace shows."""
    names = {inner.primitive.name for eqn in jaxpr.eqns for inner in equations(eqn)}
    return bool(names & {"pure_callback", "io_callback"})


def is_key(x: object) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


class _Walk:
    def __init__(self) -> None:
        self.program = functools.cache(self._hash)  # a jaxpr that recurs is hashed once

    def _hash(self, given: JaxprLike) -> str:
        jaxpr, constants = opened(given)
        numbers: dict[Var, int] = {}

        def atom(x: Var | Literal) -> object:
            kind = [str(getattr(x.aval, key, None)) for key in ("dtype", "shape", "weak_type")]
            if isinstance(x, Literal):
                return kind, _array(np.asarray(x.val, getattr(x.aval, "dtype", None)))
            return kind, numbers.setdefault(x, len(numbers))

        parts: list[object] = [self._value(constants)]
        parts += [list(map(atom, row)) for row in (jaxpr.constvars, jaxpr.invars)]
        for eqn in jaxpr.eqns:
            operands, results = list(map(atom, eqn.invars)), list(map(atom, eqn.outvars))
            labels = _LABELS if list(jaxprs_in_params(eqn.params)) else ()
            params = self._value({key: x for key, x in eqn.params.items() if key not in labels})
            parts.append((eqn.primitive.name, params, operands, results))
        parts.append(list(map(atom, jaxpr.outvars)))
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _value(self, x: object) -> object:
        if isinstance(x, Jaxpr | ClosedJaxpr):
            return self.program(x)
        if x is None or isinstance(x, str | bytes | int | float | np.dtype | enum.Enum):
            return repr(x)
        if isinstance(x, type):
            return x.__name__
        if isinstance(x, Mapping):
            return sorted(repr(self._value(item)) for item in x.items())
        if isinstance(x, set | frozenset):
            return sorted(repr(self._value(item)) for item in x)
        if isinstance(x, list | tuple):
            return list(map(self._value, x))
        if isinstance(x, jax.Array) and is_key(x):
            return str(x.dtype), _array(np.asarray(jax.random.key_data(x)))
        if hasattr(x, "__array__"):
            return _array(np.asarray(x))
        if isinstance(x, jax.tree_util.PyTreeDef):  # its text would name the user's classes
            return x.num_leaves
        if hasattr(x, "hashed_as"):  # a value of ours whose fields have changed since ids had them
            return self._value(x.hashed_as)
        if dataclasses.is_dataclass(x):
            return [self._value(getattr(x, f.name)) for f in dataclasses.fields(x) if f.compare]
        if callable(x) or hasattr(x, "call_wrapped"):  # a derivative rule shows in the gradient
            return "a function"
        return re.sub(r"0x[0-9a-f]+", "", full_repr(x))


def _array(x: np.ndarray) -> object:
    return str(x.dtype), x.shape, hashlib.sha256(x.tobytes()).hexdigest()
