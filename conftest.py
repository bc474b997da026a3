"""Tests and docstring examples run on two CPU devices, with no silent promotion."""

import gc
import os

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from hypothesis import settings

import gfjax as gf
from tests.support import ROOT, blank_figures

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Most of the tests' time is compiling. JAX's key holds the whole program, so nothing goes stale.
for name, value in {
    "jax_compilation_cache_dir": str(ROOT / "build/compiled"),
    "jax_persistent_cache_min_compile_time_secs": 0,
    "jax_traceback_in_locations_limit": 0,
}.items():
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)  # for the commands that tests start
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """JAX keeps millions of objects, and each full collection would visit them all."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 1000)


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    """A worker has sent its results by now, and would spend seconds freeing what JAX compiled."""
    if hasattr(config, "workerinput"):
        os._exit(0)


@pytest.fixture(autouse=True, scope="session")
def _figures_only_where_they_are_the_subject():
    with blank_figures():
        yield


@pytest.fixture(autouse=True)
def _names_for_examples(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        folder = request.getfixturevalue("tmp_path")
        doctest_namespace.update(gf=gf, jax=jax, jnp=jnp, nnx=nnx, optax=optax, folder=folder)
