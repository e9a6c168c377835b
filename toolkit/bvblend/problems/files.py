"""Rows from one file: JSON Lines, JSON, Parquet, CSV or TSV, compressed or not.

Text formats are parsed without inferring a type for each column, which would turn `025` into 25 and `1.50` into 1.5,
and would fail on a column that mixes numbers and text.
"""

import csv
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.utils import infer_compression

from bvblend.errors import UserError, brief

MAX_ROW_CHARACTERS = 2**24
_SEPARATORS = ",;\t|"
_HEADER_SEARCH_LINES = 50

Row = dict[str, Any]
Rows = Iterator[tuple[int, Row]]  # each with its number


class WrittenNumber(float):
    """A JSON number that prints as it was written."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


class MaybeDecimal(str):
    """A cell such as `1,250` in a file whose separator is not the comma: a decimal, thousands, or a list."""


_parse_json = json.JSONDecoder(parse_float=WrittenNumber, strict=False).raw_decode


def column_key(name: str) -> str:
    """A column's name, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def file_format(path: Path) -> str | None:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if infer_compression(str(name)) else name.suffix
    return suffix if suffix in _READERS else None


def read_file(path: Path, known_columns: Collection[str]) -> Rows:
    """`known_columns`, as `column_key` gives them, help to find a CSV file's header."""
    suffix = file_format(path)
    if suffix is None:
        raise UserError(f"{path} is of no kind that bvblend reads. Save it as {', '.join(_READERS)}.")
    mode = {"mode": "rb"} if suffix == ".parquet" else {"mode": "rt", "encoding": "utf-8-sig", "newline": ""}
    try:
        with fsspec.filesystem("file").open(
            str(path), compression=infer_compression(path.name.lower()), **mode
        ) as file:
            yield from _READERS[suffix](file, path, known_columns)
    except UserError:
        raise
    except UnicodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise UserError(f"{path} nests lists or objects too deeply.") from error
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read {path}: {brief(error)}.") from error


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, row {number} has more than {MAX_ROW_CHARACTERS:,} characters.")
        yield line


def _json_lines(file: IO[str], path: Path, _: Collection[str]) -> Rows:
    for number, line in enumerate(_lines(file, path), 1):
        if line := line.strip():
            try:
                row, end = _parse_json(line)
                if end < len(line):
                    raise json.JSONDecodeError("Extra data", line, end)
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{path}, row {number}, column {error.colno} is not JSON ({error.msg}). "
                    "A .jsonl file holds one whole object on each line."
                ) from error
            yield number, _checked(row, path, number)


def _json(file: IO[str], path: Path, _: Collection[str]) -> Rows:
    """An array, an object that holds one, or objects one after another, as `Dataset.to_json` writes them."""
    text, values, position = file.read(), [], 0
    while start := re.compile(r"\S").search(text, position):
        try:
            value, position = _parse_json(text, start.start())
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, line {error.lineno}, column {error.colno} is not JSON ({error.msg}).") from error
        values.append(value)
    if len(values) == 1 and isinstance(values[0], dict):
        lists = [key for key, x in values[0].items() if isinstance(x, list) and x and isinstance(x[0], dict)]
        lists = [key for key in lists if "role" not in values[0][key][0]]
        if len(lists) > 1:
            raise UserError(f"{path} holds several lists of rows ({', '.join(lists)}). Save each as its own file.")
        values = [values[0][lists[0]]] if lists else values
    for number, row in enumerate(values[0] if len(values) == 1 and isinstance(values[0], list) else values, 1):
        yield number, _checked(row, path, number)


def _checked(row: Any, path: Path, number: int) -> Row:
    if not isinstance(row, dict):
        raise UserError(f'{path}, row {number} is not an object such as {{"question": ..., "answer": ...}}.')
    return row


def _parquet(file: IO[bytes], path: Path, _: Collection[str]) -> Rows:
    from pyarrow.parquet import ParquetFile

    batches = ParquetFile(file).iter_batches(batch_size=1024)
    yield from enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1)


def _separated(file: IO[str], path: Path, known_columns: Collection[str]) -> Rows:
    lines = _lines(file, path)
    opening = list(islice(lines, _HEADER_SEARCH_LINES))
    if not opening:
        return
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    above, separator = _find_header(opening, known_columns)
    reader = csv.reader(chain(opening[above:], lines), delimiter=separator, strict=True)
    number = above + 1
    try:
        header = [name.strip() for name in next(reader)]
        keys = [column_key(name) for name in header]
        if twice := [
            name for name, key in zip(header, keys, strict=True) if key in known_columns and keys.count(key) > 1
        ]:
            raise UserError(f"{path} has more than one column {twice[0]!r}. Rename one.")
        number = above + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{path}, row {number} has {len(cells)} cells under a header of {len(header)}. "
                    f"Put quotes around text that holds {separator!r}."
                )
            if [cell.strip() for cell in cells] != header:  # files that were joined repeat it
                if separator == ";":
                    cells = [MaybeDecimal(x) if re.fullmatch(r"\s*-?[\d.]+,\d+\s*", x) else x for x in cells]
                yield number, {name: cell for name, cell in zip(header, cells, strict=False) if name}
            number = above + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, row {number} has a quote that is not closed or not doubled ({error}).") from error


def _find_header(lines: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """The line and separator that give the most known names; failing that, the first line of several cells."""

    def fit(candidate: tuple[int, str]) -> tuple[int, bool, int, int]:
        cells = [column_key(cell) for cell in next(csv.reader([lines[candidate[0]]], delimiter=candidate[1]), [])]
        known = len({cell for cell in cells if cell in known_columns})
        filled = sum(map(bool, cells))
        return known, filled > 1, -candidate[0], filled

    return max(((index, separator) for index in range(len(lines)) for separator in _SEPARATORS), key=fit)


_READERS: dict[str, Callable[[Any, Path, Collection[str]], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".parquet": _parquet,
    ".csv": _separated,
    ".tsv": _separated,
}
