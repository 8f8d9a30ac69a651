"""Publishers' older spellings of config.json, as transformers spells them now."""

from collections.abc import Mapping
from typing import Any

from adamk.errors import InputError

# Falcon was first published with code of its own, under two types. These are that code's defaults and fixed choices.
_EARLY_FALCONS: Mapping[str, Mapping[str, bool]] = {
    "RefinedWebModel": {"new_decoder_architecture": False, "multi_query": False, "parallel_attn": False},
    "RefinedWeb": {"new_decoder_architecture": True, "parallel_attn": True},
}
_FALCON_KEYS = {
    "n_embed": "hidden_size", "n_head": "num_attention_heads", "n_head_kv": "num_kv_heads",
    "n_layer": "num_hidden_layers",
}  # fmt: skip


def respelled(config: dict[str, Any]) -> dict[str, Any]:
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


def with_expert_count(config: dict[str, Any], where: str) -> dict[str, Any]:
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


def rope_by_layer_type(config: dict[str, Any]) -> None:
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
