"""Test helpers for subprocesses, ports and polling."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def wait_until(predicate, timeout=60):
    """Poll `predicate` and return its first truthy result. Raise TimeoutError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{predicate!r} was still false after {timeout} seconds")
        time.sleep(0.002)
    return result


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def start_hosts(host_count, arguments, log_directory, slurm=False):
    """Start one CPU training process per host, connected over loopback. Host N logs to N.log.

    With `slurm`, the processes find each other through Slurm's environment variables instead of flags.
    """
    port = find_free_port()
    processes = []
    for index in range(host_count):
        flags = []
        environment = os.environ | {"JAX_PLATFORMS": "cpu"}
        if slurm:
            environment |= {
                "SLURM_JOB_ID": "1",
                "SLURM_STEP_NODELIST": "localhost",
                "SLURM_NTASKS": str(host_count),
                "SLURM_STEP_NUM_TASKS": str(host_count),
                "SLURM_PROCID": str(index),
                "SLURM_LOCALID": str(index),
                "JAX_COORDINATOR_PORT": str(port),
                "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
            }
        elif host_count > 1:
            flags = ["--coordinator", f"127.0.0.1:{port}", "--hosts", host_count, "--host-index", index]
        command = list(map(str, [sys.executable, ROOT / "scripts/train_jax.py", *arguments, *flags]))
        with (log_directory / f"{index}.log").open("w") as log_file:
            processes.append(subprocess.Popen(command, stdout=log_file, stderr=log_file, env=environment))
    return processes


def wait_for_processes(processes, timeout=240):
    """Return the exit statuses, waiting up to `timeout` seconds for each. On any error, kill them all."""
    try:
        return [process.wait(timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()


def run_python(*arguments, **environment):
    """Run Python in a subprocess, assert that it succeeds, and return its stdout."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        cwd=ROOT,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout
