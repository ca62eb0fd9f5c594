"""The reader of TSV and CSV files, with an optional header, title rows and extra columns."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from nmtcore.errors import AmbiguousTableError, UserError
from nmtcore.languages import is_language, match_languages
from nmtcore.readers.columns import (
    Layout,
    MissingColumnsError,
    MissingLanguageError,
    Pair,
    find_columns,
    looks_like_header,
)
from nmtcore.readers.dialect import (
    SEPARATORS,
    Dialect,
    Row,
    get_modal_column_count,
    parse_rows,
    parse_with_candidate_dialects,
    select_dialect,
)

SAMPLE_LINES = 10_000  # The layout is inferred from this many lines.
MAX_COLUMNS = 16_384  # Excel's limit
_DROPPED_PAIR = "", ""  # The filter counts it as an empty pair.
_HEADER_SEARCH_ROWS = 20
_NON_TEXT_PATTERN = re.compile(r"[\W\d]*|\S*(\d|://)\S*")  # a number, an id or a URL
_COMMA_IN_TERM_PATTERN = re.compile(r'[^",]*(,[^",]*)?, ')  # An unquoted ", " ends the first or second cell.


class TableLayout(NamedTuple):
    """The inferred structure of a table. `columns` holds the source and target indices."""

    dialect: Dialect
    first_line_number: int
    column_count: int
    columns: tuple[int, int]
    header: list[str] | None
    # Rows up to `first_line_number` that may be data, including an ambiguous header.
    # Each is a pair or _DROPPED_PAIR, so that no data is lost without being counted.
    leading_pairs: Sequence[Pair] = ()
    has_notes: bool = False  # Cells after the two columns are optional.


def _is_mostly_true(flags: list[bool]) -> bool:
    return sum(flags) > 0.9 * len(flags)


def _is_non_text_column(cells: Iterable[str]) -> bool:
    return _is_mostly_true([bool(_NON_TEXT_PATTERN.fullmatch(cell)) for cell in cells])


def _infer_text_columns(
    rows: list[Row], column_count: int, path: Path, allows_note_column: bool
) -> tuple[int, int]:
    """For a table with no header, return the two columns that are not numbers, labels or boilerplate."""
    columns = list(zip(*(row.cells for row in rows if len(row.cells) == column_count), strict=True))
    indices = [
        index for index, column in enumerate(columns) if column_count == 2 or not _is_non_text_column(column)
    ]
    for index in indices[::-1]:
        if len(indices) <= 2:
            break
        column = columns[index]
        is_label = 2 * len(set(column)) <= len(column) or _is_mostly_true(list(map(is_language, column)))
        has_common_prefix = len(column[0]) >= 8 and len({cell[:8] for cell in column}) == 1
        is_boilerplate = index > indices[1] and has_common_prefix
        if is_label or is_boilerplate:
            indices.remove(index)
    if len(indices) != 2 and not (allows_note_column and indices == [0, 1, 2]):
        raise AmbiguousTableError(
            f"{path} has {column_count} columns, and no header that names the languages"
        )
    return indices[0], indices[1]


def _parse_column_numbers(layout: Layout, column_count: int, path: Path) -> tuple[int, int] | None:
    """Return the 0-based indices for `layout.columns` if they are 1-based numbers, or else None."""
    if not layout.columns or not all(map(str.isdecimal, layout.columns)):
        return None
    source, target = map(int, layout.columns)
    if not (1 <= source <= column_count and 1 <= target <= column_count):
        raise UserError(f"{path} has the columns 1 to {column_count}, not {source} and {target}")
    return source - 1, target - 1


def _has_language_labels(rows: list[Row], columns: Sequence[int]) -> bool:
    """Whether `columns` hold per-row language labels, which make every row look like a header."""
    wide_rows = [row.cells for row in rows[:100] if len(row.cells) > 3]
    labels = [cells[index] for cells in wide_rows for index in columns if index < len(cells)]
    return len(wide_rows) > 1 and sum(map(is_language, labels)) > 0.6 * len(labels)


def _read_rows_above_header(rows: list[Row], header_line_number: int, columns: tuple[int, int]) -> list[Pair]:
    """Return a pair or _DROPPED_PAIR for each of `rows`, which are above the header and fill `columns`.

    Text rows directly above the header are data. The header may then be data too, so it counts as dropped.
    """
    pairs: list[Pair] = []
    is_data = False
    for adjacent_line_number, (line_number, cells) in enumerate(rows, header_line_number - len(rows)):
        pair = cells[columns[0]], cells[columns[1]]
        is_data = line_number == adjacent_line_number and not any(map(_NON_TEXT_PATTERN.fullmatch, pair))
        pairs.append(pair if is_data else _DROPPED_PAIR)
    return [*pairs, _DROPPED_PAIR] if is_data else pairs


def _find_header(rows_by_dialect: dict[Dialect, list[Row]], path: Path, layout: Layout) -> TableLayout | None:
    """Return the table layout for the first row that names both columns, or None if no row does."""
    for dialect, rows in rows_by_dialect.items():
        for row_index, (line_number, cells) in enumerate(rows[:_HEADER_SEARCH_ROWS]):
            location = f"{path}, line {line_number}"
            columns = find_columns(cells, layout, location)
            if not columns or _has_language_labels(rows, columns):
                continue
            rows_above = [
                row
                for row in rows[:row_index]
                if len(row.cells) > max(columns) and all(row.cells[index] for index in columns)
            ]
            if sum(len(row.cells) == len(cells) for row in rows_above) > 1:
                raise UserError(
                    f"{location} looks like the header, but data rows precede it; put a header first"
                )
            if len(cells) > 2 and not layout.columns:
                for index in columns:
                    column = [row.cells[index] for row in rows[row_index + 1 :] if index < len(row.cells)]
                    if _is_non_text_column(cell for cell in column if cell):
                        raise AmbiguousTableError(
                            f"{location}: the column '{cells[index]}' holds no sentences"
                        )
            leading_pairs = _read_rows_above_header(rows_above, line_number, columns)
            return TableLayout(dialect, line_number, len(cells), columns, cells, leading_pairs)
    return None


def _allows_notes(sample: list[str], dialect: Dialect) -> bool:
    """Whether a glossary's extra cell is a note, and cannot be the rest of an unquoted term."""
    return dialect.separator != "comma" or not any(map(_COMMA_IN_TERM_PATTERN.match, sample))


