"""A config's `seeds`, with `first_seed` and `max_seeds`."""

from collections.abc import Mapping
from typing import Any

from gfjax.analysis.sequential import FIRST_LOOK
from gfjax.errors import GfjaxError, check_count

AUTO = "auto"
SEED_KEYS = ("seeds", "first_seed", "max_seeds")
_MOST, _DEFAULT_MAX = 10_000, 32


def read_seeds(config: Mapping[str, Any]) -> tuple[tuple[int, ...], int | None]:
    """All the seeds that may be run, and under `seeds: auto`, their number."""
    given, max_seeds = config.get("seeds", 3), None
    if given == AUTO:
        given = max_seeds = check_count(
            "max_seeds", config.get("max_seeds", _DEFAULT_MAX), FIRST_LOOK, _MOST
        )
    elif "max_seeds" in config:
        raise GfjaxError("max_seeds is the limit of `seeds: auto`; set that, or leave it out")
    if type(given) is int and 1 <= given <= _MOST:
        first = check_count("first_seed", config.get("first_seed", 0), 0, 2**31 - given)
        return tuple(range(first, first + given)), max_seeds
    if not (
        isinstance(given, list)
        and 1 <= len(given) <= _MOST
        and all(type(seed) is int and 0 <= seed < 2**31 for seed in given)
    ):
        raise GfjaxError(
            f"seeds: expected a count from 1 to {_MOST:,}, `auto`, or a list of whole numbers "
            f"from 0 to 2^31 - 1; got {given!r}"
        )
    if len(set(given)) < len(given):
        raise GfjaxError(f"seeds: {given} repeats a seed, which would narrow the intervals falsely")
    if "first_seed" in config:
        raise GfjaxError("first_seed has no meaning beside a list of seeds; leave it out")
    return tuple(given), None


def seeds_as_data(seeds: tuple[int, ...], max_seeds: int | None) -> dict[str, object]:
    if max_seeds is None:
        return {"seeds": list(seeds)}
    return {"seeds": AUTO, "first_seed": seeds[0], "max_seeds": max_seeds}
