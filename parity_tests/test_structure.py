"""The twins have the same files, and the same parameter order wherever both define a function."""

import ast
from pathlib import Path

import pytest

import jaxnmt
import torchnmt

TWIN_DIRECTORIES = ["model", "search"]
FRAMEWORK_SPECIFIC_FILES = {"kv_cache.py", "matmul.py"}


def list_source_files(package, directory):
    return {path.name: path for path in (Path(package.__path__[0]) / directory).glob("*.py")}


def read_signatures(path):
    """The parameter names of each function and method, by qualified name. `__call__` counts as `forward`."""
    signatures = {}
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        prefix, members = (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
        for member in members:
            if isinstance(member, ast.FunctionDef):
                name = "forward" if member.name == "__call__" else member.name
                parameters = [*member.args.posonlyargs, *member.args.args, *member.args.kwonlyargs]
                signatures[prefix + name] = [parameter.arg for parameter in parameters]
    return signatures


@pytest.mark.parametrize("directory", TWIN_DIRECTORIES)
def test_twin_directories_have_the_same_file_names(directory):
    jax_files = list_source_files(jaxnmt, directory)
    assert jax_files
    assert jax_files.keys() == list_source_files(torchnmt, directory).keys()


@pytest.mark.parametrize("directory", TWIN_DIRECTORIES)
def test_shared_parameters_are_in_the_same_order(directory):
    jax_files, torch_files = list_source_files(jaxnmt, directory), list_source_files(torchnmt, directory)
    compared_count = 0
    for file_name in sorted(jax_files.keys() - FRAMEWORK_SPECIFIC_FILES):
        jax_signatures = read_signatures(jax_files[file_name])
        torch_signatures = read_signatures(torch_files[file_name])
        for function_name in sorted(jax_signatures.keys() & torch_signatures.keys()):
            jax_names, torch_names = jax_signatures[function_name], torch_signatures[function_name]
            jax_order = [name for name in jax_names if name in torch_names]
            torch_order = [name for name in torch_names if name in jax_names]
            assert jax_order == torch_order, f"{directory}/{file_name}: {function_name}"
            compared_count += 1
    assert compared_count > 0