def _has_note_column(rows: list[Row], sample: list[str], dialect: Dialect, is_glossary: bool) -> bool:
    """Whether a table with no header is source, target and an optional note, as OmegaT's glossaries are."""
    multi_cell_rows = [row.cells for row in rows if len(row.cells) > 1]
    if any(_is_non_text_column(cells[index] for cells in multi_cell_rows) for index in (0, 1)):
        return False
    two_cell_count = sum(len(cells) == 2 for cells in multi_cell_rows)
    if is_glossary:
        return two_cell_count > 0 and _allows_notes(sample, dialect)
    # In a corpus, a rare extra cell is a tab inside a sentence, and a rare missing cell is an error too.
    minority_count = min(two_cell_count, len(multi_cell_rows) - two_cell_count)
    return dialect.separator == "tab" and minority_count >= max(2, 0.1 * len(multi_cell_rows))


def _infer_table_layout(sample: list[str], path: Path, layout: Layout, is_glossary: bool) -> TableLayout:
    rows_by_dialect = parse_with_candidate_dialects(sample, path, layout.separator)
    has_column_names = layout.columns and not all(map(str.isdecimal, layout.columns))
    if (has_column_names or not layout.columns) and (table := _find_header(rows_by_dialect, path, layout)):
        return table._replace(has_notes=is_glossary and _allows_notes(sample, table.dialect))
    if layout.has_multiple_directions:
        raise MissingLanguageError(
            f"{path} has no header that names {' and '.join(layout.languages)}, so it has one direction; "
            "give that one alone"
        )
    dialect = select_dialect(rows_by_dialect, path)
    rows = rows_by_dialect[dialect]
    column_count = get_modal_column_count(rows)
    # Rows before the first one with a second cell are titles, or data with no translation.
    line_number, cells = next((row for row in rows[:_HEADER_SEARCH_ROWS] if any(row.cells[1:])), rows[0])
    has_labels = _has_language_labels(rows, [index for index, cell in enumerate(cells) if is_language(cell)])
    direction_columns = not has_labels and find_columns(cells, Layout(layout.languages), str(path))
    has_header = direction_columns or (not has_labels and looks_like_header(cells, layout))
    # A data row such as "to, zu" can look like a header, so it is counted as dropped.
    dropped_count = (
        0 if direction_columns else sum(row.line_number < line_number for row in rows) + bool(has_header)
    )
    explicit_columns = _parse_column_numbers(layout, column_count, path)
    if not explicit_columns and (has_column_names or has_header):
        raise MissingColumnsError(
            f"{path}, line {line_number}: the columns are {', '.join(cells):.200}, and not "
            f"{' and '.join(layout.columns or layout.languages)}"
        )
    has_notes = not explicit_columns and _has_note_column(rows, sample, dialect, is_glossary)
    allows_note_column = is_glossary and dialect.separator == "tab"
    columns = explicit_columns or (
        (0, 1) if has_notes else _infer_text_columns(rows, column_count, path, allows_note_column)
    )
    labels = [cell for index, cell in enumerate(cells) if _has_language_labels(rows, [index])]
    if (
        not explicit_columns
        and column_count > 3
        and len(labels) == 2
        and all(map(match_languages, layout.languages, [labels[1:], labels[:1]]))
    ):
        columns = columns[1], columns[0]  # The labels put the target language first.
    header = cells if has_header else None
    return TableLayout(
        dialect, line_number, column_count, columns, header, [_DROPPED_PAIR] * dropped_count, has_notes
    )


