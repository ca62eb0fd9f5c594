"""Glossaries: source terms with their required translations, and term matching in text."""

import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Self

from nmtcore.errors import AmbiguousTableError, UserError
from nmtcore.languages import Direction
from nmtcore.readers.pairs import Layout, MissingLanguageError, read_one_file
from nmtcore.text.invisible import IGNORED_IN_TERMS
from nmtcore.text.words import WORD, Edit

MAX_TERMS = 500_000
MAX_TERM_LENGTH = 200  # characters
MAX_TERM_WORDS = 30

Words = tuple[str, ...]


def _normalize_text(text: str) -> str:
    if len(text) > 3 * MAX_TERM_LENGTH:  # It is in no term, and normalising it can take quadratic time.
        return text
    return unicodedata.normalize("NFC", text).replace("’", "'")


def _split_words(text: str) -> Words:
    return tuple(WORD.findall(_normalize_text(IGNORED_IN_TERMS.sub("", text))))


def _casefold_words(words: Iterable[str]) -> Words:
    return tuple(word.casefold() for word in words)


def _is_case_sensitive(words: Words, translation: str) -> bool:
    """True for an acronym or a name: "IT" must not match "it", nor "Apple" match "apple"."""
    is_name = words == _split_words(translation) and words != _casefold_words(words)
    return is_name or any(word[1:] != word[1:].lower() for word in words)


class _TermIndex(NamedTuple):
    terms: dict[Words, dict[Words, str]]  # casefolded words -> words as spelled -> translation
    lengths: dict[str, set[int]]  # casefolded first word -> word counts of the terms that start with it
    case_insensitive: dict[Words, str | None]  # a cache of `find_case_insensitive`

    def find_case_insensitive(self, casefolded: Words) -> str | None:
        """The translation of the first spelling that matches in any case. There may be thousands."""
        if casefolded not in self.case_insensitive:
            entries = self.terms[casefolded].items()
            self.case_insensitive[casefolded] = next(
                (translation for words, translation in entries if not _is_case_sensitive(words, translation)),
                None,
            )
        return self.case_insensitive[casefolded]


class Glossary:
    """An index of (term, translation) `entries`. `origin` names their source in error messages."""

    def __init__(self, entries: Iterable[tuple[str, str]] = (), origin: object = "the glossary") -> None:
        layer = _TermIndex({}, {}, {})
        self._layers = [layer]  # one for each merged glossary, highest priority first
        for entry_index, (term, translation) in enumerate(entries):
            if entry_index == MAX_TERMS:
                raise UserError(f"{origin} has more than {MAX_TERMS:,} terms")
            words, translation = _split_words(term), " ".join(translation.split())
            if max(len(term), len(translation)) > MAX_TERM_LENGTH or len(words) > MAX_TERM_WORDS:
                raise UserError(
                    f"{origin}: '{term:.40}' is longer than {MAX_TERM_LENGTH} characters "
                    f"or {MAX_TERM_WORDS} words"
                )
            if not (words and translation):
                continue  # Term bases often have empty cells.
            existing = layer.terms.setdefault(_casefold_words(words), {}).setdefault(words, translation)
            if existing != translation:
                raise UserError(f"{origin} translates '{term}' as both '{existing}' and '{translation}'")
            layer.lengths.setdefault(words[0].casefold(), set()).add(len(words))

    @classmethod
    def read(cls, path: Path, direction: Direction, requires_languages: bool = False) -> Self:
        """Read a table in any corpus format. With `requires_languages`, the file must name its languages."""
        try:
            layout = Layout(direction, has_multiple_directions=requires_languages)
            glossary = cls(read_one_file(path, layout, is_glossary=True), path)
        except AmbiguousTableError as error:
            advice = f"give it a header with one column named {direction.source} and one {direction.target}"
            raise type(error)(error.cause, advice) from None
        if not glossary:
            raise MissingLanguageError(f"{path} has no term with a translation")
        return glossary

    @classmethod
    def from_value(
        cls, value: "Glossary | Mapping[str, str] | str | Path | None", direction: Direction
    ) -> "Glossary":
        """Convert a mapping, a file path or None to a Glossary."""
        if isinstance(value, str | Path):
            return cls.read(Path(value), direction)
        return value if isinstance(value, Glossary) else cls((value or {}).items())

    def __len__(self) -> int:
        return sum(len(layer.terms) for layer in self._layers)

    def merge_over(self, other: "Glossary") -> "Glossary":
        """A merged glossary, in which this one's translations take priority over those of `other`."""
        merged = Glossary()
        merged._layers = self._layers + other._layers
        return merged

    def find_terms(self, text: str) -> list[Edit]:
        """Whole-word matches with their translations. On overlap, the leftmost wins, then the longest."""
        if not self:
            return []
        if IGNORED_IN_TERMS.search(text):
            offsets = [index for index, character in enumerate(text) if not IGNORED_IN_TERMS.match(character)]
            return [
                Edit(offsets[start], offsets[end - 1] + 1, translation)
                for start, end, translation in self.find_terms(IGNORED_IN_TERMS.sub("", text))
            ]
        matches = list(WORD.finditer(text))
        words = tuple(_normalize_text(match.group()) for match in matches)
        casefolded = _casefold_words(words)
        is_uppercase = text.isupper()
        edits = []
        start = 0
        while start < len(words):
            lengths = {size for layer in self._layers for size in layer.lengths.get(casefolded[start], ())}
            ends = [start + length for length in lengths if start + length <= len(words)]
            for end in sorted(ends, reverse=True):
                if translation := self._get_translation(
                    words[start:end], casefolded[start:end], is_uppercase
                ):
                    edits.append(Edit(matches[start].start(), matches[end - 1].end(), translation))
                    start = end - 1
                    break
            start += 1
        return edits

    def _get_translation(self, words: Words, casefolded: Words, is_uppercase: bool) -> str | None:
        """Prefer the exact spelling. An all-uppercase text also matches case-sensitive terms."""
        for layer in self._layers:
            if not (spellings := layer.terms.get(casefolded)):
                continue
            if words in spellings:
                return spellings[words]
            if is_uppercase:
                return next(iter(spellings.values()))
            if translation := layer.find_case_insensitive(casefolded):
                return translation
        return None
