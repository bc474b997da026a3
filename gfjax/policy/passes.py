"""The aligned adders of a layer's three matmuls, for a plan to show or to refuse."""

from collections.abc import Iterator

from gfjax.adders.accumulator import Accumulator
from gfjax.adders.alignment import spelled_out
from gfjax.errors import GfjaxError, located
from gfjax.policy.cost import Work
from gfjax.policy.precision import Precision
from gfjax.rounding.quantizer import FLOAT32, Quantizer

Matmul = tuple[str, Accumulator | None, Quantizer, Quantizer]  # its name, adder and operands


def _matmuls(precision: Precision, work: Work, backward: bool) -> Iterator[Matmul]:
    precision = precision.keeping_scales_apart()
    changes, formats = precision.changes, precision.operands()
    left, right = (formats.get(role, FLOAT32) for role in (work.left, work.right))
    yield "forward", precision.accumulator, left, right
    for role, other in ((work.left, work.right), (work.right, work.left)) if backward else ():
        name = "weight_grad" if role == "weights" else "input_grad"
        own = changes.get(name, precision)
        formats = own.operands(precision if "backward" in changes else None)
        yield name, own.accumulator, formats["gradients"], formats.get(other, FLOAT32)


def check_adders(precision: Precision, work: Work, *, backward: bool) -> None:
    """Refuses operands that an aligned adder cannot take."""
    if not precision.aligned:
        return
    for name, accumulator, left, right in _matmuls(precision, work, backward):
        if accumulator and accumulator.aligned:
            with located(f"the {name} matmul"):
                spelled_out(accumulator, left, right)


def describe_adders(precision: Precision, work: Work, *, backward: bool) -> str:
    """What follows a matmul in a plan: its adder, and each backward one that differs."""
    if not precision.aligned:
        return ""
    found = []
    for name, accumulator, left, right in _matmuls(precision, work, backward):
        try:
            aligned = accumulator and accumulator.aligned
            adder = (
                spelled_out(accumulator, left, right) if accumulator and aligned else accumulator
            )
            found.append((name, f"summed in {adder or 'fp32'}"))
        except GfjaxError:
            found.append((name, f"refused, for {left} × {right}"))
    (_, forward), *rest = dict.fromkeys(found)
    return ", ".join(["", forward, *(f"{name} {how}" for name, how in rest if how != forward)])
