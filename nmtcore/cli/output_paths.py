"""Validation of output paths. Every command runs these checks before its slow work.

An output never overwrites an input of the command, or a file of a model directory, a run or a study.
"""

import io
import os
import re
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from nmtcore.errors import UserError
from nmtcore.model.directory import (
    CONFIG_FILE,
    MODEL_FILES,
    RUN_FILE,
    TOKENIZER_FILES,
    WEIGHTS_FILE,
    check_destination,
)
from nmtcore.system import atomic

type File = Path | IO[Any]
type Inputs = Mapping[str, File | None]  # keyed by a description for messages, as in "the input file"

_STUDY_FILE = "study.json"
# Keyed by directory kind: the files that identify it, and the entries that it reserves.
_MARKER_FILES = {"model directory": (CONFIG_FILE, WEIGHTS_FILE), "run": (RUN_FILE,), "study": (_STUDY_FILE,)}
_RESERVED_NAMES = {
    "model directory": {*MODEL_FILES},
    "run": {RUN_FILE, *TOKENIZER_FILES, "metrics.jsonl", "curve.png", ".lock", "model"},
    "study": {_STUDY_FILE, "study.db", "best.yaml", "history.png", "importance.png", ".lock", "trials"},
}
# Subdirectories that are reserved with everything below them.
_RESERVED_TREES = {
    "model directory": set(),
    "run": {"checkpoints", "store", "tensorboard", "lessons", "soft_labels"},
    "study": {"store"},
}
# The first ZIP header, so that a truncated export is recognised too. Torch writes the extra files first.
_EXPORT_HEADER = re.compile(rb"PK\x03\x04.{26}archive/extra/", re.DOTALL)


def _is_directory_of_kind(directory: Path, kind: str) -> bool:
    return all(os.path.isfile(directory / name) for name in _MARKER_FILES[kind])  # noqa: PTH113 (never raises)


def _is_reserved(path: Path, directory: Path, kind: str) -> bool:
    if directory not in path.parents:
        return False
    name, *subpath_parts = path.relative_to(directory).parts
    return name in _RESERVED_TREES[kind] or (not subpath_parts and name in _RESERVED_NAMES[kind])


def _check_not_reserved(path: Path, flag: str) -> None:
    # The entry itself may be a symlink that is reserved, or may point to a file that is.
    for location in (path.parent.resolve() / path.name, path.resolve()):
        for directory in Path(os.path.normpath(location)).parents:
            for kind in _MARKER_FILES:
                if _is_reserved(location, directory, kind) and _is_directory_of_kind(directory, kind):
                    raise UserError(f"{flag} {path} is part of the {kind} {directory}; choose another {flag}")


def _stat_regular_file(file: File) -> os.stat_result | None:
    try:
        file_stat = file.stat() if isinstance(file, Path) else os.fstat(file.fileno())
    except (FileNotFoundError, NotADirectoryError, io.UnsupportedOperation):
        return None
    return file_stat if stat.S_ISREG(file_stat.st_mode) else None


def check_not_input(output: File, output_name: str, inputs: Inputs) -> None:
    """Reject an `output` that has the inode of an input, or of a file of an input model directory."""
    output_stat = _stat_regular_file(output)
    if output_stat is None:
        return
    for description, input_file in inputs.items():
        files = [input_file] if input_file else []
        if isinstance(input_file, Path) and input_file.is_dir():
            files = [input_file / file_name for file_name in MODEL_FILES]
        for input_stat in filter(None, map(_stat_regular_file, files)):
            if os.path.samestat(input_stat, output_stat):
                raise UserError(f"{output_name} is {description}, which would be lost; write to another path")


def _check_writable(path: Path, flag: str, directory: Path) -> None:
    """Check that `path` can be written in `directory`, whose missing ancestors will be created."""
    existing_ancestor = next(parent for parent in (directory, *directory.parents) if parent.exists())
    if not existing_ancestor.is_dir():
        raise UserError(f"{flag} {path}: {existing_ancestor} is not a directory; choose another {flag}")
    for checked_path in (existing_ancestor, path):
        if checked_path.exists() and not os.access(checked_path, os.W_OK):
            raise UserError(f"{flag} {path}: {checked_path} is read-only; choose another {flag}")


def _is_export(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_EXPORT_HEADER.match(file.read(64)))


def check_output_file(path: Path, flag: str, inputs: Inputs, writes_export: bool = False) -> None:
    """Validate the output file `path`, given as `flag`.

    An export (`writes_export`) may overwrite only an export, and no other output may overwrite one.
    """
    if path.is_dir():
        raise UserError(f"{flag} {path} is a directory; name a file to write")
    _check_not_reserved(path, flag)
    check_not_input(path, f"{flag} {path}", inputs)
    if atomic.find_file_descriptor(path) is not None:
        if not path.exists():
            raise UserError(f"{flag} {path} is not an open file descriptor; redirect it in the shell")
    elif path.is_file() or not path.exists():
        _check_writable(path, flag, path.resolve().parent)
        if path.exists() and path.stat().st_size and _is_export(path) != writes_export:
            problem = "exists and is not an export" if writes_export else "is an exported model"
            raise UserError(f"{flag} {path} {problem}; delete it, or choose another {flag}")


def check_model_output(path: Path, inputs: Inputs, origin: Path | None = None) -> None:
    """Check the --out of a command that writes a model directory made from the model or run `origin`.

    An existing model may be replaced. A run's model may be replaced only if `origin` is that model or run.
    """
    destination = path.resolve()
    if origin is None or destination not in (origin.resolve(), origin.resolve() / "model"):
        _check_not_reserved(path, "--out")
    for name in MODEL_FILES:
        check_not_input(path / name, f"--out {path}: its {name}", inputs)
    _check_writable(path, "--out", destination)
    check_destination(path)


def check_training_output(path: Path, kind: str, input_paths: Iterable[Path]) -> None:
    """Check the --out of a command that starts or resumes training. `kind` is "run" or "study"."""
    destination = path.resolve()
    _check_not_reserved(path, "--out")
    _check_writable(path, "--out", destination)
    for other_kind in _MARKER_FILES:
        if _is_directory_of_kind(destination, other_kind) and not _is_directory_of_kind(destination, kind):
            raise UserError(f"--out {path} holds a {other_kind}, not a {kind}; choose another --out")
    for input_path in input_paths:
        if _is_reserved(input_path.resolve(), destination, kind):
            raise UserError(
                f"the {kind} in --out {path} would replace its input {input_path}; choose another --out"
            )
