"""With both frameworks installed, each program imports only the one that it needs."""

from tests.support.processes import run_python

PRINT_FRAMEWORKS = "\nprint('loaded:', *sorted({'jax', 'torch', 'transformers'} & sys.modules.keys()))"
CLI_PREAMBLE = """
import sys
from {0}.cli import main
def run_cli(*arguments):
    try:
        main(list(arguments))
    except SystemExit as error:
        assert error.code == 0
"""


def get_imported_frameworks(script, *arguments):
    return run_python("-c", script + PRINT_FRAMEWORKS, *arguments).rpartition("loaded:")[2].split()


def test_training_imports_no_torch(tiny_run_arguments, tmp_path):
    script = CLI_PREAMBLE.format("jaxnmt") + "run_cli('train', *sys.argv[1:])"
    arguments = ["--out", tmp_path, *tiny_run_arguments, "train.steps=4"]
    assert get_imported_frameworks(script, *arguments) == ["jax"]


def test_exporting_and_serving_import_no_jax(demo_model, tmp_path):
    script = """
run_cli("export", sys.argv[1], "--out", sys.argv[2])
import torchnmt.serve.server
client = torchnmt.serve.app.create_app([torchnmt.load(sys.argv[2])]).test_client()
assert client.post("/translate", json={"q": "The dog sees the cat."}).status_code == 200
"""
    arguments = [demo_model, tmp_path / "model.pt"]
    assert get_imported_frameworks(CLI_PREAMBLE.format("torchnmt") + script, *arguments) == ["torch"]


def test_nmtcore_and_help_import_no_framework():
    script = """
import importlib, pkgutil, nmtcore, torchnmt.cli
for module in pkgutil.walk_packages(nmtcore.__path__, "nmtcore."):
    importlib.import_module(module.name)
run_cli("--help")
"""
    assert get_imported_frameworks(CLI_PREAMBLE.format("jaxnmt") + script) == []
