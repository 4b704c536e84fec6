"""Reads a CSV table of points or rows. What is ambiguous is an error, never a guess."""

import csv
import io
import json
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ortkv._errors import Error, listing, suggestion
from ortkv._jobs.files import numbers

SUFFIXES = (".csv", ".tsv", ".txt", ".xyz", ".dat")

_DELIMITERS = "\t;|, "
_LOOKED_AT = 200
_PARAVIEW_AXES = {f"points{mark}{i}": axis for i, axis in enumerate("xyz") for mark in ":_"}
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
_CELL_ERROR = re.compile(r"#[A-Z/0-9]+[!?]?")
_UNIT = re.compile(r"\s*[(\[].*[)\]]$")


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]


@dataclass(frozen=True)
class _Table:
    path: Path
    delimiter: str
    header: list[str] | None
    rows: list[_Row]
    width: int

    def label(self, column: int) -> str:
        return repr(self.header[column]) if self.header else str(column + 1)

    def place(self, row: _Row, column: int) -> str:
        return f"{self.path}, line {row.line}, column {self.label(column)}"


def read_table(
    path: Path, columns: Sequence[str] = (), *, width: int | None = None, decimal: str | None = None
) -> np.ndarray:
    """The chosen `columns` as float64 `[rows, columns]`.

    With none chosen, those that make up `width`: x, y and z if the header has them, or else all.
    """
    return read_named(path, columns, width, decimal)[0]


def read_named(
    path: Path, columns: Sequence[str], width: int | None, decimal: str | None
) -> tuple[np.ndarray, list[str] | None]:
    """The same, and the `plain` names of those columns if they have any."""
    text = _decode(path)
    delimiter = _choose_delimiter(text, width, decimal)
    table = _find_table(path, delimiter, _split(path, text, delimiter), columns or "xyz")
    chosen = [_find_column(table, name) for name in columns] or _default_columns(table, width)
    names = table.header and [plain(table.header[column]) for column in chosen]
    values = _parse(table, chosen, decimal or _decimal_mark(table, chosen))
    return values, None if not names or all(map(str.isdecimal, names)) else names


def _decode(path: Path) -> str:
    """UTF-8, 16 or 32. A legacy code page loses only its accents, and numbers have none."""
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")
    return re.sub(r"\r\n?", "\n", text).strip("\ufeff\x1a")


