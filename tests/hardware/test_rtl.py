"""`gfjax rtl`: its folder, its ports and its refusals."""

import json
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest

import gfjax as gf
from gfjax.cli import main
from gfjax.hardware import bundle
from tests.hardware.tools import assert_passes, run

P, Q, A = gf.Precision, gf.Quantizer, gf.Accumulator
SMALL = ("--format", "e4m3", "--accumulator", "fp16")


@pytest.fixture
def rtl(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments, out="unit"):
        with pytest.raises(SystemExit) as stop:
            main(["rtl", "--count", "100", f"--out={out}", *arguments])
        return stop.value.code, *capsys.readouterr()

    return call


def contents(folder="unit"):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def ports(precision, module="dot"):
    text = gf.hardware.verilog(precision)
    head = text[text.index(f"module {module} (") :].partition(");")[0]
    return {name: int(top) + 1 for top, name in re.findall(r"\[(\d+):0\] (\w+)", head)}


@pytest.mark.parametrize("out", ["my unit's $HOME", "-x"])
def test_it_prints_the_cost_and_a_command_that_passes(rtl, out):
    adder = A("fp32", chunk=4, align=25)
    code, printed, _ = rtl("--accumulator", "{format: fp32, chunk: 4, align: 25}", out=out)
    precision = P(matmul="gf16", accumulator=adder)
    assert code == 0
    assert f"{gf.hardware.cost(precision).area:,.0f} transistors" in printed
    assert Path(out, "dot.v").read_text() == gf.hardware.verilog(precision)
    assert_passes(out)
    command = printed.splitlines()[-1]
    assert Path(shlex.split(command)[1]).samefile(out)
    assert run(".", "sh", "-c", command).stdout == "PASS\n"


def test_operands_may_differ_and_an_integer_needs_no_scale(rtl):
    code, printed, _ = rtl(
        "--format", "posit8", "--weights", "int4", "--accumulator", "exact", "--json"
    )
    unit = json.loads(printed)
    assert code == 0 and unit["outside"] == []
    assert (unit["modules"]["dot"]["a"], unit["modules"]["dot"]["b"]) == (8, 4)
    assert_passes("unit")


def test_the_ports_hold_a_chunk_and_a_total():
    assert ports("gf16") == {"a": 256, "b": 256, "c": 32, "result": 32}
    assert ports(P(matmul="gf12", accumulator="gf20")) == {"a": 12, "b": 12, "c": 20, "result": 20}
    scaled = {"c": 32, "a_scale": 8, "b_scale": 8, "result": 32}
    assert ports("mxfp8") == {"a": 128, "b": 128, **scaled}
    assert ports("nvfp4") == {"a": 64, "b": 64, **scaled}
    assert ports("mxint8") == ports("int8") == {"a": 128, "b": 128, "c": 32, "result": 32}
    assert ports("mxint8", "dot_promote") == {"total": 32, **scaled}
    # Products of e4m3 lie from 2^-18 to below 2^18. Then come headroom, a sign and two flags.
    assert ports(P(matmul="e4m3", accumulator="exact"), "dot_round") == {"total": 55, "result": 32}


def test_it_says_what_is_left_outside(rtl):
    printed = rtl("--format", "{format: uint8, scale: channel}", "--accumulator", "int32")[1]
    for text in (printed, Path("unit/dot.v").read_text()):
        assert "Zero points are applied outside" in text and "tensor or channel" in text


def test_a_second_unit_replaces_the_first_and_nothing_else(rtl):
    rtl("--format", "mxfp4", "--accumulator", "exact")
    Path("unit/notes.txt").write_text("mine")
    Path("unit/a_scale.hex").write_text("mine now")
    assert rtl(*SMALL)[0] == rtl(*SMALL, out="fresh")[0] == 0
    assert contents() == contents("fresh") | {"notes.txt": b"mine", "a_scale.hex": b"mine now"}


