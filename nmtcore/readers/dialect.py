"""Detection of a table's separator and quoting.

`csv.Sniffer` is not used: it relies on character frequencies per line, which punctuation distorts.
"""

import collections
import contextlib
import csv
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from nmtcore.errors import AmbiguousTableError, UserError

SEPARATORS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}
_QUOTED_CELL_PATTERN = re.compile(r'"[^"]*(""[^"]*)*"')


class Dialect(NamedTuple):
    separator: str  # a key of SEPARATORS
    is_quoted: bool


class Row(NamedTuple):
    line_number: int
    cells: list[str]


def parse_rows(lines: Iterable[str], dialect: Dialect, path: Path) -> Iterator[Row]:
    """Yield the non-blank rows of `lines`. `path` is for error messages."""
    reader = csv.reader(
        (line.replace("\r", " ") + "\n" for line in lines),
        delimiter=SEPARATORS[dialect.separator],
        quoting=csv.QUOTE_MINIMAL if dialect.is_quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line_number = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line_number}: a cell is too long or wrongly quoted ({error})"
        ) from None


def get_modal_column_count(rows: list[Row]) -> int:
    """Return the most frequent number of cells per row, or the larger one in a tie."""
    frequencies = collections.Counter(len(row.cells) for row in rows)
    return max(frequencies, key=lambda column_count: (frequencies[column_count], column_count), default=0)


def _parse_rows_until_error(sample: list[str], dialect: Dialect, path: Path) -> list[Row]:
    rows: list[Row] = []
    # If this dialect is selected, reading the file raises the error again.
    with contextlib.suppress(UserError):
        rows.extend(parse_rows(sample, dialect, path))
    return rows


def _count_irregular_rows(rows: list[Row]) -> int:
    column_count = get_modal_column_count(rows)
    return sum(len(row.cells) != column_count for row in rows)


def _is_quoted(sample: list[str], separator: str, path: Path) -> bool:
    """Whether quotation marks in `sample` are CSV quoting rather than text.

    With commas or semicolons they always are. With tabs or pipes, spreadsheets quote cells but most
    corpora do not.
    """
    if separator in ("comma", "semicolon"):
        return True
    unquoted_rows = _parse_rows_until_error(sample, Dialect(separator, is_quoted=False), path)
    quoted_rows = _parse_rows_until_error(sample, Dialect(separator, is_quoted=True), path)
    has_separator_in_cell = any(
        SEPARATORS[separator] in cell or "\n" in cell for row in quoted_rows for cell in row.cells
    )
    if has_separator_in_cell and _count_irregular_rows(quoted_rows) < _count_irregular_rows(unquoted_rows):
        return True
    cells = [
        cell
        for row in unquoted_rows
        if len(row.cells) > 1
        for cell in row.cells
        if any(map(str.isalpha, cell))
    ]
    cells_with_quotes = [cell for cell in cells if '"' in cell]
    if not cells_with_quotes or not all(map(_QUOTED_CELL_PATTERN.fullmatch, cells_with_quotes)):
        return False
    # CSV writers quote a cell with a quotation mark; some quote every cell, and Excel those with a comma.
    return (
        any('""' in cell for cell in cells_with_quotes)
        or len(cells_with_quotes) > 0.6 * len(cells)
        or cells_with_quotes == [cell for cell in cells if "," in cell]
    )


def parse_with_candidate_dialects(
    sample: list[str], path: Path, separator: str | None
) -> dict[Dialect, list[Row]]:
    """Parse `sample` with `separator`, or with each of SEPARATORS if it is None."""
    dialects = [
        Dialect(name, _is_quoted(sample, name, path)) for name in ([separator] if separator else SEPARATORS)
    ]
    return {dialect: _parse_rows_until_error(sample, dialect, path) for dialect in dialects}


def select_dialect(rows_by_dialect: dict[Dialect, list[Row]], path: Path) -> Dialect:
    """For a table with no header, return the dialect that gives the most rows the same column count."""
    regular_row_counts = {
        dialect: len(rows) - _count_irregular_rows(rows)
        for dialect, rows in rows_by_dialect.items()
        if get_modal_column_count(rows) > 1
    }
    if not regular_row_counts:
        separators = " or ".join(dialect.separator for dialect in rows_by_dialect)
        raise UserError(
            f"{path} has one column: no {separators} separates its cells. "
            "Line-aligned text needs a file for each language"
        )
    # Prefer tabs, which rarely occur inside a sentence.
    best_dialects = [dialect for dialect in regular_row_counts if dialect.separator == "tab"]
    best_dialects = best_dialects or [
        dialect for dialect, count in regular_row_counts.items() if count == max(regular_row_counts.values())
    ]
    if len(best_dialects) > 1:
        names = " or ".join(dialect.separator for dialect in best_dialects)
        raise AmbiguousTableError(
            f"{path} could be separated by {names}",
            f"give data.separator, as in data.separator={best_dialects[-1].separator}",
        )
    return best_dialects[0]
