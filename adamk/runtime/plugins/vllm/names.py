"""From vLLM's names for a model's parameters to those of the artifact's graph, which are the checkpoint's."""

from collections.abc import Mapping
from functools import reduce

from torch import Tensor

from adamk.checkpoint.tensors.multimodal import text_names

_RENAMED = {
    "gpt_neox": {"model.": "gpt_neox."},
    "gpt_oss": {".attn.": ".self_attn.", "model.embedding.": "model.embed_tokens."},
    "modernbert-decoder": {"opaque_head.": "", "lm_head.bias": "decoder.bias"},
    "nemotron_h": {"model.embed_tokens.": "model.embeddings."},
}
"""By `model_type`."""


def by_graph_names(parameters: Mapping[str, Tensor], model_type: str) -> dict[str, Tensor]:
    """Of a multimodal model, only the text model's."""
    renamed = _RENAMED.get(model_type, {}).items()
    return {
        reduce(lambda name, pair: name.replace(*pair), renamed, alone): parameters[theirs]
        for theirs, alone in text_names(parameters).items()
    }
