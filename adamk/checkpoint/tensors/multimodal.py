"""The text model inside a multimodal checkpoint: its config, and its tensors under the names that it has alone."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from adamk.artifact.engines import WRAPPER
from adamk.errors import InputError
from adamk.graph.heads import MTP

_TEXT = "text_config"
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")
_TWINS = {
    "glm4v_text": "glm4", "paddleocr_vl_text": "llama", "qwen2_5_vl_text": "qwen2", "qwen2_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
}  # fmt: skip
"""Text models that transformers has only inside a wrapper, each with the model that computes the same for text. Most
add a position for each axis of an image, and for text those are all equal."""
_INSEPARABLE = {"paligemma": "its prompt attends in both directions"}

_PREFIX = re.compile(r"(model\.)?(language_model|text_model|llm)\.(model\.)?")
_HEAD = re.compile(r"(model\.)?((language_model|text_model|llm)\.)?(?=lm_head\.)")
_BACKBONE = re.compile(r"^backbone\.")
"""Nemotron and Mamba-2 were published with this name for `model`."""
_UNPREFIXED_MEDIA = re.compile(r"(model\.)?(visual|mlp_AR)\.")


def text_config(raw: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    """`raw` itself, unless it wraps a text model. transformers knows what a wrapper leaves unsaid."""
    kind = raw["model_type"]
    if not isinstance(kind, str) or not (raw.get(_TEXT) or raw.get("vision_config")):
        return raw
    if kind in _INSEPARABLE:
        raise InputError(f"{where}: the text model of '{kind}' cannot run alone, because {_INSEPARABLE[kind]}.")

    from transformers import CONFIG_MAPPING  # Slow, so only for a wrapper.

    from adamk.capture.model import Unsupported, parse_config

    if kind not in CONFIG_MAPPING:
        return raw
    try:
        wrapper = parse_config(raw)
    except Unsupported as error:
        raise InputError(f"{where} is not valid: {error}") from None
    text = wrapper.get_text_config()
    if text is wrapper or getattr(wrapper, "is_encoder_decoder", False):
        return raw

    given, complete = raw.get(_TEXT) or {}, json.loads(text.to_json_string(use_diff=False))
    if text.model_type in _TWINS or not given:
        own = {key: value for key, value in complete.items() if value is not None}
        own.setdefault("head_dim", text.hidden_size // text.num_attention_heads)
        rope = {"partial_rotary_factor": 1.0} | own.get("rope_parameters", {})  # A twin may have another default.
        own["rope_parameters"] = {key: rope[key] for key in rope if "mrope" not in key and key != "type"}
    else:
        own = {key: complete[key] for key in _SIZES if complete.get(key) is not None} | dict(given)
    # Publishers state this at either level. A wrong guess is refused when the tensors are counted.
    ties = [it["tie_word_embeddings"] for it in (raw, given) if it.get("tie_word_embeddings") is not None]
    tied = any(ties) if ties else getattr(wrapper, "tie_word_embeddings", complete.get("tie_word_embeddings", False))
    own |= {key: raw[key] for key in _TOKENS if raw.get(key) is not None and own.get(key) is None}
    return own | {
        "model_type": _TWINS.get(text.model_type, text.model_type),
        "architectures": raw.get("architectures"),
        "tie_word_embeddings": tied,
        WRAPPER: kind,
    }


def levels(raw: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A config.json, and then its text model's part if it has one."""
    return [raw, *([raw[_TEXT]] if isinstance(raw.get(_TEXT), Mapping) else [])]


def text_names(names: Collection[str]) -> dict[str, str]:
    """For each tensor of the text model, the name that it has alone. Towers and projectors are left out."""
    wrapped, found = any(map(_PREFIX.match, names)), {}
    for name in names:
        if head := _HEAD.match(name):
            found[name] = name[head.end() :]
        elif prefix := _PREFIX.match(name):
            found[name] = f"model.{name[prefix.end() :]}"
        elif name.startswith(MTP) or (not wrapped and not _UNPREFIXED_MEDIA.match(name)):
            found[name] = usual_name(name)
    return found


def usual_name(name: str) -> str:
    return _BACKBONE.sub("model.", name)


def wrapped_name(module: str, mentioned: str) -> str:
    """A module of the text model, spelled as in `mentioned`: the text of a checkpoint's settings."""
    found = re.search(r"(model\.)?(language_model|text_model)(\.(model|lm_head))?", mentioned.replace("\\", ""))
    if not found:
        return module
    return f"{found[2]}.{module}" if found[3] else re.sub(r"^model\.", f"model.{found[2]}.", module)
