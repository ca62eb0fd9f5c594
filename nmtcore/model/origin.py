"""The name and the checksum of the file that a model was loaded from."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nmtcore.errors import UserError
from nmtcore.model.directory import WEIGHTS_FILE

_MAX_ATTEMPTS = 3


class ModelOrigin(NamedTuple):
    name: str  # of the export file or the model directory, without its parent directories
    sha256: str  # of the export file, or of the directory's model.safetensors


def _get_file_version(path: Path) -> tuple[int, ...] | None:
    """A value that changes when the file is written or replaced; None if it is not accessible."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def load_with_origin[Loaded](path: Path, load: Callable[[], Loaded]) -> tuple[Loaded, ModelOrigin]:
    """Call `load`, which reads the model at `path`, and compute the checksum of the bytes that it read.

    If the file changes meanwhile, both are repeated. Loading from a buffer would need two more copies.
    """
    hashed_path = path / WEIGHTS_FILE if path.is_dir() else path
    for _ in range(_MAX_ATTEMPTS):
        version = _get_file_version(hashed_path)
        loaded = load()
        with hashed_path.open("rb") as file:
            checksum = hashlib.file_digest(file, "sha256").hexdigest()
        if _get_file_version(hashed_path) == version:
            return loaded, ModelOrigin(path.absolute().name, checksum)
        del loaded
    raise UserError(f"{hashed_path} changed while it was loaded; try again once it is completely written")
