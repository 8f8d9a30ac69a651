"""Whether two configs describe the same computation. Equal shapes do not show it: Code Llama has Llama 2's."""

import json
from collections.abc import Mapping
from typing import Any

from adamk.errors import InputError

# These leave a decode step's result alone, or show in the tensors or in other settings.
_IMMATERIAL = frozenset({
    "architectures", "attention_dropout", "bos_token_id", "dtype", "eos_token_id", "initializer_range",
    "max_position_embeddings", "max_window_layers", "pad_token_id", "pretraining_tp", "quantization_config",
    "router_aux_loss_coef", "router_jitter_noise", "tie_word_embeddings", "use_sliding_window",
})  # fmt: skip


def require_same_model(built: Mapping[str, Any], found: Mapping[str, Any], where: str) -> None:
    """Both configs are canonical. Raises InputError naming each setting in which `found` differs."""
    keys = [key for key in sorted({*built, *found} - _IMMATERIAL) if built.get(key) != found.get(key)]
    if "model_type" in keys:
        keys = ["model_type"]
    elif keys or any(built.get(key) != found.get(key) for key in ("use_sliding_window", "max_window_layers")):
        built, found = _with_defaults(built, where), _with_defaults(found, where)
        keys = [key for key in sorted(built.keys() - _IMMATERIAL) if built[key] != found[key]]
    if keys:
        differences = "; ".join(f"'{key}' is {json.dumps(found[key])}, not {json.dumps(built[key])}" for key in keys)
        raise InputError(
            f"{where} describes another model than the artifact's: {differences}. "
            "Build an artifact for these weights, with model.source set to their folder."
        )


def _with_defaults(config: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The settings that the model's family has, as transformers fills them in."""
    from transformers import AutoConfig, PreTrainedConfig  # Slow, so only once the two files differ.

    try:
        settings = AutoConfig.for_model(**json.loads(json.dumps(config)))  # A copy: it edits nested values.
    except Exception as error:  # Its validators raise classes that differ from version to version.
        raise InputError(f"{where} is not valid: {' '.join(str(error).split())}") from None
    known = type(settings)().to_dict().keys() - PreTrainedConfig().to_dict().keys()
    return {key: getattr(settings, key, None) for key in known}
