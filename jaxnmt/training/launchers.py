"""Assigns a node's GPUs to the tasks that Slurm or MPI starts on it, from their environment variables.

JAX's cluster detection gives each task the single GPU at its local rank. That leaves GPUs idle with one
task per node, and selects a nonexistent GPU when Slurm restricts the visible devices of each task.
"""

import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from nmtcore.system.console import log_message


class Launcher(NamedTuple):
    """The names of a launcher's environment variables."""

    task_count: str
    rank: str
    local_task_count: str
    local_rank: str


SLURM = Launcher("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE", "SLURM_LOCALID")
OPEN_MPI = Launcher(
    "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"
)
MPICH = Launcher("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS", "MPI_LOCALRANKID")


def detect_launcher() -> Launcher | None:
    """Return the launcher that started this process, if any, without importing JAX."""
    # MPI comes first, because it may run inside a Slurm step. Slurm sets PMI_SIZE, but not MPI_LOCALNRANKS.
    for launcher in (OPEN_MPI, MPICH if MPICH.local_task_count in os.environ else SLURM, MPICH):
        if launcher.task_count in os.environ and launcher.rank in os.environ:
            return launcher
    return None


def _read_variable(*names: str) -> str:
    """Return the value of the first of `names` that is set, or an empty string."""
    return next((os.environ[name] for name in names if name in os.environ), "")


def _count_items(text: str) -> int:
    return len(text.split(",")) if text else 0


def _count_device_files() -> int:
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _count_local_tasks(launcher: Launcher, task_count: int) -> int | None:
    """Return the maximum task count of any node, because all hosts need the same device count."""
    # Slurm writes 8, 8 and 4 tasks as "8(x2),4".
    if counts := re.findall(r"(?:^|,)(\d+)", _read_variable(launcher.local_task_count)):
        return max(map(int, counts))
    if launcher is SLURM and (node_count := _read_variable("SLURM_STEP_NUM_NODES", "SLURM_NNODES")):
        return math.ceil(task_count / int(node_count))
    return None


def _has_bound_gpus(launcher: Launcher, visible_count: int, local_task_count: int) -> bool:
    """Whether the launcher or a wrapper script has already bound GPUs to this task."""
    per_task_match = re.search(r"(\d+)$", _read_variable("SLURM_GPUS_PER_TASK")) or re.search(
        r"gres/gpu[^,]*[:=](\d+)(?:,|$)", _read_variable("SLURM_TRES_PER_TASK")
    )
    node_gpu_counts = (
        _count_items(_read_variable("SLURM_STEP_GPUS")),
        int(_read_variable("SLURM_GPUS_ON_NODE") or _count_device_files()),
    )
    return (
        visible_count < local_task_count
        or (launcher is SLURM and per_task_match is not None and int(per_task_match[1]) == visible_count)
        or visible_count * local_task_count == max(node_gpu_counts)
    )


def select_local_device_ids(host_count: int) -> list[int] | None:
    """`local_device_ids` for `jax.distributed.initialize`: [] selects all, and None is JAX's default."""
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible_count = _count_items(
        _read_variable("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    )
    all_ids = list(range(visible_count))
    launcher = detect_launcher()
    # With --hosts inside an allocation, the variables may describe the enclosing shell's step instead.
    if launcher is None or int(os.environ[launcher.task_count]) != host_count:
        return all_ids
    local_task_count = _count_local_tasks(launcher, host_count)
    visible_count = visible_count or _count_device_files()
    if local_task_count == 1 or visible_count == 1:
        return all_ids
    if not (local_task_count and visible_count and launcher.local_rank in os.environ):
        return None
    if _has_bound_gpus(launcher, visible_count, local_task_count):
        return all_ids
    gpus_per_task, idle_count = divmod(visible_count, local_task_count)
    if idle_count:
        log_message(
            f"Warning: {idle_count} of {visible_count} GPUs are idle with {local_task_count} tasks per node; "
            f"start a number of tasks that divides {visible_count}"
        )
    first_id = int(os.environ[launcher.local_rank]) * gpus_per_task
    return list(range(first_id, first_id + gpus_per_task))
