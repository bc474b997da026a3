"""Icarus Verilog and Yosys, which `make test` and `make hardware` install."""

import re
import shutil
import subprocess
from typing import NamedTuple

import pytest

SYNTHESIS = (
    "read_verilog dot.v; synth -top {top} -flatten -noabc; abc -g cmos2 -script {script}; "
    "delete t:$scopeinfo; opt_clean; check -assert; "
    "tee -o stat.txt stat -tech cmos; tee -o depth.txt ltp -noff"
)
FOR_AREA, FOR_DELAY = "+strash;dc2;map,-a;topo", "+strash;balance;map;topo"


def run(folder, *command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not on PATH; `make hardware` installs it")
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def run_testbench(folder, standard="-g2005"):
    """It must compile with no warning."""
    built = run(
        folder, "iverilog", standard, "-Wall", "-o", "testbench.vvp", "dot.v", "testbench.v"
    )
    assert (built.returncode, built.stdout + built.stderr) == (0, "")
    return run(folder, "vvp", "testbench.vvp")


def assert_passes(folder):
    done = run_testbench(folder)
    assert (done.returncode, done.stdout.strip()) == (0, "PASS"), done.stdout


def drive(folder, module, **inputs):
    """The results of a module in dot.v, from a testbench that knows only its ports' names."""
    text = (folder / "dot.v").read_text()
    head = text[text.index(f"module {module} (") :].partition(");")[0]
    bits = {name: int(top) + 1 for top, name in re.findall(r"\[(\d+):0\] (\w+)", head)}
    assert bits.keys() == {*inputs, "result"}
    rows = list(zip(*inputs.values(), strict=True))
    lines = (" ".join(f"{int(code):x}" for code in row) + "\n" for row in rows)
    (folder / "given.txt").write_text("".join(lines))
    (folder / "driver.v").write_text(f"""module driver;
      {" ".join(f"reg [{bits[name] - 1}:0] {name};" for name in inputs)}
      wire [{bits["result"] - 1}:0] result;
      {module} unit({", ".join(f".{name}({name})" for name in bits)});
      integer file;
      initial begin
        file = $fopen("given.txt", "r");
        while ($fscanf(file, "{"%h " * len(inputs)}", {", ".join(inputs)}) == {len(inputs)})
          #1 $display("%h", result);
      end
    endmodule""")
    built = run(folder, "iverilog", "-s", "driver", "-o", "driver.vvp", "dot.v", "driver.v")
    assert built.returncode == 0, built.stderr
    results = [int(line, 16) for line in run(folder, "vvp", "driver.vvp").stdout.split()]
    assert len(results) == len(rows)
    return results


class Gates(NamedTuple):
    transistors: int
    depth: int  # the gates on the longest path


def synthesise(folder, text, top="dot", script=FOR_AREA):
    """Into NAND, NOR and NOT gates. A latch, a loop or an undriven wire fails."""
    (folder / "dot.v").write_text(text)
    done = run(folder, "yosys", "-q", "-p", SYNTHESIS.format(top=top, script=script))
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    count = re.search(r"number of transistors: +(\d+)$", (folder / "stat.txt").read_text(), re.M)
    depth = re.search(r"length=(\d+)", (folder / "depth.txt").read_text())
    return Gates(int(count[1]), int(depth[1]))
