"""A streaming XML parser. It fetches no DTD and expands no custom entity, so it reads no other file."""

import codecs
import json
import re
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple, NoReturn
from xml.parsers import expat

from nmtcore.errors import UserError
from nmtcore.readers.lines import BLOCK_BYTES, MAX_LINE_BYTES

MAX_DEPTH = 100
# XML 1.0 forbids most control characters, surrogates, U+FFFE and U+FFFF, even as references. Each is
# replaced with a noncharacter that XML allows, so that only its segment is dropped, not the whole file.
_MARKER = "\ufdd0"
_MARKER_REFERENCE = "&#xFDD0;"
_CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\n\r"))
_CONTROLS_TO_NUL = bytes.maketrans(_CONTROL_BYTES, bytes(len(_CONTROL_BYTES)))
_CHARACTER_REFERENCE_PATTERN = re.compile(rb"&#(?:x([0-9a-fA-F]{1,8})|([0-9]{1,10}));")


class Event(NamedTuple):
    kind: str  # start, text or end
    value: str  # the element's name in lower case, or the text
    attributes: dict[str, str]
    line_number: int


def has_forbidden_character(text: str) -> bool:
    return _MARKER in text or _MARKER_REFERENCE in text  # CDATA does not expand references.


def _mark_forbidden_characters(content: bytes) -> bytes:
    marker = _MARKER_REFERENCE.encode()

    def replace_if_forbidden(match: re.Match[bytes]) -> bytes:
        code_point = int(match[1], 16) if match[1] else int(match[2])
        is_allowed = (
            code_point in (9, 10, 13)
            or 0x20 <= code_point < 0xD800
            or 0xE000 <= code_point < 0xFFFE
            or 0xFFFF < code_point < 0x110000
        )
        return match[0] if is_allowed else marker

    content = _CHARACTER_REFERENCE_PATTERN.sub(replace_if_forbidden, content).translate(_CONTROLS_TO_NUL)
    for character in "\0\ufffe\uffff":
        content = content.replace(character.encode(), marker)
    return content


def parse_xml_events(stream: BufferedReader, path: Path) -> Iterator[Event]:
    """Yield the start, text and end events of `stream`. `path` is for error messages."""
    # XML and JSON detect the encoding by the same rule. UTF-16 is transcoded to UTF-8 so that
    # forbidden characters can be matched as bytes; expat decodes any other declared encoding.
    encoding = json.detect_encoding(stream.peek())
    needs_transcoding = not encoding.startswith("utf-8")
    input_stream = codecs.EncodedFile(stream, "utf-8", encoding) if needs_transcoding else stream
    parser = expat.ParserCreate("utf-8" if needs_transcoding else None)
    pending = b""
    events: list[Event] = []
    depth = 0
    bytes_read = 0
    last_tag_offset = 0

    def raise_error(problem: str) -> NoReturn:
        raise UserError(f"{path}, line {parser.CurrentLineNumber}: {problem}")

    def handle_tag(name: str, attributes: dict[str, str] | None = None) -> None:
        nonlocal depth, last_tag_offset
        depth += -1 if attributes is None else 1
        last_tag_offset = bytes_read
        if depth > MAX_DEPTH:
            raise_error(f"elements are nested more than {MAX_DEPTH} deep")
        kind = "end" if attributes is None else "start"
        events.append(Event(kind, name.lower(), attributes or {}, parser.CurrentLineNumber))

    parser.buffer_text = True
    parser.StartElementHandler = parser.EndElementHandler = handle_tag
    parser.CharacterDataHandler = lambda text: events.append(Event("text", text, {}, 0))
    parser.EntityDeclHandler = lambda name, *_: raise_error(
        f"it defines the entity '{name}', which is not allowed"
    )
    parser.SkippedEntityHandler = lambda name, _: raise_error(
        f"&{name}; is not defined; write the character itself"
    )
    while True:
        try:
            block = input_stream.read(BLOCK_BYTES)
            bytes_read += len(block)
            content = pending + block
            # Splitting after ">" keeps character references intact.
            end = content.rfind(b">") + 1 if block else len(content)
            pending = content[end:]
            parser.Parse(_mark_forbidden_characters(content[:end]), not block)
        except UserError:
            raise
        except expat.ExpatError as error:
            raise_error(f"malformed XML: {expat.ErrorString(error.code)}")
        except (ValueError, LookupError) as error:
            raise_error(f"{error}; save it as UTF-8")
        if bytes_read - last_tag_offset > MAX_LINE_BYTES:
            raise_error(f"more than {MAX_LINE_BYTES:,} bytes between two tags")
        yield from events
        events.clear()
        if not block:
            return