def _check_column_count(lines: list[str], path: Path) -> None:
    for line_number, line in enumerate(lines, 1):
        if (column_count := max(map(line.count, SEPARATORS.values())) + 1) > MAX_COLUMNS:
            raise UserError(
                f"{path}, line {line_number}: {column_count:,} columns, "
                f"more than the limit of {MAX_COLUMNS:,}; "
                "save one pair in each row, and only the columns of its languages"
            )


def _blank_comments(lines: Iterator[str]) -> Iterator[str]:
    """Replace comment lines with empty lines.

    `#` starts a comment only if some line that starts with it has one cell. Otherwise "#tag" is a term.
    """
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    separators = "\t" if any("\t" in line for line in sample) else "".join(SEPARATORS.values())
    has_comments = any(line.startswith("#") and set(line).isdisjoint(separators) for line in sample)
    comment_pattern = re.compile(f"#(?![{separators}])")  # A header's first cell may be "#".
    return (
        "" if has_comments and comment_pattern.match(line) else line
        for line in itertools.chain(sample, lines)
    )


def read_table(lines: Iterator[str], path: Path, layout: Layout, is_glossary: bool = False) -> Iterator[Pair]:
    """Yield a pair for each row except the header, titles, blank rows and a glossary's comments."""
    first_lines = list(itertools.islice(lines, _HEADER_SEARCH_ROWS))
    _check_column_count(first_lines, path)
    lines = itertools.chain(first_lines, lines)
    if is_glossary:
        lines = _blank_comments(lines)
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    if not any(map(str.strip, sample)):
        raise UserError(f"{path} is empty")
    table = _infer_table_layout(sample, path, layout, is_glossary)
    source_index, target_index = table.columns
    # With a header, a row may omit trailing unused columns. Without one, any cell could be the missing one.
    min_cell_count = max(table.columns) + 1 if table.header or table.has_notes else table.column_count
    yield from table.leading_pairs
    for line_number, cells in parse_rows(itertools.chain(sample, lines), table.dialect, path):
        if line_number < table.first_line_number or (table.header and line_number == table.first_line_number):
            continue
        has_extra_cells = not table.has_notes and any(map(str.strip, cells[table.column_count :]))
        if len(cells) < min_cell_count or has_extra_cells:
            raise UserError(
                f"{path}, line {line_number}: {len(cells)} cells where the table has {table.column_count}; "
                f"a {table.dialect.separator} is missing, or one inside a sentence is not quoted"
            )
        yield _DROPPED_PAIR if cells == table.header else (cells[source_index], cells[target_index])
