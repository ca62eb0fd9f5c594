"""Segmentation of a passage into masked Sentences, which cover everything but the whitespace between."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import regex

from nmtcore.languages import Direction, get_base_language
from nmtcore.model.tokenizer import LINE_BREAKS, Tokenizer, replace_line_breaks
from nmtcore.text.boundaries import find_boundaries
from nmtcore.text.glossary import MAX_TERM_WORDS, Glossary
from nmtcore.text.protection import ProtectedSpan, Protector, find_placeholders, mask_spans
from nmtcore.text.sentence import Placeholder, Sentence, generate_unused_markers
from nmtcore.text.words import WORD_CHARACTER, Edit, Span, apply_edits

# A sentence over either limit is split further, because translation quality degrades on longer inputs.
MAX_TOKENS = 160
MAX_CONSTRAINTS = 10
_MAX_CHARACTERS = 4000  # A longer text is split without being tokenized first.
_MAX_CONSTRAINT_TOKENS = 40  # A longer term translation is masked instead of decoded as a constraint.
_LETTER, _CAPITAL = regex.compile(r"\p{L}"), regex.compile(r"\p{Lu}")
_WORD = regex.compile(r"(?:\p{L}[\p{M}\p{Cf}\p{P}]*+){2,}")
# Inside a translated sentence, a capitalised word that is copied is probably a name, so it is not reported.
_UNCAPITALIZED_WORD = regex.compile(r"(?:[\p{Ll}\p{Lo}][\p{M}\p{Cf}\p{Lm}\p{P}]*+){2,}")
# In order of preference: after a clause, after a word, or after any character outside a masked span (\0).
_SPLIT_PATTERNS = [
    regex.compile(pattern) for pattern in (r"[,;:–—]\s|[，、；：]", r"\s", r"[^\0](?!\p{M})|\0(?!\0)")
]


class Splitter:
    def __init__(self, tokenizer: Tokenizer, directions: Sequence[Direction], max_positions: int) -> None:
        """`directions` share their target. The text may be in any of their source languages."""
        self._tokenizer = tokenizer
        self._target_language = directions[0].target
        self._source_languages = list({get_base_language(direction.source) for direction in directions})
        self._protector = Protector(tokenizer)
        self._can_be_constraint = functools.lru_cache(1024)(functools.partial(_can_be_constraint, tokenizer))
        self._max_tokens = min(MAX_TOKENS, max_positions - 1)
        # A text of up to this many characters cannot exceed `_max_tokens`, so its tokens are not counted.
        self._max_unchecked_length = self._max_tokens - self._count_tokens("") - 1

    def split(self, text: str, glossary: Glossary, ignore_line_breaks: bool = False) -> Iterator[Sentence]:
        """A line break or a tab ends a sentence, unless `ignore_line_breaks` is set, as for HTML."""
        tag = self._tokenizer.get_leading_tag(text)
        text = replace_line_breaks(text) if ignore_line_breaks else text
        for start, end in self._find_sentence_spans(text, len(tag)):
            for sentence in self._split_to_fit(text[start:end], start, glossary):
                yield sentence._replace(tag=tag) if tag else sentence

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode_source([text])[0])

    def _find_sentence_spans(self, text: str, start: int) -> Iterator[Span]:
        for line in LINE_BREAKS.split(text[start:]):
            masked_line = mask_spans(line, find_placeholders(line), "X")
            boundaries = find_boundaries(masked_line, self._source_languages)
            yield from itertools.pairwise(start + offset for offset in [0, *boundaries, len(line)])
            start += len(line) + 1

    def _split_to_fit(self, text: str, start: int, glossary: Glossary) -> Iterator[Sentence]:
        """Split `text`, at offset `start` of its passage, recursively until each part meets the limits."""
        start += len(text) - len(text.lstrip())
        text = text.strip()
        if not text:
            return
        offsets = _find_middle_split(text, find_placeholders(text)) if len(text) > _MAX_CHARACTERS else []
        if not offsets:
            protected, normalizations = self._protector.find_spans(text)
            if not _LETTER.search(mask_spans(text, protected, " ")):
                yield Sentence(
                    start,
                    start + len(text),
                    apply_edits(text, []),
                    fixed_translation=text,
                    has_unencodable_words=_has_unencodable_words(text, protected, _WORD),
                )
                return
            offsets = _find_non_word_splits(text, protected)
            terms = [] if offsets else glossary.find_terms(text)
            # Masking is quadratic in the spans, so skip it for a text that is far over the limits.
            if not offsets and (len(protected) > MAX_TERM_WORDS or len(terms) > MAX_TOKENS):
                offsets = _find_middle_split(text, protected)
            if not offsets:
                sentence = self._mask_sentence(text, start, protected, normalizations, terms)
                if self._is_within_limits(sentence) or not (offsets := _find_middle_split(text, protected)):
                    yield sentence
                    return
        for part_start, part_end in itertools.pairwise([0, *offsets, len(text)]):
            yield from self._split_to_fit(text[part_start:part_end], start + part_start, glossary)

    def _is_within_limits(self, sentence: Sentence) -> bool:
        text = " ".join([sentence.masked.text, *(term.text for term in sentence.terms)])
        if sentence.terms and len(text.split()) > self._max_tokens:
            return False  # Each word is at least one token, and counting words is much faster.
        return len(sentence.constraints) <= MAX_CONSTRAINTS and (
            len(text) <= self._max_unchecked_length or self._count_tokens(text) <= self._max_tokens
        )

    def _mask_sentence(
        self,
        text: str,
        start: int,
        protected: list[ProtectedSpan],
        normalizations: list[Edit],
        matched_terms: list[Edit],
    ) -> Sentence:
        """Replace the `protected` spans with markers, apply `normalizations`, and locate `matched_terms`."""
        end = start + len(text)
        # Each span to mask, with the text that replaces its marker in the output.
        masks = [Edit(span.start, span.end, text[span.start : span.end]) for span in protected]
        terms = []
        for term in matched_terms:
            if term[:2] == (0, len(text)):
                return Sentence(start, end, apply_edits(text, []), fixed_translation=term.text)
            overlapping = [mask for mask in masks if mask.start < term.end and term.start < mask.end]
            if any(mask.start < term.start or term.end < mask.end for mask in overlapping):
                continue  # The term is part of a URL, an email address or a placeholder.
            if overlapping or not self._can_be_constraint(term.text):
                masks = [mask for mask in masks if mask not in overlapping] + [term]
            else:
                terms.append(term)
        if not (masks or normalizations or terms or text.isupper()):
            return Sentence(start, end, apply_edits(text, []))

        masks.sort()
        copied_spans = {mask[:2] for mask in masks if mask.text == text[mask.start : mask.end]}
        remainder = mask_spans(text, masks, "\0")
        edits = [edit for edit in normalizations if "\0" not in remainder[edit.start : edit.end]]
        case_edits = _get_sentence_case_edits(mask_spans(remainder, edits, "\0"))
        markers = generate_unused_markers(" ".join([remainder, *(term.text for term in terms)]))
        placeholders = {}
        for marker, mask in zip(markers, masks, strict=False):
            left, right = remainder[mask.start - 1 : mask.start], remainder[mask.end : mask.end + 1]
            if left.isalnum():
                edits.append(Edit(mask.start, mask.start, " "))
            if right.isalnum():
                edits.append(Edit(mask.end, mask.end, " "))
            edits.append(mask._replace(text=marker))
            placeholders[marker] = Placeholder(
                mask.text, bool(WORD_CHARACTER.match(left)), bool(WORD_CHARACTER.match(right))
            )
        masked, recased = apply_edits(text, edits), apply_edits(text, edits + case_edits)
        # Recase only if it saves tokens: a model that was trained on uppercase text has subwords for it.
        is_uppercase = bool(case_edits) and self._count_tokens(recased.text) < self._count_tokens(masked.text)
        masked = recased if is_uppercase else masked
        term_spans = masked.map_to_edited([term[:2] for term in terms]).tolist()
        terms = [Edit(span[0], span[1], term.text) for span, term in zip(term_spans, terms, strict=True)]
        copied = [span for span in protected if span[:2] in copied_spans]
        return Sentence(
            start,
            end,
            masked,
            placeholders,
            terms,
            is_uppercase,
            target_language=self._target_language,
            has_unencodable_words=_has_unencodable_words(text, copied, _UNCAPITALIZED_WORD),
        )


def _can_be_constraint(tokenizer: Tokenizer, term: str) -> bool:
    return (
        tokenizer.can_round_trip(term) and len(tokenizer.encode_target([term])[0]) <= _MAX_CONSTRAINT_TOKENS
    )


def _has_unencodable_words(text: str, protected: list[ProtectedSpan], pattern: regex.Pattern[str]) -> bool:
    """Whether a word that matches `pattern` is protected only for its out-of-vocabulary letters."""
    if not protected or text.isascii():
        return False
    remainder = mask_spans(text, find_placeholders(text), " ")
    words = [remainder[start:end] for start, end, is_non_word in protected if not is_non_word]
    return any(pattern.fullmatch(word) for word in words)


def _get_sentence_case_edits(text: str) -> list[Edit]:
    """Edits that lowercase all but the first letter of an all-uppercase `text`, unless it is an acronym."""
    capitals = list(_CAPITAL.finditer(text)) if text.isupper() else []
    return [Edit(*match.span(), match[0].lower()) for match in capitals[1:]] if len(capitals) > 3 else []


def _find_non_word_splits(text: str, protected: list[ProtectedSpan]) -> list[int]:
    """The offsets that split off leading and trailing non-word spans, which then bypass the model."""
    if not protected:
        return []
    remainder = mask_spans(text, [span for span in protected if span.is_non_word], " ")
    offsets = len(remainder) - len(remainder.lstrip()), len(remainder.rstrip())
    return [offset for offset in offsets if 0 < offset < len(text)]


def _find_middle_split(text: str, protected: list[ProtectedSpan]) -> list[int]:
    """The best split offset near the middle of `text` and outside `protected`, as a list of 0 or 1."""
    remainder, length = mask_spans(text, protected, "\0"), len(text)
    for pattern in _SPLIT_PATTERNS:
        margin = 0 if pattern is _SPLIT_PATTERNS[-1] else length // 5
        offsets = [
            match.end() for match in pattern.finditer(remainder) if margin < match.end() < length - margin
        ]
        if offsets:
            return [min(offsets, key=lambda offset: abs(2 * offset - length))]
    return []
