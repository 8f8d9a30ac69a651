"""Reads a catalogue's items from text, JSON, JSON Lines, CSV or Parquet. The file's name says which."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from adamk.artifact.encoding import digest_of
from adamk.errors import InputError

Content = str | list[int]
_TEXT, _TOKENS, _ID = _KEYS = "text", "token_ids", "id"
_SPACE = re.compile(r"[ \t\r\n]*")
_NUMBERS = re.compile(r"[\[(]?\s*([0-9]{1,18}(?:[\s,]+[0-9]{1,18})*)[\s,]*[\])]?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SEPARATOR = re.compile(r"sep=[,;\t]\n?")
"""A first line for Excel. The header tells the same."""
_EXACT_FLOATS = 2**53
_ROW_NUMBERS = ("", "__index_level_0__")
"""The column in which pandas numbers even its empty rows: in CSV, and in Parquet."""
_PARQUET_ROWS = 8192
_JSON = json.JSONDecoder(object_pairs_hook=lambda pairs: {_key(key): value for key, value in pairs})


class Item(NamedTuple):
    line: int
    """Where it starts, from 1. In Parquet, its row."""
    content: Content
    id: str | None


@dataclass(frozen=True)
class CatalogueFile:
    """It is read once, so the digest is that of the items even if the file is being replaced."""

    path: Path
    data: bytes

    @classmethod
    def read(cls, path: Path) -> "CatalogueFile":
        try:
            return cls(path, path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read the choices in {path}: {error.strerror}.") from None

    @cached_property
    def digest(self) -> str:
        return digest_of(self.data)

    @property
    def format(self) -> str:
        suffix = self.path.suffix.lower().removeprefix(".").replace("ndjson", "jsonl")
        return suffix if suffix in _READERS else "txt"

    @cached_property
    def lines(self) -> int:
        if self.format != "parquet":
            return self.data.count(b"\n") + 1
        with _parquet(self) as table:
            return int(table.metadata.num_rows)

    def items(self) -> Iterator[Item]:
        """Without the empty rows. Any other row is an item or an error."""
        if self.format != "parquet":
            self._require_utf8()
        for line, row in _READERS[self.format](self):
            try:
                if item := _item(line, row):
                    yield item
            except ValueError as error:
                raise self.error(line, f"{error} The row is {row!r:.100}.") from None

    def error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}, {'row' if self.format == 'parquet' else 'line'} {line}: {message}")

    def text(self, newline: str | None = None) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self.data), "utf-8-sig", newline=newline)

    def _require_utf8(self) -> None:
        try:
            self.data.decode()
            fault = self.data.find(b"\0")
        except UnicodeDecodeError as error:
            fault = error.start
        if fault >= 0:
            remedy = "Save it as UTF-8, or as Parquet with a name that ends in .parquet."
            raise self.error(self.data.count(b"\n", 0, fault) + 1, f"This is not UTF-8, or holds a NUL. {remedy}")


_Rows = Iterator[tuple[int, Any]]


def _text_rows(file: CatalogueFile) -> _Rows:
    return enumerate((line.removesuffix("\n") if line.strip() else "" for line in file.text()), 1)


def _json_lines_rows(file: CatalogueFile) -> _Rows:
    for line, text in _text_rows(file):
        try:
            yield line, _JSON.decode(text) if text else None
        except (ValueError, RecursionError) as error:
            raise file.error(line, f"This is not one JSON value: {getattr(error, 'msg', error)}.") from None


def _json_rows(file: CatalogueFile) -> _Rows:
    """One element at a time, which tells each one's line and never holds them all."""
    text, decode = file.text().read(), _JSON.raw_decode

    def after_space(place: int) -> int:
        return space.end() if (space := _SPACE.match(text, place)) else place

    place, counted, line = after_space(0), 0, 1
    if not text.startswith("[", place):
        raise file.error(1, "The file must be a JSON list. For one item a line, end its name in .jsonl.")
    try:
        while not text.startswith("]", place := after_space(place + 1)):
            line, counted = line + text.count("\n", counted, place), place
            row, place = decode(text, place)
            yield line, row
            if not text.startswith(",", place := after_space(place)):
                break
        if text[place:].rstrip() != "]":
            raise json.JSONDecodeError("Expecting a comma, or the end of the list and the file", text, place)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise file.error(getattr(error, "lineno", line), f"This is not valid JSON: {reason}.") from None


