"""The adders of a layer's three matmuls, for a plan to show or to refuse."""

from collections.abc import Iterator

from gfjax.adders.accumulator import Accumulator
from gfjax.errors import GfjaxError, located
from gfjax.policy.cost import Work
from gfjax.policy.precision import Precision
from gfjax.rounding.quantizer import FLOAT32, Quantizer


def _matmuls(
    precision: Precision, work: Work, backward: bool
) -> Iterator[tuple[str, Accumulator | None, Quantizer, Quantizer]]:
    """Each one's name, adder and operands."""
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
    """Refuses operands that an adder cannot take."""
    if not precision.takes_elements:
        return
    for name, accumulator, left, right in _matmuls(precision, work, backward):
        if accumulator:
            with located(f"the {name} matmul"):
                accumulator.spelled_out(left, right)


def describe_adders(precision: Precision, work: Work, *, backward: bool) -> str:
    """What follows a matmul in a plan: its adder, and each backward one that differs."""
    if not precision.takes_elements:
        return ""
    found = []
    for name, accumulator, left, right in _matmuls(precision, work, backward):
        try:
            adder = accumulator.spelled_out(left, right) if accumulator else "fp32"
            found.append((name, f"summed in {adder}"))
        except GfjaxError:
            found.append((name, f"refused, for {left} × {right}"))
    (_, forward), *rest = dict.fromkeys(found)
    return ", ".join(["", forward, *(f"{name} {how}" for name, how in rest if how != forward)])
