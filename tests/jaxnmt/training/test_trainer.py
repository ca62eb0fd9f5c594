"""End-to-end runs of a tiny model: their output files, interruption and resumption."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxnmt.cli
from jaxnmt.run.directory import RunDirectory
from jaxnmt.run.metrics_log import read_metrics
from jaxnmt.run.progress import Progress, Validation
from jaxnmt.training import sharding
from jaxnmt.training.checkpoint import Checkpoints
from jaxnmt.training.validation import Validator
from nmtcore.model.directory import load_model
from tests.support.processes import ROOT, wait_for_processes, wait_until

# Runs are bitwise reproducible on a CPU only: a GPU's summation order is nondeterministic.
needs_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="exact on a CPU only")


@pytest.fixture(scope="module")
def reference_run(tiny_run_arguments, tmp_path_factory):
    """An uninterrupted run of 20 steps. Tests must not modify it."""
    run = tmp_path_factory.mktemp("reference")
    jaxnmt.cli.app(["train", "--out", str(run), *tiny_run_arguments], standalone_mode=False)
    return run


@pytest.fixture
def run(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


@pytest.fixture
def train(command, tiny_run_arguments):
    return lambda run, *overrides: command("jaxnmt", "train", "--out", run, *tiny_run_arguments, *overrides)


def open_checkpoints(run):
    return Checkpoints(run / "checkpoints")


def load_step_weights(run, step):
    return open_checkpoints(run).load_weights(step, RunDirectory(run).load_metadata()[0].model)


def read_losses(run):
    return [
        (row["step"], row["loss"], row["target_tokens"])
        for row in read_metrics(run / "metrics.jsonl")
        if "loss" in row
    ]


def assert_same_results(run, expected):
    np.testing.assert_equal(load_step_weights(run, 20), load_step_weights(expected, 20))
    np.testing.assert_equal(load_model(run / "model").weights, load_model(expected / "model").weights)
    assert open_checkpoints(run).load_progress(20) == open_checkpoints(expected).load_progress(20)
    assert read_losses(run) == read_losses(expected)


def test_metrics_are_written_to_jsonl_tensorboard_and_a_plot(reference_run):
    rows = [row for row in read_metrics(reference_run / "metrics.jsonl") if "loss" in row]
    assert [row["step"] for row in rows] == list(range(2, 21, 2))
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert rows[-1]["epoch"] > 2
    assert all(
        0 < row["target_tokens"] < 256 * row["step"] and row["target_tokens_per_second"] > 0 for row in rows
    )
    events = EventAccumulator(str(reference_run / "tensorboard")).Reload()
    assert [event.step for event in events.Tensors("valid_bleu")] == [4, 8, 12, 16, 20]
    assert (reference_run / "curve.png").read_bytes().startswith(b"\x89PNG")


@needs_cpu
def test_a_run_resumed_at_step_10_equals_an_uninterrupted_run(train, command, reference_run, tmp_path):
    first = train(tmp_path, "train.steps=10").assert_success()
    assert "Devices: 1 × cpu" in first.err
    assert "90 training and 10 validation pairs" in first.err
    second = command("jaxnmt", "train", "--out", tmp_path, "train.steps=20").assert_success()
    assert "Resuming from step 10" in second.err
    assert_same_results(tmp_path, reference_run)


@needs_cpu
def test_a_killed_run_converts_and_resumes(train, command, tiny_run_arguments, reference_run, tmp_path):
    run = tmp_path / "run"
    with subprocess.Popen(
        [sys.executable, ROOT / "scripts/train_jax.py", "--out", run, *tiny_run_arguments]
    ) as process:
        try:  # SIGKILL usually arrives during the save.
            wait_until(lambda: process.poll() is not None or list(run.glob("checkpoints/8*")), timeout=240)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (run / "model").exists()
    command("jaxnmt", "convert", run, "--out", tmp_path / "model").assert_success()
    train(run).assert_success()
    assert_same_results(run, reference_run)
    assert not list(run.glob("checkpoints/*tmp*"))


@needs_cpu
def test_a_truncated_checkpoint_is_reported_and_the_previous_one_loads(
    train, command, run, reference_run, tmp_path
):
    for path in (run / "checkpoints/20/params").rglob("d/*"):
        path.write_bytes(path.read_bytes()[:100])
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 2')
    assert (
        "Saved step 16" in command("jaxnmt", "convert", run, "--out", tmp_path / "model").assert_success().err
    )
    command("jaxnmt", "convert", run, "--step", 20, "--out", tmp_path / "model").assert_usage_error(
        "checkpoint 20", "damaged"
    )
    stderr = train(run).assert_success().err
    assert "checkpoint 20" in stderr and "is damaged" in stderr and "Resuming from step 16" in stderr
    assert_same_results(run, reference_run)


def test_a_full_disk_is_reported_and_loses_no_checkpoint(train, run):
    # RLIMIT_FSIZE makes writes fail as a full disk does.
    program = """
