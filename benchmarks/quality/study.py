"""Tune the hyperparameters of a 200-step `multi30k_quick`. Both workers are killed half way and restarted.

    python -m benchmarks.quality.study [DIRECTORY]

The best and the initial recipe are then trained with a new seed, and scored on `val`. Nothing is timed.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from optuna.trial import TrialState

import torchnmt
from benchmarks.support.corpora import read_dataset
from benchmarks.whole_path import BIN_DIRECTORY
from nmtcore import metrics

TRIAL_COUNT = 12
INITIAL_RECIPE_OPTIONS = [
    "--config",
    "multi30k_quick",
    "train.steps=200",
    "train.validate_every=100",
    "train.checkpoint_every=50",
]


class TrialSummary(NamedTuple):
    state: TrialState
    value: float | None
    params: dict[str, Any]


def start_workers(directory: Path, commands: list[list[object]]) -> list[subprocess.Popen]:
    """Start `jaxnmt` with each list of arguments in `commands`, pinned to disjoint sets of cores."""
    cores = sorted(os.sched_getaffinity(0))
    workers = []
    for index, arguments in enumerate(commands):
        cpu_list = ",".join(map(str, cores[index :: len(commands)]))
        command = ["taskset", "-c", cpu_list, BIN_DIRECTORY / "jaxnmt", *arguments]
        with (directory / f"worker{index}.log").open("a") as log_file:
            workers.append(subprocess.Popen(list(map(str, command)), stdout=log_file, stderr=log_file))
    return workers


def run_workers(directory: Path, commands: list[list[object]]) -> None:
    exit_statuses = [worker.wait() for worker in start_workers(directory, commands)]
    assert not any(exit_statuses), f"exit statuses {exit_statuses}; see {directory}/worker*.log"


def read_trials(study_directory: Path) -> dict[int, TrialSummary]:
    if not (study_directory / "trials").exists():
        return {}
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{study_directory / 'study.db'}")
    return {trial.number: TrialSummary(trial.state, trial.value, trial.params) for trial in study.trials}


def run_interrupted_study(directory: Path, study_directory: Path) -> None:
    arguments: list[object] = ["tune", *INITIAL_RECIPE_OPTIONS, "tune.space.optimizer.warmup.high=100"]
    arguments += ["--trials", TRIAL_COUNT, "--out", study_directory]

    def is_ready_to_kill() -> bool:
        """Over half the trials have started, and one has a checkpoint between two validations."""
        is_past_half = len(read_trials(study_directory)) > TRIAL_COUNT // 2
        return is_past_half and any(study_directory.glob("trials/*/checkpoints/*50"))

    workers = start_workers(directory, [arguments, arguments])
    while not is_ready_to_kill():
        assert all(worker.poll() is None for worker in workers), (
            f"a worker exited; see {directory}/worker*.log"
        )
        time.sleep(5)
    for worker in workers:
        worker.kill()
        worker.wait()
    trials_at_kill = read_trials(study_directory)
    run_workers(directory, [arguments, arguments])
    final_trials = read_trials(study_directory)
    for number, trial in final_trials.items():
        state_at_kill = trials_at_kill[number].state.name if number in trials_at_kill else "not started"
        print(f"{number}: {state_at_kill} at the kill; {trial.state.name}, {trial.value}, {trial.params}")
    for number, trial in trials_at_kill.items():
        if trial.state.is_finished():
            assert final_trials[number] == trial


def main(directory: Path) -> None:
    directory.mkdir(parents=True)
    study_directory = directory / "study"
    run_interrupted_study(directory, study_directory)

    recipes = {"initial": INITIAL_RECIPE_OPTIONS, "best": ["--config", str(study_directory / "best.yaml")]}
    run_workers(
        directory,
        [["train", *options, "train.seed=1", "--out", directory / name] for name, options in recipes.items()],
    )
    (pairs,) = read_dataset("multi30k", ["valid"], ("en", "de"))
    sources, references = map(list, zip(*pairs, strict=True))
    for name in recipes:
        results = torchnmt.load(directory / name / "model").translate(sources, beam=4)
        report = metrics.evaluate([result.text for result in results], references, "de")
        print(f"{name}: BLEU {report['bleu']:.1f} ± {report['bleu_interval']:.1f}")


if __name__ == "__main__":
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/study_benchmark"))
