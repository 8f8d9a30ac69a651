"""JSON as artifacts hold it: one spelling on the way out, checked types on the way in."""

import hashlib
import json
from collections.abc import Container, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")
_RENAMED = {"steps": "phases", "step": "phase", "pages": "frames", "page_bytes": "frame_bytes", "ledger": "counters"}


def digest_of(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def encode(value: Any) -> bytes:
    """Equal values give equal bytes, whatever the order of their keys. Dataclasses become objects."""
    return (json.dumps(value, indent=2, sort_keys=True, default=_plain) + "\n").encode()


def lasting_digest(value: Any, always: Container[str] = ()) -> str:
    """For a file that later releases compare with: a field at its default is left out, so a new one changes nothing.

    The fields that `always` names count even then.
    """

    def plain(item: Any) -> dict[str, Any] | str:
        whole = _plain(item)
        if isinstance(whole, str) or not is_dataclass(item):
            return whole
        kept = (f.name for f in fields(item) if f.name in always or getattr(item, f.name) != default_of(f))
        return {name: whole[name] for name in kept}

    return digest_of(encode(json.loads(json.dumps(value, default=plain))))


def default_of(field: Field[Any]) -> Any:
    """MISSING if it has none."""
    return field.default if field.default_factory is MISSING else field.default_factory()


def decode(kind: type[T], data: Any, where: str = "") -> T:
    """Parsed JSON as a `kind`, or a ValueError that names the key at fault.

    Unknown keys are skipped, so a field can be added without a new format version.
    """
    return cast(T, _decode(kind, data, where))


def renamed_since_format_1(entry: dict[str, Any]) -> dict[str, Any]:
    """A hook for `json.loads`, for the schedules and helpers.json."""
    return {_RENAMED.get(key, key): value for key, value in entry.items()}


def _plain(value: Any) -> dict[str, Any] | str:
    if hasattr(value, "parse"):
        return str(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value) if _is_written(value, field)}
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _is_written(value: Any, field: Field[Any]) -> bool:
    """An optional field is left out at its default, so that it moves no digest of those who do not use it."""
    return not field.metadata.get("optional") or getattr(value, field.name) != default_of(field)


def _decode(kind: Any, data: Any, where: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any or type(data) is kind:
        return data
    if kind is float and type(data) is int:
        return float(data)
    if origin is Literal and data in arguments:
        return data
    if origin in (Union, UnionType):
        (inner,) = (argument for argument in arguments if argument is not NoneType)
        return None if data is None else _decode(inner, data, where)
    if origin is tuple and isinstance(data, list):
        return tuple(_decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(data))
    if origin is Mapping and isinstance(data, dict):
        return {key: _decode(arguments[1], item, f"{where}.{key}") for key, item in data.items()}
    if hasattr(kind, "parse"):  # A value that is written as text, such as a weight format.
        return kind.parse(_decode(str, data, where))
    if is_dataclass(kind) and isinstance(data, dict):
        return _decode_fields(kind, data, where)
    raise ValueError(f"{where.lstrip('.') or 'the top level'} cannot be {data!r:.60}")


def _decode_fields(kind: Any, data: Mapping[str, Any], where: str) -> Any:
    hints, values = get_type_hints(kind), {}
    for field in fields(kind):
        key = f"{where}.{field.name}"
        if field.name in data:
            values[field.name] = _decode(hints[field.name], data[field.name], key)
        elif default_of(field) is MISSING:
            raise ValueError(f"{key.lstrip('.')} is missing")
    return kind(**values)
