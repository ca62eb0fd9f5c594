"""Selection of the source and target columns of a table, or keys of a record, by their names."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nmtcore.errors import AmbiguousTableError, UserError
from nmtcore.languages import Direction, get_language_names, is_language, match_languages

Pair = tuple[str, str]
# Words that identify the source column and the target column.
_ROLE_WORDS = (
    {"source", "src", "input", "original"},
    {"target", "tgt", "trg", "output", "translation", "translated", "reference"},
)
_IGNORED_WORDS = {
    "text",
    "texts",
    "sentence",
    "sentences",
    "segment",
    "phrase",
    "string",
    "word",
    "words",
    "term",
    "terms",
}


class MissingLanguageError(UserError):
    """The file is well formed, but does not have the requested direction."""


class MissingColumnsError(AmbiguousTableError, MissingLanguageError):
    """The table's header does not have the requested columns."""


class Layout(NamedTuple):
    """The user's settings for reading a file that holds both source and target."""

    languages: Direction
    columns: tuple[str, str] | None = None
    separator: str | None = None
    # The file is read for several directions, so columns are selected only by language.
    has_multiple_directions: bool = False


def _split_column_name(name: str) -> list[str]:
    if name.strip().lower() in ("term", "terms"):  # A glossary's header may be "Term, Translation".
        return ["source"]
    return [
        word for word in re.split(r"[\s_\-./:()\[\]]+", name.lower()) if word and word not in _IGNORED_WORDS
    ]


def _parse_language_code(name: str, languages: Direction) -> str:
    """Return the language code in the column name `name`, or "" if it cannot hold one.

    Examples: `de-at` for `Target (de_AT)`, `de` for `Deutsch`, `de-other` for `German (reviewed)`.
    """
    words = [
        word for word in _split_column_name(name) if not any(word in role_words for role_words in _ROLE_WORDS)
    ]
    if name.endswith((".", "!", "?")) or "id" in words[1:] or len(words) > 4:  # "No." is a sentence.
        return ""
    has_language_name = False
    for language, word_count in itertools.product(languages, (2, 1)):
        if (prefix := " ".join(words[:word_count])) in get_language_names(language, *languages):
            words[:word_count] = [language.partition("-")[0]]
            has_language_name |= len(prefix) > 3
    if all(len(word) == 2 or word in ("hans", "hant", "latn", "cyrl", "419") for word in words[1:]):
        return "-".join(words)
    return f"{words[0]}-other" if has_language_name else ""


def _find_true_indices(flags: Iterable[bool]) -> list[int]:
    return [index for index, flag in enumerate(flags) if flag]


def _iter_candidate_columns(names: Sequence[str], layout: Layout) -> Iterator[Sequence[list[int]]]:
    """Yield (source indices, target indices) into `names` for each matching rule, most reliable first."""
    if layout.columns:
        yield [
            _find_true_indices(name.strip().lower() == column.strip().lower() for name in names)
            for column in layout.columns
        ]
        return
    codes = [_parse_language_code(name, layout.languages) for name in names]
    by_language = []
    for language in layout.languages:
        matching_codes = match_languages(language, codes)
        by_language.append(_find_true_indices(code in matching_codes for code in codes))
    yield by_language
    if not layout.has_multiple_directions:
        words_by_column = [_split_column_name(name) for name in names]
        by_role = [
            _find_true_indices(bool(words) and set(words) <= role_words for words in words_by_column)
            for role_words in _ROLE_WORDS
        ]
        yield by_role
        yield by_language[0], by_role[1]
        yield by_role[0], by_language[1]


def find_columns(names: Sequence[str], layout: Layout, location: str) -> tuple[int, int] | None:
    """Return the indices of the source and the target in `names`, or None unless both are present.

    Raises AmbiguousTableError, prefixed with `location`, if several names match one side.
    """
    for source_indices, target_indices in _iter_candidate_columns(names, layout):
        if not source_indices or not target_indices or source_indices == target_indices:
            continue
        for language, indices in zip(layout.languages, (source_indices, target_indices), strict=True):
            if len(indices) > 1:
                matching_names = " and ".join(f"'{names[index]}'" for index in indices)
                raise AmbiguousTableError(f"{location}: both {matching_names:.200} could be {language}")
        return source_indices[0], target_indices[0]
    return None


def looks_like_header(cells: Sequence[str], layout: Layout) -> bool:
    """Whether `cells` name at least two languages, which need not be the requested ones."""
    codes = [_parse_language_code(cell, layout.languages) for cell in cells]
    return len({code for code in codes if is_language(code)}) > 1


def require_any_pair(
    records: Iterable[tuple[Pair | None, Iterable[str]]], origin: object, expected_keys: str
) -> Iterator[Pair]:
    """Yield each record's pair, or ("", "") if it has none. A record is (pair or None, its keys).

    Raises MissingLanguageError, naming `origin` and `expected_keys`, only if no record has a pair.
    """
    seen_keys: dict[str, None] = {}
    has_pair = False
    for pair, record_keys in records:
        has_pair |= pair is not None
        if not has_pair and len(seen_keys) < 30:
            seen_keys |= dict.fromkeys(record_keys)
        yield pair or ("", "")
    if not has_pair:
        raise MissingLanguageError(
            f"{origin} has no entry with both {expected_keys}; "
            f"it has {', '.join(seen_keys) or 'no entries':.400}"
        )
