"""Process-wide settings: the command line applies them, and importing the library does not."""

import json
import types

import jax
import pytest

from jaxnmt.cli import process
from tests.support.processes import run_python

# Dependencies change some of this state themselves, so they are imported before the first snapshot.
SNAPSHOT_PROGRAM = """
import ast, importlib, json, logging, os, pkgutil, signal, sys, threading, warnings
from pathlib import Path

def print_snapshot():
    loggers = [logging.root, *map(logging.getLogger, list(logging.root.manager.loggerDict))]
    print(json.dumps({
        "logger_levels": {logger.name: logger.level for logger in loggers if logger.level},
        "hooks": [id(hook) for hook in (sys.unraisablehook, sys.excepthook, threading.excepthook)],
        "signal_handlers": [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM)],
        "warning_filters": list(map(repr, warnings.filters)),
        "environment": {name: hash(value) for name, value in os.environ.items()},
    }))

for path in [*Path("jaxnmt").rglob("*.py"), *Path("nmtcore").rglob("*.py")]:
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            statement = ast.unparse(node)
            if not statement.split()[1].startswith(("jaxnmt", "nmtcore")):
                exec(statement, {})
assert "jaxnmt" not in sys.modules and "nmtcore" not in sys.modules
print_snapshot()

import jaxnmt
for module in pkgutil.walk_packages(jaxnmt.__path__, "jaxnmt."):
    importlib.import_module(module.name)
print_snapshot()

jaxnmt.cli.process.silence_orbax_errors()
jaxnmt.cli.process.silence_optuna_info()
print_snapshot()
"""


def test_importing_every_module_changes_no_process_state():
    initial, imported, silenced = map(json.loads, run_python("-c", SNAPSHOT_PROGRAM).splitlines())
    assert imported == initial
    assert {key for key in initial if silenced[key] != initial[key]} == {
        "logger_levels",
        "hooks",
        "warning_filters",
    }


@pytest.mark.parametrize(
    ("core_count", "batch_tokens", "width", "expected_device_count"),
    [(2, 2048, 64, 2), (2, 1024, 256, 1), (2, 1024, 512, 2), (3, 8192, 64, 2), (64, 8192, 64, 4)],
)
def test_the_cpu_device_count_is_limited_by_cores_and_batch_size(
    monkeypatch, core_count, batch_tokens, width, expected_device_count
):
    values = {"jax_num_cpu_devices": -1}
    monkeypatch.setattr(jax, "config", types.SimpleNamespace(values=values, update=values.__setitem__))
    monkeypatch.setattr(process, "count_usable_cores", lambda: core_count)
    process.configure_cpu_devices(batch_tokens, width)
    process.configure_cpu_devices(1, 1)  # An existing setting is not overwritten.
    assert values == {"jax_num_cpu_devices": expected_device_count}
