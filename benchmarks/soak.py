"""Kill training at random times, on one host and on two. The result must equal an uninterrupted run's.

    python -m benchmarks.soak [KILLS]

The run uses dropout, bf16 and augmentation, and spends much of its time on checkpoints and validation.
"""

import os
import random
import sys
import tempfile
import time
from pathlib import Path

from jaxnmt.data.demo_grammar import generate_demo_splits
from jaxnmt.run.metrics_log import read_metrics
from nmtcore.model.directory import WEIGHTS_FILE
from tests.support.builders import TINY_RUN, write_pairs
from tests.support.processes import start_hosts, wait_for_processes

STEPS_PER_KILL = 10


def read_run_outputs(run_directory: Path) -> tuple[bytes, list[dict[str, float]]]:
    """Return the weights and the metrics, with the throughput zeroed because it is not deterministic."""
    rows = [row | {"target_tokens_per_second": 0} for row in read_metrics(run_directory / "metrics.jsonl")]
    return (run_directory / "model" / WEIGHTS_FILE).read_bytes(), rows


def run_soak_test(directory: Path, host_count: int, kill_count: int, rng: random.Random) -> bool:
    """Return whether a run that is killed `kill_count` times ends bit for bit like an uninterrupted one."""
    paths = write_pairs(directory, generate_demo_splits()["train"][:100])
    step_count = STEPS_PER_KILL * kill_count + 40
    overrides = [f"data.{key}={path}" for key, path in paths.items()] + TINY_RUN
    overrides += [f"train.steps={step_count}", "train.validate_every=12", "train.patience=null"]
    reference_run, killed_run = directory / f"reference-{host_count}", directory / f"killed-{host_count}"
    primary_log = directory / "0.log"

    def train_to_completion(run_directory: Path) -> None:
        processes = start_hosts(host_count, ["--out", run_directory, *overrides], directory)
        assert not any(wait_for_processes(processes)), primary_log.read_text()

    train_to_completion(reference_run)
    for kill_index in range(kill_count):
        processes = start_hosts(host_count, ["--out", killed_run, *overrides], directory)
        killed_host = rng.randrange(host_count)
        if rng.random() < 0.2:  # Kill during start-up: while it connects, prepares data or restores.
            time.sleep(rng.uniform(0.5, 6))
        else:
            log_line_count = rng.randint(1, 8)
            while primary_log.read_text().count("\nstep ") < log_line_count and processes[0].poll() is None:
                time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.1))
        assert processes[killed_host].poll() is None, f"exited before the kill:\n{primary_log.read_text()}"
        processes[killed_host].kill()
        kill_time = time.monotonic()
        # Until all hosts have connected, the others would wait five minutes for the killed one.
        if "Devices:" not in primary_log.read_text():
            for process in processes:
                process.kill()
        exit_statuses = wait_for_processes(processes)
        checkpoint_names = [path.name for path in killed_run.glob("checkpoints/*")]
        incomplete_checkpoints = sorted(name for name in checkpoint_names if not name.isdecimal())
        latest_step = max((int(name) for name in checkpoint_names if name.isdecimal()), default=0)
        print(
            f"kill {kill_index + 1}, host {killed_host} of {host_count}: "
            f"checkpoint {latest_step} {incomplete_checkpoints}, "
            f"exit statuses {exit_statuses} in {time.monotonic() - kill_time:.1f} s",
            flush=True,
        )
    train_to_completion(killed_run)
    assert f"Resuming from step {latest_step}" in primary_log.read_text()
    is_identical = read_run_outputs(killed_run) == read_run_outputs(reference_run)
    verdict = "bit for bit the same" if is_identical else "DIFFERENT"
    print(f"{host_count} host(s), {kill_count} kills: {verdict}", flush=True)
    return is_identical


def main(kill_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{directory}/compilation_cache"
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        results = [
            run_soak_test(Path(directory), host_count, kill_count // 2, random.Random(host_count))
            for host_count in (1, 2)
        ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 30)
