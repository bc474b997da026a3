"""The few facts about jaxprs and types that differ between versions of JAX, or that need care."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from gfjax.rounding.quantize import as_floats

JaxprLike = Jaxpr | ClosedJaxpr
T = TypeVar("T")
_HALVES = frozenset({np.dtype(jnp.float16), np.dtype(jnp.bfloat16)})


def shape_of(atom: Var | Literal) -> tuple[int, ...]:
    """A token has no shape, and counts as a scalar."""
    return getattr(atom.aval, "shape", ())


def dtype_of(x: Any) -> np.dtype:
    """Of an array, a number or an abstract value. A token has none, and counts as boolean."""
    if hasattr(x, "dtype"):
        return x.dtype
    return np.result_type(x) if np.isscalar(x) else np.dtype(bool)


def is_real(x: object) -> bool:
    return bool(jnp.issubdtype(dtype_of(x), jnp.floating))


def is_inexact(x: object) -> bool:
    return bool(jnp.issubdtype(dtype_of(x), jnp.inexact))


def is_complex(x: object) -> bool:
    return bool(jnp.issubdtype(dtype_of(x), jnp.complexfloating))


def by_parts(function: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """A function of real arrays, applied to each part if they are complex. Indices stay whole."""
    operands = tuple(map(jnp.asarray, operands))
    if not is_complex(operands[0]):
        return function(*operands)
    real = function(*(x.real if is_complex(x) else x for x in operands))
    return jax.lax.complex(real, function(*(x.imag if is_complex(x) else x for x in operands)))


def opened(jaxpr: JaxprLike) -> tuple[Jaxpr, list[jax.Array]]:
    """A jaxpr, closed or not, and its constants."""
    return (jaxpr.jaxpr, list(jaxpr.consts)) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, [])


def equations(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """This equation, and all that are nested in it."""
    yield eqn
    for jaxpr in jaxprs_in_params(eqn.params):
        for inner in jaxpr.eqns:
            yield from equations(inner)


@functools.cache
def _debug_info() -> Any:
    info = jax.make_jaxpr(lambda: None)().jaxpr.debug_info
    return info._replace(arg_names=None, result_paths=None)


def as_function(eqn: JaxprEqn) -> Callable[..., list[jax.Array]]:
    """The equation as it was written, with whatever derivative rule it has."""
    inputs = [Var(atom.aval) for atom in eqn.invars]
    outputs = [Var(var.aval) for var in eqn.outvars]
    alone = eqn.replace(invars=[*inputs], outvars=outputs)
    jaxpr = Jaxpr([], inputs, outputs, [alone], eqn.effects, _debug_info())
    return lambda *arrays: jax.core.eval_jaxpr(jaxpr, [], *arrays)


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    constants, carried, _ = eqn.params["ft_in"].unpack()
    return len(constants), len(carried)


def is_half(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype in _HALVES


def widen(x: Any) -> Any:
    """Float16 and bfloat16 become float32. Otherwise "GF16" would measure BF16."""
    if not is_half(dtype_of(x)):
        return x
    return as_floats(x) if isinstance(x, jax.Array) else np.asarray(x).astype(np.float32)


def narrow(x: jax.Array, aval: object) -> jax.Array:
    """Back to the type that an operation was traced with."""
    return jnp.asarray(x).astype(dtype_of(aval)) if is_half(dtype_of(aval)) else x


def widen_dtype(dtype: T) -> T | np.dtype:
    return np.dtype(np.float32) if is_half(dtype) else dtype
