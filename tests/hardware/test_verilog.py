"""The Verilog, run by Icarus, against the exact reference, the simulator and measured chips."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax.adders.adder import Adder
from gfjax.adders.scheme import Factor, is_mx
from gfjax.hardware.buildable import buildable_unit
from gfjax.hardware.bundle import write_unit
from gfjax.hardware.cases import Port
from gfjax.hardware.datapaths import design_of
from gfjax.hardware.vectors import register_value
from tests.hardware.tools import assert_passes, drive, run_testbench
from tests.hardware.units import STANDARD, STUDY, random_precision
from tests.support import assert_same_bits, normal, outside_data

P, Q, A = gf.Precision, gf.Quantizer, gf.Accumulator
LONG = pytest.mark.hardware
INT8 = Q("int8", scale=1)


def read(folder, name):
    return [int(line, 16) for line in (folder / f"{name}.hex").read_text().split()]


def lanes_of(words, bits, lanes):
    return np.array([[word >> (i * bits) & (2**bits - 1) for i in range(lanes)] for word in words])


def words_of(codes, bits):
    return [sum(int(code) << (i * bits) for i, code in enumerate(row)) for row in np.asarray(codes)]


def is_float32(x):
    with np.errstate(over="ignore"):
        return np.isnan(x) | (x.astype(np.float32) == x)


def factor_of(unit, name, folder):
    """One operand of a folder's vectors as the adder's kernel takes it, but in float64."""
    operand = unit.operands[name]
    port = Port(operand.format)
    values = port.values(lanes_of(read(folder, name), port.bits, unit.lanes)).T
    if not operand.scale or (name in unit.factors and not unit.promotes_inside):
        return Factor(values)
    scale = Port(operand.scale.format).values(np.array(read(folder, f"{name}_scale")))
    scale = np.broadcast_to(scale, values.shape)
    if not unit.accumulator.takes_elements:
        return Factor(values * scale)
    if is_mx(operand.scale):
        return Factor(np.where(np.isnan(scale), np.nan, values), np.frexp(scale)[1] - 1)
    return Factor(values, scales=scale)


def simulated_exact(a, b, c, register):
    """The wide total goes in as three more products, where they can make it up."""
    c = np.array([float(register_value(code, register)) for code in c])
    power = np.ldexp(1.0, np.clip(np.frexp(c)[1], -126, 127))
    rest, pieces = c / power, []
    for _ in range(3):
        pieces.append(rest.astype(np.float32))
        rest = np.where(np.isfinite(rest), rest - pieces[-1], 0)
    a, b = np.concatenate([a, pieces]), np.concatenate([b, [power] * 3])
    precision = P(accumulator="exact")
    found = gf.matmul(np.float32(a.T[:, None]), np.float32(b.T[..., None]), precision).ravel()
    wraps = np.abs((a * b).sum(0)) >= 2.0 ** (register.width + register.finest - 1)
    is_whole = (rest == 0) & (np.isfinite(pieces[0]) == np.isfinite(c))
    return found, is_whole & ~wraps


def simulated(precision, folder):
    """The simulator's answers to a folder's vectors, and which of them float32 can state."""
    unit, c = buildable_unit(precision), read(folder, "c")
    a, b = (factor_of(unit, name, folder) for name in "ab")
    stated = (is_float32(a.elements) & is_float32(b.elements)).all(0)
    if register := design_of(unit).register:
        found, has_total = simulated_exact(a.elements, b.elements, c, register)
        return found, stated & has_total
    adder, quantizers = unit.accumulator, [precision.activations, precision.weights]
    if unit.promotes_inside:
        adder = precision.accumulator or adder
        if unit.adder == "aligned" and not precision.accumulator:
            adder = A(adder.format, **adder.options, promote=unit.promote)
    elif unit.factors:  # `dot` sums the bare elements
        quantizers = [
            Q(q.format) if name in unit.factors else q
            for name, q in zip("ab", quantizers, strict=True)
        ]
    scheme, c = adder.scheme(*quantizers), result_port(unit).values(np.array(c))
    a, b = jax.tree.map(lambda x: x if x.dtype == np.int32 else np.float32(x), (a, b))
    if unit.adder == "integer" and not unit.promotes_inside:  # `initial` would wait in float32
        with jax.enable_x64(True):
            found = jax.jit(scheme.add_span)(jnp.asarray(c), a.elements, b.elements)
            return np.float32(found / (unit.a.format.smallest * unit.b.format.smallest)), stated
    return jax.jit(scheme.dot)(a, b, Adder.of(adder, {}).registers, np.float32(c)), stated


def result_port(unit):
    return Port(gf.get_format("fp32") if unit.promotes_inside else unit.total.format)


def check(precision, folder, count):
    manifest = write_unit(folder, precision, count=count)
    assert_passes(folder)
    return manifest["vectors"]["dot"]


def check_with_simulator(precision, folder, count):
    vectors, unit = check(precision, folder, count), buildable_unit(precision)
    with np.errstate(all="ignore"):
        found, stated = simulated(precision, folder)
    codes = read(folder, "dot_round.expected" if unit.adder == "exact" else "expected")
    expected = result_port(unit).values(np.array(codes))
    assert_same_bits(np.asarray(found)[stated], expected[stated])
    assert stated.sum() >= 2 / 3 * count, (vectors, stated.sum())


@pytest.mark.parametrize("seed", range(100, 116))
def test_small_random_units_pass_their_testbenches(seed, tmp_path):
    assert check(random_precision(seed, lanes=(1, 2, 3)), tmp_path, 270) > 200


def test_a_fused_multiply_add_gives_the_simulators_bits(tmp_path):
    check_with_simulator(P(matmul="gf16", accumulator="gf16"), tmp_path, 450)


@LONG
@pytest.mark.parametrize("seed", range(48))
def test_random_units_give_the_simulators_bits(seed, tmp_path):
    check_with_simulator(random_precision(seed), tmp_path, 3000)


@LONG
@pytest.mark.parametrize("precision", [*STANDARD.values(), *STUDY.values()], ids=str)
def test_the_manuals_units_give_the_simulators_bits(precision, tmp_path):
    check_with_simulator(precision, tmp_path, 900)


@LONG
@pytest.mark.parametrize("seed", range(200, 400))
def test_more_random_units_pass_their_testbenches(seed, tmp_path):
    check(random_precision(seed, lanes=(1, 2, 3, 4)), tmp_path, 180)


@LONG
@pytest.mark.parametrize(("chip", "fmt"), [("a100", "bf16"), ("v100", "fp16"), ("b200", "mxfp8")])
def test_chips_give_the_simulators_bits(chip, fmt, tmp_path):
    check_with_simulator(P(matmul=fmt, accumulator=chip), tmp_path, 900)


@pytest.mark.parametrize(
    ("fmt", "rows"),
    [
        ("e4m3", 50),
        *(pytest.param(f, 1000, marks=LONG) for f in ("e4m3", "e5m2", "fp16", "bf16", "tf32")),
    ],
)
def test_the_h100_gives_the_measured_results(fmt, rows, tmp_path):
    with np.load(outside_data("tensor_cores.npz")) as data:
        a, b, c, d = (data[f"h100.{fmt}.{x}"][:rows] for x in "abcd")
    precision = P(matmul=fmt, accumulator="h100")
    (tmp_path / "dot.v").write_text(gf.hardware.verilog(precision))
    unit = buildable_unit(precision)
    operand, total = Port(unit.a.format), Port(unit.total.format)
    codes = total.codes(np.float64(c))
    for start in range(0, a.shape[1], unit.lanes):
        chunk = (operand.codes(np.float64(x[:, start : start + unit.lanes])) for x in (a, b))
        x, y = (words_of(each, operand.bits) for each in chunk)
        codes = drive(tmp_path, "dot", a=x, b=y, c=codes)
    assert len(d) == rows
    assert_same_bits(np.float32(total.values(np.array(codes))), d)


def encoded(x, quantizer):
    """The codes of each row's elements, and of its blocks' scales."""
    if not quantizer.scale or quantizer.scale.is_given:
        return gf.encode(x, quantizer.format), None
    codes, scales = gf.encode_scaled(x, quantizer)
    if quantizer.scale.two_level:
        assert scales.tensor == 1
        scales = scales.block
    return codes, np.asarray(scales).view(f"u{scales.dtype.itemsize}")


@LONG
@pytest.mark.parametrize(
    ("operands", "adder"),
    [
        ("mxfp8", A("fp32", chunk=16, align=25)),
        ("mxfp4", "bf16"),
        ("mxfp6_e3m2", A("exact", chunk=8)),
        ("mxint8", A("int32", chunk=16)),
        ("mxint8", A("int16", chunk=32)),
        ("nvfp4", A("fp32", chunk=16, align=25, promote=16)),
        ("nvfp4", A("fp16", chunk=8, align=3, promote=16)),
        (Q("e4m3", scale=gf.Scale(32)), A("h100", promote=32)),
        ("e5m2", A("bf16", chunk=4, align=9, promote=16)),
        ("posit16", A("exact", chunk=4)),
        (INT8, A("int16", chunk=4)),
    ],
    ids=str,
)
def test_whole_sums_are_those_of_matmul(operands, adder, tmp_path):
    """Codes from `encode` go through `dot` chunk by chunk, and then through its second module."""
    precision, rows, length = P(matmul=operands, accumulator=adder), 40, 64
    quantizer, unit = precision.weights, buildable_unit(precision)
    x, w = (40 * normal(seed, rows, length) * 2 ** normal(seed + 2, rows, 1) / 8 for seed in (0, 1))
    x[0, 0] = w[0, 0] = 6 * 448  # which makes NVFP4's scale for the tensor 1
    (a, a_scales), (b, b_scales) = encoded(x, quantizer), encoded(w, quantizer)
    (tmp_path / "dot.v").write_text(gf.hardware.verilog(precision))
    design = design_of(unit)
    total = promoted = [0] * rows
    for start in range(0, length, unit.lanes):
        chunk, scales = slice(start, start + unit.lanes), {}
        if a_scales is not None:
            block = start // quantizer.scale.block[-1]
            scales = {"a_scale": a_scales[:, block], "b_scale": b_scales[:, block]}
        given = {k: words_of(v[:, chunk], quantizer.format.bits) for k, v in (("a", a), ("b", b))}
        total = drive(
            tmp_path, "dot", **given, c=total, **scales if "a_scale" in design.dot.inputs else {}
        )
        if unit.promote and design.second and chunk.stop % unit.promote == 0:
            promoted = drive(tmp_path, "dot_promote", total=total, c=promoted, **scales)
            total = [0] * rows
    if design.register:
        promoted = drive(tmp_path, "dot_round", total=total)
    is_float = design.second or unit.promotes_inside
    port = Port(gf.get_format("fp32") if is_float else unit.total.format)
    found = port.values(np.array(promoted if design.second else total))
    assert_same_bits(np.float32(found), np.diag(gf.matmul(x, w.T, precision)))


@pytest.mark.parametrize(
    "name",
    [
        *("posit3", "posit8e0", "posit6e3", "takum8", "float8_e4m3fnuz", "e5m0"),
        *(pytest.param(name, marks=LONG) for name in ("posit16", "takum12", "takum16", "gf16")),
    ],
)
def test_every_code_has_its_value(name, tmp_path):
    """So do the takums that float32 cannot hold."""
    precision = P(activations=name, weights=Q("uint1", scale=1), accumulator="exact")
    (tmp_path / "dot.v").write_text(gf.hardware.verilog(precision))
    register, count = design_of(buildable_unit(precision)).register, 2 ** gf.get_format(name).bits
    results = drive(tmp_path, "dot", a=range(count), b=[1] * count, c=[0] * count)
    for code, result in enumerate(results):
        found, value = register_value(result, register), gf.testing.decode_exact(code, name)
        assert math.isnan(found) if math.isnan(value) else found == value


FMA, ALIGNED = (
    P(matmul="gf16", accumulator="fp16"),
    P(matmul="e5m2", accumulator=A("fp16", chunk=3, align=12)),
)
EXACT, INTEGER = (
    P(matmul="e5m2", accumulator=A("exact", chunk=2)),
    P(matmul=INT8, accumulator=A("int16", chunk=2)),
)
TRUNCATING = P(matmul="bf16", accumulator=A(Q("fp32", rounding="toward_zero"), chunk=2, align=25))
POSIT = P(activations="takum12", weights="posit8", accumulator="posit8")
MX = P(matmul="mxfp8", accumulator=A("fp32", chunk=2, align=20))
# Each is a slip that spoils only rare results: (unit, the right text, the wrong one).
SLIPS = [
    (FMA, "guard && (sticky || odd)", "guard"),
    (FMA, "guard && (sticky || odd)", "guard && odd"),
    (FMA, "|padded[DIGITS:0]", "padded[DIGITS]"),
    (FMA, "| (|(shifted << (WIDTH - (1 << step))))", ""),
    (FMA, "x_sign || y_sign : x_sign && y_sign", "x_sign || y_sign : x_sign"),
    (FMA, "(infinite && zero)", "1'b0"),
    (FMA, "(x_inf && y_inf && subtracts)", "1'b0"),
    (FMA, "field | subnormal", "field"),
    (FMA, "rounded > LARGEST", "rounded >= LARGEST"),
    (FMA, "{DIGITS{flips}}) + flips", "{DIGITS{flips}})"),
    (FMA, ": sign && !gives_nan", ": sign && !gives_nan && !vanishes"),
    (ALIGNED, "if (!zero) tree", "tree"),
    (ALIGNED, "if (!c_zero && c_place", "if (c_place"),
    (ALIGNED, "(plus_inf && minus_inf)", "1'b0"),
    (ALIGNED, "{TERM{sign}}} + sign", "{TERM{sign}}}"),
    (TRUNCATING, "field >= INFINITE", "field > INFINITE"),
    (MX, "{&code, 3'b000", "{1'b0, 3'b000"),
    (MX, "|(height >> REACH) ?", "1'b0 ?"),
    (P(matmul="bf16", accumulator="a100"), "if (LOWEST > top) top = LOWEST;", ""),
    (EXACT, "(c >> WIDTH) ^ {2{c[WIDTH-1]}}", "2'b00"),
    (EXACT, "guard && (sticky || odd)", "guard"),
    (INTEGER, "|high && ~&high", "|high && !high[1]"),
    (POSIT, "(up && ~&cut)", "up && !(&cut && 1'b0) || &cut"),
    (POSIT, "(nearest && ~|cut)", "1'b0"),
    (POSIT, "guard && (sticky || odd)", "guard"),
]


@pytest.mark.parametrize(
    ("precision", "right", "wrong"),
    [pytest.param(*slip, marks=[LONG] if i else [], id=str(i)) for i, slip in enumerate(SLIPS)],
)
def test_a_testbench_fails_for_a_slip_in_a_hard_case(precision, right, wrong, tmp_path):
    write_unit(tmp_path, precision)
    text = (tmp_path / "dot.v").read_text()
    assert right in text
    (tmp_path / "dot.v").write_text(text.replace(right, wrong))
    done = run_testbench(tmp_path)
    assert done.returncode != 0
    assert "FAIL" in done.stdout and "PASS" not in done.stdout


def with_stuck_bit(text, port, bit, value):
    """`dot` becomes a wrapper around itself, in which one bit of one port is stuck."""
    head = text[text.index("module dot (") :].partition(");")[0] + ");"
    bits = {name: int(top) + 1 for top, name in re.findall(r"\[(\d+):0\] (\w+)", head)}

    def stuck(name):
        mask = f"{bits[port]}'d{1 << bit}"
        return f"{name} | {mask}" if value else f"{name} & ~{mask}"

    inputs = [f".{name}({stuck(name) if name == port else name})" for name in bits][:-1]
    return text.replace("module dot (", "module sound (") + (
        f"{head} wire [{bits['result'] - 1}:0] own; sound unit({', '.join(inputs)}, .result(own));"
        f"assign result = {stuck('own') if port == 'result' else 'own'}; endmodule"
    )


@pytest.mark.parametrize("step", [23, pytest.param(1, marks=LONG)])
def test_a_testbench_fails_for_any_stuck_bit(step, tmp_path):
    precision = P(matmul="mxfp4", accumulator=A("fp16", chunk=2, align=12))
    ports = write_unit(tmp_path, precision, count=180)["modules"]["dot"]
    text = (tmp_path / "dot.v").read_text()
    faults = [(port, bit, x) for port, bits in ports.items() for bit in range(bits) for x in (0, 1)]
    for fault in faults[::step]:
        (tmp_path / "dot.v").write_text(with_stuck_bit(text, *fault))
        assert run_testbench(tmp_path).returncode != 0, fault


@pytest.mark.parametrize("name", ["a.hex", "expected.hex", "dot_round.expected.hex"])
def test_a_testbench_fails_without_its_vectors(name, tmp_path):
    write_unit(tmp_path, EXACT, count=100)
    assert run_testbench(tmp_path, "-g2012").returncode == 0
    (tmp_path / name).unlink()
    assert run_testbench(tmp_path).returncode != 0
