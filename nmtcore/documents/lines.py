"""Translation of a stream of lines in bounded memory, with progress and warnings on stderr."""

import functools
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from nmtcore.errors import UserError
from nmtcore.inference.translator import InvalidTextError, Translator
from nmtcore.system.console import console, create_progress_bar, log_message
from nmtcore.text.checks import WARNING_MESSAGES
from nmtcore.text.document import Translation

CHUNK_LINES = 4096  # The number of lines that are sorted by length and batched together.


def translate_lines(
    translator: Translator,
    line_blocks: Iterable[Iterable[str]],
    input_name: object,
    options: Mapping[str, Any],
) -> Iterator[list[Translation]]:
    """Yield the translations of up to `CHUNK_LINES` lines at a time.

    A chunk never spans two of `line_blocks`, so it never waits for more input. `input_name` is for error
    messages, and `options` are keyword arguments of `Translator.translate`.
    """
    options = {**options, "glossary": translator.load_glossary(options.get("glossary"))}
    line_count = 0
    chunks = (chunk for block in line_blocks for chunk in itertools.batched(block, CHUNK_LINES))
    for chunk in chunks:
        with create_progress_bar() as progress_bar:
            task = progress_bar.add_task("lines", total=line_count + len(chunk), completed=line_count)
            try:
                translations = translator.translate(
                    chunk, functools.partial(progress_bar.advance, task), **options
                )
            except InvalidTextError as error:
                raise UserError(f"{input_name}, line {line_count + error.index + 1} {error.reason}") from None
        for line_number, translation in enumerate(translations, line_count + 1):
            for code in translation.warnings:
                log_message(f"Warning: line {line_number}: {WARNING_MESSAGES[code]}")
        line_count += len(chunk)
        if line_count % CHUNK_LINES < len(chunk) and not console.is_terminal:
            log_message(f"{line_count:,} lines translated")
        yield translations


def _convert_to_dict(translation: Translation) -> dict[str, Any]:
    fields = {key: getattr(translation, key) for key in ("text", "score", "truncated", "warnings")}
    return fields | {"alternatives": list(map(_convert_to_dict, translation.alternatives))}


def format_line(translation: Translation, as_json: bool) -> str:
    """Return `translation` as exactly one output line, with its newline."""
    if as_json:
        return json.dumps(_convert_to_dict(translation), ensure_ascii=False) + "\n"
    return translation.text.replace("\n", " ") + "\n"  # HTML input can encode a line break as an entity.
