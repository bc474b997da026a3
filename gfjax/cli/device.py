"""`gfjax selftest`. The checks are imported late, to keep `--help` quick."""

import sys
from typing import Any

import typer

from gfjax.cli.output import JsonFlag, print_table
from gfjax.files import to_json

_PRECISIONS = {23: "float32", 10: "TF32", 7: "bfloat16"}


def selftest(as_json: JsonFlag = False) -> None:
    """Describe this device, and check gfjax on it bit for bit. Exits with 1 on a wrong bit."""
    from gfjax.testing.selftest import selftest

    report = selftest(lambda name: print(f"checking {name}", file=sys.stderr))
    if as_json:
        print(to_json(report))
    else:
        _print_device(report["device"])
        _print_adders(report["tensor_cores"])
        _print_checks(report)
    raise typer.Exit(0 if report["passed"] else 1)


def _print_device(device: dict[str, Any]) -> None:
    flushed = [place for place, flushes in device["flushes_subnormals"].items() if flushes]
    bits = device["matmul_mantissa_bits"]
    print(
        f"Device: {device['kind']} ({device['platform']}, 1 of {device['count']}), "
        f"with JAX {device['jax']}",
        f"Subnormal float32: {'flushed in ' + ' and '.join(flushed) if flushed else 'kept'}",
        f"Default matmul: {bits} mantissa bits"
        + (f", as in {_PRECISIONS[bits]}" if bits in _PRECISIONS else ""),
        "",
        sep="\n",
    )
    rows = [(name, _conversions(f), _matmul(f)) for name, f in device["formats"].items()]
    print_table(("dtype", "the device's conversion", "its matmul"), rows, left=range(3))


def _conversions(facts: dict[str, Any]) -> str:
    if facts["conversions"] is None:
        return "refused"
    if not facts["conversions_differ"]:
        return "exact"
    example = "{x:.9g} gives {gave:.9g}".format(**facts["first_difference"])
    return f"{facts['conversions_differ']} of {facts['conversions']} differ: {example}"


def _matmul(facts: dict[str, Any]) -> str:
    if facts["matmul_speed"] is None:
        return "refused" if "refusal" in facts else "wrong"
    return f"{facts['matmul_speed']:.2g}× float32's speed"


def _print_adders(found: dict[str, dict[str, Any]] | None) -> None:
    if found is None:
        return
    unknown = "no row of `gfjax chips`"
    rows = [
        (fmt, "refused" if each["error"] else ", ".join(each["matches"]) or unknown)
        for fmt, each in found.items()
    ]
    print()
    print_table(("operands", "the device's matmul adds as"), rows, left=range(2))


def _print_checks(report: dict[str, Any]) -> None:
    def row(name: str, outcome: dict[str, Any]) -> tuple[str, ...]:
        result = "WRONG" if outcome["wrong"] else "DID NOT RUN" if outcome["error"] else "right"
        return name, f"{outcome['values']:,}", f"{outcome['wrong']:,}", result

    outcomes = report["checks"]
    print()
    print_table(
        ("check", "values", "wrong", "result"), map(row, outcomes, outcomes.values()), (0, 3)
    )
    for name, outcome in outcomes.items():
        if case := outcome["first_wrong"]:
            print(f"\nFirst wrong case in {name}: {case['case']}, at {case['index']}")
            shown = case["inputs"] | {"gave": case["actual"], "expected": case["expected"]}
            print(*(f"  {label}: {value}" for label, value in shown.items()), sep="\n")
        if outcome["error"]:
            print(f"\nCould not run {name}: {outcome['error']}")
    print()
    failed = [name for name, outcome in outcomes.items() if not outcome["passed"]]
    print(f"Failed: {'; '.join(failed)}." if failed else "Every check passed on this device.")
