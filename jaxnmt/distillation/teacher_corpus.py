"""Writes the corpora of distillation as text files: the references, and the teacher's translations."""

import contextlib
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxnmt.config.overrides import ConfigDict
from jaxnmt.config.schema import Config
from jaxnmt.data.disk_cache import DiskCache
from jaxnmt.data.preparation import PreparedData
from jaxnmt.data.text_store import CHUNK_PAIRS, StoredCorpus
from nmtcore.errors import UserError, report_damaged_file
from nmtcore.inference.translator import Translator
from nmtcore.model.directory import compute_weights_checksum
from nmtcore.model.tokenizer import replace_line_breaks
from nmtcore.readers.lines import read_lines
from nmtcore.readers.pairs import Pair, read_two_files
from nmtcore.system import atomic
from nmtcore.system.console import console, create_progress_bar, log_message

_SENTENCES_PER_CACHE_ENTRY = 1000


def _iterate_pairs(data: PreparedData, corpus: StoredCorpus) -> Iterator[Pair]:
    pair_indices = data.get_pair_indices(corpus)
    for chunk in np.array_split(pair_indices, len(pair_indices) // CHUNK_PAIRS + 1):
        yield from data.texts.get_pairs(chunk)


def read_pairs(corpora: Iterable[ConfigDict]) -> Iterator[Pair]:
    for corpus in corpora:
        yield from read_two_files(corpus["source"], corpus["target"])


class TeacherCorpus:
    """Writes corpus files to `directory`, and returns the config entries that name them.

    `data` is the user's corpus, filtered and split into training and validation once for both stages.
    """

    def __init__(self, config: Config, data: PreparedData, teacher: Translator, directory: Path) -> None:
        if len(data.texts.directions) > 1:
            raise UserError("a student learns one direction; choose it with --source-lang and --target-lang")
        if any(corpus.general for corpus in data.texts.corpora):
            raise UserError("general corpora are for `jaxnmt train --init`; give a corpus a weight instead")
        if config.distill.monolingual and data.texts.training[0].weight:
            raise UserError(
                "distill.monolingual has no weight, so it cannot be mixed with corpora that have one"
            )
        for path in config.distill.monolingual:  # Report a missing file before the slow translation.
            path.open().close()
        assert config.distill.teacher
        self._config = config
        self._data = data
        self._teacher = teacher
        self._teacher_checksum = compute_weights_checksum(config.distill.teacher)
        self._directory = directory
        self._cache = DiskCache(directory)

    def _write_pairs(self, name: str, pairs: Iterable[Pair], key_prefix: str = "") -> ConfigDict:
        paths = {f"{key_prefix}{side}": self._directory / f"{name}.{side}" for side in ("source", "target")}
        with contextlib.ExitStack() as stack:
            temporary_paths = [
                stack.enter_context(atomic.create_file_atomically(path)) for path in paths.values()
            ]
            files = [
                stack.enter_context(path.open("w", encoding="utf-8", newline="")) for path in temporary_paths
            ]
            for pair in pairs:
                for file, text in zip(files, pair, strict=True):
                    file.write(text + "\n")
        return paths

    def _translate_with_cache(self, sources: list[str]) -> list[str]:
        """A truncated translation is returned as "", so that filtering drops its pair."""
        beam_size = self._config.distill.beam

        def write_translations(directory: Path) -> None:
            results = self._teacher.translate(sources, format="raw", beam=beam_size)
            texts = ("" if result.truncated else result.text for result in results)
            (directory / "text").write_bytes("\n".join(texts).encode())

        key = [
            self._teacher_checksum,
            self._teacher.tokenizer.spec.source_prefix,
            beam_size,
            hashlib.sha256("\n".join(sources).encode()).hexdigest(),
        ]
        entry = self._cache.get_or_create("translations", key, write_translations)
        with report_damaged_file(entry, "delete that directory, and the same command translates it again"):
            translations = (entry / "text").read_bytes().decode().split("\n")
            if len(translations) < len(sources):
                raise ValueError(f"it has {len(translations)} translations, expected {len(sources)}")
        return translations

    def _translate_corpus(self, name: str, sources: Iterable[str]) -> Iterator[Pair]:
        """Yield (source, translation) for each of `sources` that is within data.max_length."""
        log_message(f"Translating {name} with the teacher")
        max_length = self._config.data.max_length
        with create_progress_bar() as bar:
            task = bar.add_task("sentences", total=None)
            for chunk in itertools.batched(sources, _SENTENCES_PER_CACHE_ENTRY):
                length_mask = [len(ids) <= max_length for ids in self._teacher.tokenizer.encode_source(chunk)]
                valid_sources = list(itertools.compress(chunk, length_mask))
                yield from zip(valid_sources, self._translate_with_cache(valid_sources), strict=False)
                bar.advance(task, len(chunk))
                if not console.is_terminal:  # A log file shows no progress bar.
                    log_message(f"{bar.tasks[task].completed:,.0f} sentences translated")

    def write_evaluation_sets(self) -> ConfigDict:
        """Write the validation and test sets, and return their keys for the `data` section."""
        (validation_pairs,) = self._data.get_validation_pairs().values()
        paths = self._write_pairs("valid", validation_pairs, "valid_")
        if test_corpora := [corpus for corpus in self._data.texts.corpora if corpus.role == "test"]:
            test_pairs = (pair for corpus in test_corpora for pair in _iterate_pairs(self._data, corpus))
            paths |= self._write_pairs("test", test_pairs, "test_")
        return paths

    def write_references(self) -> list[ConfigDict]:
        """Write the training pairs, and return `data.corpora` of stage two."""
        corpora = []
        for index, corpus in enumerate(self._data.texts.training):
            paths = self._write_pairs(f"references{index}", _iterate_pairs(self._data, corpus))
            corpora.append(paths | {"weight": corpus.weight})
        return corpora

    def write_teacher_translations(self, reference_corpora: list[ConfigDict]) -> list[ConfigDict]:
        """Return `data.corpora` of stage one. Its targets are translations if distill.sequence_level."""
        corpora = list(reference_corpora)
        if self._config.distill.sequence_level:
            for index, corpus in enumerate(self._data.texts.training):
                sources = (source for source, _ in _iterate_pairs(self._data, corpus))
                paths = self._write_pairs(f"taught{index}", self._translate_corpus(corpus.name, sources))
                corpora[index] = corpora[index] | paths
        for index, path in enumerate(self._config.distill.monolingual):
            lines = filter(None, (replace_line_breaks(line).strip() for line in read_lines(path)))
            corpora.append(self._write_pairs(f"monolingual{index}", self._translate_corpus(str(path), lines)))
        return corpora
