"""The kinds of adder. Each is a subclass of `Accumulator`, in a file with its `Scheme`."""

from gfjax.adders import aligned, amd, chips, exact, integer, sequential, tree
from gfjax.adders.accumulator import KINDS

# A new kind of adder is a class here. `gf.Accumulator(...)` is the first that takes its arguments.
KINDS.extend([chips.Chip, amd.AmdChip, exact.ExactAdder, integer.IntegerAdder])
KINDS.extend([aligned.Aligned, tree.TreeAdder, sequential.Sequential])
