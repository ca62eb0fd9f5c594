"""Training gives the same metrics on one device, four simulated devices and two processes."""

import json
import shutil
import signal

import numpy as np
import pytest

import jaxnmt.cli
from jaxnmt.run.metrics_log import read_metrics
from jaxnmt.training.checkpoint import Checkpoints
from jaxnmt.training.distributed import join_process_group
from nmtcore.model.directory import load_model
from tests.support.processes import run_python, start_hosts, wait_for_processes, wait_until

DETERMINISTIC_OVERRIDES = [
    "train.precision=float32",
    "model.dropout=0",
    "model.attention_dropout=0",
    "train.steps=10",
    "train.log_every=1",
    "train.checkpoint_every=2",
    "train.validate_every=10",
    "train.batch_tokens=384",  # six rows, which four devices cannot split evenly
]
# Trains under each parallelism, and prints the fraction of the train state that each device holds.
FOUR_DEVICE_PROGRAM = """
import json, sys, jax
from jaxnmt import cli
from jaxnmt.training.trainer import Trainer
run_steps = Trainer.run_steps
def run_steps_and_print_fractions(trainer, get_signal):
    run_steps(trainer, get_signal)
    leaves = jax.tree.leaves(trainer.state)
    byte_counts = [sum(x.addressable_shards[device].data.nbytes for x in leaves) for device in range(4)]
    print(json.dumps([byte_count / sum(x.nbytes for x in leaves) for byte_count in byte_counts]))
    raise SystemExit  # The tests do not need the final model or its probe.
Trainer.run_steps = run_steps_and_print_fractions
for parallelism in ("jit", "fsdp", "pmap"):
    options = ["--out", f"{sys.argv[1]}/{parallelism}", *sys.argv[2:], f"train.parallelism={parallelism}"]
    options.append(f"train.gradient_checkpointing={parallelism == 'jit'}")
    try:
        cli.app(["train", *options], standalone_mode=False)
    except SystemExit:
        pass
"""


@pytest.fixture(scope="module")
def arguments(tiny_run_arguments):
    return [*tiny_run_arguments, *DETERMINISTIC_OVERRIDES]


@pytest.fixture(scope="module")
def one_device_run(arguments, tmp_path_factory):
    run = tmp_path_factory.mktemp("one")
    jaxnmt.cli.app(["train", "--out", str(run), *arguments], standalone_mode=False)
    return run


