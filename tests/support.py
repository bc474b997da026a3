"""Helpers that several test folders share."""

import logging
import re
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from flax import nnx
from jax.extend.core import ClosedJaxpr, Jaxpr
from matplotlib.figure import Figure

import gfjax as gf
from gfjax.formats import CATALOGUE

ROOT = Path(__file__).parents[1]
# For tests of figures, since the built-in corpus differs between Python versions.
FIXED_TEXT = str(ROOT / "LICENSE")
DETERMINISTIC = ("nearest_even", "nearest_away", "toward_zero", "up", "down", "odd")
MODES = (*DETERMINISTIC, "stochastic")

# The catalogue, and a format for each corner of the kernel.
FORMATS = [
    *CATALOGUE.values(),
    *map(gf.get_format, ("e2m0", "e5m0", "e8m1", "e8m22", "e7m23", "e2m23", "e7m8")),
    gf.Format(8, 0),
    gf.Format(6, 9, bias=35, subnormals="flush"),
    gf.Format(8, 7, subnormals="flush"),
    gf.Format(8, 23, subnormals="flush"),
    gf.Format(8, 7, subnormals="none"),
    gf.Format(8, 7, bias=128, specials="fnuz"),
    gf.Format(8, 3, bias=147),
    gf.Format(8, 0, bias=150),
    gf.Format(7, 10, bias=120),
    gf.Format(7, 5, bias=100),
    gf.Format(5, 0, bias=16),
    gf.Format(4, 0, subnormals="flush", specials="nan"),
    gf.Format(4, 0, bias=6, subnormals="none", specials="fnuz"),
    gf.Format(1, 0, specials="finite"),
    gf.Format(3, 2, bias=-40, subnormals="none", specials="finite"),
    gf.Format(3, 2, bias=145, subnormals="flush"),
    gf.Format(4, 3, bias=-113),
]


def outside_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"{name} is not ours to ship, and is not in ../shared/data")
    return path


def sweep(cases, quick):
    """Parameters, of which `make test` runs the slice `quick`, and `make slow` the others."""
    kept = range(len(cases))[quick]
    return [
        pytest.param(*(x if type(x) is tuple else [x]), marks=() if i in kept else pytest.mark.slow)
        for i, x in enumerate(cases)
    ]


def float32(*bits):
    return np.array(bits, np.uint32).view(np.float32)


def assert_same_bits(actual, expected, inputs=None):
    """Signs of zero count. NaNs are one class."""
    actual = np.asarray(actual)
    with np.errstate(invalid="ignore"):
        expected = np.asarray(expected).astype(actual.dtype)
    assert actual.shape == expected.shape
    as_integers = f"u{actual.dtype.itemsize}"
    same = actual.view(as_integers) == expected.view(as_integers)
    wrong = np.flatnonzero(~(same | (np.isnan(actual) & np.isnan(expected))))
    shown = [a for a in (inputs, actual, expected) if a is not None]
    assert not wrong.size, [[float(np.ravel(a)[i]).hex() for a in shown] for i in wrong[:5]]


def hard_inputs(fmt, dtype=np.float32, count=1024):
    """Values of the format and the ties between them, each with its neighbours in `dtype`."""
    rng = np.random.default_rng(fmt.bits)
    top, binade = fmt.largest_code, 2**fmt.man_bits
    codes = [0, 1, 2, binade - 1, binade, binade + 1, 2 * binade - 1, top - 1, top]
    codes = np.clip([*codes, *rng.integers(0, top + 1, 12)], 0, top - 1)
    low, high = (
        np.array([gf.testing.decode_exact(int(c), fmt) for c in codes + i]) for i in (0, 1)
    )
    near_zero = fmt.smallest * np.array([0.25, 0.5, 0.75, *(1 - fmt.eps / 2.0 ** np.arange(4))])
    near_top = fmt.largest + fmt.eps * 2.0**fmt.max_exponent * np.array([0.25, 0.5, 1, 1.5])
    edges = [2.0**-150, 2.0**-149, 2.0**-127, 2.0**-126, float(np.finfo(np.float32).max), 2.0**128]
    spread = 2.0 ** rng.uniform(np.log2(fmt.smallest) - 3, np.log2(fmt.largest) + 1, 40)
    with np.errstate(over="ignore", under="ignore"):
        x = np.concatenate([low, high, (low + high) / 2, near_zero, near_top, edges, spread])
        x = np.concatenate([x, [1e300, 1e-300]]).astype(dtype)
        x = np.concatenate([x, np.nextafter(x, dtype(0)), np.nextafter(x, dtype(np.inf))])
    x = np.concatenate([x, np.array([np.inf, np.nan], dtype)])
    x = np.concatenate([x, -x])
    assert len(x) <= count
    # One length for every format, so that one compilation serves them all.
    filler = rng.integers(0, 2**32, count - len(x), np.uint32).view(np.float32)
    return np.concatenate([x, np.where(np.isnan(filler), 0, filler).astype(dtype)])


