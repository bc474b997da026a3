"""`Accumulator`: how a running sum is rounded."""

from dataclasses import dataclass
from typing import Any

from gfjax.adders.chips import find_chip, rows_of
from gfjax.display import Arguments, Setting, View, properties
from gfjax.errors import GfjaxError, check_count, located
from gfjax.rounding.quantizer import FLOAT32, Quantizer, QuantizerLike, as_quantizer

MAX_ALIGN = 29  # an aligned term has two more bits and a sign, in an int32
MAX_ALIGNED_CHUNK = 4096


@dataclass(frozen=True, init=False, repr=False)
class Accumulator(Setting):
    """The adder of matmuls and reductions. It starts at zero and takes the terms in index order.

    Each step is total ← round(total + a[k] · b[k]). A narrow total stalls once its terms are
    below half its last place, which is known as swamping. Summing in chunks delays that.

    With `align`, it adds as a tensor core does. The total and `chunk` products are lined up with
    the largest exponent E among them, cut toward zero to multiples of 2^(E - align), and added
    exactly. That sum is rounded once, by `format`.

    Args:
        format: The total's format. A `Quantizer` gives an adder that truncates, say. Or a
            chip: `v100`, `a100` (or `a2`), `ada` (or `l40s`), `h100` (or `h200`), `b200`. It picks
            each matmul's adder from the operands' formats, and leaves other sums in float32.
        chunk: Each run of this many terms is summed in `inner`, to nearest, and then added to
            the total. With 1, each exact product joins the total with one rounding, as in a
            fused multiply-add.
        inner: The format of the sums inside a chunk.
        product: Rounds each product before it is added.
        align: How many bits of each term are kept below the chunk's largest exponent, up to 29.
        promote: With `align` or a chip: after this many terms, the total is multiplied by its
            scales and added to a float32 total, and starts again from zero.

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

    References:
        Wang et al., 2018. Training Deep Neural Networks with 8-bit Floating Point Numbers.
        arXiv:1812.08011.
        Khattak and Mikaitis, 2025. Accurate Models of NVIDIA Tensor Cores. arXiv:2512.07004.
        Xie et al., 2025. MMA-Sim: Bit-Accurate Reference Model of Tensor Cores and Matrix Cores.
        arXiv:2511.10909.
    """

    format: Quantizer
    chunk: int
    inner: Quantizer
    product: Quantizer | None
    align: int | None
    promote: int | None
    chip: str | None  # with one, only `promote` says anything more

    def __init__(
        self,
        format: QuantizerLike,
        *,
        chunk: int = 1,
        inner: QuantizerLike = "fp32",
        product: QuantizerLike | None = None,
        align: int | None = None,
        promote: int | None = None,
    ) -> None:
        chip = find_chip(format)
        total, chunk = FLOAT32 if chip else _register(format), check_count("chunk", chunk)
        with located("inner"):
            inner = _register(inner)
            if not inner.rounding.startswith("nearest"):
                raise GfjaxError(f"a chunk is summed to nearest, not {inner.rounding!r}")
        with located("product"):
            product = None if product is None else _register(product)
        align = None if align is None else check_count("align", align, least=0)
        promote = None if promote is None else check_count("promote", promote)
        vars(self).update(format=total, chunk=chunk, inner=inner, product=product)
        vars(self).update(align=align, promote=promote, chip=chip)
        self._check_aligned()
        if chunk == 1:  # it has no sum of its own
            vars(self)["inner"] = FLOAT32

    def _check_aligned(self) -> None:
        given = self.options
        if self.chip:
            if stray := [name for name in given if name != "promote"]:
                raise GfjaxError(
                    f"{self.chip} has its own `{stray[0]}`; leave that out, or spell out an adder "
                    f"like the chip's: {rows_of(self.chip)[-1].spelled_out()}"
                )
            chunks = [row.chunk for row in rows_of(self.chip)]
            if self.promote and all(self.promote % chunk for chunk in chunks):
                check_promote(self.promote, max(chunks))
        elif self.align is not None:
            if stray := [name for name in given if name in ("inner", "product")]:
                raise GfjaxError(
                    f"an aligned sum takes exact products and adds them exactly, so it has no "
                    f"`{stray[0]}`; leave that out, or `align`"
                )
            for name, most in (("align", MAX_ALIGN), ("chunk", MAX_ALIGNED_CHUNK)):
                if (value := getattr(self, name)) > most:
                    raise GfjaxError(
                        f"an aligned sum with {name}={value} is wider than gfjax computes "
                        f"exactly; the nearest is {name}={most}"
                    )
            check_promote(self.promote, self.chunk)
        elif self.promote:
            raise GfjaxError(
                "promote is for aligned sums; add `align`, or sum each run in a narrow format "
                f"with gf.Accumulator('fp32', chunk={self.promote}, inner='{self.format.format}')"
            )

    @property
    def aligned(self) -> bool:
        """Whether it adds as a tensor core does."""
        return self.chip is not None or self.align is not None

    @property
    def takes_elements(self) -> bool:
        return self.aligned

    @property
    def sums_reductions(self) -> bool:
        return not self.chip

    def spelled_out(self, left: Quantizer, right: Quantizer) -> "Accumulator":
        from gfjax.adders.alignment import spelled_out

        return spelled_out(self, left, right) if self.aligned else self

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's keyword arguments that differ from their defaults."""
        defaults = {"chunk": 1, "inner": FLOAT32, "product": None, "align": None, "promote": None}
        return {k: getattr(self, k) for k, v in defaults.items() if getattr(self, k) != v}

    def __str__(self) -> str:
        name, options = self.chip or self.format, [f"{k}={v}" for k, v in self.options.items()]
        return f"{name}({', '.join(options)})" if options else str(name)

    def _arguments(self) -> Arguments:
        return [self.chip or self.format], self.options

    def _shorthand(self) -> object:
        return self if self.options else self.chip or self.format

    def _view(self) -> View:
        return [properties({"accumulator": self.chip or self.format, **self.options})]


def check_promote(promote: int | None, chunk: int) -> None:
    if promote and promote % chunk:
        nearest = max(round(promote / chunk), 1) * chunk
        raise GfjaxError(
            f"promote={promote} would cut a chunk of {chunk} terms in two; "
            f"the nearest that fits is promote={nearest}"
        )


def _register(fmt: QuantizerLike) -> Quantizer:
    quantizer = as_quantizer(fmt)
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
