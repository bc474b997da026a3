"""Where runs go: a `mesh` over devices, processes joined by `jax.distributed`, a CPU's cores.

All processes compute, and the first alone touches the folder. On a CPU several runs train at once,
since a small model's step keeps only one core busy.
"""

import contextlib
import os
import pickle
import re
import signal
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from gfjax.compiler import cores
from gfjax.errors import GfjaxError
from gfjax.policy.paths import key_names
from gfjax.runner.config.schema import Mesh, read_share
from gfjax.runner.model.stacking import is_stacked

T = TypeVar("T")
# It yields each call of a compiled program, and is sent the result. Only those calls leave the
# main thread, which keeps the files, the locks and the display.
Steps = Generator[Callable[[], object], Any, None]

_SMALL = 2**27  # multiply-adds in a forward pass; XLA spreads larger ones over the cores itself
_MOST = 4  # the main thread cannot feed more


class Placement:
    def __init__(self, mesh: Mesh | None = None) -> None:
        """With no mesh, everything stays on this process's first device."""
        self._mesh, self._shards_params = None, bool(mesh and mesh.shard_params)
        if mesh is not None:
            _check_devices(mesh.data)
        if mesh is not None and mesh.data > 1:
            self._mesh = jax.sharding.Mesh(np.array(jax.devices()[: mesh.data]), ("data",))

    def _put(self, x: Any, axis: int | None) -> Any:
        if self._mesh is None:
            return x
        spec = PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "data")
        sharding = NamedSharding(self._mesh, spec)
        if isinstance(x, jax.Array) and x.sharding.device_set == sharding.device_set:
            return jax.device_put(x, sharding)
        x = np.asarray(x)  # every process has the same, and gives its own devices their parts
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    def batch(self, arrays: T, axis: int = 0) -> T:
        """Shares out the examples, which lie along this axis."""
        return jax.tree.map(lambda x: self._put(x, axis), arrays)

    def everywhere(self, tree: T) -> T:
        return jax.tree.map(lambda x: self._put(x, None), tree) if self._mesh else tree

    def state(self, tree: T) -> T:
        """With `shard_params`, each matrix is split along its longest axis that divides evenly."""
        if self._mesh is None or not self._shards_params:
            return self.everywhere(tree)
        count = self._mesh.size

        def place(keys: jax.tree_util.KeyPath, x: Any) -> Any:
            has_blocks = any(map(is_stacked, key_names(keys)))  # which stay whole
            axes = range(1 if has_blocks else 0, x.ndim)
            even = [i for i in axes if x.shape[i] % count == 0 and len(axes) > 1]
            return self._put(x, max(even, key=x.shape.__getitem__, default=None))

        return jax.tree.map_with_path(place, tree)


def _check_devices(wanted: int) -> None:
    found, processes = jax.device_count(), jax.process_count()
    if processes > 1 and wanted != found:
        raise GfjaxError(
            f"{processes} processes have {found} devices between them, and the mesh must span "
            f"them all; set mesh.data={found}"
        )
    if wanted > found:
        raise GfjaxError(
            f"mesh.data is {wanted}, and JAX finds {found} device(s); lower it. To try a mesh on "
            f"a CPU, set JAX_NUM_CPU_DEVICES={wanted}"
        )


def join(coordinator: str | None, process: str | None) -> None:
    """Before JAX has looked for devices. With neither argument, this process stays alone."""
    if coordinator is None and process is None:
        return
    if coordinator is None or not re.fullmatch(r"auto|.+:\d{1,5}", coordinator):
        raise GfjaxError("`coordinator=` is the first process's HOST:PORT, or under Slurm `auto`")
    index, count = (None, None) if process is None else read_share("`process=`", process)
    address = None if coordinator == "auto" else coordinator
    try:
        # JAX would listen on every interface, even for processes that meet on loopback.
        local = address if address and address.startswith(("localhost:", "127.")) else None
        # Under a launcher, JAX keeps a process to one GPU. An empty list lifts that.
        devices: list[int] | None = [] if _owns_visible_gpus() else None
        jax.distributed.initialize(
            address, count, index, local_device_ids=devices, coordinator_bind_address=local
        )
    except ValueError as error:
        raise GfjaxError(
            f"JAX finds no cluster to ask ({error}); give `coordinator=` as HOST:PORT, and "
            "`process=` as I/N"
        ) from None
    heed_sigterm()


