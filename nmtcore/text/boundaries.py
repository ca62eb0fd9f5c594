"""Sentence boundaries: those that sentencex proposes, without the ones after an abbreviation or an ordinal.

An ambiguous boundary is dropped: a model translates two joined sentences far better than a fragment.
"""

from collections.abc import Iterator, Sequence

import regex
import sentencex

_CONTEXT_CHARACTERS = 40
# sentencex holds the GIL, and its time is proportional to length * punctuation marks. So it gets windows.
MAX_WINDOW_CHARACTERS, MAX_WINDOW_PUNCTUATION = 8000, 400
_WINDOW = regex.compile(
    rf"(?:[\p{{L}}\p{{M}}\p{{N}} ]*+[^\p{{L}}\p{{M}}\p{{N}} ]?+){{1,{MAX_WINDOW_PUNCTUATION}}}+"
)
# Languages that write ordinal numbers with a full stop.
_ORDINAL_LANGUAGE = regex.compile("bs|cs|da|de|et|eu|fi|fo|hr|hu|is|lb|lv|nn|no|pl|sk|sl|sr|tr")
_ORDINAL = regex.compile(r"(?<![\w.,:])(?:\d{1,3}|[IVX]{1,5})\.$|(?<![\w.,])\d{1,2}\.\d{1,2}\.$")
_LIST_NUMBER = regex.compile(r"\s*\d\.\s*")
# sentencex has a list for each language, but some are short, and titles and references occur in any language.
_ABBREVIATION = regex.compile(
    r"""(?<![\w'’°-]) (?:
        (?!I\.) \p{Lu} (?: \.?-\p{Lu} )?                # an initial, or the French M.
      | \p{L}{1,3} (?: \.-? \p{L}{1,2} (?: -\p{L} )? )+  # t.ex., c.-à-d.
      | Dr|Dra|Dre|Drs|Prof|Pr|Mr|Mrs|Ms|MM|Mme|Mmes|Mlle|Me|Mgr|Sr|Sra|Srta|Dott|Sig|Avv|Ing|Mag|Doc
      | Dhr|Mevr|Mw|Hr|Fr|St|Ste|Sta|Mt|Ft|Gen|Col|Lt|Sgt|Capt|Rev|Fig|Abb|Tab|Art|Nr|Av|Bd
      | dr|prof|dhr|mevr|hr|fig|nr|vgl|bzw|ca|cf|env|vs|av|bd|pp|resp
    ) \.$""",
    regex.VERBOSE,
)
_LOWERCASE_START, _UPPERCASE = regex.compile(r"\s*\p{Ll}++\b"), regex.compile(r"\p{Lu}")


def _is_boundary(line: str, start: int, end: int, language: str) -> bool:
    """Whether the sentence that begins at `start` ends at `end`."""
    # Whitespace is required ("index.HTML"), except after non-ASCII punctuation such as a Chinese full stop.
    if not (line[end - 1].isspace() or line[end].isspace() or not line[end - 1].isascii()):
        return False
    preceding_text = line[max(start, end - _CONTEXT_CHARACTERS) : end].rstrip()
    if _LOWERCASE_START.match(line, end) and _UPPERCASE.search(line, max(start, end - 1000), end):
        return False  # The text uses capitals, so a lowercase word does not start a sentence.
    if _ORDINAL_LANGUAGE.fullmatch(language) and _ORDINAL.search(preceding_text):
        return bool(_LIST_NUMBER.fullmatch(line, start, end)) and not _LOWERCASE_START.match(line, end)
    return not _ABBREVIATION.search(preceding_text)


def _get_window(line: str, start: int) -> str:
    window = line[start : start + MAX_WINDOW_CHARACTERS]
    if len(window) > MAX_WINDOW_PUNCTUATION:
        window = _WINDOW.match(window)[0]  # type: ignore[index]
    # sentencex pairs straight quotes differently if their count is odd, so do not end inside a quotation.
    if start + len(window) < len(line) and window.count('"') % 2 and window.rfind('"') > len(window) // 2:
        return window[: window.rfind('"')]
    return window


def _propose_boundaries(line: str, language: str) -> Iterator[int]:
    """sentencex's boundaries, ascending. The second half of a window is lookahead for closing quotes."""
    start = 0
    while True:
        window = _get_window(line, start)
        ends = [sentence["end_index"] for sentence in sentencex.get_sentence_boundaries(language, window)]
        if start + len(window) == len(line):
            yield from (start + end for end in ends)
            return
        middle = len(window) // 2
        ends = [end for end in ends if 0 < end < len(window) - _CONTEXT_CHARACTERS]
        accepted_ends = [end for end in ends if end <= middle] or ends[:1]
        yield from (start + end for end in accepted_ends)
        # A boundary is outside any quotation, so the next window pairs the quotes as this one does.
        start += accepted_ends[-1] if accepted_ends else middle


def _find_boundaries_in_language(line: str, language: str) -> set[int]:
    boundaries = [0]
    for end in _propose_boundaries(line, language):
        if boundaries[-1] < end < len(line) and _is_boundary(line, boundaries[-1], end, language):
            boundaries.append(end)
    return set(boundaries[1:])


def find_boundaries(line: str, languages: Sequence[str]) -> list[int]:
    """The offsets in `line` that are sentence boundaries in all of the base `languages`."""
    return sorted(set.intersection(*(_find_boundaries_in_language(line, language) for language in languages)))
