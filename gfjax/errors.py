"""The error for a caller's mistake, the warning about a policy, and the helpers that word them.

A message names an argument as Python passes it, in backticks: `max_kl=`, or with a value,
`bos=False`. The command line shows its own option in that place, so no message holds a flag.
"""

import difflib
import inspect
import numbers
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_LIBRARIES = ("gfjax", "jax", "flax")


class GfjaxError(ValueError):
    """Input that gfjax cannot use. The message names the cause and the fix.

    The command line prints it and exits with status 2.

    >>> try:
    ...     gf.get_format("gf61")
    ... except gf.GfjaxError as error:
    ...     print(str(error)[:21])
    unknown format 'gf61'
    """


class PolicyWarning(UserWarning):
    """A policy will not do what it seems to say. A plan's `warnings()` lists the same.

    To stop at one, call `warnings.simplefilter("error", gf.PolicyWarning)`.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True) as caught:
    ...     warnings.simplefilter("always")
    ...     _ = gf.optim.round_params({"w": jnp.ones(2)}, "mxfp4")
    >>> caught[0].category is gf.PolicyWarning
    True
    """


def warn_of(messages: Iterable[str]) -> None:
    """Each as a `PolicyWarning`, from the line that called gfjax."""
    for message in messages:
        level, frame = 1, inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
            level, frame = level + 1, frame.f_back
        warnings.warn(message, PolicyWarning, stacklevel=level)


def nearest(given: object, choices: Iterable[str], count: int = 1) -> str:
    """The valid choices that look most like `given`, quoted."""
    word = str(given).lower()

    def likeness(choice: str) -> float:
        # Sorted letters count too, so that a swap such as "gf61" finds "gf16".
        in_order = difflib.SequenceMatcher(None, word, choice.lower()).ratio()
        any_order = difflib.SequenceMatcher(None, sorted(word), sorted(choice.lower())).ratio()
        return in_order + 2 * any_order

    return ", ".join(map(repr, sorted(choices, key=likeness, reverse=True)[:count]))


def unknown(kind: str, given: object, choices: Iterable[str], hint: str = "") -> GfjaxError:
    """The error for a misspelt name. Without a `hint` it lists every choice."""
    names = list(choices)
    hint = hint or f"Choose from: {', '.join(names)}."
    return GfjaxError(f"unknown {kind} {given!r}; did you mean {nearest(given, names)}? {hint}")


def check_choice(kind: str, given: object, choices: tuple[str, ...]) -> None:
    if not isinstance(given, str) or given not in choices:
        raise unknown(kind, given, choices)


def check_count(name: str, given: object, least: int = 1, most: int = 2**31 - 1) -> int:
    whole = isinstance(given, numbers.Integral) and not isinstance(given, bool)
    if not whole or not least <= int(given) <= most:  # type: ignore[call-overload]
        limit = f"from {least} to {most}" if most < 2**31 - 1 else f"of at least {least}"
        raise GfjaxError(f"{name} must be a whole number {limit}; got {given!r}")
    return int(given)  # type: ignore[call-overload]


@contextmanager
def located(where: object) -> Iterator[None]:
    """Prefixes an error raised inside with the file or key that it concerns."""
    try:
        yield
    except GfjaxError as error:
        raise GfjaxError(f"{where}: {error}") from None
