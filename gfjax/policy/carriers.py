"""Carriers: the input types of tensor cores, and which of them holds a matmul's operands."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence

import jax
import numpy as np

from gfjax.policy.precision import OPERANDS, Precision
from gfjax.rounding.bits import Int32
from gfjax.rounding.quantizer import Quantizer
from gfjax.rounding.rounder import Ints, choose_among

# By platform, the narrowest first. There is no FP8, since chips add its products far too coarsely.
CARRIERS = {"cuda": ("bf16", "fp16", "tf32"), "rocm": ("bf16", "fp16", "tf32"), "tpu": ("bf16",)}
_SIGNIFICAND_BITS = {"bf16": 8, "fp16": 11, "tf32": 11}
_FP16_LARGEST, _FP16_LOWEST_STEP = 65504, -24

RolePair = frozenset[str]  # the roles of a matmul's operands
ByRoles = frozenset[tuple[RolePair, str]]  # the pairs that have a carrier, each with it


def device_carriers() -> tuple[str, ...]:
    """Those of JAX's default device. A CPU has none."""
    backend = jax.default_backend()
    return CARRIERS.get("cuda" if backend == "gpu" else backend, ())


def holds(carrier: str, quantizer: Quantizer) -> bool:
    """Whether every value that the quantizer gives is one of the carrier's, from 2^-126 up."""
    format, scale = quantizer.format.as_float, quantizer.scale
    if scale and scale.two_level:  # its upper level is a float32
        return False
    scale_bits = scale.format.man_bits + 1 if scale and scale.format else 1
    widest_product = (2 ** (format.man_bits + 1) - 1) * (2**scale_bits - 1)
    if widest_product.bit_length() > _SIGNIFICAND_BITS[carrier]:
        return False
    if carrier != "fp16":  # the others have float32's range
        return True
    lowest_step = format.min_exponent - format.man_bits
    return not scale and format.largest <= _FP16_LARGEST and lowest_step >= _FP16_LOWEST_STEP


def carrier_of(*operands: Quantizer | None) -> str | None:
    """The narrowest carrier that holds them all. None stands for float32, here and as a result."""
    return next((c for c in _SIGNIFICAND_BITS if all(q and holds(c, q) for q in operands)), None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Carriers:
    """A layer's carriers, as a pytree. Formats that have the same ones still share a program.

    There are several `tables` only where a traced time or depth chooses between them.
    """

    choice: Ints
    tables: tuple[ByRoles, ...] = dataclasses.field(metadata={"static": True})
    roles: tuple[str, str] = dataclasses.field(
        default=("activations", "weights"), metadata={"static": True}
    )

    @staticmethod
    def of(precision: Precision) -> "Carriers":
        """Without the flag, or with an accumulator, no matmul has a carrier."""
        wanted = precision.tensor_cores and not precision.accumulator
        pairs = itertools.combinations_with_replacement(OPERANDS if wanted else (), 2)
        found = {frozenset(p): carrier_of(*(getattr(precision, r) for r in p)) for p in pairs}
        table = frozenset((pair, carrier) for pair, carrier in found.items() if carrier)
        return Carriers(np.zeros((), np.int32), (table,))

    @staticmethod
    def choose(options: Sequence["Carriers"], index: Int32) -> "Carriers":
        """`options[index]`, where the index may be traced."""
        tables, choice = choose_among([(each.tables, each.choice) for each in options], index)
        return Carriers(choice, tables)

    def only(self, pairs: Collection[RolePair], carriers: Collection[str]) -> "Carriers":
        """For a layer that multiplies only these pairs, on a device with only these carriers."""
        tables = tuple(
            frozenset((pair, each) for pair, each in table if pair in pairs and each in carriers)
            for table in self.tables
        )
        return dataclasses.replace(self, tables=tables)

    def between(self, left: str, right: str) -> "Carriers":
        """For the matmul whose operands take these roles."""
        return dataclasses.replace(self, roles=(left, right))

    @property
    def options(self) -> list[str | None]:
        """This matmul's carrier, for each choice."""
        return [dict(table).get(frozenset(self.roles)) for table in self.tables]

    def __bool__(self) -> bool:
        return any(self.tables)
