"""The rank and the GPUs that JAX selects for each task, under simulated Slurm and MPI variables.

Nothing connects.
"""

import os

import jax
import pytest
from jax._src import distributed

from jaxnmt.training.distributed import join_process_group

ALL_GPUS = "0,1,2,3,4,5,6,7"
OPEN_MPI_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": 4,
    "OMPI_COMM_WORLD_RANK": 1,
    "OMPI_COMM_WORLD_LOCAL_SIZE": 2,
    "OMPI_COMM_WORLD_LOCAL_RANK": 1,
}
MPICH_VARIABLES = {"PMI_SIZE": 4, "PMI_RANK": 1, "MPI_LOCALNRANKS": 2, "MPI_LOCALRANKID": 1}


class ServiceRequestedError(Exception):
    pass


@pytest.fixture
def select_gpus(monkeypatch):
    """Run JAX's own initialisation up to its first connection, and return the GPUs that it would use."""
    jax_settings = {}

    def raise_service_requested(*_, **__):
        raise ServiceRequestedError

    for name in ("get_distributed_runtime_service", "get_distributed_runtime_client"):
        monkeypatch.setattr(distributed._jax, name, raise_service_requested)
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(distributed.xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(distributed.config, "update", jax_settings.__setitem__)
    monkeypatch.setattr(jax.config, "update", jax_settings.__setitem__)

    def select(variables, visible_gpus, flags=("127.0.0.1:1", None, None)):
        jax_settings.clear()
        monkeypatch.setattr(
            os,
            "environ",
            {name: str(value) for name, value in variables.items()} | {"CUDA_VISIBLE_DEVICES": visible_gpus},
        )
        with pytest.raises(ServiceRequestedError), join_process_group(*flags):
            pass
        gpus = visible_gpus.split(",")
        selected = jax_settings.get("jax_cuda_visible_devices")
        return ",".join(gpus[int(index)] for index in selected.split(",")) if selected else visible_gpus

    return select


def create_slurm_variables(local_rank, tasks_per_node, node_count=2, **extra_variables):
    variables = {
        "JOB_ID": 1,
        "STEP_NODELIST": "localhost",
        "NTASKS": tasks_per_node * node_count,
        "STEP_NUM_TASKS": tasks_per_node * node_count,
        "STEP_TASKS_PER_NODE": f"{tasks_per_node}(x{node_count})",
        "PROCID": local_rank,
        "LOCALID": local_rank,
    }
    return {f"SLURM_{name}": value for name, value in (variables | extra_variables).items()}


@pytest.mark.parametrize("task_count", [1, 2, 4, 8])
@pytest.mark.parametrize("launcher", ["slurm", "mpi in slurm", "slurm with flags"])
def test_tasks_that_see_all_gpus_use_each_once(select_gpus, launcher, task_count):
    selected = []
    for rank in range(task_count):
        variables = create_slurm_variables(rank, task_count, GPUS_ON_NODE=8)
        if launcher == "mpi in slurm":
            mpi = {"SIZE": 2 * task_count, "RANK": rank, "LOCAL_SIZE": task_count, "LOCAL_RANK": rank}
            variables = create_slurm_variables(0, 1, GPUS_PER_TASK=8) | {
                "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"
            }
            variables |= {f"OMPI_COMM_WORLD_{name}": value for name, value in mpi.items()}
        flags = (2 * task_count, rank) if launcher == "slurm with flags" else (None, None)
        selected.append(select_gpus(variables, ALL_GPUS, ("127.0.0.1:1", *flags)))
    assert ",".join(selected) == ALL_GPUS


@pytest.mark.parametrize(
    ("task_count", "visible_gpus", "extra_variables"),
    [
        (8, "0", {"GPUS_PER_TASK": 1}),
        (8, "1", {}),
        (4, "2,3", {}),
        (2, "0,1,2,3", {"GPUS_PER_TASK": "h100:4"}),
        (2, "0,1,2,3", {"TRES_PER_TASK": "cpu=8,gres/gpu=4"}),
        (2, "4,5,6,7", {"STEP_GPUS": ALL_GPUS}),
    ],
)
def test_a_task_uses_all_gpus_that_are_bound_to_it(select_gpus, task_count, visible_gpus, extra_variables):
    assert select_gpus(create_slurm_variables(1, task_count, **extra_variables), visible_gpus) == visible_gpus


def test_gpus_per_task_without_binding_are_divided(select_gpus):
    assert select_gpus(create_slurm_variables(1, 4, GPUS_PER_TASK=2), ALL_GPUS) == "2,3"


def test_explicit_hosts_inside_an_interactive_step_use_all_gpus(select_gpus):
    assert (
        select_gpus(create_slurm_variables(0, 1, node_count=1), ALL_GPUS, ("127.0.0.1:1", 2, 1)) == ALL_GPUS
    )


def test_jax_local_device_ids_takes_precedence(select_gpus):
    assert select_gpus(create_slurm_variables(0, 1) | {"JAX_LOCAL_DEVICE_IDS": "2,5"}, ALL_GPUS) == "2,5"


def test_gpus_that_cannot_be_divided_equally_are_reported(select_gpus, capsys):
    assert select_gpus(create_slurm_variables(2, 3), ALL_GPUS) == "4,5"
    assert "2 of 8 GPUs are idle" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "coordinator", "expected_address"),
    [
        (create_slurm_variables(1, 2), None, "localhost:1"),
        (OPEN_MPI_VARIABLES | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:2"}, None, "127.0.0.1:1"),
        (OPEN_MPI_VARIABLES, "127.0.0.1:1", "127.0.0.1:1"),
        (MPICH_VARIABLES, "127.0.0.1:1", "127.0.0.1:1"),
        (MPICH_VARIABLES | create_slurm_variables(0, 1), None, "localhost:1"),
    ],
    ids=["slurm", "open mpi 4", "open mpi 5", "mpich", "mpich in slurm"],
)
def test_rank_count_and_coordinator_are_detected_without_mpi4py(
    select_gpus, variables, coordinator, expected_address
):
    select_gpus(variables | {"JAX_COORDINATOR_PORT": 1}, ALL_GPUS, (coordinator, None, None))
    state = distributed.global_state
    assert (state.process_id, state.num_processes, state.coordinator_address) == (1, 4, expected_address)
