"""The `--out` directory of `train`, `distill` and `tune`: its ownership, its lock and its JSON record."""

import contextlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import filelock

from jaxnmt.config.redaction import parse_with_redaction
from jaxnmt.data.disk_cache import is_cache_directory
from nmtcore.errors import UserError, check_format_version, describe_error, read_json_object
from nmtcore.model.directory import RUN_FILE
from nmtcore.settings import Settings

LOCK_FILE = ".lock"
STUDY_FILE = "study.json"
STORE_DIRECTORY = "store"  # the DiskCache of prepared data
TEACHER_CORPUS_DIRECTORY = "lessons"
STAGE_ONE_DIRECTORY = "stage1"
_RECORD_REMEDY = "restore it from a backup, or choose another --out"


class DirectoryLockedError(UserError):
    """Another process holds the directory's lock."""


def parse_record[T: Settings](values: object, schema: type[T], path: Path) -> T:
    try:
        return parse_with_redaction(schema, values)
    except UserError as error:
        raise UserError(f"{path} is damaged ({error!s:.200}); {_RECORD_REMEDY}") from None


def read_record[T: Settings](path: Path, schema: type[T], format_version: int) -> T:
    """Parse run.json or study.json. Another program's file of that name raises a UserError."""
    values = read_json_object(path, _RECORD_REMEDY)
    if "format_version" not in values:
        raise UserError(f"{path} has no format_version, so jaxnmt did not write it; {_RECORD_REMEDY}")
    check_format_version(values["format_version"], format_version, path)
    return parse_record(values, schema, path)


def _is_foreign(path: Path) -> bool:
    """Whether `path` exists and belongs to another program, in a directory that has no record yet.

    jaxnmt writes only the lock file, the caches and stage one before the record.
    """
    if not path.exists(follow_symlinks=False):
        return False
    if path.name == LOCK_FILE:
        return not path.is_file() or path.stat().st_size > 0
    if path.name in (STORE_DIRECTORY, TEACHER_CORPUS_DIRECTORY):
        return not is_cache_directory(path)
    if path.name == STAGE_ONE_DIRECTORY:
        cache_paths = (path.with_name(TEACHER_CORPUS_DIRECTORY), path / STORE_DIRECTORY)
        return not ((path / RUN_FILE).is_file() or all(map(is_cache_directory, cache_paths)))
    return True


def reject_foreign_entries(
    directory: Path, names: Iterable[str], kind: str, record_file: Path | None = None
) -> None:
    """Raise a UserError if one of `names` exists in `directory` and jaxnmt did not write it.

    Once `record_file` exists, all of them count as jaxnmt's. `kind` describes the directory in the message.
    """
    foreign_names = [name for name in names if _is_foreign(directory / name)]
    # Checked last: a concurrent worker writes the record before any of its outputs.
    if foreign_names and not (record_file and record_file.exists()):
        raise UserError(f"{directory} is not a {kind} but holds {foreign_names[0]}; choose another --out")


@contextlib.contextmanager
def lock_directory(directory: Path, has_results: Callable[[], bool], blocking: bool) -> Iterator[None]:
    """Create and lock `directory`. A user error while `has_results()` is false removes the new files."""
    is_new = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    names = (STORE_DIRECTORY, TEACHER_CORPUS_DIRECTORY, STAGE_ONE_DIRECTORY, LOCK_FILE)
    new_paths = [directory / name for name in names if not (directory / name).exists()]
    try:
        lock = filelock.FileLock(directory / LOCK_FILE).acquire(blocking=blocking)
    except filelock.Timeout:
        raise DirectoryLockedError(f"another process is training in {directory}") from None
    with lock:
        try:
            yield
        except Exception as error:
            if describe_error(error) and not has_results():
                _remove_paths(new_paths)
                if is_new:
                    with contextlib.suppress(OSError):  # Another program may have written there since.
                        directory.rmdir()
            raise


def _remove_paths(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