@pytest.fixture(scope="module")
def four_device_runs(arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("four")
    stdout = run_python(
        "-c", FOUR_DEVICE_PROGRAM, directory, *arguments, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu"
    )
    return directory, dict(zip(("jit", "fsdp", "pmap"), map(json.loads, stdout.splitlines()), strict=True))


@pytest.fixture(scope="module")
def two_host_run(arguments, tmp_path_factory):
    directory = tmp_path_factory.mktemp("two")
    hosts = start_hosts(2, ["--out", directory / "run", *arguments, "train.parallelism=fsdp"], directory)
    assert wait_for_processes(hosts) == [0, 0], read_logs(directory)
    return directory / "run"


def read_logs(directory):
    return [path.read_text() for path in sorted(directory.glob("*.log"))]


def read_metric_values(run):
    rows = read_metrics(run / "metrics.jsonl")
    return [
        row[key]
        for row in rows
        for key in ("step", "loss", "target_tokens", "valid_loss", "valid_bleu")
        if key in row
    ]


def assert_same_metrics(run, expected):
    assert len(read_metric_values(run)) == 3 * 10 + 3
    np.testing.assert_allclose(read_metric_values(run), read_metric_values(expected), rtol=1e-5)


def copy_run_at_step_four(run, directory):
    copy = shutil.copytree(run, directory / "run", ignore=shutil.ignore_patterns("model"))
    Checkpoints(copy / "checkpoints").delete_all_except({4})
    return copy


# Under jit, only Muon's stack of four matrices is sharded.
@pytest.mark.parametrize(("parallelism", "expected_fraction"), [("jit", 0.98), ("fsdp", 0.25), ("pmap", 1)])
def test_four_devices_match_one_device(one_device_run, four_device_runs, parallelism, expected_fraction):
    directory, state_fractions = four_device_runs
    assert_same_metrics(directory / parallelism, one_device_run)
    assert state_fractions[parallelism] == pytest.approx([expected_fraction] * 4, abs=0.01)


def test_two_hosts_match_one_device_and_only_the_primary_logs(one_device_run, two_host_run):
    assert_same_metrics(two_host_run, one_device_run)
    primary_log, secondary_log = read_logs(two_host_run.parent)
    assert "2 × cpu on 2 hosts" in primary_log and "Saved" in primary_log and "step" not in secondary_log


def test_a_checkpoint_of_four_devices_or_two_hosts_resumes_on_one_device(
    command, one_device_run, four_device_runs, two_host_run, tmp_path
):
    for name, run in (("four", four_device_runs[0] / "fsdp"), ("two", two_host_run)):
        copy = copy_run_at_step_four(run, tmp_path / name)
        result = command("jaxnmt", "train", "--out", copy, "train.parallelism=jit").assert_success()
        assert "Resuming from step 4" in result.err
        assert_same_metrics(copy, one_device_run)


def test_slurm_hosts_resume_a_one_device_checkpoint_and_all_stop_on_sigterm(
    command, one_device_run, tmp_path
):
    run = copy_run_at_step_four(one_device_run, tmp_path)
    long_run_overrides = [
        "train.steps=100000",
        "train.patience=null",
        "train.checkpoint_every=100000",
        "train.validate_every=100000",
    ]
    hosts = start_hosts(
        2, ["--out", run, "train.parallelism=pmap", *long_run_overrides], tmp_path, slurm=True
    )
    wait_while_running(hosts, lambda: "step 11/" in read_logs(tmp_path)[0])
    hosts[1].send_signal(signal.SIGTERM)
    assert wait_for_processes(hosts) == [143, 143], read_logs(tmp_path)
    np.testing.assert_allclose(
        read_metric_values(run)[:30], read_metric_values(one_device_run)[:30], rtol=1e-5
    )
    assert (
        Checkpoints(run / "checkpoints").list_steps()[-1] == read_metrics(run / "metrics.jsonl")[-1]["step"]
    )


def wait_while_running(hosts, predicate):
    """Fail, and kill all `hosts`, if one exits or the timeout expires before `predicate` is true."""
    try:
        wait_until(lambda: predicate() or any(host.poll() is not None for host in hosts), timeout=240)
        assert predicate(), f"exit statuses: {[host.poll() for host in hosts]}"
    except BaseException:
        for host in hosts:
            host.kill()
        raise


def test_a_killed_host_is_reported_by_the_other_and_the_run_resumes_exactly(
    arguments, two_host_run, tmp_path
):
    run = tmp_path / "run"
    run_arguments = ["--out", run, *arguments, "train.parallelism=fsdp"]
    for killed_index, step in ((1, 2), (0, 6)):
        hosts = start_hosts(2, run_arguments, tmp_path)
        wait_while_running(hosts, lambda step=step: list(run.glob(f"checkpoints/{step}*")))
        hosts[killed_index].kill()
        assert 0 not in wait_for_processes(hosts)
        message = read_logs(tmp_path)[1 - killed_index]
        # When the first host dies, JAX's runtime may report the error first.
        assert "lost contact with another host" in message or "another task died" in message, message
    assert wait_for_processes(start_hosts(2, run_arguments, tmp_path)) == [0, 0], read_logs(tmp_path)
    assert "Resuming from step" in read_logs(tmp_path)[0]
    assert read_metric_values(run) == read_metric_values(two_host_run)
    np.testing.assert_equal(load_model(run / "model").weights, load_model(two_host_run / "model").weights)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--hosts", 2], "go together"),
        (["--hosts", 2, "--host-index", 2, "--coordinator", "127.0.0.1:1"], "from 0 to 1"),
        (["--hosts", 2, "--host-index", 0, "--coordinator", "127.0.0.1"], "ADDRESS:PORT"),
    ],
)
def test_invalid_host_flags_are_reported(command, tmp_path, flags, cause):
    command("jaxnmt", "train", "--out", tmp_path, *flags).assert_usage_error(cause)


def test_a_host_count_of_one_ignores_the_launcher(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "1")
    with join_process_group(None, 1, None) as hosts:
        assert (hosts.count, hosts.is_primary) == (1, True)
