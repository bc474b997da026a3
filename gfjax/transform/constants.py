"""Tells from its use whether an operation on constants and integer inputs is to be rounded.

Most are the program's own arithmetic. Those that make positions' angles, or decide an index or a
boolean mask, are not: a chip would look their results up.
"""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import jax
from jax.extend.core import JaxprEqn

from gfjax.transform.jaxprs import dtype_of, is_complex, opened, shape_of
from gfjax.transform.primitives import computes, gives_floats
from gfjax.transform.scope import Scope
from gfjax.transform.values import Address, Kind, Origin

_JAX = Path(jax.__file__).parent
_COUNTING = ("_var", "nanvar")  # they work out their divisor in floats
_JOINS = ("add", "sub", "select_n", "max", "min")  # the ways in which a mask is applied


def inside_jit(scope: Scope, eqn: JaxprEqn) -> Scope:
    """JAX's own functions keep the floats with which they draw random numbers, or count."""
    source = opened(eqn.params["jaxpr"])[0].debug_info.func_filename or ""
    keys = (jax.dtypes.issubdtype(dtype_of(a.aval), jax.dtypes.prng_key) for a in eqn.invars)
    is_exact = (eqn.params["name"] in _COUNTING or any(keys)) and _JAX in Path(source).parents
    return dataclasses.replace(scope, exact=True) if is_exact else scope


class Constants:
    """Hears a dry run, and sorts its operations on constants by where their results go."""

    def __init__(self) -> None:
        self.angles: set[Address] = set()  # with their sines and cosines
        self.masks: set[Address] = set()  # whose results may hold masked entries
        self.addends: set[int] = set()  # the arguments that may be masks
        self._used: set[Address] = set()
        self._deciding: set[Address] = set()
        self._outer_products: set[Address] = set()
        self._waves: dict[object, dict[str, frozenset[Address]]] = collections.defaultdict(dict)

    @property
    def exact(self) -> set[Address]:
        """The operations that stay float32."""
        return self.angles | (self._deciding - self._used)

    def use(self, origins: Iterable[Origin]) -> None:
        """These values meet data, or are results."""
        self._used.update(*(origin.steps for origin in origins))

    def follow(
        self, address: Address, eqn: JaxprEqn, origins: Sequence[Origin], result: Origin
    ) -> Origin:
        """The result's origin, with the operations on constants that have led to it."""
        name = eqn.primitive.name
        steps = frozenset().union(*(origin.steps for origin in origins))
        if name in _JOINS:
            self._note_addends(eqn, origins)
        if not gives_floats(eqn):
            self._deciding |= steps
            return result
        if result.kind > Kind.POSITION:
            self._used |= steps
            return result
        if computes(eqn):
            steps |= {address}
            self._note_angles(address, eqn, origins, steps)
        return result._replace(steps=steps)

    def _note_addends(self, eqn: JaxprEqn, origins: Sequence[Origin]) -> None:
        for origin, atom in zip(origins, eqn.invars, strict=True):
            if math.prod(shape_of(atom)) > 1 and not is_complex(atom.aval):
                self.masks |= origin.steps
                if origin.kind in (Kind.WEIGHT, Kind.ACTIVATION) and origin.leaf >= 0:
                    self.addends.add(origin.leaf)

    def _note_angles(
        self, address: Address, eqn: JaxprEqn, origins: Sequence[Origin], steps: frozenset[Address]
    ) -> None:
        """Angles are positions times rates, or whatever has both its sine and its cosine taken."""
        name, shapes = eqn.primitive.name, [shape_of(atom) for atom in eqn.invars]
        arrays = [o for o, shape in zip(origins, shapes, strict=True) if math.prod(shape) > 1]
        if name in ("mul", "div", "dot_general"):
            if len(arrays) == 2 and (shapes[0] != shapes[1] or name == "dot_general"):
                self._outer_products.add(address)
            elif len(arrays) == 1 and frozenset() < arrays[0].steps <= self.angles:
                self.angles |= steps  # a table with a gain, as YaRN's has
        elif name in ("sin", "cos") or (name == "exp" and is_complex(eqn.invars[0].aval)):
            taken = self._waves[address[:-1], id(eqn.invars[0])]
            taken[name] = steps
            if len(taken) > 1 or steps & self._outer_products or origins[0].kind == Kind.POSITION:
                self.angles.update(*taken.values())