def _csv_rows(file: CatalogueFile) -> _Rows:
    csv.field_size_limit(max(len(file.data), csv.field_size_limit()))
    first = next((line for line in file.text() if line.strip(" ,;\t\n") and not _SEPARATOR.fullmatch(line)), "")
    delimiters = "\t" if file.format == "tsv" else ",;\t"
    fitting = (it for it in delimiters if _names_content(next(csv.reader([first], delimiter=it), [])))
    delimiter = next(fitting, delimiters[0])
    has_text = _TEXT in map(_key, next(csv.reader([first], delimiter=delimiter), []))
    reader = csv.reader(file.text(""), delimiter=delimiter, strict=True, skipinitialspace=not has_text)
    header: list[str] = []
    names: list[str] = []
    line = 1
    try:
        for cells in reader:
            # A file that was joined from several repeats its header.
            repeated = cells == header and len(names) > 1
            if (
                repeated
                or not any(map(str.strip, cells))
                or (line == 1 and _SEPARATOR.fullmatch(delimiter.join(cells)))
            ):
                pass
            elif not header:
                header, names = cells, _columns(file, line, cells)
                if len(names) > 1 and all(name.startswith(" ") for name in cells[1 : len(names)]):
                    raise csv.Error(f"a space is part of a cell's text. Remove those after {delimiter!r} in all rows")
            elif len(cells) > len(names) and any(map(str.strip, cells[len(names) :])):
                raise csv.Error(f"it has more cells than the header. Put text with {delimiter!r} in double quotes")
            elif delimiter == "\t" and reader.line_num > line:
                raise csv.Error('a double quote takes in the next lines. Quote that cell, and double each " in it')
            else:
                row = dict(zip(names, cells, strict=False))
                row.pop(_ROW_NUMBERS[0], None)
                yield line, row if row.get(_TOKENS, "0").strip("[] ") else row | {_TOKENS: None}
            line = reader.line_num + 1
    except csv.Error as error:
        raise file.error(line, f"This row is not valid CSV: {error}.") from None


def _parquet_rows(file: CatalogueFile) -> _Rows:
    with _parquet(file) as table:
        names, count = _columns(file, 1, table.schema_arrow.names), 0
        for batch in table.iter_batches(_PARQUET_ROWS):
            columns = {name: batch.column(at) for at, name in enumerate(names) if name not in _ROW_NUMBERS}
            known = {name: column.to_pylist() for name, column in columns.items() if name in _KEYS}
            for at, values in enumerate(zip(*known.values(), strict=True)):
                row = dict(zip(known, values, strict=True))
                if all(map(_is_blank, values)):  # Only now do the other columns matter, and they may be wide.
                    row = {name: column[at].as_py() for name, column in columns.items()}
                yield count + at + 1, row
            count += len(batch)


@contextmanager
def _parquet(file: CatalogueFile) -> Iterator[Any]:
    try:
        from pyarrow import ArrowException, BufferReader, parquet
    except ImportError:
        raise InputError(f"{file.path} needs pyarrow. Install adamk[parquet], or save the file as CSV.") from None
    try:
        yield parquet.ParquetFile(BufferReader(file.data))
    except (ArrowException, OSError, OverflowError, ValueError) as error:
        raise InputError(f"Cannot read {file.path} as Parquet: {error}") from None


_READERS: Mapping[str, Callable[[CatalogueFile], _Rows]] = {
    "txt": _text_rows,
    "json": _json_rows,
    "jsonl": _json_lines_rows,
    "csv": _csv_rows,
    "tsv": _csv_rows,
    "parquet": _parquet_rows,
}


def _key(name: str) -> str:
    return name.strip().lower().replace("token ids", _TOKENS)


def _names_content(header: Iterable[str]) -> bool:
    return any(_key(name) in (_TEXT, _TOKENS) for name in header)


def _columns(file: CatalogueFile, line: int, header: Sequence[str]) -> list[str]:
    """Without the nameless ones at the end."""
    names = list(map(_key, header))
    if not _names_content(names):
        raise file.error(
            line,
            f"The header needs a column named {_TEXT} or {_TOKENS}, and has {', '.join(map(repr, names)):.200}. "
            "For one item a line without a header, end the file's name in .txt.",
        )
    if twice := [key for key in _KEYS if names.count(key) > 1]:
        raise file.error(line, f"The header has two columns named {twice[0]}. Rename one.")
    while not names[-1]:
        names.pop()
    return [f"column {at + 1}" if name in names[:at] or (at and not name) else name for at, name in enumerate(names)]


def _item(line: int, row: Any) -> Item | None:
    if not isinstance(row, dict):
        return None if _is_blank(row) else Item(line, _text(row) if isinstance(row, str) else _tokens(row), None)
    has_text, has_tokens = not _is_blank(row.get(_TEXT)), not _is_blank(row.get(_TOKENS))
    if has_text != has_tokens:
        return Item(line, _text(row[_TEXT]) if has_text else _tokens(row[_TOKENS]), _id(row.get(_ID)))
    if all(map(_is_blank, row.values())):
        return None
    raise ValueError(f"An item needs either {_TEXT} or {_TOKENS}, and this has {'both' if has_text else 'neither'}.")


def _is_blank(value: Any) -> bool:
    """pandas marks a missing value with NaN, which differs from itself."""
    return value in (None, "", []) or value != value


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"Its {_TEXT} must be a string.")
    if not value.isascii() and _SURROGATE.search(value):
        raise ValueError("It holds half of a UTF-16 pair, which is no character.")
    return value


def _tokens(value: Any) -> list[int]:
    if isinstance(value, str) and (numbers := _NUMBERS.fullmatch(value.strip())):
        return list(map(int, numbers[1].replace(",", " ").split()))
    if isinstance(value, list) and set(map(type, value)) == {int}:
        return value
    raise ValueError(f"An item is a string, a list of whole numbers, or an object with {_TEXT} or {_TOKENS}.")


def _id(value: Any) -> str | None:
    if isinstance(value, str):
        return _text(value) or None
    if _is_blank(value):
        return None
    # One empty row turns a column of whole numbers into floats in pandas.
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) < _EXACT_FLOATS):
        return str(int(value))
    if isinstance(value, Decimal | UUID):
        return str(value)
    raise ValueError(f"Its {_ID} must be a string or a whole number.")