def _owns_visible_gpus() -> bool:
    """Whether its launcher has put this process alone on a node, or given it GPUs of its own."""
    env = os.environ
    if env.get("JAX_LOCAL_DEVICE_IDS"):  # the user has chosen
        return False
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in env:  # Slurm's variables then describe mpirun's daemons
        return env["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    if "SLURM_NTASKS" not in env:
        return False
    if "SLURM_GPUS_PER_TASK" in env or env["SLURM_NTASKS"] == env.get("SLURM_STEP_NUM_NODES", "1"):
        return True
    # "2(x3),1" is three nodes with two tasks each, and a fourth with one.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [tasks for tasks, nodes in runs for _ in range(int(nodes or 1))]
    node = int(env.get("SLURM_NODEID", 0))
    return by_node[node : node + 1] == ["1"]


def heed_sigterm() -> None:
    """`jax.distributed` takes the signal for notice of a preemption, and carries on."""
    if jax.distributed.is_initialized() and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def is_first() -> bool:
    return jax.process_index() == 0


def on_first(function: Callable[..., T], *arguments: object) -> T:
    """Calls the function in the first process, and gives every process its result or its error."""
    if jax.process_count() == 1:
        return function(*arguments)
    result: Any = None
    if is_first():
        try:
            result = function(*arguments)
        except (GfjaxError, OSError) as error:
            result = error
    # As bytes, since a broadcast is a sum, which would not keep every float's bits.
    message = np.frombuffer(pickle.dumps(result), np.uint8)
    size = multihost_utils.broadcast_one_to_all(np.array(divmod(len(message), 2**30), np.int32))
    message = message if is_first() else np.zeros(int(size[0]) * 2**30 + int(size[1]), np.uint8)
    result = pickle.loads(np.asarray(multihost_utils.broadcast_one_to_all(message), np.uint8).data)
    if isinstance(result, Exception):
        raise result
    return result


def on_host(tree: T) -> T:
    """As whole NumPy arrays. Every process must call it."""

    def whole(x: object) -> np.ndarray:
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            x = multihost_utils.process_allgather(x, tiled=True)
        return np.asarray(x)

    return jax.tree.map(whole, tree)


def width_for(multiply_adds: int) -> int:
    """How many runs of this size to train at once, if each is on one device."""
    if jax.default_backend() != "cpu" or multiply_adds > _SMALL:
        return 1
    with ThreadPoolExecutor(1) as pool:  # the caller's `with jax.…` does not reach another thread
        alike = pool.submit(lambda: jax.config.values).result() == jax.config.values
    return min(cores(), _MOST) if alike else 1


def complete(runs: Iterable[Steps], width: int = 1) -> None:
    """Begins them in order, and keeps `width` of them going."""
    calls: dict[Future[object], Steps] = {}
    with contextlib.ExitStack() as begun, ThreadPoolExecutor(width) as pool:

        def advance(run: Steps, result: object) -> None:
            with contextlib.suppress(StopIteration):
                while width == 1:
                    result = run.send(result)()
                call = run.send(result)
                calls[pool.submit(lambda: jax.block_until_ready(call()))] = run

        def until_fewer_than(count: int) -> None:
            while len(calls) >= count:
                for future in wait(calls, return_when=FIRST_COMPLETED).done:
                    advance(calls.pop(future), future.result())

        for run in runs:
            advance(begun.enter_context(contextlib.closing(run)), None)
            until_fewer_than(width)
        until_fewer_than(1)
