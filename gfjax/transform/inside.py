"""The `arithmetic` and `accumulator` roles for one small function."""

from collections.abc import Callable
from typing import Any

import jax

from gfjax.policy import Rounders
from gfjax.transform.control import arrays
from gfjax.transform.interpreter import run
from gfjax.transform.scope import Guide, Scope, acts_inside
from gfjax.transform.values import ACTIVATION, POSITION, Value


def round_inside(
    function: Callable[..., Any], rounders: Rounders, *data: Any, positions: Any = None
) -> Any:
    """`function(*data)`, with each intermediate result rounded and each sum accumulated.

    `positions` go to the function as a keyword. What depends on them alone is not rounded.
    """
    keywords = {} if positions is None else {"positions": positions}
    if not acts_inside(rounders):
        return function(*data, **keywords)
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*data, **keywords)
    given = [Value(x, ACTIVATION) for x in jax.tree.leaves(data)]
    given += [Value(x, POSITION) for x in jax.tree.leaves(keywords)]
    results = run(Scope(Guide({}, rounders)), jaxpr, given)
    return jax.tree.unflatten(jax.tree.structure(shapes), arrays(results))
