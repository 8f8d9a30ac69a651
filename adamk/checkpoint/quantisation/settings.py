"""Finds a checkpoint's quantisation settings wherever its tool wrote them, and reads what they say of each module."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from adamk.checkpoint.files import Files
from adamk.errors import InputError
from adamk.graph.codecs import Codes, ScaleType, WeightFormat

T = TypeVar("T")
Layout = Literal["gptq", "gptq_v2", "awq", "compressed-tensors", "fp8", "mxfp4", "modelopt"]

KEY = "quantization_config"
CONFIG_KEYS = (KEY, "compression_config", "quantization")
"""Where config.json may hold them."""
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
"""Each with the method that it stands for, unless it names one."""

# Older spellings. Of a method's keys for its layout, the first wins.
_RENAMED = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size", "method": "quant_method"}
_LAYOUT_KEYS = {"gptq": ("checkpoint_format", "format"), "awq": ("version", "checkpoint_format", "format")}
# These say how the checkpoint was made or which kernel to load it with. Some hold paths or calibration text.
_DROPPED = frozenset({
    "batch_size", "block_name_to_quantize", "cache_block_outputs", "damp_auto_increment", "damp_percent", "dataset",
    "disable_exllama", "do_fuse", "exllama_config", "fuse_max_seq_len", "global_compression_ratio", "max_input_length",
    "meta", "model_file_base_name", "model_name_or_path", "model_seqlen", "module_name_preceding_first_block",
    "modules_to_fuse", "pad_token_id", "tokenizer", "true_sequential", "use_cuda_fp16", "use_exllama",
})  # fmt: skip
_DECISIVE = ("quant_method", "bits", "group_size", "desc_act", "sym", "checkpoint_format", "version")
OTHER_CHECKPOINT = "Use another checkpoint of the model, or its 16-bit one with model.quantization."
_KINDS = {bool: "true or false", int: "a whole number", str: "text", list: "a list", dict: "an object"}


def settings_in_config(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Empty for a 16-bit model."""
    key = next((key for key in CONFIG_KEYS if raw.get(key)), None)
    if key is None:
        return {}
    given = raw[key] if isinstance(raw[key], Mapping) else {"quant_method": raw[key]}
    return _canonical(given, _unnamed_method(key, given))


def settings_in(files: Files) -> tuple[dict[str, Any], str]:
    """The settings, and the file to blame for them. A file beside config.json adds what that leaves out."""
    where = f"{files.label}/config.json"
    settings = settings_in_config(files.json("config.json")) if "config.json" in files.names else {}
    for name, method in SETTINGS_FILES.items():
        if name not in files.names or settings.get("quant_method", "gptq") not in _LAYOUT_KEYS:
            continue
        beside = _canonical(files.json(name), settings.get("quant_method", method))
        for key in _DECISIVE:
            if key in settings and key in beside and settings[key] != beside[key]:
                raise InputError(
                    f"{where} has '{key}' as {json.dumps(settings[key])}, but {name} beside it as "
                    f"{json.dumps(beside[key])}. Keep the one that the weights were quantised with."
                )
        where = where if settings else f"{files.label}/{name}"
        settings = dict(sorted((beside | settings).items()))
    return settings, where


def _unnamed_method(key: str, given: Mapping[str, Any]) -> str | None:
    if "quant_algo" in given or isinstance(given.get("quantization"), Mapping):
        return "modelopt"
    if key == "compression_config" or "config_groups" in given:
        return "compressed-tensors"
    if given.get("load_in_4bit") or given.get("load_in_8bit"):
        return "bitsandbytes"
    if "desc_act" in given or "w_bit" in given:
        return "gptq" if "desc_act" in given else "awq"
    return "mlx" if "bits" in given and "group_size" in given else None


def _canonical(given: Mapping[str, Any], method: str | None) -> dict[str, Any]:
    """In a form that transformers reads too. Nested objects keep their order, which decides between patterns."""
    if isinstance(inner := given.get("quantization"), Mapping):  # ModelOpt's own file has them a level down.
        given = {**given, "quantization": None, **inner}
    settings = {key: value for key, value in given.items() if key not in _DROPPED and value is not None}
    if isinstance(meta := given.get("meta"), Mapping) and meta.get("static_groups"):  # Where GPTQModel puts it.
        settings.setdefault("static_groups", True)
    for old, new in _RENAMED.items():
        if old in settings:
            settings.setdefault(new, settings.pop(old))
    method = str(settings.get("quant_method", method or "")).lower().replace("compressed_t", "compressed-t")
    settings["quant_method"] = method
    if layouts := [settings.pop(key) for key in _LAYOUT_KEYS.get(method, ()) if key in settings]:
        settings[_LAYOUT_KEYS[method][0]] = str(layouts[0]).lower()
    return dict(sorted(json.loads(json.dumps(settings)).items()))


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
        note += " Only model.cache_quantization=fp8 gives the KV cache 8 bits." * ("the KV cache" in self.unapplied)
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
