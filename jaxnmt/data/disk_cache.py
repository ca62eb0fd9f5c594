"""A disk cache of prepared data. Each entry is a directory, named by a hash of its inputs."""

import hashlib
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from nmtcore.errors import UserError, report_damaged_file
from nmtcore.system import atomic

FORMAT_VERSION = 1  # Part of every cache key, so a new format invalidates all entries.
FILTER_STATUS_FILE = "fates"  # in a `tokens` entry: one FilterStatus byte per pair
_MANIFEST_FILE = "sizes.json"  # the size in bytes of each other file of an entry
_ENTRY_PATTERN = re.compile(r"(\.[0-9a-f]{8}\.)?[a-z]+-[0-9a-f]{16}\.prepared")  # complete, or being written


def memory_map(path: Path, dtype: np.typing.DTypeLike) -> np.ndarray:
    """Map `path` as a read-only array. np.memmap rejects an empty file, which gives an empty array."""
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def _list_entries(directory: Path) -> set[Path]:
    return {path for path in directory.glob("*.prepared") if _ENTRY_PATTERN.fullmatch(path.name)}


def is_cache_directory(path: Path) -> bool:
    """Whether `path` is a directory that is empty or holds a cache entry."""
    return path.is_dir() and (not any(path.iterdir()) or bool(_list_entries(path)))


def _get_file_sizes(entry: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in entry.iterdir()}


def _infer_file_sizes(entry: Path, kind: str, actual: dict[str, int]) -> dict[str, int]:
    """Infer the expected sizes from the index arrays, for an entry that was stored without a manifest."""
    expected = {}
    for side in ("source", "target"):
        if kind == "text":
            pair_count = sum(count for count, _ in json.loads((entry / "parts.json").read_bytes()))
            expected[f"{side}.starts"] = 8 * (pair_count + 1)
            expected[f"{side}.txt"] = int(memory_map(entry / f"{side}.starts", np.int64)[-1])
        elif kind == "tokens":
            pair_count = actual[FILTER_STATUS_FILE]
            expected[f"{side}.starts"] = 8 * pair_count
            expected[f"{side}.lengths"] = 4 * pair_count
            expected[f"{side}.ids"] = 4 * int(memory_map(entry / f"{side}.lengths", np.int32).sum())
    return expected


def _verify_entry(entry: Path, kind: str) -> None:
    with report_damaged_file(entry, "delete that directory, and the same command prepares it again"):
        actual = _get_file_sizes(entry)
        if _MANIFEST_FILE in actual:
            expected = json.loads((entry / _MANIFEST_FILE).read_bytes())
        else:
            expected = _infer_file_sizes(entry, kind, actual)
        for name, size in expected.items():
            if actual[name] != size:
                raise ValueError(f"{name} has {actual[name]:,} bytes, expected {size:,}")


class DiskCache:
    def __init__(self, path: Path, read_only: bool = False) -> None:
        self.path = path
        self._read_only = read_only
        self._used_entries: set[Path] = set()

    def get_or_create(self, kind: str, cache_key: object, write_entry: Callable[[Path], None]) -> Path:
        """Return the entry's directory. On a cache miss, `write_entry(directory)` fills it first.

        `kind` is the prefix of the entry's name. `cache_key` must be JSON-serialisable.
        """
        digest = hashlib.sha256(json.dumps([FORMAT_VERSION, cache_key]).encode()).hexdigest()
        path = self.path / f"{kind}-{digest[:16]}.prepared"
        if path.exists():
            _verify_entry(path, kind)
        elif self._read_only:
            raise UserError(
                f"{path} is missing: all hosts must share the run's directory and the corpus's files"
            )
        else:
            with atomic.create_directory_atomically(path) as temporary_directory:
                write_entry(temporary_directory)
                (temporary_directory / _MANIFEST_FILE).write_text(
                    json.dumps(_get_file_sizes(temporary_directory))
                )
        self._used_entries.add(path)
        return path

    def remove_unused(self) -> None:
        """Delete the entries that this instance has not returned: stale ones and interrupted writes."""
        for path in _list_entries(self.path) - self._used_entries:
            shutil.rmtree(path)
