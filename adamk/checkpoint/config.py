"""config.json, checked and put into one spelling, so that equal models build equal artifacts."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from adamk.checkpoint.quantisation.settings import CONFIG_KEYS
from adamk.checkpoint.tensors.multimodal import levels, text_config
from adamk.errors import InputError

# These say how the file was made or how to load it, never what the model computes. Some hold a path, and some make
# transformers fetch and run code. Keys that start with an underscore go too.
_DROPPED = frozenset({
    "attn_implementation", "auto_map", "custom_pipelines", "dtype", "experts_implementation", "gradient_checkpointing",
    "name_or_path", "output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "torch_dtype",
    "transformers.js_config", "transformers_version", "unsloth_fixed", "unsloth_version", "use_cache", *CONFIG_KEYS,
})  # fmt: skip
# Where null means "none" or "work it out".
_NULLABLE = frozenset({
    "architectures", "factor", "ffn_hidden_size", "head_dim", "layer_types", "moe_intermediate_size",
    "num_experts_per_tok", "num_key_value_heads", "num_kv_heads", "num_local_experts",
    "original_max_position_embeddings", "partial_rotary_factor", "rope_parameters", "rope_scaling", "sliding_window",
})  # fmt: skip
# For a size that is missing, transformers would silently take that of a 7B model. Other families name theirs otherwise.
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "vocab_size")
_EXPERT_SIZES = (*_SIZES, "num_local_experts", "num_experts_per_tok")
_NEEDED_SIZES: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(("gemma2", "granite", "llama", "ministral3", "mistral", "phi3", "qwen2", "qwen3"), _SIZES),
    **dict.fromkeys(("granitemoe", "mixtral"), _EXPERT_SIZES),
    "qwen3_moe": tuple(key.replace("intermediate", "moe_intermediate") for key in _EXPERT_SIZES),
}
# Mamba-2's default, as versions of transformers save it. JSON has no infinity.
_NO_LIMITS = [0, float("inf")], [0, {"__float__": "Infinity"}]
# Drafts for speculative decoding often give their target's model_type.
_DRAFT_KEYS = (
    "dflash_config", "draft_head", "draft_vocab_size", "eagle_aux_hidden_state_layer_ids", "eagle_config",
    "medusa_num_heads", "speculators_config", "speculators_model_type",
)  # fmt: skip
_DRAFT_NAME = re.compile(r"(?i:eagle|dflash|dspark|medusa|speculator)|Draft|MTP|_mtp")
NOT_A_DRAFT = "A draft only guesses tokens for another model, and cannot run alone. Use the model that it was made for."
# Falcon was first published with code of its own, under two types. These are that code's defaults and fixed choices.
_EARLY_FALCONS: Mapping[str, Mapping[str, bool]] = {
    "RefinedWebModel": {"new_decoder_architecture": False, "multi_query": False, "parallel_attn": False},
    "RefinedWeb": {"new_decoder_architecture": True, "parallel_attn": True},
}
_FALCON_KEYS = {
    "n_embed": "hidden_size", "n_head": "num_attention_heads", "n_head_kv": "num_kv_heads",
    "n_layer": "num_hidden_layers",
}  # fmt: skip


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value == int(value)


# What a value must be, the test of it, its canonical type, and the keys.
_RULES: tuple[tuple[str, Callable[[Any], bool], type, tuple[str, ...]], ...] = (
    ("a whole number above 0", lambda value: _is_whole(value) and value > 0, int, (
        "ffn_hidden_size", "head_dim", "hidden_size", "intermediate_size", "max_position_embeddings",
        "moe_intermediate_size", "num_attention_heads", "num_experts_per_tok", "num_hidden_layers",
        "num_key_value_heads", "num_kv_heads", "original_max_position_embeddings", "vocab_size",
    )),
    ("a whole number, 0 or more", lambda value: _is_whole(value) and value >= 0, int, (
        "decoder_sparse_step", "max_window_layers", "num_local_experts", "sliding_window",
    )),
    ("a number above 0", lambda value: _is_number(value) and value > 0, float, (
        "factor", "high_freq_factor", "layer_norm_epsilon", "low_freq_factor", "partial_rotary_factor", "rms_norm_eps",
        "rope_local_base_freq", "rope_theta",
    )),
    ("true or false", lambda value: type(value) is bool, bool, (
        "attention_bias", "mlp_bias", "norm_topk_prob", "tie_word_embeddings", "use_sliding_window",
    )),
    ("text", lambda value: type(value) is str and value != "", str, ("hidden_act", "model_type", "rope_type", "type")),
    ("a list of names", lambda value: type(value) in (list, tuple) and all(type(name) is str for name in value), list, (
        "architectures", "layer_types",
    )),
    ("an object", lambda value: isinstance(value, Mapping), dict, ("rope_parameters", "rope_scaling")),
)  # fmt: skip


def canonical_config(raw: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The text model's architecture alone, with sorted keys and the rotary settings under `rope_parameters`."""
    _refuse_draft(raw, where)
    if "model_type" not in raw:
        raise InputError(f"{where} has no 'model_type'. Use the config.json that transformers saves with the model.")
    kept = {key: value for key, value in text_config(raw, where).items() if key not in _DROPPED and key[:1] != "_"}
    if kept.get("time_step_limit") in _NO_LIMITS:
        del kept["time_step_limit"]
    config = _typed(_with_expert_count(_respelled(kept), where), where)
    _check_sizes(config, where)
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        if _is_whole(config.get(key)):
            config[key] = int(config[key])
        elif isinstance(config.get(key), list | tuple):
            config[key] = [int(token) if _is_whole(token) else token for token in config[key]]
    if rope := _take_rope(config, where):
        config["rope_parameters"] = rope
    _rope_by_layer_type(config)
    return dict(sorted(config.items()))


