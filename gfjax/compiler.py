"""How the runner's programs are compiled, and JAX's persistent cache, which commands turn on."""

import contextlib
import hashlib
import importlib
import os
import platform
import sys
from pathlib import Path

import jax

from gfjax.files import cache_folder, has_flock

_MOST_BYTES = 2**31
_ZSTD_MARK = b"\x28\xb5\x2f\xfd"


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


def keep_compiled_code() -> None:
    """JAX's own settings come first: JAX_ENABLE_COMPILATION_CACHE=false turns it off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] or not settings["jax_enable_compilation_cache"]:
        return
    folder = cache_folder() / "compiled" / processor()
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        folder.mkdir(parents=True, exist_ok=True)
        # JAX locks the cache, and without flock a kill would leave it locked for good.
        if os.access(folder, os.W_OK) and has_flock(folder):
            drop_broken_entries(folder)
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


def drop_broken_entries(folder: Path) -> None:
    """JAX writes an entry in place and then its time of use, and never writes one again.

    Only the entries that are new since the last call are read.
    """
    checked = folder / "checked"
    since = newest = checked.stat().st_mtime_ns if checked.exists() else 0
    for entry in folder.glob("*-cache"):
        used = entry.with_name(entry.name.removesuffix("cache") + "atime")
        with contextlib.suppress(FileNotFoundError):  # another command has evicted it
            written = entry.stat().st_mtime_ns
            newest = max(newest, written)
            if not used.exists() or (written >= since and not _is_whole(entry.read_bytes())):
                entry.unlink()
                used.unlink()
    checked.touch()
    os.utime(checked, ns=(newest, newest))


def _is_whole(entry: bytes) -> bool:
    """JAX compresses with zstd where that is installed, and else with zlib."""
    zstd = "compression.zstd" if sys.version_info >= (3, 14) else "zstandard"
    try:
        compressor = importlib.import_module(zstd if entry.startswith(_ZSTD_MARK) else "zlib")
        return bool(compressor.decompress(entry))
    except Exception:  # each compressor has its own
        return False


def processor() -> str:
    """A cluster's machines share a home folder, and may not run each other's code."""
    facts = [platform.machine()]
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        facts.append(next((line for line in lines if line.startswith(("flags", "Features"))), ""))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
