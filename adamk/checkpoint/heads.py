"""Reads EAGLE-3 and DFlash checkpoints, as their authors, SpecForge and speculators save them, and MTP heads."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from adamk.artifact.encoding import decode
from adamk.checkpoint.files import some
from adamk.checkpoint.quantisation.matrices import StoredStack
from adamk.checkpoint.tensors.expert_layouts import cut_stored, stacks_of, stored_names, unfused
from adamk.checkpoint.tensors.headers import FLOATS, StoredTensor
from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.heads import EMBEDDING, MTP, OFFSETS, DraftHead
from adamk.graph.quantised import HEAD
from adamk.spec import MOST_ROWS

HEAD_KEY = "draft_head"
"""In a checkpoint's canonical config, the `DraftHead`. The other keys describe its trunk."""
_TRUNK_KEYS = (
    "attention_bias", "head_dim", "hidden_act", "hidden_size", "intermediate_size", "max_position_embeddings",
    "mlp_bias", "num_attention_heads", "num_hidden_layers", "num_key_value_heads", "rms_norm_eps", "rope_parameters",
    "rope_scaling", "rope_theta", "vocab_size",
)  # fmt: skip
_EAGLE_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_UNUSED = re.compile(r"t2d|verifier_(norm|lm_head)\.weight|.*\brotary_emb\.inv_freq")
"""The inverse of `OFFSETS`, what only training reads, and what follows from the config."""
_WITH_MTP = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_FOR_THIS_MODEL = "Use a draft that was trained for this model."


def head_of(config: Mapping[str, Any]) -> DraftHead | None:
    return decode(DraftHead, config[HEAD_KEY]) if HEAD_KEY in config else None


def head_kind(raw: Mapping[str, Any]) -> str | None:
    """Their `model_type` is an ordinary model's. The first EAGLE-3 checkpoints have only their vocabulary to show."""
    if kind := raw.get("speculators_model_type"):
        return str(kind) if kind in ("eagle3", "dflash") else None
    if (names := raw.get("architectures")) == ["DFlashDraftModel"]:
        return "dflash"
    is_early = names == ["LlamaForCausalLM"] and "draft_vocab_size" in raw
    return "eagle3" if is_early or "eagle3" in str(names).lower() else None


def read_head(
    raw: Mapping[str, Any], tensors: Mapping[str, StoredTensor], model: Mapping[str, Any], where: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its trunk's config.json, and the value of `HEAD_KEY`. `model` is the config that it is to draft for."""
    kind, stored = head_kind(raw), _renamed(tensors)
    layer = _section(raw, "transformer_layer_config", where) or raw
    _require_same_sizes(raw, layer, model, where)
    trunk = {key: layer[key] for key in _TRUNK_KEYS if key in layer}
    # DFlash's layers are Qwen3's whatever its config says. EAGLE-3's often name their model's type, not their own.
    normed = any("q_norm" in name for name in stored) if stored else layer.get("model_type") == "qwen3"
    trunk |= {"model_type": "qwen3" if kind == "dflash" or normed else "llama", "tie_word_embeddings": False}
    trunk["vocab_size"] = raw.get("draft_vocab_size") or layer["vocab_size"]
    sliding = _sliding(layer, where)
    fields = {
        "kind": kind,
        "vocabulary": layer["vocab_size"],
        "windows": [layer.get("sliding_window") if slides else 0 for slides in sliding],
        "own_embedding": EMBEDDING in stored,
        "own_lm_head": HEAD in stored
        or trunk["vocab_size"] != layer["vocab_size"]
        or (not stored and kind != "dflash"),
        **(_dflash(raw, sliding, model, where) if kind == "dflash" else _eagle(raw, layer, model, where)),
    }
    try:
        head = decode(DraftHead, fields)
    except ValueError as error:
        raise InputError(f"{where} does not describe an EAGLE-3 or DFlash draft: its {error}.") from None
    _check(head, model, where)
    return trunk, _encoded(head)


def mtp_config(model: Mapping[str, Any]) -> dict[str, Any]:
    """For the MTP head of a model with that config. Its trunk is one of the model's layers with attention."""
    if model["model_type"] not in _WITH_MTP:
        raise InputError(
            f"adamk runs the MTP heads of Qwen3.5 and Qwen3-Next, and this model is a '{model['model_type']}'. "
            "Choose another draft, or lookup."
        )
    if missing := sorted({"num_hidden_layers", "vocab_size"} - model.keys()):
        raise InputError(f"The model's config.json has no {some(missing)}, which its MTP head needs. Add it.")
    head = DraftHead("mtp", (model["num_hidden_layers"],), model["vocab_size"], (0,), False, False, norm_output=True)
    own = {"num_hidden_layers": 1, "layer_types": ["full_attention"], HEAD_KEY: _encoded(head)}
    return dict(sorted({**model, **own}.items()))


def has_mtp(tensors: Mapping[str, StoredTensor]) -> bool:
    return any(name.startswith(MTP) for name in tensors)


def _encoded(head: DraftHead) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(head).items()}


