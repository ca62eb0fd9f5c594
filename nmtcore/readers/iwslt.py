"""Readers of IWSLT's `train.tags.*` and `<seg>` XML. Talk ids let a missing sentence be located."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

from nmtcore.errors import UserError
from nmtcore.readers.columns import Pair
from nmtcore.readers.xml_events import has_forbidden_character, parse_xml_events

_METADATA_PATTERN = re.compile(
    r"\s*</?(doc|url|keywords|speaker|talkid|title|description|reviewer|translator)\b"
)
# `html.unescape` alone would also decode a name with no semicolon, as in "?a=1&copy=2".
_CHARACTER_REFERENCE_PATTERN = re.compile(r"&#?\w{1,32};")


class Segment(NamedTuple):
    text: str
    location: str  # the talk or segment id, which is equal in the source and target files
    line_number: int


def read_tagged_segments(lines: Iterable[str]) -> Iterator[Segment]:
    """Yield the segments of a `train.tags.*` file, which mixes text lines with metadata lines."""
    talk_id = ""
    for line_number, line in enumerate(lines, 1):
        if not (tag_match := _METADATA_PATTERN.match(line)):
            text = _CHARACTER_REFERENCE_PATTERN.sub(lambda match: html.unescape(match[0]), line)
            yield Segment(text, f"talk {talk_id}", line_number)
        elif tag_match[1] == "talkid":
            talk_id = re.sub("<.*?>", "", line).strip()


def read_xml_segments(stream: BufferedReader, path: Path) -> Iterator[Segment]:
    """Yield each `<seg>` element. A segment with a character that XML forbids has empty text."""
    document_id = ""
    location = ""
    start_line_number = 0
    text_parts: list[str] = []
    for kind, value, attributes, line_number in parse_xml_events(stream, path):
        if kind == "text":
            text_parts.append(value)
        elif value == "br":
            text_parts.append(" ")
        elif value == "doc" and kind == "start":
            document_id = attributes.get("docid", "")
        elif value == "seg" and kind == "start":
            location = f"segment {attributes.get('id', '')} of document {document_id}"
            start_line_number = line_number
            text_parts = []
        elif value == "seg":
            text = re.sub(r"[ \t\n]+", " ", "".join(text_parts)).strip()
            yield Segment("" if has_forbidden_character(text) else text, location, start_line_number)
    if not start_line_number:
        raise UserError(f"{path} has no <seg> element")


def _describe_segment(segment: Segment | None, path: Path) -> str:
    return f"{path}, line {segment.line_number} is in {segment.location}" if segment else f"{path} has ended"


def align_segments(
    sources: Iterable[Segment], targets: Iterable[Segment], source_path: Path, target_path: Path
) -> Iterator[Pair]:
    """Yield sentence pairs. Raise UserError at the first pair whose locations differ."""
    for source, target in itertools.zip_longest(sources, targets):
        if source and target and source.location == target.location:
            yield source.text, target.text
        elif (source and target) or (source or target).text.strip():
            raise UserError(
                f"{_describe_segment(source, source_path)}, but {_describe_segment(target, target_path)}; "
                "a sentence is missing on one side"
            )
