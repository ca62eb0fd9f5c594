"""Finding the spans that must be copied unchanged: placeholders, URLs and out-of-vocabulary characters."""

import functools
import itertools
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import regex

from nmtcore.model.tokenizer import Tokenizer
from nmtcore.text.words import WORD_CHARACTER, Edit

# Sentinels are private-use characters that replace HTML markup in a passage's text.
WORD_SENTINELS = range(0xF0000, 0xFFFFE)  # for markup that acts as a word, such as <code>
NON_WORD_SENTINELS = range(0x100000, 0x10FFFE)  # for other markup, such as <img> or a comment

# Each quantifier is bounded or possessive, so that the search takes linear time.
PLACEHOLDER = regex.compile(
    r"""
      (?<![a-zA-Z0-9]) (?i: [a-z][a-z0-9+]{1,15}:// | www\. | mailto: )
        (?: [^\s<>"'“”„‘’«»()\[\].,;:!?。，、；：！？（）「」\U000F0000-\U0010FFFF]++
          | \( [^\s()]{0,200}+ \) | \[ [^\s\[\]]{0,200}+ \] | [.,;:!?']{1,3}+ (?= [\w/\#%&=~+${(-] ) )++
    | (?<![a-zA-Z0-9._%+-]) [a-zA-Z0-9._%+-]{1,64}+ (?: ' [a-zA-Z0-9._%+-]{1,64}+ )?
        @ [a-zA-Z0-9-]{1,63}+ (?: \. [a-zA-Z0-9-]{1,63}+ ){1,8}+
    | (?: (?<!\d) | (?= %\w\b | %\d\$ ) ) % (?: \d{1,2}\$ | \(\w{1,60}\) )?
        [-+\#0]? \d{0,3} (?: \.\d{1,2} )? (?: ll? | [hz] )? [sdifuxXeEgGcop@]
    | % [A-Z_][A-Z0-9_]{1,60} % | (?<![\w%]) % \d{1,2} (?![\w%])
    | [$%\#]? \{ (?: [^{}\n]{1,200}+ | \{ [^{}\n]{0,200}+ \} ){0,12}+ \}
    | (?<!\w) \$ [a-zA-Z_] \w*+
    | </? [a-zA-Z0-9] [^<>\s]{0,60}+ (?: \s [^<>\n=]{0,60}+ = [^<>\n]{0,300}+ | \s/ )? >
    | & (?: [a-zA-Z]{2,10} | \#x?[0-9a-fA-F]{1,6} ) ;
    | [\U000F0000-\U000FFFFD]
    """,
    regex.VERBOSE,
)
# Every match of PLACEHOLDER contains a match of this much faster pattern.
_PLACEHOLDER_PREFILTER = regex.compile(r"[:@%{$<&\U000F0000-\U000FFFFD]|[wW]\.")
_GRAPHEME = regex.compile(r"\X")
_SYMBOL = regex.compile(
    r"[\p{S}\p{No}\p{C}]"
)  # Unlike letters and punctuation, these must be copied exactly.
_ASCII_PUNCTUATION = str.maketrans("‘’‚“”„‐‑–—", "'''\"\"\"----") | {ord("…"): "..."}
_MAX_GRAPHEME_LENGTH = 32  # A longer one is masked, because normalising it can take quadratic time.
_MAX_AFFIX_LENGTH = 3  # An affix up to this length joins the adjacent span, as in "H₂O" and "{n}px".


class ProtectedSpan(NamedTuple):
    start: int
    end: int
    is_non_word: bool = False  # an emoji or a bullet, for example


def find_placeholders(text: str) -> list[ProtectedSpan]:
    """The spans of URLs, email addresses, format specifiers, template variables, tags and entities."""
    if not _PLACEHOLDER_PREFILTER.search(text):
        return []
    return [ProtectedSpan(*match.span()) for match in PLACEHOLDER.finditer(text)]


def mask_spans(text: str, spans: Sequence[ProtectedSpan | Edit], filler: str) -> str:
    """Overwrite each character of the sorted `spans` with `filler`, which preserves offsets."""
    if not spans:
        return text
    boundaries = [0, *(offset for span in spans for offset in (span.start, span.end)), len(text)]
    return "".join(
        filler * (end - start) if index % 2 else text[start:end]
        for index, (start, end) in enumerate(itertools.pairwise(boundaries))
    )


class Protector:
    """Finds placeholders, and the characters that `tokenizer` cannot represent."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._get_encodable_form = functools.lru_cache(1 << 14)(self._find_encodable_form)
        self._encodable_characters = {" "}  # bounded by the size of the model's alphabet

    def _find_encodable_form(self, grapheme: str) -> str | None:
        """A form of `grapheme` that the tokenizer can encode, or None if it must be masked."""
        if grapheme.isspace():
            return grapheme if grapheme in " \xa0" or self._tokenizer.can_encode(grapheme) else " "
        for form in (grapheme, unicodedata.normalize("NFC", grapheme).translate(_ASCII_PUNCTUATION)):
            is_symbol = _SYMBOL.search(form)
            if not set(form).isdisjoint(self._tokenizer.spec.masked_characters):
                continue
            if self._tokenizer.can_encode(form) and (
                not is_symbol or self._tokenizer.can_round_trip(f"a{form}a")
            ):
                if len(grapheme) == 1 and form == grapheme:
                    self._encodable_characters.add(grapheme)
                return form
        return None

    def find_spans(self, text: str) -> tuple[list[ProtectedSpan], list[Edit]]:
        """The sorted spans to mask, and the edits that normalise other characters for the tokenizer."""
        spans, normalizations = find_placeholders(text), []
        if not self._encodable_characters.issuperset(text):
            for match in _GRAPHEME.finditer(mask_spans(text, spans, " ")):
                is_too_long = len(match.group()) > _MAX_GRAPHEME_LENGTH
                if is_too_long or (form := self._get_encodable_form(match.group())) is None:
                    spans.append(ProtectedSpan(*match.span(), is_non_word=not match.group()[0].isalnum()))
                elif form != match.group():
                    normalizations.append(Edit(*match.span(), form))
        return self._expand_spans(text, sorted(spans)), normalizations

    def _expand_spans(self, text: str, spans: list[ProtectedSpan]) -> list[ProtectedSpan]:
        """Extend a letter to its whole word and any other span over short affixes; merge adjacent spans."""
        expanded: list[ProtectedSpan] = []
        for index, (start, end, is_non_word) in enumerate(spans):
            if not is_non_word and text[start] != "<":
                is_letter = _GRAPHEME.fullmatch(text, start, end) and WORD_CHARACTER.match(text, start)
                min_start = expanded[-1].end if expanded else 0
                max_end = spans[index + 1].start if index + 1 < len(spans) else len(text)
                word_start, word_end = start, end
                while word_start > min_start and WORD_CHARACTER.match(text, word_start - 1):
                    word_start -= 1
                while word_end < max_end and WORD_CHARACTER.match(text, word_end):
                    word_end += 1
                if is_letter or start - word_start <= _MAX_AFFIX_LENGTH or text[word_start].isdigit():
                    start = word_start
                if is_letter or word_end - end <= _MAX_AFFIX_LENGTH:
                    end = word_end
            if expanded and start <= expanded[-1].end:
                previous = expanded.pop()
                start, end = previous.start, max(end, previous.end)
                is_non_word = is_non_word and previous.is_non_word
            expanded.append(ProtectedSpan(start, end, is_non_word))
        return expanded