def exact(x, fmt, **options):
    """The rational reference, over an array."""
    x, quantizer = np.asarray(x), gf.Quantizer(fmt, **options)
    values = [gf.testing.round_exact(float(v), quantizer) for v in x.ravel()]
    return np.array(values).reshape(x.shape)


def on_grid(x, fmt):
    values = np.unique(np.asarray(x))
    return np.array_equal(exact(values, fmt), values)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def through_layer(x, w, precision):
    """`gf.matmul`, by way of a `gf.nn` layer."""
    layer = gf.nn.Linear(*w.shape, use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel[...] = w
    gf.nn.set_policy(layer, precision)
    return layer(x)


def equations(jaxpr):
    """Every equation, nested ones included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.tree.leaves(eqn.params):
            if isinstance(inner, ClosedJaxpr | Jaxpr):
                yield from equations(inner)


@contextmanager
def compilations():
    """Yields a list that fills with the names of the functions that XLA compiles."""
    names = []

    class Listener(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("Compiling "):
                names.append(record.getMessage().split()[1])

    logger, listener = logging.getLogger("jax"), Listener()
    logger.addHandler(listener)
    try:
        with jax.log_compiles():
            yield names
    finally:
        logger.removeHandler(listener)


def wide_blocks(count, length=32):
    """Finite blocks over all of float32's range, with largest values on and beside each edge."""
    rng = np.random.default_rng(count)
    edges = np.array([1, 1.25, 1.5, 1.75, 1.875, 1.9375, 1.3], np.float32)
    edges = np.concatenate(
        [edges, np.nextafter(edges, np.float32(0)), np.nextafter(edges, np.float32(2))]
    )
    x = rng.uniform(-1, 1, (count, length)) * 2.0 ** -rng.integers(0, 12, (count, length))
    x[:, ::3] = np.round(x[:, ::3] * 128) / 128  # many ties
    x[:, 0] = np.resize(edges, count) * rng.choice([-1, 1], count)
    return (x * 2.0 ** rng.permutation(np.linspace(-140, 126, count).round())[:, None]).astype(
        np.float32
    )


@contextmanager
def steps_taken(on_step=lambda seed, step: None):
    """Yields a list that fills with each (seed, step) that draws a training batch."""
    from gfjax.data.arrays import Arrays
    from gfjax.data.corpus import Corpus

    taken = []

    def watching(kind):
        def watched(self, seed, step, size, batch=kind.batch):
            on_step(seed, step)
            taken.append((seed, step))
            return batch(self, seed, step, size)

        return mock.patch.object(kind, "batch", watched)

    with watching(Corpus), watching(Arrays):
        yield taken


@contextmanager
def stopped_at(last):
    """Interrupts the experiment inside, as Ctrl-C would, before a run takes this step."""

    def stop(seed, step):
        if step >= last:
            raise KeyboardInterrupt

    with steps_taken(stop), pytest.raises(KeyboardInterrupt):
        yield


def blank_figures():
    """Figures are plotted, but not laid out or rendered, unless inside `real_figures`."""
    return mock.patch.object(Figure, "savefig", lambda _, file, **__: file.write(b"<svg></svg>"))


def real_figures(savefig=Figure.savefig):
    return mock.patch.object(Figure, "savefig", savefig)


def matmul_types(traced, platform):
    """The type that each matmul or convolution multiplies in, once it is lowered for a platform."""
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    names = {
        ("f64", "HIGHEST"): "fp64",
        ("f32", "HIGHEST"): "fp32",
        ("f32", "HIGH"): "tf32",
        ("bf16", "DEFAULT"): "bf16",
        ("f16", "DEFAULT"): "fp16",
    }
    found = []
    for line in re.findall(r"stablehlo\.(?:dot_general|convolution).*", text):
        left, right, result = re.findall(r"tensor<(?:\d+x)*(\w+)>", line)
        (precision,) = set(re.findall("HIGHEST|HIGH|DEFAULT", line))
        assert left == right and result == ("f64" if left == "f64" else "f32"), line
        found.append(names[left, precision])
    return found


def windows_of(checkpoint, text, tokens, context, *, spread=False, **options):
    from gfjax.data.corpus import TextOptions

    return TextOptions(text, tokens, context=context, **options).windows(checkpoint, spread=spread)