def _choose_delimiter(text: str, width: int | None, decimal: str | None) -> str:
    """The first delimiter that divides most lines into cells, some of them numbers."""
    lines = [line for line in text[:1_000_000].split("\n")[:_LOOKED_AT] if re.search(r"\d", line)]
    lines = [line for line in lines if not line.startswith("#")]
    for delimiter in _DELIMITERS:
        rows = [_cells(line, delimiter) for line in lines]
        divided = [row for row in rows if len(row) > 1 and any(map(numbers.is_number, row))]
        if 2 * len(divided) < max(len(rows), 1):
            continue
        spaced = [_cells(line, " ") for line in lines[-2:]]
        if delimiter == "," and all(all(map(numbers.is_number, row)) for row in spaced):
            # "1,5 2,5" has decimal commas. So has "1,5", if the rest of the file says so.
            titled = not re.search(r"[,\d]", text.lstrip().partition("\n")[0])
            if min(map(len, spaced)) > 1 or decimal == "," or (titled and width == 1):
                continue
        return delimiter
    return ";"


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _split(path: Path, text: str, delimiter: str) -> list[_Row]:
    lines = (line.strip(" \n") + "\n" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=False)
    try:
        rows = [_Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise Error(f"{path}, line {reader.line_num}, is not CSV: {error}.") from error
    return [row for row in rows if any(row.cells)]


def _filled(cells: list[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _find_table(path: Path, delimiter: str, rows: list[_Row], wanted: Sequence[str]) -> _Table:
    """Skip titles, notes and comments, and tell the header from the rows."""
    counted = [row for row in rows[:_LOOKED_AT] if _is_data(row)]
    if not counted:
        raise Error(f"{path} holds no rows of numbers. Save one row for each point.")
    lengths = Counter(_filled(row.cells) for row in counted)
    width = max(lengths, key=lambda length: (lengths[length], length))
    heads = [i for i, row in enumerate(rows[:_LOOKED_AT]) if _is_header(row, width)]
    first = next(i for i, r in enumerate(rows) if _is_data(r) and _filled(r.cells) == width)
    heads = [index for index in heads if index < first]
    header = None
    if heads:
        # Beside the names there may be a title or a line of units.
        names = max((rows[i].cells for i in heads[::-1]), key=lambda cells: _merit(cells, wanted))
        header = [_without_comment(cell) for cell in names]
        if delimiter == " " and not header[0]:
            header = header[1:]
        width = max(width, _filled(header))
        header = (header + [""] * width)[:width]
        first = heads[-1] + 1
        if len(rows[first].cells) >= width and _is_text(rows[first]):  # Units, not for all columns.
            first += 1
    else:
        first = next(index for index, row in enumerate(rows) if _is_data(row))
    body = [row for row in rows[first:] if not _is_comment(row)]
    if heads:
        body = [row for row in body if all(row.cells != rows[i].cells for i in heads)]
    elif len(body) > 1 and _is_numbering(body[0].cells[:width], body[1:], path):
        header, body = body[0].cells[:width], body[1:]
    for row in body:
        if not width <= len(row.cells) or _filled(row.cells) > width:
            raise Error(
                f"{path}, line {row.line}, has {_filled(row.cells)} cells where the table has "
                f"{width}. Correct or delete that line."
            )
    if not body:
        raise Error(f"{path} holds no rows of numbers. Save one row for each point.")
    if _SUMMARIES & {cell.casefold().rstrip(":") for cell in body[-1].cells}:
        raise Error(f"{path}, line {body[-1].line}, looks like a total and not a row. Delete it.")
    return _Table(path, delimiter, header, body, width)


def _merit(cells: list[str], wanted: Sequence[str]) -> tuple[int, int]:
    names = {plain(_without_comment(cell)) for cell in cells} - {""}
    return len(names & set(map(plain, wanted))), len(names)


def _without_comment(cell: str) -> str:
    return cell.lstrip("#%/ ")


def _is_comment(row: _Row) -> bool:
    return row.cells[0].startswith("#") and not _CELL_ERROR.fullmatch(row.cells[0])


def _is_data(row: _Row) -> bool:
    cells = [cell for cell in row.cells if cell]
    return not _is_comment(row) and 2 * sum(map(numbers.is_number, cells)) >= len(cells)


def _is_header(row: _Row, width: int) -> bool:
    return _filled(row.cells) >= width and _is_text(row)


def _is_text(row: _Row) -> bool:
    """A row of `#DIV/0!` is a row of failed numbers, and must not be skipped as a heading."""
    failed = all(_CELL_ERROR.fullmatch(cell) for cell in row.cells if cell)
    return not failed and not any(map(numbers.is_number, row.cells))


def _is_numbering(cells: list[str], others: list[_Row], path: Path) -> bool:
    """pandas names unnamed columns 0, 1, 2, which looks like a row."""
    names = cells[1:] if cells[0] == "" else cells
    if names != [str(index) for index in range(len(names))]:
        return False
    if cells[0] == "":
        return True
    if all(re.search(r"\d[.,]\d", cell) for cell in others[0].cells[: len(names)]):
        raise Error(
            f"{path} starts with {','.join(cells)}, which could be a header or a row. Delete the "
            "line or name the columns if it is a header; write 0.0 for 0 if it is a row."
        )
    return False


def plain(name: str) -> str:
    """In lower case and without its unit. Any usual name of a coordinate is x, y or z."""
    name = _UNIT.sub("", " ".join(name.casefold().split()))
    return _PARAVIEW_AXES.get(name, re.sub(r"[-_ ]?coordinate[-_ ]?", "", name))


def _find_column(table: _Table, name: str) -> int:
    header = table.header or []
    matches = [i for i, other in enumerate(header) if other == name]
    matches = matches or [i for i, other in enumerate(header) if plain(other) == plain(name)]
    if len(matches) > 1:
        raise Error(f"{table.path} has {len(matches)} columns named {name!r}. Rename the others.")
    if matches:
        return matches[0]
    if name.isdecimal() and 1 <= int(name) <= table.width:
        return int(name) - 1
    raise Error(
        f"{table.path} has no column {name!r}.{suggestion(name, header)} Name one of "
        f"{listing(header) if header else 'its columns'}, by number from 1 to {table.width}."
    )


def _default_columns(table: _Table, width: int | None) -> list[int]:
    names = [plain(name) for name in table.header or ()]
    axes = [axis for axis in "xyz" if axis in names]
    if len(axes) == width and width > 1:
        return [_find_column(table, axis) for axis in axes]
    has_index = bool(names) and names[0] in ("", "unnamed: 0") and table.width != width
    columns = list(range(has_index, table.width))
    if width in (None, len(columns)):
        return columns
    found = f" ({listing(table.header)})" if table.header else ""
    advice = f"Choose them as NAME={table.path.name}:FIRST,SECOND, by name or by number."
    if len(columns) < width:
        advice = "Check that this is the input's file."
    elif table.delimiter == ",":
        advice += " If the commas are decimal marks, pass --decimal comma."
    raise Error(f"{table.path} has {len(columns)} columns{found}; expected {width}. {advice}")


def _decimal_mark(table: _Table, columns: list[int]) -> str:
    if mark := numbers.evident_mark(row.cells[i] for row in table.rows for i in columns):
        return mark
    doubtful = ".," if table.delimiter == ";" and table.width > 1 else ","
    for row in table.rows:
        for column in columns:
            cell = row.cells[column]
            if numbers.is_number(cell) and any(mark in cell for mark in doubtful):
                raise Error(
                    f"{table.place(row, column)}: {cell!r} could have a decimal mark or a "
                    "thousands separator. Pass --decimal point or --decimal comma."
                )
    return "."


def _parse(table: _Table, columns: list[int], mark: str) -> np.ndarray:
    values = np.empty((len(table.rows), len(columns)))
    gaps = []
    for index, column in enumerate(columns):
        cells = [row.cells[column] for row in table.rows]
        if mark == "." and not any("_" in cell for cell in cells):
            with suppress(ValueError):
                values[:, index] = np.array(cells, dtype=np.float64)
                continue
        for position, (row, cell) in enumerate(zip(table.rows, cells, strict=True)):
            value = numbers.parse(cell or "nan", mark)
            if value is None:
                raise Error(
                    f"{table.place(row, column)}: {cell!r} is not a number with the decimal mark "
                    f"{mark!r}. Correct it, or choose columns as NAME={table.path.name}:A,B."
                )
            if not cell:
                gaps.append(table.place(row, column))
            values[position, index] = value
    if gaps:
        warnings.warn(f"Empty cells read as NaN: {len(gaps)}, first at {gaps[0]}.", stacklevel=1)
    return values
