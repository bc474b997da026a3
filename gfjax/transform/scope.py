"""Where the interpreter is in a program, and the resolver that says which precision holds there."""

import dataclasses
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from gfjax.errors import warn_of
from gfjax.policy import Rounders
from gfjax.policy.cost import Work
from gfjax.rounding.blocks import Axes
from gfjax.rounding.noise import scramble
from gfjax.rounding.rounder import map_rounders, needs_key
from gfjax.transform.model import ObservedProduct, Observer
from gfjax.transform.values import Address, Origin, Value

Tree = TypeVar("Tree")
# For a function with a custom derivative rule: the precision of each weight's matmuls by leaf
# number (-1 for those with no weight), and that of everything else.
CustomRounders = tuple[dict[int, Rounders], Rounders]


@dataclasses.dataclass(frozen=True)
class Scope:
    resolver: "Resolver"
    address: Address = ()
    loops: Mapping[Address, tuple[int, jax.Array]] = dataclasses.field(default_factory=dict)
    """Each enclosing scan's length and iteration."""
    salt: jax.Array | np.uint32 = dataclasses.field(default_factory=lambda: np.uint32(0))
    """Sets this iteration's noise, or this shard's, apart from the others'."""
    custom_call: Address | None = None  # the enclosing function with a custom derivative rule
    exact: bool = False  # nothing in here that is computed from constants alone is rounded

    def at(self, number: int) -> "Scope":
        """Lists every field, since `dataclasses.replace` is slow and each equation calls this."""
        address = (*self.address, number)
        return Scope(self.resolver, address, self.loops, self.salt, self.custom_call, self.exact)

    @property
    def keeps_constants(self) -> bool:
        """Whether the equation here leaves what it computes from constants in float32."""
        return self.exact or self.address in self.resolver.exact

    @property
    def iterations(self) -> int:
        """How often the enclosing scans run the equation here."""
        return math.prod(length for length, _ in self.loops.values())

    @property
    def innermost_loop(self) -> Address:
        return max(self.loops, key=len, default=())

    def salted(self, number: jax.Array) -> "Scope":
        salt = scramble(jnp.asarray(self.salt) + jnp.uint32(number) + jnp.uint32(0x9E3779B9))
        return dataclasses.replace(self, salt=salt)

    def own_noise(self, tree: Tree, use: int = 0) -> Tree:
        """These rounders, drawing noise that no other equation draws."""
        place = np.uint32(zlib.crc32(repr((self.address, use)).encode()))
        return map_rounders(lambda r: r.fold(place ^ self.salt) if r.stochastic else r, tree)


class Matmul(NamedTuple):
    work: Work
    origins: list[Origin]  # of its operands
    axes: tuple[Axes, Axes]  # of each, along which it is summed
    eqn: JaxprEqn

    @property
    def weight_sides(self) -> list[int]:
        return [i for i, role in enumerate((self.work.left, self.work.right)) if role == "weights"]

    @property
    def weight(self) -> Origin | None:
        """The one that names it."""
        return self.origins[self.weight_sides[-1]] if self.weight_sides else None


class Resolver:
    """Gives the interpreter each equation's precision (`for_*`), and hears what it meets (`on_*`).

    This one has a precision for some weights' matmuls, and one for everything else.
    """

    needs_values = True  # or only their types
    observer: Observer | None = None
    exact: Collection[Address] = ()  # equations that make angles, indices or booleans, or hold such

    def __init__(self, by_weight: Mapping[int, Rounders], rest: Rounders) -> None:
        self._by_weight, self._rest = dict(by_weight), rest
        self.elementwise = any(map(acts_inside, (*by_weight.values(), rest)))
        self.stochastic = needs_key((self._by_weight, rest))

    def for_product(self, scope: Scope, matmul: Matmul) -> Rounders:
        """The precision of the matmul at this place."""
        return self._by_weight.get(matmul.weight.leaf if matmul.weight else -1, self._rest)

    def for_operation(self, scope: Scope, cached: str = "") -> Rounders:
        """The precision of any other operation, or of the KV cache's role that is `cached` here."""
        return self._rest

    def for_custom_call(self, scope: Scope) -> CustomRounders | None:
        """All that the function here and its derivative rule need. None to inline the function."""
        return self._by_weight, self._rest

    def may_mask(self, scope: Scope) -> bool:
        """Whether the constant that is computed here may become a mask."""
        return True

    def on_equation(self, scope: Scope, eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        """An equation is about to run. What is returned takes the operands' place."""
        return operands

    def on_result(
        self, scope: Scope, eqn: JaxprEqn, origins: Sequence[Origin], result: Origin
    ) -> Origin:
        """An operation other than a matmul gives this. What is returned takes its place."""
        return result

    def on_product(self, scope: Scope, matmul: Matmul, found: ObservedProduct) -> jax.Array:
        """For the `observer`. What is returned takes the result's place."""
        return found.result

    def on_unreached(self, what: str) -> None:
        warn_of([f"the policy does not reach {what}: it runs unrounded"])


def acts_inside(rounders: Rounders) -> bool:
    """Whether a precision changes operations other than matmuls."""
    return rounders.arithmetic is not None or rounders.reductions is not None