@pytest.mark.parametrize("name", ["dot.v", "testbench.v", "expected.hex", "unit.json"])
@pytest.mark.parametrize("how", ["own", "edited", "link", "folder"])
def test_a_users_file_is_never_overwritten(rtl, name, how):
    path = Path("unit", name)
    path.parent.mkdir()
    if how == "edited":
        rtl(*SMALL)
        path.write_text(path.read_text().replace("0", "1", 1))
    elif how == "own":
        path.write_text("{}")
    elif how == "link":
        path.symlink_to("elsewhere")
    else:
        path.mkdir()
    before = {p: p.is_file() and p.read_bytes() for p in path.parent.iterdir()}
    code, _, error = rtl(*SMALL)
    assert code == 2 and "would be overwritten" in error and "--out" in error
    assert str(path) in error
    assert {p: p.is_file() and p.read_bytes() for p in path.parent.iterdir()} == before


def test_a_write_that_was_cut_off_can_be_repeated(rtl):
    rtl("--format", "e5m2", "--accumulator", "bf16")
    write = bundle.write_file

    def failing(path, text):
        if path.name == "b.hex":
            raise OSError(28, "No space left on device")
        write(path, text)

    with mock.patch.object(bundle, "write_file", failing):
        assert rtl("--format", "e3m2", "--accumulator", "fp32")[0] == 2
    assert rtl(*SMALL)[0] == rtl(*SMALL, out="fresh")[0] == 0
    assert contents() == contents("fresh")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--format", "gf61"), "--format: unknown format"),
        (("--accumulator", "h100"), "no tensor core for gf16"),
        (("--accumulator", "int32"), "products of integers"),
        (("--format", "nf4"), "nearest unit"),
        (("--count", "5"), "count must be"),
        (("--accumulator", "{format: exact, chunk: 4096}", "--count", "5000"), "count must be"),
    ],
)
def test_bad_input_writes_nothing(rtl, arguments, cause):
    code, _, error = rtl(*arguments)
    assert code == 2 and cause in error
    assert not Path("unit").exists()


@pytest.mark.parametrize(
    ("operands", "adder", "cause"),
    [
        ("nf4", None, "codebook"),
        (gf.Codebook([-1, 0, 1]), "exact", "codebook"),
        ("gf16", Q("gf16", rounding="stochastic"), "stochastic"),
        ("takum16", "takum16", "a total is"),
        ("gf16", A("fp32", chunk=8), "inside a chunk"),
        ("nvfp4", A("fp32", chunk=6, tree=True), "inside a chunk"),
        ("gf16", A("fp32", chunk=10**5, inner="gf16"), "inside a chunk"),
        ("gf16", A("fp32", product="gf16"), "each product"),
        ("bf16", "mi100", "AMD"),
        (Q("fp16", scale=gf.Scale(32)), A("mi300", promote=16), "AMD"),
        ("mxfp8", A("fp32", chunk=64, align=20), "divide the block of 32"),
        (Q("e4m3", scale=gf.Scale(16, "e8m0")), "b200", "divide the block of 16"),
        (Q("int8", scale=gf.Scale(24)), None, "divide the block of 24"),
        (Q("e4m3", scale=gf.Scale(128)), "exact", "rounded to float32"),
        ("e4m3", A("exact", chunk=5000), "at most 4096"),
    ],
    ids=str,
)
def test_a_refusal_names_a_unit_that_can_be_built(operands, adder, cause):
    with pytest.raises(gf.GfjaxError, match=cause) as refusal:
        gf.hardware.verilog(P(matmul=operands, accumulator=adder))
    nearest = eval(
        str(refusal.value).partition("can be built is ")[2],
        {n: getattr(gf, n) for n in ("Precision", "Accumulator", "Quantizer", "Scale")},
    )
    assert "module dot (" in gf.hardware.verilog(nearest)


def test_a_formats_name_stays_in_its_comment(tmp_path):
    name = 'x\nmodule evil; */ `define Y "\\\n// synthesis translate_off é'
    precision = P(matmul=gf.Format(3, 3, bias=2).named(name), accumulator="fp16")
    bundle.write_unit(tmp_path, precision, count=100)
    text = (tmp_path / "dot.v").read_text()
    assert text.isascii() and "translate_off" not in text
    assert all(line.startswith("//") for line in text.splitlines() if "evil" in line)
    assert "evil" in text
    assert_passes(tmp_path)
