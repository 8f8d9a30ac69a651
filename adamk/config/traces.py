"""Reads a trace of requests from CSV or JSON Lines: when each came, and its tokens in and out."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import groupby, pairwise
from math import isfinite
from pathlib import Path
from random import Random
from typing import Any

from adamk.errors import InputError
from adamk.spec import Arrival, RecordedTraffic

MOST_REQUESTS = 1000
"""A longer trace is sampled, as a load balancer that picks replicas at random would do."""
_COLUMNS = {
    "time": ("time", "timestamp", "arrival_time"),
    "prompt_tokens": ("prompt_tokens", "input_tokens", "input_length", "context_tokens", "request_tokens"),
    "output_tokens": ("output_tokens", "completion_tokens", "output_length", "generated_tokens", "response_tokens"),
}
_DELIMITERS = ",;\t"


def read_traffic(path: Path) -> RecordedTraffic:
    """Only the pattern of the times counts, since they are scaled to a rate. So they may be in any unit."""
    requests = []
    for line, row in _rows(path):
        try:
            requests.append(_request(row))
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
    # A request that failed is logged with no tokens.
    requests = sorted(request for request in requests if request.prompt_tokens and request.output_tokens)
    if not requests or requests[0].time == requests[-1].time:
        raise InputError(f"{path} needs requests with tokens in and out, at two different times at least.")
    requests = _spread(requests)
    sample = sorted(Random(0).sample(requests, min(len(requests), MOST_REQUESTS)))
    start, gap = sample[0].time, (sample[-1].time - sample[0].time) / (len(sample) - 1)
    return RecordedTraffic(tuple(it._replace(time=round((it.time - start) / gap, 6)) for it in sample), str(path))


def _spread(requests: list[Arrival]) -> list[Arrival]:
    """Requests with the same time came within one tick of the log's clock, in an order that is not known."""
    ticks = [(time, list(own)) for time, own in groupby(requests, key=lambda request: request.time)]
    tick, random = min(later - time for (time, _), (later, _) in pairwise(ticks)), Random(0)
    return [
        request._replace(time=time - ticks[0][0] + tick * index / len(own))
        for time, own in ticks
        for index, request in enumerate(random.sample(own, len(own)))
    ]


def _rows(path: Path) -> Iterator[tuple[int, Any]]:
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InputError(f"slo.trace: cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"slo.trace: {path} is not UTF-8 text. Save it as CSV or JSON Lines, in UTF-8.") from None
    if text.lstrip().startswith(("{", "[")):
        for line, row in enumerate(io.StringIO(text), 1):
            try:
                yield from [(line, json.loads(row))] if row.strip() else []
            except (ValueError, RecursionError):
                raise InputError(f"{path}, line {line}: expected one JSON object a line.") from None
        return
    delimiter = max(_DELIMITERS, key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        rows = (cells for cells in reader if "".join(cells).strip())
        if header := next(rows, []):
            _columns(header)  # A title above the header is named here, and not at the first row.
        for cells in rows:
            if "".join(cells[len(header) :]).strip():
                raise csv.Error(f"the row has {len(cells)} values, and the header {len(header)}.")
            if delimiter == ";":  # As spreadsheets save it where a comma is the decimal mark.
                cells = [re.sub(r"^(\s*\d+),(\d+\s*)$", r"\1.\2", cell) for cell in cells]
            yield reader.line_num, dict(zip(header, cells + [""] * len(header), strict=False))
    except (csv.Error, ValueError) as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None


def _request(row: Any) -> Arrival:
    if not isinstance(row, Mapping):
        raise ValueError("expected one JSON object a line.")
    time, prompt, output = (str(row[name]).strip() for name in _columns(row))
    return Arrival(_time(time), _tokens("prompt_tokens", prompt), _tokens("output_tokens", output))


def _columns(given: Collection[str]) -> list[str]:
    """What the file calls each of `_COLUMNS`."""
    spelled, found = {_folded(name): name for name in given}, []
    for column, names in _COLUMNS.items():
        if (name := next((name for name in map(_folded, names) if name in spelled), None)) is None:
            raise ValueError(f"there is no {column}, only {', '.join(given):.200}. Call it {' or '.join(names)}.")
        found.append(spelled[name])
    return found


def _folded(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def _time(text: str) -> float:
    with suppress(ValueError):
        if isfinite(number := float(text)):
            return number
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise ValueError(f"the time is {text!r:.60}: expected a number, or a date such as 2026-03-01T09:30:00.25.")


def _tokens(column: str, text: str) -> int:
    if not (whole := re.fullmatch(r"([0-9]{1,9})(\.0)?", text)):
        raise ValueError(f"{column} is {text!r:.60}: expected a whole number, 0 or more.")
    return int(whole[1])
