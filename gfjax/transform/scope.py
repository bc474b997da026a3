"""Where the transform is in a program, and the guide that says which precision holds there."""

import dataclasses
import warnings
import zlib
from collections.abc import Mapping
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from gfjax.policy import Rounders
from gfjax.policy.cost import Work
from gfjax.rounding.noise import scramble
from gfjax.rounding.rounder import map_rounders, needs_key
from gfjax.transform.values import Address, Origin

Tree = TypeVar("Tree")
# Inside a function with a derivative rule of its own: the precision of each weight's matmuls by
# leaf number (-1 for those with no weight), and that of everything else.
Sealed = tuple[dict[int, Rounders], Rounders]


@dataclasses.dataclass(frozen=True)
class Scope:
    guide: "Guide"
    address: Address = ()
    loops: Mapping[Address, tuple[int, Any]] = dataclasses.field(default_factory=dict)
    """Each enclosing scan's length and iteration."""
    salt: Any = dataclasses.field(default_factory=lambda: np.uint32(0))
    """Sets this iteration's noise, or this shard's, apart from the others'."""
    sealed: Address | None = None  # the enclosing function with a rule of its own

    def at(self, number: int) -> "Scope":
        return dataclasses.replace(self, address=(*self.address, number))

    def salted(self, number: Any) -> "Scope":
        salt = scramble(jnp.asarray(self.salt) + jnp.uint32(number) + jnp.uint32(0x9E3779B9))
        return dataclasses.replace(self, salt=salt)

    def in_scan(self, length: int, iteration: Any) -> "Scope":
        loops = {**self.loops, self.address: (length, iteration)}
        return dataclasses.replace(self.salted(iteration), loops=loops)

    def on_shard(self, axes: tuple[Any, ...]) -> "Scope":
        return self.salted(lax.axis_index(axes)) if axes and self.guide.stochastic else self

    def own_noise(self, tree: Tree, use: int = 0) -> Tree:
        """These rounders, drawing noise that no other equation draws."""
        place = np.uint32(zlib.crc32(repr((self.address, use)).encode()))
        return map_rounders(lambda r: r.fold(place ^ self.salt) if r.stochastic else r, tree)


class Guide:
    """The plainest guide: a precision for some weights' matmuls, and one for everything else."""

    def __init__(self, by_weight: Mapping[int, Rounders], rest: Rounders) -> None:
        self._sealed = dict(by_weight), rest
        self.elementwise = any(map(acts_inside, (*by_weight.values(), rest)))
        self.stochastic = needs_key(self._sealed)

    def product(self, scope: Scope, weight: Origin | None, work: Work) -> Rounders:
        """The precision of the matmul at this place."""
        by_weight, rest = self._sealed
        return by_weight.get(weight.leaf if weight else -1, rest)

    def current(self, scope: Scope) -> Rounders:
        """The precision of any other operation."""
        return self._sealed[1]

    def seal(self, scope: Scope) -> Sealed | None:
        """All that the function here and its derivative rule need. None to see through it."""
        return self._sealed

    def visit(self, eqn: JaxprEqn) -> None:
        """An equation is about to run."""

    def used(self, scope: Scope, weight: Origin) -> None:
        """A weight meets data, in something other than a matmul."""

    def widened(self) -> None:
        """A float16 or bfloat16 value has become float32."""

    def unreached(self, what: str) -> None:
        warnings.warn(f"the policy does not reach {what}: it runs unrounded", stacklevel=2)


def acts_inside(rounders: Rounders) -> bool:
    """Whether a precision changes operations other than matmuls."""
    return rounders.arithmetic is not None or rounders.accumulator is not None
