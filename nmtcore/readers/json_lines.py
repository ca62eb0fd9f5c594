"""JSON Lines: flat objects, or Hugging Face's `{"translation": {"en": ..., "de": ...}}`."""

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import pydantic_core

from nmtcore.errors import UserError
from nmtcore.readers.columns import Layout, Pair, find_columns, require_any_pair


def read_json_lines(lines: Iterable[str], path: Path, layout: Layout) -> Iterator[Pair]:
    @functools.lru_cache(256)
    def find_key_indices(keys: tuple[str, ...]) -> tuple[int, int] | None:
        return find_columns(keys, layout, str(path))

    def parse_record(line_number: int, line: str) -> tuple[Pair | None, tuple[str, ...]]:
        try:
            record = pydantic_core.from_json(line)
        except ValueError as error:
            reason = str(error).replace("line 1 ", "")
            raise UserError(
                f"{path}, line {line_number}: invalid JSON ({reason}); write one object on each line"
            ) from None
        if not isinstance(record, dict):
            raise UserError(f"{path}, line {line_number}: not a JSON object; write one object on each line")
        if isinstance(record.get("translation"), dict):
            record = record["translation"]
        keys = tuple(record)
        if (indices := find_key_indices(keys)) is None:
            return None, keys
        source, target = (record[keys[index]] for index in indices)
        if not (isinstance(source, str | None) and isinstance(target, str | None)):
            raise UserError(
                f"{path}, line {line_number}: '{keys[indices[0]]}' and '{keys[indices[1]]}' must be strings"
            )
        return (source or "", target or ""), keys

    records = (parse_record(line_number, line) for line_number, line in enumerate(lines, 1) if line.strip())
    expected_keys = " and ".join(layout.columns or layout.languages)
    return require_any_pair(
        records, path, f"{expected_keys} (data.source_column and data.target_column name other keys)"
    )
