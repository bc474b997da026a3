"""`Accumulator`: how a running sum is rounded."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from gfjax.adders.scheme import Scheme
from gfjax.display import Arguments, Setting, View, changed, properties
from gfjax.errors import GfjaxError, check_count, located
from gfjax.rounding.quantizer import FLOAT32, Quantizer, QuantizerLike, as_quantizer

DEFAULTS = {
    "chunk": 1,
    "inner": FLOAT32,
    "product": None,
    "align": None,
    "promote": None,
    "tree": None,
}
KINDS: list[type["Accumulator"]] = []  # `adders/__init__.py` lists them
Settings = Mapping[str, Any]  # the fields of an `Accumulator`


@dataclass(frozen=True, init=False, repr=False)
class Accumulator(Setting):
    """The adder of matmuls and reductions. It starts at zero and takes the terms in index order.

    Each step is total ← round(total + a[k] · b[k]). With `align`, it adds as a tensor core does.

    Args:
        format: The total's format. A `Quantizer` gives an adder that truncates, say. `intN`, up to
            `int32`, adds integer operands, and saturates unless it has `overflow="wrap"`. `exact`
            rounds only the whole sum, to float32. Or a chip: `v100`, `a100` (or `a2`), `ada` (or
            `l40s`), `h100` (or `h200`), `b200`, `mi100`, `mi200`, `mi300`. It picks each matmul's
            adder from the operands' formats. Chips and `intN` leave other sums in float32.
        chunk: Each run of this many terms is summed in `inner`, to nearest, and then added to
            the total. With 1, each exact product joins the total with one rounding, as in a
            fused multiply-add.
        inner: The format of the sums inside a chunk.
        product: Rounds each product before it is added.
        align: Each term is cut this many bits below its chunk's largest exponent, up to 29. The
            total and the chunk are then added exactly, and rounded once.
        promote: With `align` or a chip: after this many terms, the total is multiplied by its
            scales and added to a float32 total, and starts again from zero.
        tree: A chunk's terms are added in pairs, then those sums in pairs, each in `inner`.

    >>> ones = jnp.ones(4096)
    >>> float(gf.matmul(ones, ones, gf.Precision(accumulator=gf.Accumulator("gf16"))))
    1024.0
    >>> float(gf.matmul(ones, ones, gf.Precision(accumulator=gf.Accumulator("gf16", chunk=64))))
    4096.0
    >>> x = jnp.array([256.0] + [0.5] * 127)
    >>> for adder in ("h100", gf.Accumulator("h100", promote=32)):
    ...     print(gf.matmul(x, x, gf.Precision(matmul="e4m3", accumulator=adder)))
    65536.0
    65560.0
    """

    format: Quantizer
    chunk: int
    inner: Quantizer
    product: Quantizer | None
    align: int | None
    promote: int | None
    tree: bool | None  # None for False, so that it stays out of ids
    name: str | None  # what was given in place of a format, such as a chip

    # Each kind is a subclass. It may set these, and it has its own `takes`, `check` and `scheme`.
    names: ClassVar[Mapping[str, str]] = {}  # that stand for it, each with its usual spelling
    takes_elements = False  # it adds the operands' bare elements, and applies their scales itself
    sums_reductions = True  # it also does the sums that are no matmul

    def __new__(
        cls,
        format: QuantizerLike,
        *,
        chunk: int = 1,
        inner: QuantizerLike = "fp32",
        product: QuantizerLike | None = None,
        align: int | None = None,
        promote: int | None = None,
        tree: bool = False,
    ) -> Self:
        name = find_adder(format)
        total, chunk = FLOAT32 if name else as_quantizer(format), check_count("chunk", chunk)
        with located("inner"):
            inner = _register(inner)
            if not inner.rounding.startswith("nearest"):
                raise GfjaxError(f"a chunk is summed to nearest, not {inner.rounding!r}")
        with located("product"):
            product = None if product is None else _register(product)
        if not isinstance(tree, bool):
            raise GfjaxError(f"tree must be true or false; got {tree!r}")
        settings = {
            "format": total,
            "chunk": chunk,
            "inner": inner,
            "product": product,
            "align": None if align is None else check_count("align", align, least=0),
            "promote": None if promote is None else check_count("promote", promote),
            "tree": tree or None,
            "name": name,
        }
        self: Any = object.__new__(next(kind for kind in KINDS if kind.takes(settings)))
        vars(self).update(settings)
        self.check()
        if chunk == 1:  # it has no sum of its own
            vars(self)["inner"] = FLOAT32
        return self

    def __getnewargs_ex__(self) -> Arguments:
        return self._arguments()

    @classmethod
    def takes(cls, settings: Settings) -> bool:
        """Whether these settings ask for this kind of adder."""
        return settings["name"] in cls.names

    def check(self) -> None:
        """Refuses settings that have no meaning for this kind."""
        _register(self.format)

    def scheme(self, left: Quantizer, right: Quantizer) -> Scheme:
        """The kernel, or a refusal. It may depend on the operands only with `takes_elements`."""
        raise NotImplementedError

    def spelled_out(self, left: Quantizer, right: Quantizer) -> "Accumulator":
        """The adder of one matmul, with a chip's name replaced by what it stands for."""
        self.scheme(left, right)  # for its refusals
        return self

    @property
    def total_register(self) -> Quantizer:
        """What rounds the total, as run-time data."""
        return self.format

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's keyword arguments that differ from their defaults."""
        return changed(vars(self), **DEFAULTS)

    def __str__(self) -> str:
        name, options = self.name or self.format, [f"{k}={v}" for k, v in self.options.items()]
        return f"{name}({', '.join(options)})" if options else str(name)

    def _arguments(self) -> Arguments:
        return (self.name or self.format,), self.options

    def _shorthand(self) -> object:
        return self if self.options else self.name or self.format

    def _view(self) -> View:
        return [properties({"accumulator": self.name or self.format, **self.options})]

    def _brief(self) -> str:
        return super()._brief().replace(type(self).__name__, "Accumulator", 1)

    def _full(self) -> str:
        """Ids hash it, so it names no kind."""
        keys = [key for key in DEFAULTS if key != "tree" or self.tree]
        options = ", ".join(f"{key}={getattr(self, key)!r}" for key in keys)
        return f"Accumulator(format={self.format!r}, {options}, chip={self.name!r})"


def adder_names() -> dict[str, str]:
    return {name: usual for kind in KINDS for name, usual in kind.names.items()}


def find_adder(name: object) -> str | None:
    """The usual spelling of a name that stands for an adder."""
    return adder_names().get(name.strip().lower()) if isinstance(name, str) else None


def _register(format: QuantizerLike) -> Quantizer:
    quantizer = as_quantizer(format)
    if quantizer.scale or quantizer.hadamard:
        raise GfjaxError(
            f"an adder holds one number at a time, so {quantizer} has no block to scale or turn; "
            "use a plain format, and give the scale to the operands"
        )
    if quantizer.format.needs_scale:
        raise GfjaxError(f"{quantizer} needs a scale, which an adder has not; use a float format")
    if not quantizer.straight_through:
        raise GfjaxError("no gradient passes through an adder's roundings; leave `gradient` out")
    if quantizer.kahan:
        raise GfjaxError("kahan is for stored parameters; to steady a long sum, use `chunk`")
    return quantizer


AccumulatorLike = Accumulator | QuantizerLike


def as_accumulator(given: AccumulatorLike) -> Accumulator:
    return given if isinstance(given, Accumulator) else Accumulator(given)
