"""Multi-host training through `jax.distributed`. Only host 0, the primary, writes files.

A single process does not import JAX here, so that it reports a config error without that delay.
"""

import collections
import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from jaxnmt.training.launchers import OPEN_MPI, SLURM, detect_launcher, select_local_device_ids
from nmtcore.errors import SignalExit, UserError, describe_error
from nmtcore.system.console import console

_HEARTBEAT_TIMEOUT_SECONDS = 60
_BARRIER_TIMEOUT_MS = 48 * 3600 * 1000  # The primary host may prepare a corpus for hours.
_CONNECTION_ERROR_PATTERN = re.compile("gloo|nccl|coordination|barrier|heartbeat", re.IGNORECASE)


class ProcessGroup:
    """The `count` hosts (processes) of a run, of which this one has rank `index`."""

    def __init__(self, index: int = 0, count: int = 1) -> None:
        self.index = index
        self.count = count
        self.is_primary = index == 0
        self._barrier_count = 0

    def wait_at_barrier(self) -> None:
        """Block until every host has called this."""
        self._barrier_count += 1
        if self.count > 1:
            # JAX's public barrier is a collective, whose timeout is too short.
            from jax._src.distributed import global_state

            assert global_state.client
            global_state.client.wait_at_barrier(f"jaxnmt-{self._barrier_count}", _BARRIER_TIMEOUT_MS)

    @contextlib.contextmanager
    def primary_first(self) -> Iterator[None]:
        """Run the `with` block on the primary host, and afterwards on the other hosts."""
        if not self.is_primary:
            self.wait_at_barrier()
        yield
        if self.is_primary:
            self.wait_at_barrier()

    def all_reduce_sum(self, values: np.ndarray) -> np.ndarray:
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(values).sum(0) if self.count > 1 else values


def _count_hosts(coordinator: str | None, count: int | None, index: int | None) -> int:
    """Check the flags, and return the number of hosts that they or the launcher specify."""
    if count == 1:
        return 1
    if count is None and index is None:
        if launcher := detect_launcher():
            return int(os.environ[launcher.task_count])
        if coordinator is None:
            return 1
    if count is None or index is None or coordinator is None:
        raise UserError("outside Slurm and MPI, --coordinator, --hosts and --host-index go together")
    if index >= count:
        raise UserError(f"--host-index must be from 0 to {count - 1}")
    return count


def _connect_hosts(coordinator: str | None, count: int, index: int | None) -> ProcessGroup:
    """Initialise `jax.distributed`. `index` is None under a launcher."""
    import jax

    if coordinator and not re.fullmatch(r".+:\d+", coordinator):
        raise UserError(f"--coordinator must be the first host's ADDRESS:PORT, not '{coordinator}'")
    # JAX detects Slurm and Open MPI 4 from their variables. For any other MPI it needs mpi4py, which is
    # optional, so the rank is passed, and mpi4py is used only if nothing else names the coordinator.
    launcher, detection_method = detect_launcher(), None
    if index is None and launcher and launcher is not SLURM and "OMPI_MCA_orte_hnp_uri" not in os.environ:
        index = int(os.environ[launcher.rank])
        if not coordinator and (launcher is OPEN_MPI or SLURM.task_count not in os.environ):
            detection_method = "mpi4py"
    is_loopback = coordinator and coordinator.startswith(("127.", "localhost:", "[::1]"))
    console.print(f"Waiting for all {count} hosts to join")
    jax.config.update("jax_enable_preemption_service", False)  # It would replace our SIGTERM handler.
    try:
        jax.distributed.initialize(
            coordinator,
            num_processes=None if index is None else count,
            process_id=index,
            local_device_ids=select_local_device_ids(count),
            cluster_detection_method=detection_method,
            coordinator_bind_address=coordinator if is_loopback else None,
            heartbeat_timeout_seconds=_HEARTBEAT_TIMEOUT_SECONDS,
        )
    except (RuntimeError, ValueError, ImportError) as error:
        raise UserError(f"the hosts could not join ({error}); give --coordinator ADDRESS:PORT") from None
    hosts = ProcessGroup(jax.process_index(), jax.process_count())
    # The first collective opens the connections, and times out unless all hosts start it together.
    hosts.all_reduce_sum(np.zeros(1))
    console.quiet = not hosts.is_primary
    return hosts


def _abort_process(hosts: ProcessGroup, error: BaseException) -> NoReturn:
    """Report `error` and exit at once. JAX's exit handler would deadlock, waiting for the other hosts."""
    message = describe_error(error)
    if message:
        print(f"Error: {message} (on host {hosts.index})", file=sys.stderr)
    elif _CONNECTION_ERROR_PATTERN.search(str(error)):
        print(
            f"Error: host {hosts.index} lost contact with another host, whose log may show the cause. "
            f"Restart all hosts to resume from the last checkpoint. ({error!s:.300})",
            file=sys.stderr,
        )
    else:
        traceback.print_exception(error)
    sys.stderr.flush()
    os._exit(2 if message else 1)


@contextlib.contextmanager
def join_process_group(
    coordinator: str | None, count: int | None, index: int | None
) -> Iterator[ProcessGroup]:
    """Connect the hosts. The arguments are --coordinator, --hosts and --host-index, or None if not set."""
    host_count = _count_hosts(coordinator, count, index)
    if host_count == 1:
        yield ProcessGroup()
        return
    import jax

    hosts = _connect_hosts(coordinator, host_count, index)
    try:
        device_counts = list(collections.Counter(device.process_index for device in jax.devices()).values())
        if len(set(device_counts)) > 1:
            raise UserError(f"the hosts must have equally many devices, but have {device_counts}")
        yield hosts
        hosts.wait_at_barrier()
    except SignalExit:  # All hosts stop at the same step, so a normal exit cannot deadlock.
        raise
    except BaseException as error:
        _abort_process(hosts, error)
