"""What a folder records of a factory's model or the user's loss, and whether it is unchanged."""

import warnings
from typing import TypedDict

import jax

from gfjax.files import fingerprint
from gfjax.results.runs import environment
from gfjax.runner.model.architecture import Architecture

# JAX's settings that show in the trace of any model.
_SETTINGS = (
    *("jax_enable_x64", "jax_default_matmul_precision"),
    *("jax_default_prng_impl", "jax_threefry_partitionable"),
)


class Traced(TypedDict):
    """Hashes. Those of two traces can be compared only if their `tracer` is the same."""

    model: str  # with its initialisation
    computation: str
    tracer: str
    modules: dict[str, str]  # the source of each that the factory imported, by name


def traced(architecture: Architecture) -> Traced:
    settings = [str(jax.config.values.get(name)) for name in _SETTINGS]
    return {
        "model": fingerprint(list(map(architecture.identity, architecture.batches))),
        "computation": fingerprint(list(map(architecture.computation, architecture.batches))),
        "tracer": fingerprint([environment()["versions"], jax.default_backend(), settings]),
        "modules": architecture.source.module_hashes(),
    }


def is_unchanged(architecture: Architecture, source_identity: str, then: Traced | None) -> bool:
    """Whether stored weights mean to this model what they did to the one that was trained."""
    same_source = architecture.source_identity == source_identity
    if then is None:
        return same_source
    now = traced(architecture)
    if now["model"] == then["model"]:
        return True
    same_modules = all(then["modules"].get(name, x) == x for name, x in now["modules"].items())
    # With the same code, only the initial values or the libraries can have changed.
    is_explained = now["computation"] == then["computation"] or now["tracer"] != then["tracer"]
    if not (same_source and same_modules and is_explained):
        return False
    functions = filter(None, (architecture.source.factory, architecture.task.own))
    unsure = [f"{function.name}()" for function in functions if function.project is None]
    if unsure and now["computation"] != then["computation"]:
        warnings.warn(
            f"the trace of {' and '.join(unsure)} is not the one that was trained. Other versions "
            "or settings of JAX may explain that; make sure that what it calls is unchanged",
            stacklevel=1,
        )
    return True
