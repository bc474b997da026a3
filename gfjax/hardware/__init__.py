"""The price of a precision in silicon, and Verilog that computes its very bits."""

from gfjax.hardware.emit import verilog
from gfjax.hardware.pricing import Cost, cost
from gfjax.hardware.workload import Memory

__all__ = ["Cost", "Memory", "cost", "verilog"]
