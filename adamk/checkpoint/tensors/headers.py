"""A checkpoint's JSON, and the header of a safetensors file: which tensors it holds, and where.

The safetensors package maps whole files and does not give offsets, which streaming to a GPU needs.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, BinaryIO, Self

from adamk.errors import InputError

FLOATS = {"F16": ("float16", 2), "BF16": ("bfloat16", 2), "F32": ("float32", 4), "F64": ("float64", 8)}
"""The stored types that load, each with torch's name for it and its bytes."""
TYPES = FLOATS | {
    "F8_E4M3": ("float8_e4m3fn", 1), "U8": ("uint8", 1), "I8": ("int8", 1), "I32": ("int32", 4), "I64": ("int64", 8),
}  # fmt: skip
"""With those that quantised matrices use."""

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.

# What torch.compile, activation checkpointing, FSDP and DistributedDataParallel leave in a tensor's name.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_PARALLEL = re.compile(r"^(module\.)+")


@dataclass(frozen=True)
class StoredTensor:
    file: str
    dtype: str
    """As safetensors names it, such as `BF16`."""
    shape: tuple[int, ...]
    offset: int
    """Bytes from the start of the file."""
    size: int
    """In bytes."""

    def cut(self, rows: slice) -> Self:
        count, row_bytes = rows.stop - rows.start, self.size // self.shape[0]
        offset = self.offset + rows.start * row_bytes
        return replace(self, shape=(count, *self.shape[1:]), offset=offset, size=count * row_bytes)


@dataclass(frozen=True)
class StridedTensor(StoredTensor):
    """Some of a stored tensor's values, in any order. `size` reaches from the first to the last."""

    strides: tuple[int, ...]
    """In values."""

    @classmethod
    def of(cls, whole: StoredTensor, shape: tuple[int, ...], strides: tuple[int, ...], first: int) -> "StridedTensor":
        value_bytes = TYPES[whole.dtype][1]
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        return cls(whole.file, whole.dtype, shape, whole.offset + first * value_bytes, span * value_bytes, strides)

    def cut(self, rows: slice) -> "StridedTensor":
        return self.of(self, (rows.stop - rows.start, *self.shape[1:]), self.strides, rows.start * self.strides[0])


def plain_name(name: str) -> str:
    """A tensor's name without the prefixes that training wrappers add."""
    return _PARALLEL.sub("", _WRAPPERS.sub("", name))


def read_header(stream: BinaryIO, file: str, file_bytes: int, where: str) -> dict[str, StoredTensor]:
    length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    if not 0 < length <= min(file_bytes - _LENGTH_BYTES, _MAX_HEADER_BYTES):
        raise InputError(f"{where} is cut short, or is not a safetensors file. Download or save it again.")
    return parse_header(parse_object(stream.read(length), f"The header of {where}"), file, file_bytes, where, length)


def parse_header(
    header: Mapping[str, Any], file: str, file_bytes: int, where: str, header_bytes: int | None = None
) -> dict[str, StoredTensor]:
    """Checks that the tensors fill the file exactly. Without `header_bytes`, they are taken to end where it ends."""
    entries = {name: entry for name, entry in header.items() if name != "__metadata__"}
    end = 0
    for name, entry in entries.items():
        if not _well_formed(entry):
            raise InputError(f"{where} is damaged: its header misdescribes '{name}'. Download or save it again.")
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["data_offsets"][0] != end:
            raise InputError(f"{where} is damaged: '{name}' is out of place. Download or save it again.")
        end = entry["data_offsets"][1]

    start = file_bytes - end if header_bytes is None else _LENGTH_BYTES + header_bytes
    if start + end != file_bytes:
        fault = "cut short" if file_bytes < start + end else "damaged"
        raise InputError(
            f"{where} is {fault}: it has {file_bytes:,} bytes, and its header describes {start + end:,}. "
            "Download or save it again."
        )
    tensors = {}
    for name, entry in entries.items():
        first, last = entry["data_offsets"]
        tensors[name] = StoredTensor(file, entry["dtype"], tuple(entry["shape"]), start + first, last - first)
    return tensors


def _well_formed(entry: Any) -> bool:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(first), int(last)]}:
            if not all(isinstance(extent, int) and extent >= 0 for extent in shape):
                return False
            return last - first == prod(shape) * TYPES[dtype][1] if dtype in TYPES else last >= first
    return False


def parse_object(content: bytes, where: str) -> dict[str, Any]:
    """Parses a file that holds one JSON object, in any Unicode encoding. `where` names the file in errors."""

    def unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise InputError(f"{where}: '{key}' is given twice, as {found[key]!r} and as {value!r}. Keep one.")
            found[key] = value
        return found

    try:
        parsed = json.loads(content, object_pairs_hook=unambiguous)
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        raise InputError(
            f"{where} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}, "
            f"{f'before {rest!r}' if rest else 'where the text ends'}. JSON allows no comments and no trailing commas. "
            "Correct it, or fetch the file again."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON in UTF-8 ({error}). Save it as UTF-8, or fetch it again.") from None
    if not isinstance(parsed, dict):
        raise InputError(f'{where} must hold one JSON object, such as {{"key": 1}}. Correct it, or fetch it again.')
    return parsed