def match_head(
    head: DraftHead, step: Graph, tensors: Mapping[str, StoredTensor], label: str
) -> dict[str, StoredTensor | StoredStack]:
    """Where each of `DraftHead.tensors` is stored. None may be missing, and none left over."""
    if head.kind == "mtp":
        tensors = {name.removeprefix(MTP): tensor for name, tensor in tensors.items() if name.startswith(MTP)}
    stored, shapes = unfused(step, _renamed(tensors), label, cut_stored), head.tensors(step)
    stacks = {name: parts for name, parts in stored_names(step, stored).items() if name in stacks_of(step)}
    needed = {it: shape[name in stacks :] for name, shape in shapes.items() for it in stacks.get(name, (name,))}

    def spelled(name: str) -> str:
        return MTP + name.removeprefix("model.") if head.kind == "mtp" else name

    if missing := [spelled(name) for name in needed if name not in stored]:
        raise InputError(f"{label} lacks the tensor {some(missing)}. Use the draft's own config.json and weights.")
    for name, shape in needed.items():
        tensor, types = stored[name], ("I32", "I64") if name == OFFSETS else tuple(FLOATS)
        if tensor.shape != shape or tensor.dtype not in types:
            raise InputError(
                f"{label}/{tensor.file} has '{spelled(name)}' as {tensor.dtype} {list(tensor.shape)}, but the draft "
                f"needs {list(shape)} in one of {', '.join(types)}. "
                "Use the draft's own config.json and unquantised weights."
            )
    if extra := sorted(spelled(name) for name in stored.keys() - {*needed, OFFSETS} if not _UNUSED.fullmatch(name)):
        raise InputError(
            f"{label} holds the tensor {some(extra)}, which no {head.label} draft has. adamk does not run this variant."
        )
    return {
        name: StoredStack(tuple(stored[it] for it in stacks[name])) if name in stacks else stored[name]
        for name in shapes
    }


