"""Word spans, and text edits that map offsets between the original and the edited text."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import regex

Span = tuple[int, int]  # start and end offsets

# One character of a script that is written without spaces, and one word character of any other script.
UNSPACED_CHARACTER = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]")
WORD_CHARACTER = regex.compile(rf"(?:(?!{UNSPACED_CHARACTER.pattern})\w)")
WORD = regex.compile(rf"{WORD_CHARACTER.pattern}+|(?=\S)\X")


def find_word_spans(text: str) -> list[Span]:
    """Each punctuation mark counts as a word, as does each character of a script without spaces."""
    return [match.span() for match in WORD.finditer(text)]


class Edit(NamedTuple):
    """A replacement of the span from `start` to `end` with `text`."""

    start: int
    end: int
    text: str


def _map_spans(spans: Sequence[Span], from_offsets: Sequence[int], to_offsets: Sequence[int]) -> np.ndarray:
    return np.interp(np.reshape(spans, (-1, 2)), from_offsets, to_offsets).round().astype(int)


class EditedText(NamedTuple):
    """A text after edits, with the offsets of the edits' boundaries before and after them."""

    text: str
    original_offsets: Sequence[int]
    edited_offsets: Sequence[int]

    def map_to_edited(self, spans: Sequence[Span]) -> np.ndarray:
        """Map `spans` of the original text to spans of `text`, [spans, 2]."""
        return _map_spans(spans, self.original_offsets, self.edited_offsets)

    def map_to_original(self, spans: Sequence[Span]) -> np.ndarray:
        """Map `spans` of `text` to spans of the original text, [spans, 2]."""
        return _map_spans(spans, self.edited_offsets, self.original_offsets)


def apply_edits(text: str, edits: Iterable[Edit]) -> EditedText:
    """`edits` may be in any order, and must not overlap."""
    parts, original_offsets, edited_offsets = [], [0], [0]
    for start, end, replacement in sorted(edits, key=lambda edit: edit[:2]):
        parts += [text[original_offsets[-1] : start], replacement]
        edited_start = edited_offsets[-1] + start - original_offsets[-1]
        original_offsets += [start, end]
        edited_offsets += [edited_start, edited_start + len(replacement)]
    edited = "".join(parts) + text[original_offsets[-1] :]
    return EditedText(edited, [*original_offsets, len(text)], [*edited_offsets, len(edited)])
