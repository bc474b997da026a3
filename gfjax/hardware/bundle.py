"""The folder that `gfjax rtl` writes: a unit, its testbench and the vectors."""

import hashlib
import json
from pathlib import Path
from typing import Any

from gfjax.errors import GfjaxError, check_count
from gfjax.files import SCHEMA, fingerprint, sha256_of, to_json, write_file
from gfjax.hardware.buildable import buildable_unit, left_outside
from gfjax.hardware.circuit import Circuit
from gfjax.hardware.datapaths import design_of
from gfjax.hardware.emit import comment, ports_of, verilog
from gfjax.hardware.pricing import cost_of
from gfjax.hardware.vectors import Columns, vectors_of
from gfjax.policy.precision import Precision

COUNT = 3000
LEAST_COUNT, MOST_PRODUCTS = 100, 2**22
_MANIFEST = "unit.json"
_SHOWN = 10  # mismatches


def write_unit(
    out: Path, precision: Precision, *, count: int = COUNT, seed: int = 0
) -> dict[str, Any]:
    """Writes `dot.v`, `testbench.v`, a `$readmemh` file for each port, and a manifest.

    It replaces only files that it wrote and that nobody has changed. It returns the manifest.
    """
    unit = buildable_unit(precision)
    check_count("count", count, least=LEAST_COUNT, most=min(MOST_PRODUCTS // unit.lanes, 10**6))
    check_count("seed", seed, least=0)
    circuits = design_of(unit).circuits
    hex_files = {_file(each, port) for each in circuits for port in ports_of(each)}
    replaceable = _replaceable(out, {"dot.v", "testbench.v", _MANIFEST, *hex_files})

    vectors = vectors_of(unit, count, seed)
    files = {"dot.v": verilog(precision), "testbench.v": _testbench(circuits, vectors)}
    for circuit in circuits:
        for port, bits in ports_of(circuit).items():
            codes = vectors[circuit.name][port]
            files[_file(circuit, port)] = "".join(f"{code:0{-(-bits // 4)}x}\n" for code in codes)
    cost = cost_of(unit)
    manifest = {
        "schema": SCHEMA,
        "unit": cost.unit,
        "lanes": cost.lanes,
        "area": cost.area,
        "energy": cost.energy,
        "parts": cost.parts,
        "outside": left_outside(precision),
        "modules": {each.name: ports_of(each) for each in circuits},
        "seed": seed,
        "vectors": {name: len(columns["result"]) for name, columns in vectors.items()},
        "files": {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()},
    }
    # The manifest comes first and knows both versions, so a write that is cut off can be repeated.
    _write_manifest(out, manifest | {"replaced": replaceable})
    for name in replaceable.keys() - files.keys():
        (out / name).unlink()
    for name, text in files.items():
        write_file(out / name, text)
    _write_manifest(out, manifest)
    return manifest


def _write_manifest(out: Path, manifest: dict[str, Any]) -> None:
    write_file(out / _MANIFEST, to_json(manifest | {"checksum": fingerprint(manifest)}) + "\n")


def _read_manifest(path: Path) -> dict[str, Any] | None:
    """If gfjax wrote it so."""
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    checksum = manifest.pop("checksum", None) if isinstance(manifest, dict) else None
    return manifest if checksum == fingerprint(manifest) else None


def _replaceable(out: Path, wanted: set[str]) -> dict[str, str]:
    """The hashes of an earlier unit's files. It refuses a folder where others are in the way."""
    if not out.exists():
        return {}
    if not out.is_dir():
        raise GfjaxError(f"{out} is a file; choose a folder with `out=`")
    manifest, ours = _read_manifest(out / _MANIFEST), {}
    for path in sorted(out.iterdir(), key=lambda path: (path.name != _MANIFEST, path)):
        name, is_plain = path.name, path.is_file() and not path.is_symlink()
        known = [(manifest or {}).get(key, {}).get(name) for key in ("files", "replaced")]
        if is_plain and any(known) and (digest := sha256_of(path)) in known:
            ours[name] = digest
        elif name in wanted and not (name == _MANIFEST and manifest and is_plain):
            raise GfjaxError(
                f"{path} is not as gfjax wrote it, and would be overwritten; move it, or choose "
                "another folder with `out=`"
            )
    return ours


def _file(circuit: Circuit, port: str) -> str:
    name = "expected" if port == "result" else port
    return f"{name}.hex" if circuit.name == "dot" else f"{circuit.name}.{name}.hex"


def _testbench(circuits: list[Circuit], vectors: dict[str, Columns]) -> str:
    head = [
        "Run it in this folder. It prints PASS, or shows the first mismatches and stops with a "
        "status that is not 0. Each file has a line for each vector."
    ]
    counts = {name: len(columns["result"]) for name, columns in vectors.items()}
    tasks = "\n".join(_check(each, counts[each.name]) for each in circuits)
    calls = "".join(f"    check_{each.name};\n" for each in circuits)
    return f"""{comment(head)}module testbench;
  integer errors = 0;
  integer n;

{tasks}
  initial begin
{calls}    if (errors != 0) $fatal(1, "FAIL: %0d mismatches", errors);
    $display("PASS");
    $finish(0);
  end
endmodule
"""


def _check(circuit: Circuit, count: int) -> str:
    """One module under test, and the task that drives it."""
    name, ports = circuit.name, ports_of(circuit)
    *inputs, _ = ports
    lines = [f"reg  [{ports[port] - 1}:0] {name}_{port};" for port in inputs]
    lines.append(f"wire [{ports['result'] - 1}:0] {name}_result;")
    lines += [f"reg  [{n - 1}:0] {name}_{port}_all[0:{count - 1}];" for port, n in ports.items()]
    lines += ["", f"{name} {name}_under_test ("]
    lines.append(",\n  ".join(f"    .{port}({name}_{port})" for port in ports))
    lines += [");", "", f"task check_{name};", "  begin"]
    lines += [f'    $readmemh("{_file(circuit, port)}", {name}_{port}_all);' for port in ports]
    lines.append(f"    for (n = 0; n < {count}; n = n + 1) begin")
    lines += [f"      {name}_{port} = {name}_{port}_all[n];" for port in inputs]
    result, expected = f"{name}_result", f"{name}_result_all[n]"
    lines += [
        "      #1;",
        f"      if (({result} == {expected}) !== 1'b1) begin  // an unknown bit fails too",
        "        errors = errors + 1;",
        f"        if (errors <= {_SHOWN})",
        f'          $display("{name}, line %0d: got %h, expected %h",',
        f"                   n + 1, {result}, {expected});",
        "      end",
        "    end",
        "  end",
        "endtask",
    ]
    return "".join(f"  {line}".rstrip() + "\n" for line in lines)
