"""Atomic writes of files and directories: a write either completes or leaves the old contents intact."""

import contextlib
import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from nmtcore.errors import DISK_FULL_ERRNOS, UserError

# A subdirectory that holds the committed files of an update until they have been moved to its parent.
_PENDING_DIRECTORY = ".00000000.pending"
_TEMPORARY_NAME_PATTERN = re.compile(r"\.[0-9a-f]{8}\..+")
_MAX_SYMLINK_DEPTH = 40


def _make_temporary_path(parent: Path, name: str) -> Path:
    return parent / f".{secrets.token_hex(4)}.{name[-50:]}"  # A file name has at most 255 bytes.


def is_temporary_path(path: Path) -> bool:
    """Whether `path` is a temporary file or directory of this module, as left by a killed process."""
    return bool(_TEMPORARY_NAME_PATTERN.fullmatch(path.name))


def _fsync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _copy_permissions(original: Path, replacement: Path) -> None:
    if not original.exists():
        return
    expected, actual = original.stat(), replacement.stat()
    mode = stat.S_IMODE(expected.st_mode)
    if expected.st_gid != actual.st_gid:
        try:
            os.chown(replacement, -1, expected.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG  # These bits were granted to another group.
    if expected.st_uid != actual.st_uid:
        with contextlib.suppress(OSError):  # Only root may change the owner.
            os.chown(replacement, expected.st_uid, -1)
    replacement.chmod(mode)


@contextlib.contextmanager
def _rewrite_error_path(path: Path, temporary_path: Path) -> Iterator[None]:
    """Make an OSError name `path` if it names `temporary_path`, or is a disk-full error with no filename."""
    try:
        yield
    except OSError as error:
        if str(error.filename).startswith(str(temporary_path)) or (
            error.filename is None and error.errno in DISK_FULL_ERRNOS
        ):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def find_file_descriptor(path: Path) -> int | None:
    """Return N if `path` is /dev/fd/N or a symlink to it, as /dev/stdout and /proc/self/fd/N are."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


@contextlib.contextmanager
def create_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` with the same permissions if the block succeeds."""
    if path.is_dir():
        raise UserError(f"{path} is a directory; name a file to write")
    if path.exists() and not path.is_file():
        with _rewrite_error_path(path, path):
            yield path  # A pipe or a device is written to and never replaced.
        return
    destination = path.resolve()
    temporary_path = _make_temporary_path(destination.parent, destination.name)
    with _rewrite_error_path(path, temporary_path):
        destination.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch(0o600 if destination.exists() else 0o666, exist_ok=False)
        try:
            yield temporary_path
            _fsync_file(temporary_path)
            _copy_permissions(destination, temporary_path)
            temporary_path.replace(destination)
        finally:
            temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Like `create_file_atomically`, but yield a binary stream.

    If `path` names an open file descriptor, it is written directly and keeps its offset and append mode.
    """
    descriptor = find_file_descriptor(path)
    if descriptor is None:
        with create_file_atomically(path) as temporary_path, temporary_path.open("wb") as stream:
            yield stream
    else:
        with _rewrite_error_path(path, path), os.fdopen(descriptor, "wb", closefd=False) as stream:
            yield stream


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with open_output(path) as stream:
        stream.write(content)


@contextlib.contextmanager
def create_directory_atomically(path: Path, marker_name: str | None = None) -> Iterator[Path]:
    """Yield a temporary directory, whose files appear in `path` if the block succeeds.

    An existing `path` keeps its inode, permissions and other entries. Its file `marker_name` is absent
    while old and new files are mixed; if the process dies then, `finish_update` completes the update.
    """
    destination = path.resolve()
    is_update = destination.exists()
    temporary_path = _make_temporary_path(destination if is_update else destination.parent, destination.name)
    with _rewrite_error_path(path, temporary_path):
        destination.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.mkdir(0o700 if is_update else 0o777)
        try:
            yield temporary_path
            for file in temporary_path.iterdir():
                _fsync_file(file)
                _copy_permissions(destination / file.name, file)
            if not destination.exists():
                temporary_path.rename(destination)
                return
            shutil.rmtree(destination / _PENDING_DIRECTORY, ignore_errors=True)
            temporary_path.rename(destination / _PENDING_DIRECTORY)
        finally:
            shutil.rmtree(temporary_path, ignore_errors=True)
    if marker_name:
        (destination / marker_name).unlink(missing_ok=True)
    finish_update(destination, marker_name)


def finish_update(directory: Path, marker_name: str | None) -> None:
    """Move the files that `create_directory_atomically` committed into `directory`, `marker_name` last."""
    pending = directory / _PENDING_DIRECTORY
    if not pending.is_dir() or (marker_name and (directory / marker_name).exists()):
        return
    # A reader and the writer may run this concurrently, so a file may already have been moved.
    for file in sorted(pending.glob("*"), key=lambda file: file.name == marker_name):
        with contextlib.suppress(FileNotFoundError):
            file.replace(directory / file.name)
    with contextlib.suppress(FileNotFoundError):
        pending.rmdir()
