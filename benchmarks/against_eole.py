"""Target tokens per second of `jaxnmt train` and of Eole, on Transformer-Tiny and Transformer-base.

    python -m benchmarks.against_eole [tiny] [base]

Both use Multi30k with the same 8,000-piece vocabulary, architecture and dropout, and 2,048-token batches.
Eole runs with each of its settings, and the fastest is interleaved with jaxnmt. Padding tokens, start-up and
compilation are excluded.
"""

import contextlib
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.support.eole_peer import EoleRun
from benchmarks.whole_path import BIN_DIRECTORY
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.metrics_log import read_metrics
from nmtcore.system.hardware import has_cpu_bf16


class Scenario(NamedTuple):
    overrides: list[str]  # Applied to the recipe `multi30k_tiny`.
    log_every: int  # Steps per throughput sample.
    sample_count: int


BASE_OVERRIDES = [
    "model.width=512",
    "model.feed_forward_width=2048",
    "model.heads=8",
    "model.encoder_layers=6",
    "model.decoder_layers=6",
    "model.dropout=0.1",
    "optimizer.name=adamw",
]
SCENARIOS = {
    "tiny": Scenario([], log_every=10, sample_count=5),
    "base": Scenario(BASE_OVERRIDES, log_every=2, sample_count=3),
}
WARMUP_SAMPLE_COUNT = 1


def measure_jaxnmt_throughput(
    run: RunDirectory, overrides: list[str], log_every: int, sample_count: int, recipe: str = "multi30k_tiny"
) -> float:
    """Return the median target tokens per second. Training is killed after `sample_count` samples."""
    command = [BIN_DIRECTORY / "jaxnmt", "train", "--config", recipe, "--out", run.path]
    command += [*overrides, f"train.log_every={log_every}"]
    row_count = WARMUP_SAMPLE_COUNT + sample_count
    log_path = run.path.with_suffix(".log")
    with log_path.open("w") as log_file, subprocess.Popen(command, stderr=log_file) as process:
        while len(rows := read_metrics(run.metrics)) < row_count and process.poll() is None:
            time.sleep(1)
        process.kill()
    if len(rows) < row_count:
        raise RuntimeError(f"jaxnmt logged {len(rows)} of {row_count} samples:\n{log_path.read_text()}")
    run.metrics.unlink()
    return statistics.median(row["target_tokens_per_second"] for row in rows[WARMUP_SAMPLE_COUNT:])


def measure_eole_throughput(
    run: RunDirectory, settings: dict[str, Any], log_every: int, sample_count: int
) -> float:
    eole = EoleRun(run, run.path.with_name("eole"), {"report_every": log_every, "training": settings})
    with contextlib.closing(eole.train()) as reports:
        samples = itertools.islice(reports, WARMUP_SAMPLE_COUNT, WARMUP_SAMPLE_COUNT + sample_count)
        return statistics.median(report.tokens_per_second for report in samples)


def compare_throughput(name: str, directory: Path) -> None:
    scenario = SCENARIOS[name]
    run = RunDirectory(directory / "jaxnmt")

    def run_eole_trial(settings: dict[str, Any]) -> tuple[float, dict[str, Any]]:
        return measure_eole_throughput(run, settings, scenario.log_every, scenario.sample_count), settings

    jaxnmt_throughputs = [measure_jaxnmt_throughput(run, *scenario)]
    precisions: list[dict[str, Any]] = [{"compute_dtype": "fp32"}]
    if has_cpu_bf16():
        precisions += [{"compute_dtype": "bf16", "use_amp": use_amp} for use_amp in (True, False)]
    trials = [run_eole_trial(settings) for settings in precisions]
    if name == "tiny":  # Transformer-base is bound by matmuls, which torch.compile does not speed up.
        _, best_settings = max(trials, key=lambda trial: trial[0])
        trials.append(run_eole_trial(best_settings | {"torch_compile": True}))
    for throughput, settings in trials:
        print(f"{name}: Eole with {settings}: {throughput:,.0f}", flush=True)
    best_throughput, best_settings = max(trials, key=lambda trial: trial[0])
    jaxnmt_throughputs.append(measure_jaxnmt_throughput(run, *scenario))
    eole_throughputs = [best_throughput, run_eole_trial(best_settings)[0]]
    speedup = sum(jaxnmt_throughputs) / sum(eole_throughputs)
    print(f"{name}: jaxnmt {jaxnmt_throughputs}, Eole {eole_throughputs}; speedup {speedup:.2f}×", flush=True)


if __name__ == "__main__":
    for scenario_name in sys.argv[1:] or SCENARIOS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            compare_throughput(scenario_name, Path(temporary_directory))