def config_file(config: Mapping[str, Any]) -> bytes:
    """A checkpoint's config as an artifact holds it. The order of quantisation's patterns counts, so it is kept."""
    in_order = {key: config[key] for key in CONFIG_KEYS if key in config}
    return (json.dumps(json.loads(json.dumps(dict(config), sort_keys=True)) | in_order, indent=2) + "\n").encode()


def declared_dtype(raw: Mapping[str, Any], where: str) -> str | None:
    """The type that config.json gives its weights, as torch names it."""
    raw = next((it for it in levels(raw) if it.get("dtype") or it.get("torch_dtype")), raw)
    given = {key: str(raw[key]).removeprefix("torch.") for key in ("dtype", "torch_dtype") if raw.get(key) is not None}
    for key, name in given.items():
        if name not in ("float16", "bfloat16", "float32", "float64", "auto"):
            raise InputError(f"{where}: '{key}' is {json.dumps(raw[key])}. It must be float16, bfloat16 or float32.")
    # As in transformers, the newer key wins.
    return next((name for name in given.values() if name != "auto"), None)


def end_tokens(settings: Mapping[str, Any], where: str) -> set[int]:
    """The ids under `eos_token_id` in a config.json or a generation_config.json."""
    given = next((it["eos_token_id"] for it in levels(settings) if it.get("eos_token_id") is not None), None)
    ids = [] if given is None else given if isinstance(given, list | tuple) else [given]
    if not all(map(_is_whole, ids)):
        raise InputError(f"{where}: 'eos_token_id' is {json.dumps(given)}. It must be a token id or a list of them.")
    return {int(token) for token in ids if token >= 0}  # Some trainers write -1 for "none".


def _refuse_draft(raw: Mapping[str, Any], where: str) -> None:
    names = {key: raw.get(key) for key in ("architectures", "model_type")}
    signs = [f"'{key}' is {json.dumps(name)}" for key, name in names.items() if _DRAFT_NAME.search(str(name))]
    signs += [f"it has '{key}'" for key in _DRAFT_KEYS if raw.get(key)]
    if signs:
        raise InputError(f"{where} describes a draft model for speculative decoding: {signs[0]}. {NOT_A_DRAFT}")


def _typed(settings: Mapping[str, Any], where: str, prefix: str = "") -> dict[str, Any]:
    typed = dict(settings)
    for wanted, holds, convert, keys in _RULES:
        for key in keys:
            if key not in typed or (typed[key] is None and key in _NULLABLE):
                continue
            if not holds(typed[key]):
                raise InputError(f"{where}: '{prefix}{key}' is {json.dumps(typed[key])}. It must be {wanted}.")
            typed[key] = convert(typed[key])
    return typed


