"""How the runner's programs are compiled, and JAX's persistent cache, which commands turn on."""

import contextlib
import os
from pathlib import Path

import filelock
import jax

from gfjax.files import cache_folder

_MOST_BYTES = 2**31


def _unless_set(**options: object) -> dict[str, object]:
    """The user's XLA_FLAGS come first."""
    return {name: x for name, x in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


# A GPU would add with atomics, in any order, and choose its kernels by timing them.
DETERMINISTIC = _unless_set(xla_gpu_exclude_nondeterministic_ops=True, xla_gpu_autotune_level=0)
# LLVM keeps to 256 bits unless asked, even on a CPU that has 512. Other devices ignore it.
COMPILER = DETERMINISTIC | _unless_set(xla_cpu_prefer_vector_width=512)
# The loop over steps carries every weight, and these optional passes take time quadratic in that.
LOOP_COMPILER = COMPILER | _unless_set(
    xla_disable_hlo_passes="simplify-while-loops,while-loop-invariant-code-motion"
)
RUNS_ONCE = _unless_set(xla_backend_optimization_level=0)


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_compiled_code() -> None:
    """JAX's own settings come first: JAX_ENABLE_COMPILATION_CACHE=false turns it off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = cache_folder() / "compiled"  # JAX's keys tell processors apart
    # This is JAX's own lock. Without flock a kill would leave it locked for good, so that is an
    # error here. A cache that cannot be used only costs time.
    lock = filelock.FileLock(folder / ".lockfile", timeout=10, fallback_to_soft=False)
    with contextlib.suppress(OSError), lock:
        if os.access(folder, os.W_OK):
            _drop_interrupted_entries(folder)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


def _drop_interrupted_entries(folder: Path) -> None:
    """JAX writes an entry in place and then its time of use, and never writes the entry again."""
    for entry in folder.glob("*-cache"):
        used = entry.with_name(entry.name.removesuffix("cache") + "atime")
        if not used.exists() or used.stat().st_mtime_ns < entry.stat().st_mtime_ns:
            entry.unlink()
