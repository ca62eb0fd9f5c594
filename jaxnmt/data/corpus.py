"""Resolves the `data` section to a list of corpora, one for each split and direction."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxnmt.config.data_schema import ROLES, CorpusConfig, DataConfig, Role
from jaxnmt.data.datasets import find_split, get_default_direction
from nmtcore.errors import UserError
from nmtcore.languages import (
    LANGUAGE_CODE,
    Direction,
    canonicalize_language,
    is_language,
    lowercase_code,
    match_languages,
)
from nmtcore.readers.lines import get_uncompressed_name
from nmtcore.readers.pairs import Layout, Pair, is_bilingual_file, read_one_file, read_two_files

_NON_LANGUAGE_SUFFIXES = {
    "txt",
    "src",
    "tgt",
    "trg",
    "ref",
    "tok",
    "raw",
    "bpe",
    "tsv",
    "csv",
    "dat",
    "out",
    "in",
}


class Corpus(NamedTuple):
    name: str
    role: Role
    direction: Direction
    weight: float | None
    read: Callable[[], Iterable[Pair]]
    fingerprint: object  # part of the cache key: changes whenever the result of `read` might
    general: bool


def get_suffix_language(path: Path) -> str:
    """Return `de` for train.de, train.de.gz or train.de.txt, or "" if the suffix is no language code."""
    suffix = lowercase_code(Path(re.sub(r"\.(txt|xml)$", "", get_uncompressed_name(path).name)).suffix[1:])
    return (
        canonicalize_language(suffix)
        if LANGUAGE_CODE.fullmatch(suffix) and suffix not in _NON_LANGUAGE_SUFFIXES
        else ""
    )


def require_suffix_language(path: Path, flag: str) -> str:
    if not (suffix := get_suffix_language(path)):
        raise UserError(f"the name {path.name} does not end in a language code; give {flag}")
    return suffix


def _get_distinct_files(entry: CorpusConfig, role: Role) -> list[Path]:
    """The entry's files for `role`. A bilingual file that is both source and target is listed once."""
    files = entry.get_files(role)
    return files[:1] if len(set(files)) == 1 and is_bilingual_file(files[0]) else files


def _resolve_directions(entry: CorpusConfig, files: list[Path], fallback: list[Direction]) -> list[Direction]:
    """`fallback` holds the training directions, for a validation or test set with no languages set."""
    if len(files) == 2 and len(fallback) > 1:  # Only the file suffixes can identify the direction.
        return [
            Direction(
                require_suffix_language(files[0], "--source-lang"),
                require_suffix_language(files[1], "--target-lang"),
            )
        ]
    if fallback:
        return fallback
    languages_by_side = []
    for side, codes in enumerate((entry.source_lang, entry.target_lang)):
        flag = ("--source-lang", "--target-lang")[side]
        if codes:
            languages_by_side.append(list(dict.fromkeys(map(canonicalize_language, codes.split(",")))))
        elif len(files) == 2:
            languages_by_side.append([require_suffix_language(files[side], flag)])
        elif entry.dataset and (default_direction := get_default_direction(entry.dataset)):
            languages_by_side.append([canonicalize_language(default_direction[side])])
        else:
            raise UserError(f"{entry.dataset or files[0]} does not identify its languages; give {flag}")
    for code in itertools.chain(*languages_by_side):
        if not re.fullmatch(r"[\w-]{1,35}", code):
            raise UserError(f"'{code:.40}' is not a language code")
    directions = [Direction(*pair) for pair in itertools.product(*languages_by_side)]
    if len(directions) == 1:
        return directions
    if len(files) == 2 or entry.source_column:
        raise UserError(f"{entry.dataset or files[0]} has one direction; list several under data.corpora")
    return [direction for direction in directions if direction.source != direction.target]


def _check_suffixes(files: list[Path], direction: Direction, training_files: list[Path]) -> None:
    """Raise if the suffixes of `files` contradict `direction`, unless `training_files` have the same ones."""
    suffixes = [get_suffix_language(path) for path in files]
    if not all(map(is_language, suffixes)) or suffixes == list(map(get_suffix_language, training_files)):
        return
    if not all(
        match_languages(expected, [actual]) for expected, actual in zip(direction, suffixes, strict=True)
    ):
        raise UserError(
            f"{files[0]} and {files[1]} are named {Direction(*suffixes)}, but the run is {direction}"
        )


def _fingerprint_files(files: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    stats = [(path, path.stat()) for path in files]
    return [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]


def _iterate_corpora(entry: CorpusConfig, training_directions: list[Direction]) -> Iterator[Corpus]:
    directions: list[Direction] = []
    if entry.has_training_data:
        directions = _resolve_directions(entry, _get_distinct_files(entry, "train"), [])
    elif not all(codes and "," not in codes for codes in (entry.source_lang, entry.target_lang)):
        directions = training_directions
    columns = (
        (entry.source_column, entry.target_column) if entry.source_column and entry.target_column else None
    )
    for role in ROLES:
        weight = entry.weight and entry.weight / max(len(directions), 1)
        if files := _get_distinct_files(entry, role):
            file_directions = _resolve_directions(entry, files, directions)
            if role != "train" and len(files) == 2:
                _check_suffixes(files, file_directions[0], entry.get_files("train"))
            for direction in file_directions:
                layout = Layout(
                    direction, columns, entry.separator, has_multiple_directions=len(file_directions) > 1
                )
                read = (
                    functools.partial(read_two_files, *files)
                    if len(files) == 2
                    else functools.partial(read_one_file, files[0], layout)
                )
                name = " and ".join(map(str, files))
                fingerprint: object = (_fingerprint_files(files), layout)
                yield Corpus(name, role, direction, weight, read, fingerprint, entry.general)
        elif entry.dataset:
            for direction in directions:
                if split := find_split(entry.dataset, role, direction):
                    fingerprint = (split.version, _fingerprint_files(split.files))
                    yield Corpus(
                        entry.dataset, role, direction, weight, split.read, fingerprint, entry.general
                    )


def _get_training_directions(corpora: list[Corpus]) -> list[Direction]:
    return list(dict.fromkeys(corpus.direction for corpus in corpora if corpus.role == "train"))


def _check_inherited_languages(config: DataConfig) -> None:
    for raw_entry, entry in zip(config.corpora, config.entries[1:], strict=True):
        files = _get_distinct_files(entry, "train")
        if len(files) == 2 and not (raw_entry.source_lang or raw_entry.target_lang):
            _check_suffixes(files, _resolve_directions(entry, files, [])[0], config.get_files("train"))


def find_corpora(config: DataConfig) -> list[Corpus]:
    """Return the training, validation and test sets. Named datasets are downloaded if needed."""
    _check_inherited_languages(config)
    corpora = [
        corpus
        for entry in config.entries
        if entry.has_training_data
        for corpus in _iterate_corpora(entry, [])
    ]
    training_directions = _get_training_directions(corpora)
    corpora += [
        corpus
        for entry in config.entries
        if not entry.has_training_data
        for corpus in _iterate_corpora(entry, training_directions)
    ]
    for corpus in corpora:
        if corpus.role == "valid" and corpus.direction not in training_directions:
            raise UserError(f"{corpus.name} validates {corpus.direction}, which no corpus trains")
    in_domain_corpora = [corpus for corpus in corpora if not corpus.general]
    if general_only_directions := set(training_directions) - set(_get_training_directions(in_domain_corpora)):
        raise UserError(f"only a general corpus trains {general_only_directions.pop()}")
    return corpora
