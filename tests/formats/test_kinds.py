"""A new kind of format or of adder is its own classes and one entry in a list."""

import pickle
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gfjax as gf
from gfjax import adders
from gfjax.adders.scheme import Scheme
from gfjax.formats import catalogue
from gfjax.formats.tables import Table


@dataclass(frozen=True, repr=False)
class Squares(Table):
    """0, 1, 4, 9 and so on."""

    count: int

    @classmethod
    def from_name(cls, name):
        match = re.fullmatch(r"squares(\d+)", name)
        return match and Squares(int(match[1]))

    @property
    def values(self):
        return np.arange(self.count, dtype=np.float32) ** 2

    @property
    def layout(self):
        return {"squares": self.count}

    def _own_name(self):
        return f"squares{self.count}"

    def _arguments(self):
        return [self.count], {}


@dataclass(frozen=True)
class TruncatingScheme(Scheme):
    chunk: int = 1

    def dot(self, a, b, registers, initial):
        return jnp.trunc(a.elements * b.elements).sum(0) + (0 if initial is None else initial)


class Truncating(gf.Accumulator):
    """It drops each product's fraction."""

    names = {"truncating": "truncating"}  # noqa: RUF012

    def scheme(self, left, right):
        return TruncatingScheme()


@pytest.fixture
def registered():
    catalogue.KINDS.append(Squares)
    adders.KINDS.insert(0, Truncating)
    yield
    catalogue.KINDS.remove(Squares)
    adders.KINDS.remove(Truncating)
    catalogue.find_format.cache_clear()


def test_a_new_kind_of_format_rounds_encodes_and_is_stored(registered, tmp_path):
    x = jnp.array([0.4, 2.6, 7.0, 99.0])
    assert gf.quantize(x, "squares4").tolist() == [0, 4, 9, 9]
    assert gf.encode(x, "squares4").tolist() == [0, 2, 3, 3]
    assert gf.matmul(x, jnp.ones(4), gf.Precision(activations="squares4")) == 22
    policy = gf.Policy(gf.Quantizer("squares4", scale="channel"))
    policy.save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml") == policy
    with pytest.raises(gf.GfjaxError, match="no exact reference for squares4"):
        gf.testing.round_exact(1.0, "squares4")


def test_a_new_kind_of_adder_sums_in_both_passes_and_is_stored(registered, tmp_path):
    precision = gf.Precision(accumulator="truncating")
    x, w = jnp.array([1.5, 2.5, 3.5]), jnp.ones(3)
    assert gf.matmul(x, w, precision) == 6
    assert jax.grad(lambda w: gf.matmul(x, w, precision))(w).tolist() == [1, 2, 3]
    assert gf.simulate(lambda w, x: jnp.cumsum(x), precision)(w, x).tolist() == [1, 3, 6]
    gf.Policy(precision).save(tmp_path / "policy.yaml")
    assert gf.Policy.load(tmp_path / "policy.yaml") == gf.Policy(precision)
    assert repr(precision.accumulator) == "Accumulator('truncating')"
    with pytest.raises(gf.GfjaxError, match="no exact reference for the adder truncating"):
        gf.testing.dot_exact([1], [1], "truncating")


@pytest.mark.parametrize(("name", "eps"), [("posit8", 2**-3), ("posit16", 2**-11), ("int8", 2**-6)])
def test_a_format_that_is_no_float_has_its_own_precision_and_no_mantissa(name, eps):
    assert gf.get_format(name).eps == eps
    assert not hasattr(gf.get_format(name), "man_bits")


def test_each_kind_of_adder_can_be_sent_to_another_process():
    each = [gf.Accumulator("gf16", chunk=4), gf.Accumulator("fp32", align=9), gf.Accumulator("a2")]
    assert pickle.loads(pickle.dumps(each)) == each


def test_a_nan_that_has_no_code_warns():
    with pytest.warns(RuntimeWarning, match="e2m1 has no code for NaN"):
        assert gf.encode(np.float32([np.nan, 1]), "e2m1").tolist() == [0, 2]