import resource, sys
from jaxnmt.cli import main
from jaxnmt.training.checkpoint import Checkpoints
save = Checkpoints.save
def save_on_a_full_disk(*arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    save(*arguments)
Checkpoints.save = save_on_a_full_disk
main()
"""
    result = subprocess.run(
        [sys.executable, "-c", program, "train", "--out", run, "train.steps=24"],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2
    assert "checkpoint 24 could not be saved" in result.stderr and "Traceback" not in result.stderr
    assert "Resuming from step 20" in train(run, "train.steps=24").assert_success().err


@needs_cpu
def test_sigterm_saves_and_exits(train, reference_run, tmp_path, monkeypatch):
    record_step = Progress.record_step
    previous_handler = signal.getsignal(signal.SIGTERM)

    def record_step_and_signal(progress, *metrics):
        record_step(progress, *metrics)
        if progress.step == 6:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Progress, "record_step", record_step_and_signal)
    result = train(tmp_path)
    assert result.status == 128 + signal.SIGTERM and "the same command resumes from step 8" in result.err
    assert signal.getsignal(signal.SIGTERM) == previous_handler and not (tmp_path / "model").exists()
    train(tmp_path).assert_success()
    assert_same_results(tmp_path, reference_run)


def test_sigint_saves_a_checkpoint_when_the_stderr_pipe_is_closed(run):
    long_run_overrides = [f"train.{key}=100000" for key in ("steps", "validate_every", "checkpoint_every")]
    command = [
        sys.executable,
        ROOT / "scripts/train_jax.py",
        "--out",
        run,
        *long_run_overrides,
        "train.log_every=1",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step 22/"))
        process.stderr.close()
        process.send_signal(signal.SIGINT)
        assert wait_for_processes([process]) == [130]
    assert open_checkpoints(run).list_steps()[-1] > 22


def test_a_step_that_is_not_finite_is_skipped_and_counted(train, run, monkeypatch):
    compile_train_step = sharding.DeviceMesh.compile_train_step

    def compile_with_nan_step(mesh, step, state):
        run_step = compile_train_step(mesh, step, state)

        def run_with_nan_step(state, batch, step_index, signal_number):
            if step_index == 20:  # NaN segment ids mask every key, so the softmax is NaN.
                batch = batch._replace(source=batch.source._replace(segments=batch.source.segments * np.nan))
            return run_step(state, batch, step_index, signal_number)

        return run_with_nan_step

    monkeypatch.setattr(sharding.DeviceMesh, "compile_train_step", compile_with_nan_step)
    assert "step 21 was skipped" in train(run, "train.steps=21").assert_success().err
    np.testing.assert_equal(load_step_weights(run, 21), load_step_weights(run, 20))
    train(run, "train.steps=22").assert_success()
    last_row = [row for row in read_metrics(run / "metrics.jsonl") if "loss" in row][-1]
    assert (last_row["step"], last_row["skipped_steps"]) == (22, 1) and np.isfinite(last_row["loss"])


@pytest.mark.parametrize(
    "override", ["model.width=32", "tokenizer.pieces=500", "optimizer.name=adamw", "train.seed=1"]
)
def test_resuming_rejects_a_changed_config_key_and_names_it(train, run, override):
    original_record = (run / "run.json").read_bytes()
    train(run, override).assert_usage_error(override.partition("=")[0], "cannot resume")
    assert (run / "run.json").read_bytes() == original_record


def test_the_remaining_time_is_a_lower_bound_until_r_drop_starts(train, tmp_path):
    result = train(
        tmp_path, "train.consistency=1", "train.consistency_after=2", "train.log_every=1"
    ).assert_success()
    epochs = [row["epoch"] for row in read_metrics(tmp_path / "metrics.jsonl") if "epoch" in row]
    is_lower_bound = ["more than" in line for line in result.err.splitlines() if line.endswith(" left")]
    assert is_lower_bound == [epoch <= 2 for epoch in epochs]
    assert set(is_lower_bound) == {True, False}


def test_resuming_rejects_a_changed_corpus(train, run, tiny_run_arguments, tmp_path):
    (tmp_path / "new.de").write_bytes(Path(tiny_run_arguments[3]).read_bytes().replace(b"Hund", b"Wolf"))
    train(run, "--target", tmp_path / "new.de").assert_usage_error("training corpus")


def test_resuming_rejects_a_changed_tokenizer(train, run, demo_model):
    shutil.copy(demo_model / "tokenizer.model", run)
    train(run).assert_usage_error("tokenizer", "has changed")


def test_a_directory_with_unrelated_files_is_not_modified(train, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("user data")
    train(tmp_path).assert_usage_error("not a training run", "metrics.jsonl")
    assert (tmp_path / "metrics.jsonl").read_text() == "user data"


def test_two_runs_cannot_share_a_directory(train, run):
    with RunDirectory(run).lock():
        train(run).assert_usage_error("another process")


def test_early_stopping_keeps_the_best_weights(train, tmp_path, monkeypatch):
    bleu_by_step = {4: 10.0, 8: 9.0, 12: 8.0, 16: 7.0}
    monkeypatch.setattr(
        Validator, "__call__", lambda _, weights, step: Validation(step, 1.0, bleu_by_step[step])
    )
    result = train(tmp_path, "train.patience=3", "train.keep_checkpoints=2").assert_success()
    assert "Stopped early at step 16" in result.err
    assert open_checkpoints(tmp_path).list_steps() == [4, 12, 16]
    np.testing.assert_equal(load_model(tmp_path / "model").weights, load_step_weights(tmp_path, 4))


def test_a_model_without_checkpoints_is_not_overwritten(train, run):
    shutil.rmtree(run / "checkpoints")
    train(run).assert_usage_error("holds a model but no checkpoint")


@pytest.mark.parametrize(
    ("interval", "cause"), [(4, "the validation loss is"), (50, "many steps have been skipped")]
)
def test_divergence_stops_the_run_and_names_the_keys_to_change(train, run, interval, cause):
    result = train(run, "optimizer.learning_rate=1e30", "train.steps=50", f"train.validate_every={interval}")
    result.assert_usage_error("diverged", cause, "optimizer.learning_rate")
    assert open_checkpoints(run).list_steps()[-1] == 20


def test_convert_selects_by_step_best_and_average(command, reference_run, tmp_path):
    def convert_run(*options):
        command("jaxnmt", "convert", reference_run, "--out", tmp_path, *options).assert_success()
        return load_model(tmp_path).weights

    np.testing.assert_equal(convert_run("--step", 12), load_step_weights(reference_run, 12))
    validations = [row for row in read_metrics(reference_run / "metrics.jsonl") if "valid_bleu" in row]
    best = max(validations, key=lambda row: (row["valid_bleu"], -row["valid_loss"]))
    np.testing.assert_equal(convert_run("--best"), load_step_weights(reference_run, best["step"]))
    checkpoint_weights = [load_step_weights(reference_run, step) for step in (12, 16, 20)]
    for name, value in convert_run("--average", 3).items():
        np.testing.assert_allclose(
            value, np.mean([weights[name] for weights in checkpoint_weights], 0), atol=1e-6
        )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--step", 5], "no checkpoint 5"),
        (["--average", 9], "cannot average 9"),
        (["--best", "--step", 4], "only one of"),
    ],
)
def test_convert_reports_invalid_options(command, reference_run, tmp_path, options, cause):
    command("jaxnmt", "convert", reference_run, "--out", tmp_path, *options).assert_usage_error(cause)


def test_a_newer_checkpoint_format_is_rejected(train, run):
    path = run / "checkpoints/20/progress/metadata"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    train(run).assert_usage_error("format version 2")


@needs_cpu
def test_an_unused_gpu_causes_a_warning(train, run, monkeypatch):
    monkeypatch.setattr(sharding, "has_nvidia_gpu", lambda: True)
    assert "NVIDIA GPU, but it goes unused" in train(run).assert_success().err
