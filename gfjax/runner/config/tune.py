"""A config's `tune`: the training settings of which each arm gets its own best value."""

import itertools
from collections.abc import Mapping
from typing import Any

from gfjax.errors import GfjaxError, located, unknown
from gfjax.results.runs import Point
from gfjax.runner.config.schema import Train, foreign_options

Tune = dict[str, list[Any]]  # the values to try, by a key such as train.lr
_EXAMPLE = "as in tune: {train.lr: [1e-3, 3e-3, 1e-2]}"
_NO_BEARING = ("eval_every", "log_every", "telemetry_every", "checkpoint_every", "vmap_seeds")
_KEYS = [f"train.{name}" for name in Train.model_fields]


def read_tune(given: object) -> Tune:
    """The values are checked later, with each arm's other settings."""
    with located("tune"):
        tune = dict(given) if isinstance(given, dict) else {}
        if isinstance(tune.get("train"), dict):  # as the override tune.train.lr=[...] makes it
            tune |= {f"train.{name}": values for name, values in tune.pop("train").items()}
        if not tune:
            raise GfjaxError(f"expected the values to try for a key, {_EXAMPLE}; got {given!r}")
        for key, values in tune.items():
            if key not in _KEYS:
                raise unknown("key", key, _KEYS, f"Only `train` is tuned, {_EXAMPLE}.")
            if setting(key) in _NO_BEARING:
                raise GfjaxError(f"{key} does not change what a run learns; set it under `train`")
            if not isinstance(values, list) or not values:
                raise GfjaxError(f"{key} needs a list of values, {_EXAMPLE}; got {values!r}")
            if any(values.count(value) > 1 for value in values):
                raise GfjaxError(f"{key} has a value twice, in {values}; remove one")
        return tune


def setting(key: str) -> str:
    """A tuned key's name in `Train`."""
    return key.removeprefix("train.")


def points_of(tune: Tune, own: Mapping[str, object], train: Train) -> list[Point]:
    """For an arm with these settings of its own, which it keeps. With nothing to tune, one is {}.

    A point has no option that the arm's optimizer lacks.
    """
    free = {key: values for key, values in tune.items() if setting(key) not in own}
    points: list[Point] = []
    for values in itertools.product(*free.values()):
        point = dict(zip(free, values, strict=True))
        optimizer = point.get("train.optimizer", own.get("optimizer", train.optimizer))
        foreign = foreign_options(optimizer)
        point = {key: value for key, value in point.items() if setting(key) not in foreign}
        if point not in points:
            points.append(point)
    return points
