"""`Measure`: how much a function's result has been damaged, as one number."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gfjax.analysis.probes import are_logits, described, mean_kl, named_output
from gfjax.errors import GfjaxError

Damage = Callable[[Any, Any], Any]  # of float32's result and another
EXAMPLE = "`damage=lambda reference, result: ...`"
_ZERO = 1e-5  # float32 may put two equal results so far apart, as by 1 minus their cosine
_DISTURBANCE = 2**-6  # relative: a smooth measure resolves it in float32, and a count hardly does


class Measure(NamedTuple):
    key: str  # in the results: `kl`, `loss` or `damage`
    words: str
    between: Damage
    output: str | None = None  # the name of the one output that it needs

    def part_of(self, result: Any) -> Any:
        return result if self.output is None else named_output(result, self.output)

    def of(self, reference: Any, result: Any) -> float:
        """A loss that falls has been disturbed too, so a change counts whatever its sign."""
        found = self.between(reference, result)
        values = np.asarray(found)
        if values.dtype.kind in "OSUc" or not values.size:
            raise GfjaxError(
                f"`damage=` must return a number, or an array of them; got {found!r:.80}"
            )
        return abs(float(values.mean(dtype=np.float64)))

    def check(self, reference: Any) -> None:
        if not (found := self.of(reference, reference)) <= _ZERO:
            raise GfjaxError(
                f"`damage=` gives {found:.3g} for two equal results, and must give 0; "
                "for a similarity or an accuracy, return how far it falls"
            )

    def moves_in_steps(self, reference: Any) -> bool:
        """As a count of changed labels does. Most layers alone would then seem to do no damage."""
        if not _floats(reference):
            return False
        sizes = _DISTURBANCE, 1.03 * _DISTURBANCE
        first, second = (self.of(reference, _disturbed(reference, size)) for size in sizes)
        return first == second


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _floats(result: Any) -> list[Any]:
    return list(filter(_is_float, jax.tree.leaves(result)))


def _disturbed(result: Any, size: float) -> Any:
    rng = np.random.default_rng(0)

    def disturb(x: jax.Array) -> jax.Array:
        if not _is_float(x):
            return x
        return jnp.asarray(np.asarray(x) * (1 + size * rng.standard_normal(x.shape)), x.dtype)

    return jax.tree.map(disturb, result)


def _relative_error(reference: Any, result: Any) -> float:
    errors = []
    for pair in zip(_floats(reference), _floats(result), strict=True):
        exact, found = (np.asarray(x, np.float64) for x in pair)
        with np.errstate(all="ignore"):
            noise = np.square(found - exact).sum(where=found != exact)  # a mask's -Inf is equal
            signal = np.square(exact).sum(where=np.isfinite(exact))
            errors.append(noise and noise / signal)
    return math.fsum(errors) / len(errors)


KL = Measure("kl", "KL from float32", mean_kl, "logits")
LOSS = Measure("loss", "The change in the loss", lambda a, b: a - b, "loss")
RELATIVE_ERROR = Measure("damage", "The outputs' squared relative error", _relative_error)


def measure_for(result: Any, key: str | None, damage: Damage | None) -> Measure:
    """For a result of these shapes. `key` is what the budget limits, if there is one."""
    if damage is not None:
        return _own(key, damage)
    loss = LOSS.part_of(result)
    fits = {
        KL: are_logits(KL.part_of(result)),
        LOSS: isinstance(loss, jax.ShapeDtypeStruct) and loss.shape == (),
        RELATIVE_ERROR: bool(_floats(result)),
    }
    for measure, is_fit in fits.items():
        if is_fit and key in (None, measure.key):
            return measure
    raise GfjaxError(
        f"the function returns {described(result)}. `max_kl=` needs logits, with the classes on "
        "the last axis, and `max_loss=` one number, either alone or under the name logits or "
        f"loss. For any other result, pass {EXAMPLE} with `max_damage=`"
    )


def _own(key: str | None, damage: Damage) -> Measure:
    if not callable(damage):
        raise GfjaxError(f"give a function of two results, as in {EXAMPLE}; got {damage!r}")
    if key not in (None, "damage"):
        raise GfjaxError(f"the budget for `damage=` is `max_damage=`, not `max_{key}=`")
    function = damage.func if isinstance(damage, functools.partial) else damage
    name = getattr(function, "__name__", "")
    words = f"The damage by {name}()" if name.isidentifier() else "Your measure of damage"
    return Measure("damage", words, damage)
