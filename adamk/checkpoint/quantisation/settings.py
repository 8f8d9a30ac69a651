"""Finds a checkpoint's quantisation settings wherever its tool wrote them, and puts them into one spelling."""

import json
from collections.abc import Mapping
from typing import Any

from adamk.checkpoint.files import Files
from adamk.errors import InputError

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
    if key == "compression_config" or "config_groups" in given:
        return "compressed-tensors"
    if given.get("load_in_4bit") or given.get("load_in_8bit"):
        return "bitsandbytes"
    if "desc_act" in given or "w_bit" in given:
        return "gptq" if "desc_act" in given else "awq"
    return "mlx" if "bits" in given and "group_size" in given else None


def _canonical(given: Mapping[str, Any], method: str | None) -> dict[str, Any]:
    """In a form that transformers reads too. Nested objects keep their order, which decides between patterns."""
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