def _check_sizes(config: Mapping[str, Any], where: str) -> None:
    if missing := [key for key in _NEEDED_SIZES.get(config["model_type"], ()) if config.get(key) is None]:
        raise InputError(f"{where} has no '{missing[0]}'. Add it, or use the config.json that came with the model.")
    experts, top = config.get("num_local_experts"), config.get("num_experts_per_tok")
    if experts and top and top > experts:
        raise InputError(f"{where}: 'num_experts_per_tok' is {top}, but there are only {experts} experts.")
    for key in ("num_key_value_heads", "num_kv_heads"):
        heads, kv_heads = config.get("num_attention_heads"), config.get(key)
        if heads and kv_heads and heads % kv_heads:
            raise InputError(f"{where}: 'num_attention_heads' ({heads}) must be a multiple of '{key}' ({kv_heads}).")


def _take_rope(config: dict[str, Any], where: str) -> dict[str, Any]:
    """Removes the rotary settings in all their spellings, and gives them as one object."""
    given: list[tuple[str, str, Any]] = []  # The setting, its spelling in the file, and its value.
    if "rope_theta" in config:
        given.append(("rope_theta", "rope_theta", config.pop("rope_theta")))
    for block in ("rope_scaling", "rope_parameters"):
        settings = _typed(config.pop(block, None) or {}, where, f"{block}.")
        if "factor" in settings and not {"type", "rope_type"} & settings.keys():
            raise InputError(f"{where}: '{block}' has a factor but no 'rope_type'. Name the kind of scaling.")
        given += [("rope_type" if key == "type" else key, f"{block}.{key}", value) for key, value in settings.items()]

    rope: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for key, spelling, value in given:
        if key in rope and rope[key] != value:
            raise InputError(
                f"{where}: '{spellings[key]}' is {json.dumps(rope[key])} but '{spelling}' is {json.dumps(value)}. "
                "They are the same setting: keep the one that the model was trained with."
            )
        rope[key], spellings[key] = value, spelling
    by_layer_type = any(isinstance(value, Mapping) for value in rope.values())
    if rope and not by_layer_type:
        rope.setdefault("rope_type", "default")
    return dict(sorted(rope.items()))


def _respelled(config: dict[str, Any]) -> dict[str, Any]:
    kind = config["model_type"]
    rope = config.get("rope_scaling")
    if kind == "phi3" and isinstance(rope, Mapping) and rope.get("type") in ("su", "yarn"):  # Longrope's first names.
        return config | {"rope_scaling": {**rope, "type": "longrope"}}
    if kind not in ("falcon", *_EARLY_FALCONS):
        return config
    if kind != "falcon":
        config = {**_EARLY_FALCONS[kind], **config, "model_type": "falcon", "architectures": ["FalconForCausalLM"]}
    renamed = {new: config[old] for old, new in _FALCON_KEYS.items() if config.get(old) is not None}
    return {key: value for key, value in config.items() if key not in _FALCON_KEYS} | renamed


def _with_expert_count(config: dict[str, Any], where: str) -> dict[str, Any]:
    """Qwen publishes `num_experts`, and transformers 5 saves it as `num_local_experts`."""
    if config["model_type"] not in ("mixtral", "qwen3_moe") or "num_experts" not in config:
        return config
    count = config["num_experts"]
    if config.get("num_local_experts", count) != count:
        raise InputError(
            f"{where}: 'num_experts' is {count} but 'num_local_experts' is {config['num_local_experts']}. "
            "They are the same setting: keep the one that the model was trained with."
        )
    return {key: value for key, value in config.items() if key != "num_experts"} | {"num_local_experts": count}


def _rope_by_layer_type(config: dict[str, Any]) -> None:
    """Gemma 3's `rope_theta` and `rope_scaling` are for its full layers, and `rope_local_base_freq` for the others."""
    if config["model_type"] != "gemma3_text":
        return
    rope = config.get("rope_parameters", {})
    ropes = {key: dict(value) for key, value in rope.items() if isinstance(value, Mapping)}
    full = {key: value for key, value in rope.items() if key not in ropes and value is not None}
    local = {"rope_theta": config.pop("rope_local_base_freq")} if "rope_local_base_freq" in config else {}
    for layer_type, given in (("full_attention", full), ("sliding_attention", local)):
        if given:
            ropes[layer_type] = dict(sorted({"rope_type": "default", **given, **ropes.get(layer_type, {})}.items()))
    if ropes:
        config["rope_parameters"] = dict(sorted(ropes.items()))
