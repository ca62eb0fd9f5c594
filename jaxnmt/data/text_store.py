"""The text of all of a run's corpora, in two memory-mapped files with random access by pair index."""

import contextlib
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxnmt.config.data_schema import Role
from jaxnmt.data.corpus import Corpus
from jaxnmt.data.disk_cache import DiskCache, memory_map
from nmtcore.languages import Direction, canonicalize_language, lowercase_code
from nmtcore.model.tokenizer import replace_line_breaks
from nmtcore.readers.pairs import Pair
from nmtcore.system.console import create_progress_bar, log_message

SIDES = ("source", "target")
CHUNK_PAIRS = 5000


class StoredCorpus(NamedTuple):
    """One corpus's metadata, and its range of pair indices in the TextStore."""

    name: str
    role: Role
    direction: Direction
    weight: float | None
    pair_slice: slice
    sha256: str
    general: bool

    @property
    def size(self) -> int:
        return self.pair_slice.stop - self.pair_slice.start


class MappedLines:
    """A memory-mapped UTF-8 file with an index of line offsets."""

    def __init__(self, path: Path) -> None:
        self.content = memory_map(path.with_suffix(".txt"), np.uint8).data
        self.starts = memory_map(path.with_suffix(".starts"), np.int64)  # byte offsets, [lines + 1]

    def read_range(self, start: int, stop: int) -> list[str]:
        return str(self.content[self.starts[start] : self.starts[stop]], "utf-8").split("\n")[:-1]

    def read_lines(self, indices: np.ndarray) -> list[str]:
        bounds = zip(self.starts[indices].tolist(), (self.starts[indices + 1] - 1).tolist(), strict=True)
        return [str(self.content[start:stop], "utf-8") for start, stop in bounds]


class _LinesWriter:
    def __init__(self, path: Path, files: contextlib.ExitStack) -> None:
        self._text = files.enter_context(path.with_suffix(".txt").open("wb"))
        self._starts = files.enter_context(path.with_suffix(".starts").open("wb"))
        self._starts.write(bytes(8))  # The first offset is an int64 zero.

    def write_lines(self, texts: Sequence[str]) -> bytes:
        """Append `texts`, one per line, and return the bytes written."""
        content = "\n".join([*map(str.strip, map(replace_line_breaks, texts)), ""]).encode()
        line_ends = np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n"))
        self._starts.write((line_ends + 1 + self._text.tell()).data)
        self._text.write(content)
        return content


def _write_corpora(corpora: list[Corpus], directory: Path) -> None:
    index = []
    with contextlib.ExitStack() as files, create_progress_bar() as progress_bar:
        writers = [_LinesWriter(directory / side, files) for side in SIDES]
        for corpus in corpora:
            task = progress_bar.add_task(f"reading {corpus.name}", total=None)
            pair_count = 0
            digests = [hashlib.sha256() for _ in SIDES]
            for chunk in itertools.batched(corpus.read(), CHUNK_PAIRS):
                for writer, digest, texts in zip(writers, digests, zip(*chunk, strict=True), strict=True):
                    digest.update(writer.write_lines(texts))
                pair_count += len(chunk)
                progress_bar.update(task, completed=pair_count)
                if pair_count % 5_000_000 == 0:
                    log_message(f"{pair_count:,} pairs read from {corpus.name}")
            index.append([pair_count, hashlib.sha256(digests[0].digest() + digests[1].digest()).hexdigest()])
    (directory / "parts.json").write_text(json.dumps(index))


class TextStore:
    """The concatenated `corpora`, which are read into `cache` unless it already holds them."""

    def __init__(self, corpora: list[Corpus], cache: DiskCache) -> None:
        cache_key = [(corpus.role, corpus.direction, corpus.fingerprint) for corpus in corpora]
        directory = cache.get_or_create("text", cache_key, functools.partial(_write_corpora, corpora))
        self.sides = [MappedLines(directory / side) for side in SIDES]
        self.corpora: list[StoredCorpus] = []
        self.size = 0  # pairs
        index = json.loads((directory / "parts.json").read_text())
        for corpus, (pair_count, sha256) in zip(corpora, index, strict=True):
            pair_slice = slice(self.size, self.size + pair_count)
            self.corpora.append(
                StoredCorpus(
                    corpus.name,
                    corpus.role,
                    corpus.direction,
                    corpus.weight,
                    pair_slice,
                    sha256,
                    corpus.general,
                )
            )
            self.size += pair_count
        self.training = [corpus for corpus in self.corpora if corpus.role == "train"]
        self.directions = tuple(dict.fromkeys(corpus.direction for corpus in self.training))

    def get_pairs(self, indices: np.ndarray) -> list[Pair]:
        return list(zip(*(side.read_lines(indices) for side in self.sides), strict=True))

    def iterate_training_pairs(self) -> Iterator[Pair]:
        for corpus in self.training:
            for start in range(corpus.pair_slice.start, corpus.pair_slice.stop, CHUNK_PAIRS):
                stop = min(start + CHUNK_PAIRS, corpus.pair_slice.stop)
                yield from zip(*(side.read_range(start, stop) for side in self.sides), strict=True)

    def sample_indices(self, corpus: StoredCorpus, max_count: int) -> np.ndarray:
        """Sample pair indices. The fixed seed gives the same order in all runs and corpora of equal size."""
        offsets = np.random.default_rng(0).choice(corpus.size, min(max_count, corpus.size), replace=False)
        return corpus.pair_slice.start + offsets

    def compute_checksum(self, role: Role, stored_directions: Iterable[Direction] = ()) -> str:
        """A checksum of the corpora of `role`, with language codes spelt as in `stored_directions`.

        The first release hashed the user's own codes in lower case, such as `deu` or `pt-br`.
        """
        codes = itertools.chain(*stored_directions)
        spellings = {canonicalize_language(code): code for code in codes}
        corpus_keys = [
            (
                [lowercase_code(spellings.get(code, code)) for code in corpus.direction],
                corpus.sha256,
                corpus.general,
            )
            for corpus in self.corpora
            if corpus.role == role
        ]
        return hashlib.sha256(json.dumps(corpus_keys).encode()).hexdigest()
