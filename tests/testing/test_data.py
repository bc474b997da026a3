import subprocess
import sys

import numpy as np
import pytest

import gfjax as gf
from gfjax.testing import complex_step, exact_norm_data, random_on_grid, sparse_gradients
from tests.support import on_grid


@pytest.mark.parametrize("name", ["gf16", "bf16", "fp16", "e4m3", "dlfloat16"])
@pytest.mark.parametrize("length", [2, 8, 32, 128, 256, 2048])
def test_every_partial_sum_of_exact_norm_data_is_on_the_grid(name, length):
    data = exact_norm_data(8, length, name)
    x = data.x.astype(np.float64)
    centred = x - data.mean[:, None]
    for terms, average in ((x, data.mean), (centred**2, data.variance), (x**2, data.mean_square)):
        assert on_grid([terms, terms.cumsum(1)], name) and on_grid(average, name)
        np.testing.assert_array_equal(terms.mean(1), average)
    assert on_grid(centred, name)
    assert (data.variance > 0).all()


@pytest.mark.parametrize(
    ("length", "name", "message"), [(48, "gf16", "power of two"), (2**16, "e4m3", "too long")]
)
def test_a_length_that_cannot_be_exact_is_refused(length, name, message):
    with pytest.raises(gf.GfjaxError, match=message):
        exact_norm_data(1, length, name)


def test_sparse_gradients_and_grid_values_are_what_they_say():
    assert (sparse_gradients(20_000, density=0.1) != 0).mean() == pytest.approx(0.1, abs=0.01)
    assert len(np.unique(random_on_grid(5000, "e4m3", scale=None))) == 2 * 126 + 1
    x = random_on_grid((40, 5), "gf8", scale=3)
    assert on_grid(x, "gf8") and 2.5 < abs(x).max() <= 3


@pytest.mark.slow
def test_the_data_is_the_same_on_another_number_of_devices():
    calls = "exact_norm_data(2, 8, F).x", "sparse_gradients(9)", "random_on_grid(9, F)"
    data = ", ".join(f"t.{call}.tolist()" for call in calls).replace("F", "'gf16'")
    program = "import jax; jax.config.update('jax_num_cpu_devices', 3); import gfjax.testing as t"
    program += f"; print(({data}))"
    printed = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    )
    assert printed.stdout.strip() == str(eval(data, {"t": gf.testing}))


def test_a_function_that_drops_the_complex_step_is_refused():
    with pytest.raises(gf.GfjaxError, match="the step was lost"):
        complex_step(abs, [1.0])
