"""Exceptions that are reported to the user as a message instead of a traceback."""

import contextlib
import errno
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DISK_FULL_REMEDY = "free disk space or choose an output path on another disk, and run the command again"
_MEMORY_REMEDY = "use shorter inputs, a smaller --beam or a smaller model, or free memory on the device"
# JAX, Torch's CPU allocator, TensorStore and SQLite have no exception class for these two conditions.
_DISK_FULL_PATTERN = re.compile("No space left on device|Disk quota exceeded|database or disk is full")
_OUT_OF_MEMORY_PATTERN = re.compile(
    "(?:RESOURCE_EXHAUSTED|out of memory|can't allocate memory|not enough memory|std::bad_alloc).*",
    re.IGNORECASE,
)
_LFS_POINTER_HEADER = b"version https://git-lfs.github.com/spec/"
# Path collapses the double slash. A scheme has two letters or more, unlike a Windows drive.
_URL_PATTERN = re.compile("([A-Za-z][A-Za-z0-9+.-]+)://?(.*)", re.DOTALL)
_MODULES_BY_EXTRA = {
    "tfds": ("tensorflow_datasets",),
    "train": (
        "jax",
        "flax",
        "optax",
        "optuna",
        "orbax",
        "yaml",
        "platformdirs",
        "pooch",
        "filelock",
        "sqlalchemy",
        "tensorboard",
    ),
    "serve": ("torch", "flask", "waitress", "prometheus_client", "py3langid"),
}


class UserError(ValueError):
    """An error that the user can correct. The message names the cause."""


class AmbiguousTableError(UserError):
    """The separator or the columns of a table cannot be inferred.

    The default `advice` names corpus settings. Readers of other tables, such as glossaries, pass their own.
    """

    def __init__(
        self,
        cause: str,
        advice: str = "give data.source_column=… and data.target_column=…, by name or by number from 1",
    ) -> None:
        super().__init__(f"{cause}; {advice}")
        self.cause = cause


class DivergenceError(UserError):
    """The loss or the gradient is not finite. Other hyperparameters may converge."""


class SignalExit(SystemExit):
    """Exit with status 128 + `signal`, as a shell reports it, so that a calling script stops too."""

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)


def check_format_version(version: object, max_version: int, origin: object) -> None:
    """Raise UserError unless `version`, read from `origin`, is an integer of at most `max_version`."""
    if not isinstance(version, int):
        raise UserError(f"{origin} has no format_version, so jaxnmt did not write it")
    if version > max_version:
        raise UserError(
            f"{origin} has format version {version}, "
            f"and this release reads up to {max_version}: upgrade jaxnmt"
        )


def require_local_path(path: str | Path) -> Path:
    """Return `path` as a Path. Reject a URL, which would otherwise name a local directory such as `gs:`."""
    if match := _URL_PATTERN.match(str(path)):
        raise UserError(
            f"{match[1]}://{match[2]} is a URL, and only local paths are supported; "
            "mount the storage, or use a local path and copy the files"
        )
    return Path(path)


def reject_lfs_pointer(path: Path) -> None:
    """Raise UserError if `path` is a Git LFS pointer file."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER_HEADER)) == _LFS_POINTER_HEADER:
            raise UserError(
                f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
            ) from None


def _summarize_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0][:200]
    if isinstance(error, KeyError):
        return f"missing entry {first_line}"
    return first_line or type(error).__name__


def _describe_out_of_memory(error: BaseException, remedy: str) -> str | None:
    if isinstance(error, UserError) or _DISK_FULL_PATTERN.search(str(error)):
        return None
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return f"out of memory ({_summarize_error(error)}); {remedy}"
    if isinstance(error, RuntimeError | ValueError) and (match := _OUT_OF_MEMORY_PATTERN.search(str(error))):
        return f"out of memory ({match[0]:.120}); {remedy}"
    return None


def _describe_os_error(error: OSError) -> str:
    cause = error.strerror or str(error)
    if error.errno in DISK_FULL_ERRNOS:
        return f"cannot write {error.filename or 'the output'}: {cause}; {_DISK_FULL_REMEDY}"
    return f"{error.filename}: {cause}" if error.filename else str(error)


def describe_error(error: BaseException) -> str | None:
    """Return the message for an error that the user can correct, or None for a bug."""
    if isinstance(error, UserError):
        return str(error)
    if message := _describe_out_of_memory(error, _MEMORY_REMEDY):
        return message
    if isinstance(error, OSError):
        return _describe_os_error(error)
    if isinstance(error, ModuleNotFoundError):
        for extra, modules in _MODULES_BY_EXTRA.items():
            if error.name in modules:
                return f"this command needs {error.name}: install jaxnmt again with its extra [{extra}]"
    if match := _DISK_FULL_PATTERN.search(str(error)):
        return f"cannot write the output: {match[0]}; {_DISK_FULL_REMEDY}"
    return None


@contextlib.contextmanager
def explain_out_of_memory(remedy: str) -> Iterator[None]:
    """Convert any library's out-of-memory error to a UserError whose message ends with `remedy`."""
    try:
        yield
    except Exception as error:
        if message := _describe_out_of_memory(error, remedy):
            raise UserError(message) from error
        raise


@contextlib.contextmanager
def report_damaged_file(path: object, remedy: str) -> Iterator[None]:
    """Convert a parser's exception to the UserError "`path` is damaged (cause); `remedy`".

    A UserError, and a failure of the system rather than of the file's contents, propagate unchanged.
    """
    try:
        yield
    except Exception as error:
        # gzip and bz2 report invalid data as an OSError without errno.
        is_parse_error = error.errno is None if isinstance(error, OSError) else not describe_error(error)
        if not is_parse_error or isinstance(error, ImportError):
            raise
        if isinstance(path, Path) and path.is_file():
            reject_lfs_pointer(path)
        raise UserError(f"{path} is damaged ({_summarize_error(error)}); {remedy}") from error


def parse_json_object(content: bytes, path: object, remedy: str) -> dict[str, Any]:
    """Parse a stored JSON record. `path` and `remedy` are for the message, as in `report_damaged_file`."""
    with report_damaged_file(path, remedy):
        record = json.loads(content)
        if not isinstance(record, dict):
            raise TypeError(f"expected a JSON object, got {json.dumps(record):.40}")
    return record


def read_json_object(path: Path, remedy: str = "restore it from a backup") -> dict[str, Any]:
    return parse_json_object(path.read_bytes(), path, remedy)
