"""`verilog`: a unit's circuits as text, followed by the modules of `rtl/` that they use."""

import re
import textwrap
from pathlib import Path

from gfjax.hardware.buildable import buildable_unit, left_outside
from gfjax.hardware.circuit import Circuit, Instance
from gfjax.hardware.datapaths import HEADROOM, Design, design_of, total_register
from gfjax.hardware.units import Unit, read_precision
from gfjax.policy.precision import PrecisionLike

RTL = Path(__file__).parent / "rtl"
_WIDTH = 100
_PORTS = ("a", "b", "total", "c", "a_scale", "b_scale")
_NUMBERS = (
    "Between modules, a number is {nan, infinite, zero, sign, exponent, significand}. The exponent "
    "and the significand are unsigned. A zero has a significand of 0, and NaN overrides the other "
    "flags. The comment on each such wire gives its value."
)


def verilog(precision: PrecisionLike) -> str:
    """Synthesisable Verilog-2005 for one step of a precision's forward matmul.

    The module `dot` is combinational. `a` and `b` hold one chunk's codes of the activations and
    the weights, with lane 0 in the lowest bits. `c` and `result` are codes of the total. A
    block-scaled unit also takes `a_scale` and `b_scale`. `gfjax rtl` adds a testbench.

    Args:
        precision: A `Precision`, or a format. Its accumulator is a fused multiply-add, or an
            aligned, integer or exact adder. With none, it gets the unit that `cost` assumes.

    >>> text = gf.hardware.verilog(gf.Precision(matmul="e4m3", accumulator="h100"))
    >>> print(text[text.index("module dot (") : text.index(");", text.index("module"))].strip())
    module dot (
        input  wire [255:0] a,
        input  wire [255:0] b,
        input  wire [21:0] c,
        output wire [21:0] result
    """
    precision = read_precision(precision)
    unit = buildable_unit(precision)
    design = design_of(unit)
    circuits = design.circuits
    heads = describe(unit, design)
    heads[0] += ["", *left_outside(precision), _NUMBERS]
    parts = [comment(head) + _module(each) for head, each in zip(heads, circuits, strict=True)]
    used = [instance.module for each in circuits for instance in each.instances]
    return "\n".join([*parts, *_library(used)])


def comment(paragraphs: list[str]) -> str:
    """A format's name is a user's text, so it is escaped: it can neither end the line nor hide."""
    plain = (text.replace("×", "x").encode("unicode_escape").decode() for text in paragraphs)
    lines = (line for text in plain for line in textwrap.wrap(text, _WIDTH - 3) or [""])
    return "".join(f"// {_without_pragmas(line)}".rstrip() + "\n" for line in lines)


def _without_pragmas(line: str) -> str:
    """Tools obey a comment such as `synthesis translate_off`."""
    return re.sub(r"(?i)translate_", "translate-", line)


def describe(unit: Unit, design: Design) -> list[list[str]]:
    """For each of its circuits, what it is and what its ports hold."""
    total = "fp32" if unit.promotes_inside else str(unit.total.format)
    dot = [
        f"{unit}.",
        f"a and b hold {unit.a.format} and {unit.b.format} codes, with lane 0 in the lowest bits.",
    ]
    scales = [
        f"{port}_scale is the {x.scale.format or 'e8m0'} code of {port}'s block scale."
        if x.scale
        else f"{port}_scale is not used: {port} has no block scale."
        for port, x in unit.operands.items()
        if unit.scaled
    ]
    if "a_scale" in design.dot.inputs:
        dot += scales
    if register := design.register:
        dot.append(
            f"c and result are a fixed-point total of {register.width} bits in two's complement, "
            f"whose last bit is worth 2^{register.finest}. It holds 2^{HEADROOM} of the largest "
            "terms, and wraps beyond that. Start it at 0."
        )
        if register.flags:
            dot.append("Two more bits above it repeat its sign, or mark Inf and NaN.")
        return [dot, ["Rounds the finished total to the nearest fp32, with ties to even."]]
    if unit.promotes_inside:
        dot.append("The chunk is summed from zero, multiplied by the scales and added to c.")
    dot.append(f"c and result are {total} codes.")
    if design.second is None:
        return [dot]
    dot.append(f"Start c at 0, and after {unit.promote} terms give result to dot_promote.")
    second = [f"Adds a finished {total} total to c. c and result are fp32 codes."]
    if unit.factors:
        second += ["The total is first multiplied by its scales.", *scales]
    if unit.adder == "integer":
        second.append(
            f"The total cannot pass {total_register(unit).width} bits, so it reads those."
        )
    return [dot, second]


def ports_of(circuit: Circuit) -> dict[str, int]:
    """The bits of each input, and last of `result`."""
    inputs = {name: circuit.inputs[name] for name in _PORTS if name in circuit.inputs}
    return inputs | {"result": circuit.instances[-1].bits}


def _module(circuit: Circuit) -> str:
    ports = [
        f"    {'output' if name == 'result' else 'input '} wire [{bits - 1}:0] {name}"
        for name, bits in ports_of(circuit).items()
    ]
    in_lane = [each for each in circuit.instances if each.in_lane]
    blocks = []
    for each in circuit.instances:
        if not each.in_lane:
            blocks.append(_declaration(each) + _instantiation(each, each.output[1]))
        elif each is in_lane[-1]:
            blocks.append(_lanes(in_lane, circuit.lanes))
    body = textwrap.indent("\n".join(blocks), "  ")
    return f"module {circuit.name} (\n" + ",\n".join(ports) + f"\n);\n{body}endmodule\n"


def _lanes(instances: list[Instance], lanes: int) -> str:
    *inner, last = instances
    blocks = [_declaration(each) + _instantiation(each, each.output[1]) for each in inner]
    blocks.append(_instantiation(last, f"{last.output[1]}[i*{last.bits}+:{last.bits}]"))
    return (
        f"{_declaration(last, lanes)}genvar i;\ngenerate\n"
        f"  for (i = 0; i < {lanes}; i = i + 1) begin : lane\n"
        + textwrap.indent("\n".join(blocks), "    ")
        + "  end\nendgenerate\n"
    )


def _declaration(instance: Instance, lanes: int = 1) -> str:
    name = instance.output[1]
    if name == "result":
        return ""
    line = f"wire [{lanes * instance.bits - 1}:0] {name};"
    if (base := instance.base) is None:
        return f"{line}\n"
    return f"{line}  // significand * 2^(exponent {'-' if base < 0 else '+'} {abs(base)})\n"


def _instantiation(instance: Instance, output: str) -> str:
    def listed(pairs: dict[str, str]) -> str:
        text = ", ".join(f".{key}({value})" for key, value in pairs.items())
        lines = textwrap.wrap(text, _WIDTH - 10, break_long_words=False, break_on_hyphens=False)
        return "(\n" + "".join(f"    {line}\n" for line in lines) + ")"

    parameters = {
        key: f'"{value}"' if isinstance(value, str) else str(int(value))
        for key, value in instance.parameters.items()
    }
    port, wire = instance.output
    head = f"{instance.module} #{listed(parameters)}" if parameters else instance.module
    return f"{head} make_{wire} {listed(instance.inputs | {port: output})};\n"


def _library(modules: list[str]) -> list[str]:
    """The text of these modules, and of those that they use."""
    texts: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        if (name := waiting.pop(0)) not in texts:
            texts[name] = (RTL / f"{name}.v").read_text()
            waiting += re.findall(r"^ +(dot_\w+) #", texts[name], re.MULTILINE)
    return list(texts.values())
