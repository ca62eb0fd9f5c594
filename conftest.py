"""Hooks and fixtures for `tests/` and `parity_tests/`."""

import atexit
import collections
import dataclasses
import io
import os
import shutil
import sys
import tempfile
from pathlib import Path

import hypothesis
import pytest
from filelock import FileLock

import jaxnmt.cli
import torchnmt.cli
from tests.support.builders import TINY_RUN, write_pairs
from tests.support.processes import run_python

ALLOWED_SKIP_REASONS = ("needs a GPU", "cannot be downloaded here")
SLOWEST_TEST_FILES = (
    "test_distributed.py",
    "test_imported.py",
    "test_trainer.py",
    "test_manual_commands.py",
    "test_distillation.py",
)

hypothesis.settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("quick")


def _is_xdist_worker():
    return "PYTEST_XDIST_WORKER" in os.environ


def _configure_jax():
    if not _is_xdist_worker():  # Workers inherit the controller's compilation cache.
        # Many tests, and their subprocesses, compile the same programs.
        cache_directory = tempfile.mkdtemp(prefix="jaxnmt-tests-")
        atexit.register(shutil.rmtree, cache_directory, ignore_errors=True)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache_directory
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
    # The test models are so small that XLA's optimisation passes take longer than running the program.
    flags = "--xla_backend_optimization_level=0 --xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    flags += " --xla_cpu_parallel_codegen_split_count=1 --xla_cpu_opt_preset=FAST_COMPILE"
    os.environ.setdefault("XLA_FLAGS", flags)
    os.environ["JAX_NUM_CPU_DEVICES"] = "1"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Test processes share one GPU.


_configure_jax()  # Not in a hook: pytest imports parity_tests/conftest.py, and so JAX, before any hook runs.
# Test processes share the cores, so a spinning OpenMP thread would delay the thread that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# huggingface_hub's HTTP client overflows on a timeout of more than 24 days, which a mirror may configure.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
if "NMT_DATA" in os.environ:
    os.environ["NMT_DATA"] = str(Path(os.environ["NMT_DATA"]).absolute())


def pytest_configure(config):
    # xdist's --no-loadscope-reorder: without it, the scheduler discards the order that is set below.
    config.option.loadscopereorder = False


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Under xdist, run the slowest files first and the rest by test count, so the workers finish together."""
    if not _is_xdist_worker():
        return
    ranks = {name: rank for rank, name in enumerate(SLOWEST_TEST_FILES)}
    test_counts = collections.Counter(item.path for item in items)
    items.sort(key=lambda item: (ranks.get(item.path.name, len(ranks)), -test_counts[item.path], item.path))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With NMT_STRICT_SKIPS, as in CI, a missing tool or corpus fails its tests instead of skipping them."""
    report = yield
    reason = str(report.longrepr)
    is_unexpected = report.skipped and not any(allowed in reason for allowed in ALLOWED_SKIP_REASONS)
    if is_unexpected and os.environ.get("NMT_STRICT_SKIPS"):
        report.outcome, report.longrepr = "failed", f"NMT_STRICT_SKIPS forbids this skip: {reason}"
    return report


@dataclasses.dataclass
class CommandResult:
    """The exit status, stdout and stderr of a command."""

    status: int
    out: str
    err: str

    def assert_usage_error(self, *substrings):
        """Assert exit status 2, and a single error message that contains all of `substrings`."""
        assert self.status == 2, self.err
        assert self.err.count("Error: ") == 1
        message = self.err.partition("Error: ")[2]
        assert all(str(substring) in message for substring in substrings), message

    def assert_success(self):
        assert self.status == 0, self.err
        return self


def _run_main(program, *arguments):
    """Run `jaxnmt` or `torchnmt` in this process, and return its exit status."""
    cli = {"jaxnmt": jaxnmt.cli, "torchnmt": torchnmt.cli}[program]
    with pytest.raises(SystemExit) as exit_info:
        cli.main([str(argument) for argument in arguments])
    return exit_info.value.code


@pytest.fixture
def command(capsys, monkeypatch):
    """A function that runs `jaxnmt ...` or `torchnmt ...` in this process and returns a CommandResult."""

    def run_command(program, *arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        status = _run_main(program, *arguments)
        return CommandResult(status, *capsys.readouterr())

    return run_command


def _build_shared_directory(tmp_path_factory, name, build):
    """Return the directory `name`, which `build(directory)` fills once for all xdist workers."""
    root = tmp_path_factory.getbasetemp()
    if _is_xdist_worker():
        root = root.parent  # Each worker's base directory is a child of the controller's.
    directory, completion_marker = root / name, root / f"{name}.complete"
    with FileLock(root / f"{name}.lock"):
        if not completion_marker.exists():
            shutil.rmtree(directory, ignore_errors=True)  # Another worker's build may have failed.
            directory.mkdir()
            build(directory)
            completion_marker.touch()
    return directory


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """A run of the demo recipe that translates well. Workers share it, so tests must not modify it."""
    overrides = [
        "train.steps=300",
        "optimizer.decay=linear",
        "train.checkpoint_every=100",
        "train.validate_every=100",
        "train.average=2",
    ]

    def train_demo(directory):
        run_python("scripts/train_jax.py", "--out", directory, *overrides, XLA_FLAGS="")

    return _build_shared_directory(tmp_path_factory, "demo", train_demo)


@pytest.fixture(scope="session")
def demo_model(demo_run):
    return demo_run / "model"


@pytest.fixture(scope="session")
def demo_export(demo_model, tmp_path_factory):
    """The TorchScript export of `demo_model`. Workers share it, so tests must not modify it."""

    def export_demo(directory):
        assert _run_main("torchnmt", "export", demo_model, "--out", directory / "model.pt") == 0

    return _build_shared_directory(tmp_path_factory, "export", export_demo) / "model.pt"


@pytest.fixture(scope="session")
def tiny_run_arguments(tmp_path_factory):
    """Arguments of `jaxnmt train` for a run that takes seconds, with a few steps per epoch."""
    from jaxnmt.data.demo_grammar import generate_demo_splits

    paths = write_pairs(tmp_path_factory.mktemp("corpus"), generate_demo_splits()["train"][:100])
    return ["--source", str(paths["source"]), "--target", str(paths["target"]), *TINY_RUN]


@pytest.fixture(scope="session")
def real_data():
    """A function that returns the path of a file under NMT_DATA, or skips the test if it is missing."""

    def get_path(name):
        path = Path(os.environ.get("NMT_DATA", "")) / name
        if "NMT_DATA" not in os.environ or not path.exists():
            pytest.skip(f"needs {name} in the directory that NMT_DATA names")
        return path

    return get_path
