"""What a checkpoint's settings say about each module, and checked reading of those settings."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from adamk.errors import InputError
from adamk.graph.codecs import Codes, ScaleType, WeightFormat

T = TypeVar("T")
Layout = Literal["gptq", "gptq_v2", "awq", "compressed-tensors", "fp8"]

OTHER_CHECKPOINT = "Use another checkpoint of the model, or its 16-bit one with model.quantization."
_KINDS = {bool: "true or false", int: "a whole number", str: "text", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Storage:
    """How one module's matrix is stored."""

    layout: Layout
    form: WeightFormat
    ordered: bool = False
    """Whether a group's columns lie scattered, as `g_idx` says."""
    block_rows: int = 1
    """The rows that share their scales."""


@dataclass(frozen=True)
class Scheme:
    storage_of: Callable[[str], Storage | None]
    """By a linear module's name. None is 16 bits."""
    default: Storage | None
    """For a module that is stored packed although the settings pass it over."""
    unapplied: tuple[str, ...] = ()
    """What the checkpoint quantises besides weights."""

    @property
    def notes(self) -> tuple[str, ...]:
        others = " and ".join(self.unapplied)
        note = f"The checkpoint also quantises {others}. adamk runs it weight-only, and keeps all else in 16 bits."
        return (note,) if others else ()


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, Any]
    where: str
    path: str = ""
    """The keys that lead here, each with its dot."""

    def get(self, key: str, kind: type[T], default: T) -> T:
        """Null asks for the default."""
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            raise self.error(key, f"It must be {_KINDS[kind]}.")
        return default if value is None else value

    def choice(self, key: str, supported: tuple[T, ...], default: T | None = None) -> T:
        value = self.values.get(key)
        value = default if value is None else value.lower() if isinstance(value, str) else value
        for option in supported:
            if option == value:
                return option
        raise self.error(key, f"adamk supports only {', '.join(map(json.dumps, supported))}. {OTHER_CHECKPOINT}")

    def inner(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), self.where, f"{self.path}{key}.")

    def names(self, key: str) -> list[str]:
        """Lists within the list are flattened."""
        names = [name for item in self.get(key, list, []) for name in (item if type(item) is list else [item])]
        if not all(type(name) is str for name in names):
            raise self.error(key, "It must be a list of names.")
        return names

    def pattern(self, key: str, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            raise InputError(
                f"{self.where}: '{self.path}{key}' has {text!r}, which is no regular expression: {error}."
            ) from None

    def block(self, key: str) -> tuple[int, int]:
        """Rows and columns, written as [128, 128] or as "128x128"."""
        value = self.values.get(key)
        if isinstance(value, str) and re.fullmatch("[0-9]{1,9}x[0-9]{1,9}", value):
            value = list(map(int, value.split("x")))
        match value:
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
        raise self.error(key, "It must be a block's rows and columns, such as [128, 128].")

    def form(self, key: str, codes: Codes, group: int, symmetric: bool, scale_type: ScaleType) -> WeightFormat:
        """`key` is blamed for a format that adamk lacks."""
        try:
            return WeightFormat(codes, group, symmetric, scale_type)
        except InputError as error:
            raise self.error(key, f"{error} {OTHER_CHECKPOINT}") from None

    def error(self, key: str, advice: str) -> InputError:
        value = "missing" if self.values.get(key) is None else f"{json.dumps(self.values[key]):.120}"
        return InputError(f"{self.where}: '{self.path}{key}' is {value}. {advice}")
