"""Reads a catalogue's items from text, JSON, JSON Lines, CSV or Parquet. The file's name says which."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from adamk.artifact.encoding import digest_of
from adamk.errors import InputError

Content = str | list[int]
_TEXT, _TOKENS, _ID = _KEYS = "text", "token_ids", "id"
_SPACE = re.compile(r"[ \t\r\n]*")
_NUMBERS = re.compile(r"[\[(]?\s*([0-9]{1,18}(?:[\s,]+[0-9]{1,18})*)[\s,]*[\])]?")
_SURROGATE = re.compile("[\ud800-\udfff]")
_EXACT_FLOATS = 2**53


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

    @cached_property
    def lines(self) -> int:
        return int(_parquet(self).metadata.num_rows) if self._is_parquet else self.data.count(b"\n") + 1

    def items(self) -> Iterator[Item]:
        """Without the empty rows. Any other row is an item or an error."""
        if not self._is_parquet:
            self._require_utf8()
        for line, row in _READERS.get(self.path.suffix.lower(), _text_rows)(self):
            try:
                if item := _item(line, row):
                    yield item
            except ValueError as error:
                raise self.error(line, f"{error} The row is {row!r:.100}.") from None

    def error(self, line: int, message: str) -> InputError:
        return InputError(f"{self.path}, {'row' if self._is_parquet else 'line'} {line}: {message}")

    def text(self, newline: str | None = None) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self.data), "utf-8-sig", newline=newline)

    @property
    def _is_parquet(self) -> bool:
        return self.path.suffix.lower() == ".parquet"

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
    return enumerate((line.removesuffix("\n") for line in file.text()), 1)


def _json_lines_rows(file: CatalogueFile) -> _Rows:
    for line, text in _text_rows(file):
        try:
            yield line, json.loads(text) if text.strip() else None
        except (ValueError, RecursionError) as error:
            raise file.error(line, f"This is not one JSON value: {getattr(error, 'msg', error)}.") from None


def _json_rows(file: CatalogueFile) -> _Rows:
    """One element at a time, which tells each one's line and never holds them all."""
    text, decode = file.text().read(), json.JSONDecoder().raw_decode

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
    header = next((line for line in file.text() if line.strip(" ,;\t\n")), "")
    delimiter = max(",;\t", key=header.count)
    # A space that starts a cell is part of its text, unless the header is typed with such spaces too.
    reader = csv.reader(file.text(""), delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
    names: Sequence[str] = ()
    line = 1
    try:
        for cells in reader:
            if names:
                if any(map(str.strip, cells[len(names) :])):
                    raise csv.Error(f"it has more cells than the header. Put text with {delimiter!r} in double quotes")
                yield line, dict(zip(names, cells, strict=False))
            elif any(map(str.strip, cells)):
                names = _columns(file, line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise file.error(line, f"This row is not valid CSV: {error}.") from None


def _parquet_rows(file: CatalogueFile) -> _Rows:
    table = _parquet(file)
    names = table.schema_arrow.names
    wanted = {own: key for own, key in zip(names, _columns(file, 1, names), strict=True) if key in _KEYS}
    rows = (row for batch in table.iter_batches(columns=list(wanted)) for row in batch.to_pylist())
    try:
        yield from enumerate(({wanted[own]: value for own, value in row.items()} for row in rows), 1)
    except (OSError, ValueError, NotImplementedError) as error:
        raise InputError(f"Cannot read {file.path} as Parquet: {error}") from None


def _parquet(file: CatalogueFile) -> Any:
    try:
        from pyarrow import BufferReader, parquet
    except ImportError:
        raise InputError(f"{file.path} needs pyarrow. Install adamk[parquet], or save the file as CSV.") from None
    try:
        return parquet.ParquetFile(BufferReader(file.data))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file.path} as Parquet: {error}") from None


_READERS: Mapping[str, Callable[[CatalogueFile], _Rows]] = {
    ".json": _json_rows,
    ".jsonl": _json_lines_rows,
    ".ndjson": _json_lines_rows,
    ".csv": _csv_rows,
    ".tsv": _csv_rows,
    ".parquet": _parquet_rows,
}


def _columns(file: CatalogueFile, line: int, header: Iterable[str]) -> list[str]:
    names = [name.strip().lower() for name in header]
    if _TEXT not in names and _TOKENS not in names:
        raise file.error(
            line,
            f"The header needs a column named {_TEXT} or {_TOKENS}, and has {', '.join(map(repr, names)):.200}. "
            "For one item a line without a header, end the file's name in .txt.",
        )
    if twice := [key for key in _KEYS if names.count(key) > 1]:
        raise file.error(line, f"The header has two columns named {twice[0]}. Rename one.")
    return [name if name and names.count(name) == 1 else f"column {at}" for at, name in enumerate(names, 1)]


def _item(line: int, row: Any) -> Item | None:
    if not isinstance(row, dict):
        return None if _is_blank(row) else Item(line, _text(row) if isinstance(row, str) else _tokens(row), None)
    text, tokens = row.get(_TEXT), row.get(_TOKENS)
    if _is_blank(text) != _is_blank(tokens):
        return Item(line, _text(text) if _is_blank(tokens) else _tokens(tokens), _id(row.get(_ID)))
    if all(map(_is_blank, row.values())):
        return None
    raise ValueError(f"An item needs either {_TEXT} or {_TOKENS}, and not both.")


def _is_blank(value: Any) -> bool:
    """pandas marks a missing value with NaN, which differs from itself."""
    return not value.strip() if isinstance(value, str) else value is None or value == [] or value != value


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
    if _is_blank(value):
        return None
    # One empty row turns a column of whole numbers into floats in pandas.
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) < _EXACT_FLOATS):
        return str(int(value))
    if isinstance(value, str):
        return _text(value)
    raise ValueError(f"Its {_ID} must be a string or a whole number.")
