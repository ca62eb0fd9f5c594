"""Sentence pairs from files in any supported format. A missing source or target is an empty string."""

import functools
import re
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path
from typing import Any

import webencodings

from nmtcore.errors import UserError
from nmtcore.readers.columns import Layout, MissingLanguageError, Pair
from nmtcore.readers.iwslt import Segment, align_segments, read_tagged_segments, read_xml_segments
from nmtcore.readers.json_lines import read_json_lines
from nmtcore.readers.lines import align_lines, decode_lines, get_uncompressed_name, open_bytes
from nmtcore.readers.table import read_table
from nmtcore.readers.tmx import read_tmx

__all__ = ["Layout", "MissingLanguageError", "Pair", "is_bilingual_file", "read_one_file", "read_two_files"]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_UNSUPPORTED_SUFFIXES = (".zst", ".7z", ".rar", ".tar", ".tgz", ".xlsx", ".xls", ".ods", ".parquet", ".arrow")
_XML_START_PATTERN = re.compile(r"<(\?xml|!DOCTYPE (tmx|mteval)|tmx|mteval|srcset|refset)\b")
# A corpus is never a single line, so if its only LF is the last character, CR ends its lines.
_decode_corpus_lines = functools.partial(decode_lines, ignore_final_lf=True)


def is_bilingual_file(path: Path) -> bool:
    """Whether the suffix of `path` is that of a format that holds both source and target."""
    return get_uncompressed_name(path).suffix in (".tmx", ".tsv", ".csv", *_JSON_SUFFIXES)


def _peek_prefix(stream: BufferedReader, path: Path) -> str:
    """Return the start of the file, for format detection. Raise UserError for an unsupported suffix."""
    if (suffix := get_uncompressed_name(path).suffix) in _UNSUPPORTED_SUFFIXES:
        raise UserError(
            f"{path}: {suffix} files are not supported; unpack it, or save it as text, TSV or CSV"
        )
    return webencodings.decode(stream.peek()[:400], "utf-8")[0].lstrip()


def read_one_file(path: Path, layout: Layout, is_glossary: bool = False) -> Iterator[Pair]:
    """Yield the pairs of a TMX, JSON Lines, TSV or CSV file. A glossary may also have comments and notes."""
    with open_bytes(path) as stream:
        prefix = _peek_prefix(stream, path)
        suffix = get_uncompressed_name(path).suffix
        if suffix in (".tmx", ".xml") or _XML_START_PATTERN.match(prefix):
            yield from read_tmx(stream, path, layout)
        elif suffix in _JSON_SUFFIXES or re.match(r'\{\s*"', prefix):
            yield from read_json_lines(_decode_corpus_lines(stream, path), path, layout)
        else:
            yield from read_table(_decode_corpus_lines(stream, path), path, layout, is_glossary)


def _read_side(path: Path) -> Iterator[Any]:
    """Yield whether the file has IWSLT markup, and then its Segments if it does, or its lines if not."""
    with open_bytes(path) as stream:
        prefix = _peek_prefix(stream, path)
        name = get_uncompressed_name(path)
        items: Iterator[Segment] | Iterator[str]
        if name.suffix == ".tmx":
            raise UserError(f"{path} holds both languages; give it as the only file (--corpus)")
        if is_xml := name.suffix == ".xml" or bool(_XML_START_PATTERN.match(prefix)):
            items = read_xml_segments(stream, path)
        elif is_tagged := name.name.startswith("train.tags.") or prefix.startswith(("<doc ", "<url>")):
            items = read_tagged_segments(_decode_corpus_lines(stream, path))
        else:
            items = _decode_corpus_lines(stream, path)
        yield is_xml or is_tagged
        yield from items


def read_two_files(source: Path, target: Path) -> Iterator[Pair]:
    """Yield the pairs of two files of line-aligned text, IWSLT's `train.tags.*`, or `<seg>` XML."""
    sources = _read_side(source)
    targets = _read_side(target)
    has_source_markup = next(sources)
    has_target_markup = next(targets)
    if has_source_markup and has_target_markup:
        return align_segments(sources, targets, source, target)
    if has_source_markup:
        sources = (segment.text for segment in sources)
    if has_target_markup:
        targets = (segment.text for segment in targets)
    return align_lines(sources, targets, source, target)
