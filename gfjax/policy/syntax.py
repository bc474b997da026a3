"""The keys of a policy written as plain data, and its formats and precisions."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from gfjax.adders.accumulator import DEFAULTS, Accumulator, adder_names, find_adder
from gfjax.errors import GfjaxError, located, unknown, warn_of
from gfjax.files import bundled
from gfjax.formats import Codebook, Format, NumberFormat, catalogue
from gfjax.formats.floats import LAYOUT_KEYS
from gfjax.policy.precision import (
    BACKWARD_MATMULS,
    OPERANDS,
    SETTINGS,
    SHORTHANDS,
    Precision,
    as_precision,
)
from gfjax.rounding.learned import to_be_learned
from gfjax.rounding.quantizer import OPTIONS, Quantizer
from gfjax.rounding.scale import GIVEN_KEYS, GivenScale, Scale

POLICY_SCHEMA = 1
MAX_RULES = 5_000
CODEBOOK_KEYS = ("codebook", "boundaries")
QUANTIZER_KEYS = ("format", *OPTIONS, "zero", *LAYOUT_KEYS, "name", "learned", *CODEBOOK_KEYS)
ACCUMULATOR_KEYS = tuple(DEFAULTS)
ROLE_KEYS = (*SHORTHANDS, *SETTINGS)
SCOPE_KEYS = ("layers", "depth", "time", "optional")
FILE_KEYS = ("policy", "formats", "train", "schema")
_OPTIONS = {"tensor_cores": "true or false", "backward": "afresh or reuse", "smooth": "0.5 or auto"}
T = TypeVar("T")


def check_keys(data: Iterable[str], allowed: Iterable[str]) -> None:
    for key in data:
        if key not in allowed:
            raise unknown("key", key, allowed)


def policy_names() -> tuple[str, ...]:
    return ("golden", *bundled("recipes"))


def names_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def pick(data: Mapping[str, T], keys: Iterable[str]) -> dict[str, T]:
    return {key: value for key, value in data.items() if key in keys}


def read_each(read: Callable[[object], T], items: Iterable[object], noun: str) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        with located(f"{noun} {number}"):
            found = read(item)
        yield found


@dataclass(frozen=True)
class PrecisionSyntax:
    """Reads formats, accumulators and precisions, given the user's own format names."""

    formats: Mapping[str, Quantizer] = dataclasses.field(default_factory=dict)

    def with_formats(self, definitions: object) -> Self:
        """Adds the names that a `formats` section defines.

        They beat gfjax's own, so that a stored file keeps its meaning when a release adds a name.
        """
        if not isinstance(definitions, Mapping | None):
            raise GfjaxError("formats: expected names, as in {mine: {exp_bits: 6, man_bits: 9}}")
        syntax = self
        for name, definition in (definitions or {}).items():
            key = str(name).strip().lower()
            with located(f"formats.{name}"):
                if key in syntax.formats:
                    raise GfjaxError("this name already has a meaning; choose another")
                if key in policy_names() or catalogue.find_format(key):
                    warn_of([f"formats.{name} hides gfjax's own {key}; choose another name"])
                if isinstance(definition, Mapping):
                    definition = {"name": name, **definition}
                quantizer = syntax.quantizer(definition)
            syntax = dataclasses.replace(syntax, formats={**syntax.formats, key: quantizer})
        return syntax

    def quantizer(self, data: Any, also: Iterable[str] = ()) -> Quantizer:
        """A name, or a mapping with `format` or the widths, and any options."""
        if isinstance(data, str):
            found = self.formats.get(data.strip().lower()) or catalogue.find_format(data)
            if found is None:
                names = (*self.formats, *catalogue.NAMES, *also)
                raise unknown("format", data, names, catalogue.HINT)
            return found if isinstance(found, Quantizer) else Quantizer(data)
        if not isinstance(data, Mapping):
            return Quantizer(data)
        check_keys(data, QUANTIZER_KEYS)
        layout, options = pick(data, LAYOUT_KEYS), pick(data, (*OPTIONS, "zero"))
        if isinstance(options.get("scale"), Mapping):
            with located("scale"):
                options["scale"] = self.scale(options["scale"])
        if "learned" in data:
            if stray := data.keys() - {"learned", "rounding", "random_bits", "name"}:
                raise GfjaxError(f"{min(stray)} has no meaning beside `learned`; leave it out")
            if options.get("rounding") == "nearest_away":
                raise GfjaxError("a learned format breaks ties to even; leave `rounding` out")
            return Quantizer(to_be_learned(data["learned"]), **options)
        if "codebook" in data and (stray := data.keys() & {"format", *LAYOUT_KEYS}):
            raise GfjaxError(f"{min(stray)} has no meaning beside `codebook`; leave it out")
        if "boundaries" in data and "codebook" not in data:
            raise GfjaxError("boundaries lie between a codebook's values; add `codebook: [...]`")
        if "format" in data and layout:
            raise GfjaxError(
                f"{next(iter(layout))} cannot change a named format; "
                "give exp_bits and man_bits in place of `format`"
            )
        if "format" in data:
            return Quantizer(self.quantizer(data["format"]), **options)
        format: NumberFormat
        if "codebook" in data:
            format = Codebook(data["codebook"], boundaries=data.get("boundaries"))
        elif {"exp_bits", "man_bits"} <= layout.keys():
            format = Format(**layout)
        else:
            raise GfjaxError("a format needs `format: NAME`, or both exp_bits and man_bits")
        return Quantizer(format.named(str(data["name"])) if "name" in data else format, **options)

    def scale(self, data: Mapping[str, Any]) -> Scale:
        if pick(data, GIVEN_KEYS):
            return GivenScale.from_data(data)
        check_keys(data, ("block", "format", "rule", "history"))
        given = dict(data)
        format = given.get("format")
        if isinstance(format, Mapping) or str(format).lower() in self.formats:
            given["format"] = self.quantizer(format)
        return Scale(**given)

    def accumulator(self, data: Any) -> Accumulator:
        """A chip, or a format as `quantizer` reads it, with an accumulator's options beside it."""
        if isinstance(data, Accumulator):
            return data
        if not isinstance(data, Mapping):
            return Accumulator(self._adder_name(data) or self.quantizer(data, adder_names()))
        check_keys(data, (*ACCUMULATOR_KEYS, *QUANTIZER_KEYS))
        options = pick(data, ACCUMULATOR_KEYS)
        for key in options.keys() & {"inner", "product"}:
            with located(key):
                options[key] = self.quantizer(options[key])
        total = pick(data, QUANTIZER_KEYS)
        if (name := self._adder_name(total.get("format"))) and len(total) > 1:
            stray = next(key for key in total if key != "format")
            raise GfjaxError(
                f"{name} has its own total, so `{stray}` cannot change it; leave it out"
            )
        return Accumulator(name or self.quantizer(total), **options)

    def adder_candidate(self, data: Any) -> Quantizer | Accumulator | Precision:
        """What a search over `accumulator` may choose: a format, an adder, or one with operands."""
        if isinstance(data, Precision) or (isinstance(data, Mapping) and pick(data, ROLE_KEYS)):
            precision = self.precision(data)
            if precision.settings.keys() - set(OPERANDS) != {"accumulator"}:
                raise GfjaxError(f"give an accumulator and at most its operands; got {precision}")
            return precision
        adder = self.accumulator(data)
        if not adder.sums_reductions:
            name = adder.name or adder.format.format
            operands = "fp16" if adder.name else "{format: int8, scale: channel}"
            raise GfjaxError(
                f"{name} picks its adder from the operands, which a search leaves in "
                f"float32; give them too, as in {{matmul: {operands}, accumulator: {name}}}"
            )
        return adder if adder.name or adder.options else adder.format

    def _adder_name(self, name: object) -> str | None:
        """The user's own format beats a chip of the same name."""
        return None if str(name).strip().lower() in self.formats else find_adder(name)

    def precision(self, data: Any) -> Precision:
        """A mapping of roles, or a bare format."""
        if isinstance(data, Precision):
            return data
        if not isinstance(data, Mapping):
            return as_precision(self.quantizer(data))
        check_keys(data, (*ROLE_KEYS, *QUANTIZER_KEYS))
        if flags := pick(data, _OPTIONS):
            rest = {key: value for key, value in data.items() if key not in flags}
            if empty := [key for key, value in flags.items() if value is None]:
                raise GfjaxError(f"{empty[0]} has no value; write {_OPTIONS[empty[0]]}")
            return Precision(**(self.precision(rest).settings if rest else {}), **flags)
        if not data:
            raise GfjaxError("no format is given; add a role, as in `compute: gf16`")
        if not (given := pick(data, ROLE_KEYS)):
            return as_precision(self.quantizer(data))
        if stray := pick(data, QUANTIZER_KEYS):
            role, option = next(iter(given)), next(iter(stray))
            raise GfjaxError(
                f"{option} belongs inside a role, as in "
                f"{{{role}: {{format: gf16, {option}: {stray[option]}}}}}"
            )
        roles: dict[str, Any] = {}
        for role, value in given.items():
            with located(role):
                roles[role] = self._for_role(role, value)
        return Precision(**roles)

    def _for_role(self, role: str, data: Any) -> object:
        if role == "accumulator":
            return self.accumulator(data)
        names_no_format = isinstance(data, Mapping) and not pick(data, QUANTIZER_KEYS)
        if role in BACKWARD_MATMULS and (names_no_format or isinstance(data, Precision)):
            return self.precision(data)
        if role == "optimizer" and names_no_format:
            return {field: self.quantizer(format) for field, format in data.items()}
        return self.quantizer(data)
