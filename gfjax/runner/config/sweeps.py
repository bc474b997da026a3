"""An arm's `for`: one arm for each combination of some variables' values."""

import itertools
import json
import math
import re

from gfjax.errors import GfjaxError, located, unknown
from gfjax.policy.export import as_data
from gfjax.results.runs import Point, Sweeps, label

MAX_ARMS = 10_000
_EXAMPLE = "as in for: {e: [4, 5], m: [3, 9]} or for: [{e: 4, m: 3}, {e: 5, m: 9}]"


def expand(arms: object) -> tuple[dict[str, object], Sweeps]:
    """The arms with no `for` left in them, and where each new one lies in its sweep."""
    if not isinstance(arms, dict) or not arms:
        raise GfjaxError(
            "arms: give each arm a name and a policy, as in arms: {fp32: fp32, gf16: gf16}; "
            "the first is the baseline"
        )
    expanded: dict[str, object] = {}
    sweeps: Sweeps = {}
    for name, arm in arms.items():
        with located(f"arms.{name}"):
            made = [(name, arm)]
            if isinstance(arm, dict) and "for" in arm:
                points = _points(arm["for"])
                body = {key: value for key, value in arm.items() if key != "for"}
                _check_used(points[0], body)
                made = [(_name(name, point), _filled(body, point)) for point in points]
                sweeps[name] = {each: point for (each, _), point in zip(made, points, strict=True)}
            for each, filled in made:
                if each in expanded:
                    raise GfjaxError(f"two arms would be named {each!r}; remove or rename one")
                expanded[each] = filled
            _check_count(len(expanded))
    return expanded, sweeps


def _check_count(arms: int) -> None:
    if arms > MAX_ARMS:
        raise GfjaxError(f"that makes {arms:,} arms, and the limit is {MAX_ARMS:,}; split it up")


def _points(given: object) -> list[Point]:
    if isinstance(given, dict) and given:
        for variable, values in given.items():
            if not isinstance(values, list) or not values:
                raise GfjaxError(f"for.{variable}: expected a list of values; got {values!r}")
        _check_count(math.prod(map(len, given.values())))
        given = [dict(zip(given, row, strict=True)) for row in itertools.product(*given.values())]
    if not (isinstance(given, list) and given and all(isinstance(p, dict) and p for p in given)):
        raise GfjaxError(f"for: expected each variable's values, or the combinations, {_EXAMPLE}")
    _check_count(len(given))
    for point in given:
        if point.keys() != given[0].keys():
            raise GfjaxError(f"for: {point} does not set the same variables as {given[0]}")
    for variable in given[0]:
        if not variable.isidentifier():
            raise GfjaxError(f"for: name a variable with letters, digits and _; got {variable!r}")
    return [{variable: _value(point[variable]) for variable in given[0]} for point in given]


def _value(given: object) -> object:
    """As plain data, since it is stored with the results."""
    try:
        return json.loads(json.dumps(given, default=as_data))
    except (TypeError, ValueError):
        raise GfjaxError(f"for: a value is a format or plain data; got {given!r}") from None


def _pattern(point: Point) -> re.Pattern[str]:
    """`${name}`, or `$` and the longest variable's name that follows it, so `e$em$m` works."""
    names = "|".join(sorted(point, key=len, reverse=True))
    return re.compile(rf"\$(?:\{{(\w+)\}}|({names})|(\w+))")


def _mentioned(text: str, point: Point) -> set[str]:
    return {"".join(groups) for groups in _pattern(point).findall(text)}


def _check_used(point: Point, body: object) -> None:
    used = _mentioned(json.dumps(body, default=str, ensure_ascii=False), point)
    if strange := used - point.keys():
        raise unknown("variable", min(strange), point)
    if idle := point.keys() - used:
        raise GfjaxError(
            f"for: nothing uses {min(idle)}, so its arms would be alike; "
            f"write ${min(idle)} where its value belongs"
        )


def _filled(body: object, point: Point) -> object:
    if isinstance(body, dict):
        return {label(_filled(key, point)): _filled(value, point) for key, value in body.items()}
    if isinstance(body, list):
        return [_filled(item, point) for item in body]
    if not isinstance(body, str):
        return body
    if whole := _pattern(point).fullmatch(body):
        return point[whole[1] or whole[2]]
    return _pattern(point).sub(lambda match: label(point[match[1] or match[2]]), body)


def _name(name: str, point: Point) -> str:
    if _mentioned(name, point) == point.keys():
        return label(_filled(name, point))
    return f"{name}({', '.join(f'{key}={label(value)}' for key, value in point.items())})"
