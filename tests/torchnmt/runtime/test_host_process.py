"""The library leaves process-wide settings unchanged. Only `--engine torchscript` configures malloc."""

import json
import os
import platform

import pytest

from tests.support.builders import STORED_FILES
from tests.support.processes import run_python

# Records whether Torch was already imported, for each ctypes lookup of glibc's mallopt.
RECORD_MALLOPT = """
import sys
mallopt_lookups = []

def record_mallopt(event, arguments):
    if event == "ctypes.dlsym" and arguments[1] == "mallopt":
        mallopt_lookups.append("torch" in sys.modules)

sys.addaudithook(record_mallopt)
"""

USE_LIBRARY = """
import concurrent.futures, json, logging, os, signal, warnings
import torch

def get_process_state():
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        new_thread_count = executor.submit(torch.get_num_threads).result()
    return {
        "mallopt_lookups": len(mallopt_lookups),
        "thread_counts": [torch.get_num_threads(), new_thread_count],
        "torch_modes": [torch.is_grad_enabled(), torch.is_inference_mode_enabled()],
        "torch_rng": hash(torch.get_rng_state().numpy().tobytes()),
        "warning_filters": list(map(repr, warnings.filters)),
        "root_logger": [logging.root.level, len(logging.root.handlers)],
        "hooks": repr([sys.excepthook, sys.unraisablehook, signal.getsignal(signal.SIGINT)]),
        "environment": hash(frozenset(os.environ.items())),
    }

torch.set_num_threads(2)  # The workers set it to 1.
state_before = get_process_state()
import torchnmt
torchnmt.load(sys.argv[1], "cpu").translate(["The dog sees the cat."])
print(json.dumps([state_before, get_process_state()]))
"""

RUN_COMMAND = """
import contextlib, io, json
import torchnmt.cli

sys.stdin = io.TextIOWrapper(io.BytesIO(b"The dog sees the cat."))
with contextlib.suppress(SystemExit):
    torchnmt.cli.main(sys.argv[1:])
print(json.dumps({"mallopt_lookups": mallopt_lookups, "has_torch": "torch" in sys.modules}))
"""


@pytest.fixture(autouse=True)
def clear_malloc_variables(monkeypatch):
    """These variables disable `configure_allocator`."""
    for name in list(os.environ):
        if name.startswith(("MALLOC_", "GLIBC_TUNABLES")):
            monkeypatch.delenv(name)


def run_and_parse(program, *arguments):
    return json.loads(run_python("-c", RECORD_MALLOPT + program, *arguments).splitlines()[-1])


@pytest.mark.parametrize("model_name", ["run/model", "model.pt"])
def test_loading_and_translating_leave_the_process_unchanged(model_name):
    state_before, state_after = run_and_parse(USE_LIBRARY, STORED_FILES / model_name)
    assert state_after == state_before


def test_the_torchscript_engine_configures_malloc_before_importing_torch():
    report = run_and_parse(RUN_COMMAND, "translate", STORED_FILES / "model.pt", "--engine", "torchscript")
    expected_lookups = [False] if platform.libc_ver()[0] == "glibc" else []
    assert report == {"mallopt_lookups": expected_lookups, "has_torch": True}


def test_help_does_not_import_torch():
    assert not run_and_parse(RUN_COMMAND, "--help")["has_torch"]
