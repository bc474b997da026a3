"""Policies as the plain data that `syntax.py` reads back, with no `formats` section."""

import textwrap
from typing import Any, Protocol

from gfjax.adders.accumulator import Accumulator
from gfjax.errors import GfjaxError
from gfjax.formats import NumberFormat, catalogue
from gfjax.policy.precision import ByField, Precision
from gfjax.policy.smoothing import Smoothing
from gfjax.policy.syntax import POLICY_SCHEMA
from gfjax.policy.yaml import inline
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.scale import GivenScale, Scale

_DEFAULT_SCOPE = [("depth", [0, 1]), ("time", [0, 1]), ("optional", False)]


class HasRules(Protocol):
    """A `Policy`."""

    @property
    def rules(self) -> tuple[Any, ...]: ...


def policy_as_data(policy: HasRules) -> list[dict[str, Any]]:
    rules = []
    for rule in policy.rules:
        scope = {"layers": rule.layers, "depth": list(rule.depth), "time": list(rule.time)}
        if roles := roles_as_data(rule.precision):
            rules.append(scope | {"optional": rule.optional} | roles)
    return rules or [{"compute": "fp32"}]


def policy_file(rules: list[dict[str, Any]], comment: str) -> str:
    """YAML with a line for each rule."""
    lines = [f"# {line}" for line in textwrap.wrap(repr(comment)[1:-1], 98)]
    brief = [{k: v for k, v in rule.items() if (k, v) not in _DEFAULT_SCOPE} for rule in rules]
    lines += [f"schema: {POLICY_SCHEMA}", "policy:", *(f"  - {inline(rule)}" for rule in brief)]
    return "\n".join([*lines, ""])


def roles_as_data(precision: Precision, *, named: bool = True) -> dict[str, Any]:
    """Without names, equal precisions give equal data."""
    return {role: as_data(value, named) for role, value in precision.settings.items()}


def as_data(value: object, named: bool = True) -> Any:
    if isinstance(value, NumberFormat):
        if not value.signed or (named and catalogue.find_format(value.name) == value):
            return value.name
        return {"name": value.name} | value.layout if named else value.layout
    if isinstance(value, GivenScale):
        if value.is_learned:
            return "learned"
        return value.as_data() if value.has_parts else value.as_data()["value"]
    if callable(value):
        raise GfjaxError(
            "a gradient estimator of your own cannot be stored, so a run could not be repeated; "
            "use it with gf.simulate or gf.nn, in a training loop of your own"
        )
    if isinstance(value, Quantizer):
        if value.learnable and value.learnable.bits:
            own = {k: v for k, v in value.options.items() if k not in ("scale", "gradient")}
            return {"learned": value.learnable.bits} | own
        if named and str(value) in catalogue.SCALED and value == Quantizer(str(value)):
            return str(value)
        format, options = as_data(value.format, named), _fields(value.options, named)
        if value.zero is not None and not value.options["scale"].has_parts:
            options["zero"] = value.options["scale"].as_data()["zero"]
        return {"format": format} | options if options else format
    if isinstance(value, Scale) and value.is_calibrated:
        return "calibrated"
    if isinstance(value, Scale):
        return {"format": "e8m0"} | _fields(vars(value), named)
    if isinstance(value, Precision):
        return roles_as_data(value, named=named) or {"matmul": "fp32"}
    if isinstance(value, Smoothing):
        return value.as_data()
    if isinstance(value, ByField):
        return _fields(dict(value.formats), named)
    if isinstance(value, Accumulator):
        given = {"format": value.name, **value.options} if value.name else vars(value)
        return _fields(given, named)
    return list(value) if isinstance(value, tuple) else value


def _fields(fields: dict[str, object], named: bool) -> dict[str, object]:
    return {key: as_data(value, named) for key, value in fields.items() if value is not None}
