"""Which GPUs JAX is left with under a cluster's launcher. Nothing here opens a connection."""

import os

import jax
import pytest
from jax._src import distributed, xla_bridge  # noqa: TID251, for JAX's own choice is tested

from gfjax.runner import devices

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost", "SLURM_PROCID": "0"}
MPIRUN = {
    "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1",
    "OMPI_COMM_WORLD_SIZE": "2",
    "OMPI_COMM_WORLD_RANK": "0",
    "OMPI_COMM_WORLD_LOCAL_RANK": "0",
}


def srun(tasks, nodes, by_node, node=0, local=0):
    keys = ("NTASKS", "STEP_NUM_NODES", "STEP_TASKS_PER_NODE", "NODEID", "LOCALID")
    values = tasks, nodes, by_node, node, local
    return SRUN | {f"SLURM_{key}": str(value) for key, value in zip(keys, values, strict=True)}


class ChosenError(Exception):
    """JAX has chosen its devices, and would connect next."""


@pytest.mark.parametrize(
    ("environment", "visible"),
    [
        (srun(1, 1, "1"), "all"),
        (srun(2, 2, "1(x2)"), "all"),
        (srun(5, 3, "2(x2),1", node=2), "all"),
        (srun(5, 3, "2(x2),1", node=1, local=1), "1"),
        (srun(4, 2, "2(x2)"), "0"),
        (srun(4, 2, "2(x2)", local=1) | {"SLURM_GPUS_PER_TASK": "2"}, "all"),
        (srun(2, 2, "1(x2)") | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "all"),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"} | srun(1, 1, "1"), "0"),
    ],
)
def test_a_process_that_is_alone_on_its_node_takes_all_its_gpus(environment, visible, monkeypatch):
    def stop(*arguments, **options):
        raise ChosenError

    settings = {"jax_cuda_visible_devices": "all"}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(distributed.config, "update", settings.__setitem__)
    for name in ("get_distributed_runtime_service", "get_distributed_runtime_client"):
        monkeypatch.setattr(distributed._jax, name, stop)
    with pytest.raises(ChosenError):
        devices.join("auto", None)
    assert settings["jax_cuda_visible_devices"] == visible
    assert not jax.distributed.is_initialized()
