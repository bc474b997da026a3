"""A ragged dot as a loop over its groups, which are the experts of a mixture.

Each expert's rows are moved to the front of an array and followed by zeros. So its scales, blocks
and chunks are those that its own matmul would have, in both passes.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gfjax.errors import GfjaxError
from gfjax.linalg.dot import dot
from gfjax.linalg.spec import Dot, DotRounders, Labels
from gfjax.rounding.rounder import Expert, Rounder, Tree, map_rounders

Rounding = Callable[[jax.Array, Rounder], jax.Array]
Labelled = tuple[jax.Array, Labels]
_PADDING = (
    "a ragged dot pads each expert's rows with zeros, which a codebook without 0 would round to "
    "other values; add 0 to the codebook, or write the experts as a loop"
)


class Groups(NamedTuple):
    """Axes are labelled as in `Dot`."""

    sizes: jax.Array  # [*leading, groups]
    leading: Labels
    label: int  # of the axis that has an entry for each group
    ragged: int  # of the axis that the groups divide

    def dot(self, lhs: jax.Array, rhs: jax.Array, roles: DotRounders, spec: Dot) -> jax.Array:
        left, right, out = map(self._within, (spec.lhs, spec.rhs, spec.out))
        own = Dot(left, right, out, tangent=spec.tangent)

        def multiply(number: jax.Array, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
            def at(labels: Labels, rounders: Tree) -> Tree:
                return map_rounders(lambda r: self._for_expert(r, number, labels), rounders)

            rest = at(out, roles._replace(lhs=None, rhs=None))
            rounders = rest._replace(lhs=at(left, roles.lhs), rhs=at(right, roles.rhs))
            return dot(lhs, rhs, rounders, own)

        y = self._map(multiply, [(lhs, spec.lhs), (rhs, spec.rhs)], spec.out)
        return self._refuse_rounded_padding(y, roles, is_summed=self.ragged in own.summed)

    def one_by_one(self, rounding: Rounding, labels: Labels) -> Rounding:
        """The same rounding, for each expert's part of an array with these labels."""

        def each(x: jax.Array, rounder: Rounder) -> jax.Array:
            def rounded(number: jax.Array, x: jax.Array) -> jax.Array:
                return rounding(x, self._for_expert(rounder, number, self._within(labels)))

            needs_loop = rounder.scaled or rounder.tap
            return self._map(rounded, [(x, labels)], labels) if needs_loop else rounding(x, rounder)

        return each

    def _within(self, labels: Labels) -> Labels:
        """Those of one expert's part."""
        return tuple(label for label in labels if label != self.label)

    def _for_expert(self, rounder: Rounder, number: jax.Array, labels: Labels) -> Rounder:
        is_padded = self.ragged in labels
        axes = tuple(map(labels.index, (*self.leading, self.ragged))) if is_padded else ()
        expert = Expert(number, self.sizes[..., number], axes)
        return rounder.for_expert(expert, self.sizes.shape[-1])

    def _map(
        self, function: Callable[..., jax.Array], arrays: list[Labelled], out: Labels
    ) -> jax.Array:
        """Puts together the results of `function(number, *parts)` for each expert."""
        starts = jnp.cumsum(self.sizes, -1) - self.sizes

        def one(number: jax.Array) -> jax.Array:
            start, size = starts[..., number], self.sizes[..., number]
            parts = [
                self._moved(x, labels, start, 0, size)
                if self.ragged in labels
                else lax.dynamic_index_in_dim(x, number, labels.index(self.label), keepdims=False)
                for x, labels in arrays
            ]
            y = function(number, *parts)
            return self._moved(y, out, 0, start, size) if self.ragged in out else y

        results = lax.map(one, jnp.arange(self.sizes.shape[-1], dtype=jnp.int32))
        if self.ragged in out:  # each row is zero in all but one
            return results.sum(0)
        return jnp.moveaxis(results, 0, out.index(self.label))

    def _moved(
        self,
        x: jax.Array,
        labels: Labels,
        source: jax.Array | int,
        target: jax.Array | int,
        size: jax.Array,
    ) -> jax.Array:
        """With `size` rows moved from `source` to `target`, and zeros in all the others."""
        axes = tuple(map(labels.index, (*self.leading, self.ragged)))
        x = jnp.moveaxis(x, axes, range(len(axes)))
        shape = size.shape + (1,) * (x.ndim - size.ndim)
        source, target, size = (
            jnp.broadcast_to(n, size.shape).astype(jnp.int32).reshape(shape)
            for n in (source, target, size)
        )
        length = x.shape[len(axes) - 1]
        rows = jnp.arange(length, dtype=jnp.int32)
        rows = rows.reshape([-1 if axis == len(axes) - 1 else 1 for axis in range(x.ndim)]) - target
        moved = jnp.take_along_axis(x, (rows + source) % max(length, 1), len(axes) - 1)
        moved = jnp.where((rows >= 0) & (rows < size), moved, 0)
        return jnp.moveaxis(moved, range(len(axes)), axes)

    @staticmethod
    def _refuse_rounded_padding(y: jax.Array, roles: DotRounders, is_summed: bool) -> jax.Array:
        """Padding adds nothing to a sum over rows unless both of its operands round it."""
        left, right, cotangent = map(_moves_zero, roles[:3])
        if own := roles.rhs_grad:
            left_again, cotangent = _moves_zero(own.other), _moves_zero(own.cotangent)
        else:
            left_again = left
        kernels = roles.lhs.kernels if roles.lhs and left else ()
        if (is_summed and left and right) or any(k.scale and k.scale.is_searched for k in kernels):
            raise GfjaxError(_PADDING)
        return _without_derivative(y) if left_again and cotangent else y


def _moves_zero(rounder: Rounder | None) -> bool:
    kernels = rounder.kernels if rounder else ()
    return any(kernel.table and 0 not in kernel.table[0].values for kernel in kernels)


@jax.custom_jvp
def _without_derivative(y: jax.Array) -> jax.Array:
    return y


@_without_derivative.defjvp
def _refuse(primals: object, tangents: object) -> tuple[jax.Array, jax.Array]:
    raise GfjaxError(_PADDING)
