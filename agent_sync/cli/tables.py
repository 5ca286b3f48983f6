"""CSV and JSON Lines, read whole and written back with more columns."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter
from dataclasses import dataclass
from itertools import repeat
from pathlib import PurePath
from typing import Any, TextIO

from agent_sync.cli.output import escaped, harmless, json_line

_MARK = "\ufeff"  # without it, Excel does not read a file as UTF-8
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


@dataclass
class Table:
    """Rows by column name. `delimiter` is None for JSON Lines."""

    columns: list[str]
    rows: list[dict[str, Any]]
    delimiter: str | None = None
    has_mark: bool = False
    sources: list[tuple[str, int]] | None = None
    """Each JSON line and its number of keys. It is written back as it came, since a float may hold fewer digits."""

    def write(self, out: TextIO, name: str = "") -> None:
        """Write it in the format that the suffix of `name` stands for, or else in the one that it came in."""
        by_suffix = {".csv": self.delimiter or ",", ".tsv": "\t"} | dict.fromkeys(_JSON_SUFFIXES)
        delimiter = by_suffix.get(PurePath(name).suffix.lower(), self.delimiter)
        if delimiter is None:
            for row, (source, count) in zip(self.rows, self.sources or repeat(("{}", 0)), strict=False):
                added = json_line(dict(list(row.items())[count:]))
                out.write(escaped(source[:-1]) + ", " * (0 < count < len(row)) + added[1:])
            return
        out.write(_MARK * self.has_mark)
        # A spreadsheet may split at other delimiters too, so every cell is quoted.
        writer = csv.writer(out, delimiter=delimiter, quoting=csv.QUOTE_ALL, lineterminator="\n")
        writer.writerow(map(_cell, self.columns))
        writer.writerows([_cell(row.get(column)) for column in self.columns] for row in self.rows)


def read_table(text: str, name: str) -> Table:
    """The table in a file's text. Anything that could put a value in the wrong row or column is a `ValueError`."""
    has_mark, text = text.startswith(_MARK), text.removeprefix(_MARK)
    suffix = PurePath(name).suffix.lower()
    if suffix in _JSON_SUFFIXES or (suffix not in (".csv", ".tsv") and text.lstrip().startswith("{")):
        return _read_json_lines(text, name)
    first_line = re.sub(r'"[^"]*"', "", text.lstrip("\r\n").partition("\n")[0])
    delimiter = "\t" if suffix == ".tsv" else max(",;\t", key=first_line.count)
    return Table(*_read_csv(text, name, delimiter), delimiter, has_mark)


def as_text(value: Any) -> str:
    """A cell of either format, as text."""
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _read_json_lines(text: str, name: str) -> Table:
    rows, sources = [], []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise ValueError(f"Line {number} of {name} is not a JSON object; JSON Lines has one on each line.")
            rows.append(row)
            sources.append((line.strip(), len(row)))
    return Table(list(dict.fromkeys(key for row in rows for key in row)), rows, sources=sources)


def _read_csv(text: str, name: str, delimiter: str) -> tuple[list[str], list[dict[str, Any]]]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    rows: list[dict[str, Any]] = []
    try:
        columns = [column.strip() or f"column_{n}" for n, column in enumerate(next(filter(None, reader), []), 1)]
        if repeated := [column for column, count in Counter(columns).items() if count > 1]:
            raise ValueError(f"{name} has two columns named {repeated[0]!r}; rename one.")
        for cells in filter(None, reader):
            if len(columns) == 1:  # it shows no delimiter, and a spreadsheet that uses semicolons leaves commas bare
                cells = [delimiter.join(cells)]
            if any(cells[len(columns) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the first line names {len(columns)}")
            rows.append(dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False)))
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num} of {name} cannot be read: {error}.") from None
    return columns, rows


def _cell(value: Any) -> str:
    """A leading apostrophe makes a spreadsheet show as text what it would otherwise run as a formula."""
    text = harmless(re.sub(r"\r\n?", "\n", as_text(value)))
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text.strip())
    return f"'{text}" if is_formula else text
