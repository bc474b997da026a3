"""The kinds of adder. Each is a subclass of `Accumulator`, in a file with its `Scheme`."""

from gfjax.adders import aligned, chips, sequential
from gfjax.adders.accumulator import KINDS

# A new kind of adder is a class here. `gf.Accumulator(...)` is the first that takes its arguments.
KINDS.extend([chips.Chip, aligned.Aligned, sequential.Sequential])
