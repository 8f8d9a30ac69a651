"""JSON as artifacts hold it: one spelling on the way out, checked types on the way in."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


def digest_of(data: bytes) -> str:
    return "sha256:" + hashlib.sha256(data).hexdigest()


def encode(value: Any) -> bytes:
    """Equal values give equal bytes, whatever the order of their keys. Dataclasses become objects."""
    return (json.dumps(value, indent=2, sort_keys=True, default=_plain) + "\n").encode()


def decode(kind: type[T], data: Any, where: str = "") -> T:
    """Parsed JSON as a `kind`, or a ValueError that names the key at fault.

    Unknown keys are skipped, so a field can be added without a new format version.
    """
    return cast(T, _decode(kind, data, where))


def _plain(value: Any) -> dict[str, Any] | str:
    if hasattr(value, "parse"):
        return str(value)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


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
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{key.lstrip('.')} is missing")
    return kind(**values)