def _renamed(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The trunk's get the names that they have in a whole model."""
    plain = {
        re.sub(r"^(model\.)?midlayer\.", "layers.0.", name).removeprefix("model."): it for name, it in tensors.items()
    }
    return {"model." * name.startswith(("layers.", "norm.")) + name: tensor for name, tensor in plain.items()}


def _section(raw: Mapping[str, Any], key: str, where: str) -> Mapping[str, Any]:
    if not isinstance(section := raw.get(key) or {}, Mapping):
        raise InputError(f"{where}: '{key}' must be an object.")
    return section


def _sliding(layer: Mapping[str, Any], where: str) -> list[bool]:
    """Some configs list their model's layers, which is harmless unless one has a window."""
    types, count = layer.get("layer_types"), layer["num_hidden_layers"]
    if "sliding_attention" not in str(types):
        return [False] * count
    if not isinstance(types, list) or len(types) != count:
        raise InputError(f"{where}: 'layer_types' must name each of its {count} layers.")
    return [name == "sliding_attention" for name in types]


def _require_same_sizes(raw: Mapping[str, Any], layer: Mapping[str, Any], model: Mapping[str, Any], where: str) -> None:
    for key in ("hidden_size", "num_hidden_layers", "vocab_size"):
        if type(layer.get(key)) is not int or not 0 < layer[key] < 1 << 24:
            raise InputError(f"{where}: '{key}' must be a whole number above 0. Use the config.json of the draft.")
        if key not in model:
            raise InputError(f"The model's config.json has no '{key}', so the draft cannot be matched to it. Add it.")
    made_for = {
        "hidden_size": raw.get("target_hidden_size") or layer["hidden_size"],
        "num_hidden_layers": raw.get("num_target_layers") or model["num_hidden_layers"],
        "vocab_size": layer["vocab_size"],
    }
    for key, size in made_for.items():
        if size != model[key]:
            raise InputError(
                f"The draft is for a model with '{key}' {size}, and this has {model[key]}. {_FOR_THIS_MODEL}"
            )
    if layer["hidden_size"] != model["hidden_size"]:
        raise InputError(f"{where}: the draft is not as wide as its model. adamk does not run this variant.")


def _eagle(raw: Mapping[str, Any], layer: Mapping[str, Any], model: Mapping[str, Any], where: str) -> dict[str, Any]:
    if layer["num_hidden_layers"] != 1:
        raise InputError(f"{where} has {layer['num_hidden_layers']} layers, and adamk runs EAGLE-3 drafts of one.")
    key, layers, nested = (
        "eagle_aux_hidden_state_layer_ids",
        model["num_hidden_layers"],
        _section(raw, "eagle_config", where),
    )
    taps = raw.get(key) or _after(nested.get(key)) or [2, layers // 2, layers - 3]
    return {"taps": taps, **{flag: raw.get(flag) or nested.get(flag) or False for flag in _EAGLE_FLAGS}}


def _dflash(raw: Mapping[str, Any], sliding: list[bool], model: Mapping[str, Any], where: str) -> dict[str, Any]:
    given, layers = {**raw, **_section(raw, "dflash_config", where)}, model["num_hidden_layers"]
    if given.get("sample_from_anchor"):
        raise InputError(f"{where} sets 'sample_from_anchor'. adamk does not run this variant.")
    gaps = len(sliding) - 1
    spread = [round(1 + index * (layers - 4) / gaps) for index in range(gaps + 1)] if gaps else [layers // 2]
    outputs = _after(given.get("target_layer_ids") or spread)
    if not (taps := given.get("aux_hidden_state_layer_ids")) and isinstance(outputs, list) and layers in outputs:
        raise InputError(f"{where} reads the model's last layer after its norm. adamk does not run this variant.")
    causal = [slides and not given.get("sliding_window_non_causal") for slides in sliding]
    return {
        "taps": taps or outputs,
        "block": given.get("block_size", 16),
        "mask_token": given.get("mask_token_id"),
        "bidirectional": [int(not (it if given.get("is_causal") is None else given["is_causal"])) for it in causal],
        "embedding_scale": given.get("input_embedding_scale", 1.0),
    }


def _after(outputs: Any) -> Any:
    """Layers that are numbered by their output, as the layers that read it. Anything else is left to `decode`."""
    is_list = isinstance(outputs, list) and all(type(layer) is int for layer in outputs)
    return [layer + 1 for layer in outputs] if is_list else outputs


def _check(head: DraftHead, model: Mapping[str, Any], where: str) -> None:
    layers = model["num_hidden_layers"]
    if len({*head.taps} & {*range(layers + 1)}) != len(head.taps):
        raise InputError(
            f"The draft reads the inputs of layers {list(head.taps)}, which must be different ones of the model's "
            f"{layers}. {_FOR_THIS_MODEL}"
        )
    if head.kind == "dflash" and (head.block < 2 or not 0 <= head.mask_token < head.vocabulary):
        raise InputError(f"{where}: 'block_size' must be 2 or more, and 'mask_token_id' a token of the model.")
    if any(both and 0 < size < MOST_ROWS for both, size in zip(head.bidirectional, head.windows, strict=False)):
        raise InputError(f"{where}: 'sliding_window' is below {MOST_ROWS}. adamk does not run this variant.")
