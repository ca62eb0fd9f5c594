"""The reader of translation memories in TMX 1.1 to 1.4."""

import functools
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

from nmtcore.errors import UserError
from nmtcore.languages import match_languages
from nmtcore.readers.columns import Layout, Pair, require_any_pair
from nmtcore.readers.inline_codes import SEPARATES_BY_DEFAULT, SEPARATOR, resolve_separators, separates_words
from nmtcore.readers.xml_events import has_forbidden_character, parse_xml_events


def _read_units(stream: BufferedReader, path: Path) -> Iterator[tuple[dict[str, str], int]]:
    """Yield each translation unit's text, keyed by language, and the line number at which it ends."""
    events = parse_xml_events(stream, path)
    if (root := next(events)).value != "tmx":
        raise UserError(
            f"{path}, line {root.line_number}: <{root.value}> is not TMX; "
            "<seg> XML needs a file for each language"
        )
    unit: dict[str, str] = {}
    text_parts: list[str] = []
    code_parts: list[str] = []
    language = ""
    code_type = ""
    is_in_segment = False
    code_depth = 0
    for kind, value, attributes, line_number in events:
        is_start = kind == "start"
        if kind == "text":
            if is_in_segment:
                (code_parts if code_depth else text_parts).append(value)
        elif value in SEPARATES_BY_DEFAULT:
            if not code_depth:
                code_type = attributes.get("type") or attributes.get("ctype", "")
                code_parts = []
            code_depth += 1 if is_start else -1
            if not code_depth and separates_words(value, code_type, "".join(code_parts)):
                text_parts.append(SEPARATOR)
        elif value == "tuv" and is_start:
            if not (language := attributes.get("xml:lang") or attributes.get("lang", "")):
                raise UserError(f"{path}, line {line_number}: this <tuv> has no xml:lang")
        elif value == "seg":
            if not is_start:
                unit.setdefault(language, resolve_separators("".join(text_parts)))
            is_in_segment = is_start
            text_parts = []
        elif value == "tu" and not is_start:
            yield unit, line_number
            unit = {}


def read_tmx(stream: BufferedReader, path: Path, layout: Layout) -> Iterator[Pair]:
    match_cached = functools.lru_cache(256)(match_languages)

    def extract_pair(unit: dict[str, str], line_number: int) -> Pair | None:
        source_codes, target_codes = (match_cached(language, tuple(unit)) for language in layout.languages)
        if not source_codes or not target_codes or source_codes == target_codes:
            return None
        for language, codes in zip(layout.languages, (source_codes, target_codes), strict=True):
            if len(codes) > 1:
                raise UserError(
                    f"{path}, line {line_number}: both {' and '.join(codes)} could be {language}; ask for one"
                )
        pair = unit[source_codes[0]], unit[target_codes[0]]
        return ("", "") if any(map(has_forbidden_character, pair)) else pair

    records = ((extract_pair(unit, line_number), unit) for unit, line_number in _read_units(stream, path))
    return require_any_pair(records, path, " and ".join(layout.languages))
