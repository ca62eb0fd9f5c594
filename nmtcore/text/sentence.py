"""A preprocessed source sentence, and the post-processing that restores its masked spans in the output.

A marker (X1, X2, ...) replaces each span that is masked from the model, which copies it like a product name.
"""

import collections
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import regex

from nmtcore.text.terms import contains_term
from nmtcore.text.words import WORD_CHARACTER, Edit, EditedText, apply_edits

_MARKER = r"X\d++"
_MARKERS, _SPACED_MARKERS = regex.compile(_MARKER), regex.compile(rf" ?({_MARKER})")
_MARKER_OR_LETTER = regex.compile(rf"{_MARKER}|\p{{Ll}}")


def generate_unused_markers(text: str) -> Iterator[str]:
    """Yield X1, X2, ..., skipping the markers that occur in `text`."""
    used = set(_MARKERS.findall(text.upper()))
    return (marker for number in itertools.count(1) if (marker := f"X{number}") not in used)


class Placeholder(NamedTuple):
    """The text that replaces a marker in the output.

    Where the masked span was attached to a word, the space that masking inserted is removed again.
    """

    text: str
    is_attached_left: bool
    is_attached_right: bool


class Sentence(NamedTuple):
    start: int  # offset in its passage
    end: int
    masked: EditedText  # the source with markers, and with normalised characters
    placeholders: Mapping[str, Placeholder] = {}  # by marker
    terms: Sequence[Edit] = ()  # the spans of glossary terms in `masked`, with their translations
    is_uppercase: bool = False  # The source is all uppercase, and `masked` was converted to sentence case.
    fixed_translation: str | None = None  # set if the sentence bypasses the model
    tag: str = ""  # the Marian language tag at the start of its passage
    target_language: str = ""  # determines which inflectional suffixes a term may have
    has_unencodable_words: bool = False  # Words with out-of-vocabulary letters are copied untranslated.

    @property
    def constraints(self) -> list[str]:
        """The markers and term translations that the output must contain."""
        return list(dict.fromkeys([*self.placeholders, *(term.text for term in self.terms)]))

    def get_model_input(self, inlined_terms: Collection[str] = ()) -> str:
        """The model's input, with the term translations in `inlined_terms` replacing their source terms."""
        edits = [term for term in self.terms if term.text in inlined_terms]
        return self.tag + (apply_edits(self.masked.text, edits) if edits else self.masked).text

    def find_missing_terms(self, output: str) -> list[str]:
        terms = dict.fromkeys(term.text for term in self.terms)
        return [term for term in terms if not contains_term(output, term, self.target_language)]

    def find_unmet_constraints(self, output: str) -> list[str]:
        markers = _MARKERS.findall(output) if self.placeholders else []
        missing_markers = [marker for marker in self.placeholders if marker not in markers]
        return missing_markers + self.find_missing_terms(output)

    def mask_terms(self, terms: Collection[str]) -> tuple[str, dict[str, str]]:
        """The source with a new marker for each of `terms`, and the map from marker to term."""
        unused = generate_unused_markers(" ".join([self.masked.text, *self.constraints]))
        markers = dict(zip(unused, (term for term in self.terms if term.text in terms), strict=False))
        source = apply_edits(
            self.masked.text, [term._replace(text=marker) for marker, term in markers.items()]
        )
        return self.tag + source.text, {marker: term.text for marker, term in markers.items()}

    def repair_markers(self, output: str) -> str:
        """Remove repeated markers from `output` and append the missing ones, so that each occurs once."""
        if not self.placeholders:
            return output
        marker_counts = collections.Counter[str]()

        def drop_repeated_marker(match: regex.Match[str]) -> str:
            marker_counts[match[1]] += 1
            return "" if match[1] in self.placeholders and marker_counts[match[1]] > 1 else match[0]

        output = _SPACED_MARKERS.sub(drop_repeated_marker, output)
        return " ".join(
            filter(None, [output, *(marker for marker in self.placeholders if marker not in marker_counts)])
        )

    def restore_output(self, output: str) -> EditedText:
        """Replace the markers in `output` with their placeholders, and restore uppercase."""
        edits = set[Edit]()
        for match in (_MARKER_OR_LETTER if self.is_uppercase else _MARKERS).finditer(output):
            start, end = match.span()
            placeholder = self.placeholders.get(match[0]) or Placeholder(match[0].upper(), False, False)
            edits.add(Edit(start, end, placeholder.text))
            if placeholder.is_attached_left and output[start - 1 : start] == " ":
                edits.add(Edit(start - 1, start, ""))
            if placeholder.is_attached_right and output[end : end + 1] == " ":
                edits.add(Edit(end, end + 1, ""))
        return apply_edits(output, edits)


def trim_extended_markers(output: str, model_input: str) -> str:
    """Remove the digits that the model appended to a marker of `model_input`, as in "X11" for "X1"."""
    known_markers = set(_MARKERS.findall(model_input))

    def trim_marker(match: regex.Match[str]) -> str:
        return max(filter(match[0].startswith, known_markers), key=len, default=match[0])

    return _MARKERS.sub(trim_marker, output) if known_markers else output


def replace_markers(text: str, replacements: Mapping[str, str]) -> str:
    """Replace markers in `text`, inserting a space where the model attached a marker to a word."""

    def replace_marker(match: regex.Match[str]) -> str:
        if match[0] not in replacements:
            return match[0]
        left_space = " " if match.start() and WORD_CHARACTER.match(text, match.start() - 1) else ""
        right_space = " " if WORD_CHARACTER.match(text, match.end()) else ""
        return left_space + replacements[match[0]] + right_space

    return _MARKERS.sub(replace_marker, text)
