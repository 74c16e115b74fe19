"""Reads the cases of a dataset and the variants of a fuzz, from files as people and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tine.errors import InputError
from tine.interop.tables import cell_text
from tine.runtime.case import column_name
from tine.store.text_files import read_text

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 20
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_BETWEEN_VALUES = re.compile(r"[\s\ufeff]*")


class Row(NamedTuple):
    """A JSON value, a line of text, or a table's cells by their column."""

    line: int
    value: Any
    is_of_table: bool = False


def read_rows(path: Path, columns: Collection[str], *, needs_header: bool) -> list[Row]:
    """Read a table, JSON or JSON Lines. A table's header is the row that names one of `columns`, or else the first.

    Without `needs_header`, a table of one unnamed column and any other file give their texts.
    """
    text, suffixes = read_text(path), {suffix.lower() for suffix in path.suffixes[-2:]}
    is_table = bool(suffixes & {".csv", ".tsv"})
    if suffixes & {".jsonl", ".ndjson", ".json"} or (needs_header and not is_table and text.lstrip()[:1] in "{["):
        found = [*_json_values(path, text)]
        is_array = len(found) == 1 and isinstance(found[0].value, list) and (needs_header or ".json" in suffixes)
        return [Row(n, value) for n, value in enumerate(found[0].value, 1)] if is_array else found
    if is_table or needs_header:
        return _table(path, text, columns, "\t" if ".tsv" in suffixes else ",", needs_header=needs_header)
    return [Row(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]


def _json_values(path: Path, text: str) -> Iterator[Row]:
    """A value may take several lines, as it does once it has been through a formatter."""
    decoder, at, line, counted = json.JSONDecoder(), 0, 1, 0
    while (gap := _BETWEEN_VALUES.match(text, at)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            line = getattr(error, "lineno", line) if text[counted] == "[" else line
            raise InputError(f"{path}, line {line}, is not JSON: {getattr(error, 'msg', error)}", "mend it") from None
        yield Row(line, value)


def _table(path: Path, text: str, columns: Collection[str], usual: str, *, needs_header: bool) -> list[Row]:
    text = re.sub(r'\A(\s*)"?sep=.*', r"\1", text)  # Excel may write such a first line.
    delimiters = dict.fromkeys(usual + _DELIMITERS)
    headers = [(*place, each) for each in delimiters if (place := _header(text, each, columns))]
    if headers:
        start, _, delimiter = min(headers, key=lambda found: (found[0], -found[1]))
    else:
        start, first = 0, text.lstrip().partition("\n")[0]
        delimiter = max(delimiters, key=first.count) if needs_header else usual
    rows = [(line, cells) for line, cells in _cells(path, text, delimiter, start) if any(map(str.strip, cells))]
    if not rows:
        return []
    header = [cell.strip() for cell in rows[0][1]]
    has_header = bool(headers) or needs_header
    if not has_header and any(header[1:]):
        raise InputError(f"{path} has several columns, and none named {', '.join(columns)}", "name the one to use")
    if line := next((line for line, cells in rows if any(map(str.strip, cells[len(header) :]))), None):
        hint = f"put text that holds {delimiter!r} in quotes"
        raise InputError(f"{path}, line {line}, has more cells than line {rows[0][0]}", hint)
    if not has_header:
        return [Row(line, cell_text(cells[0])) for line, cells in rows]
    names = [column_name(name) for name in header if name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(f"{path} has two columns named {twice}", "rename one")
    last = rows[-1][1]
    if len(rows) > 2 and _TOTAL.fullmatch(last[0].strip()) and not all(map(str.strip, last)):
        rows.pop()  # A spreadsheet's row of sums is no case.
    found = []
    for line, cells in rows:
        if [cell.strip("\ufeff ") for cell in cells] != header:  # Files that were joined repeat it.
            padded = [*cells, *[""] * len(header)]
            found.append(
                Row(line, {name: cell_text(cell) for name, cell in zip(header, padded, strict=False) if name}, True)
            )
    return found


def _header(text: str, delimiter: str, columns: Collection[str]) -> tuple[int, int] | None:
    """Return how many lines come before the row that names a column, and how many cells that has."""
    lines = text.split("\n", _MAX_TITLE_ROWS)[:_MAX_TITLE_ROWS]
    for n, line in enumerate(lines):
        cells = [column_name(cell.strip().strip('"')) for cell in line.split(delimiter) if cell.strip(' "')]
        # A lone word further down is a header only if something sets it off from what is above.
        is_set_off = n == 0 or not lines[n - 1].strip(delimiter + " ") or lines[n - 1].startswith("#")
        if not set(cells).isdisjoint(columns) and (len(cells) > 1 or is_set_off):
            return n, len(cells)
    return None


def _cells(path: Path, text: str, delimiter: str, start: int) -> Iterator[tuple[int, list[str]]]:
    rest = io.StringIO(text.split("\n", start)[-1])
    reader, line = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True), start + 1
    try:
        for cells in reader:
            yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}, is not CSV: {error}", "mend that line") from None
