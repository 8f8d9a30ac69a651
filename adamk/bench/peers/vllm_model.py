"""The config.json from which vLLM builds an artifact's model, with dummy weights in the same formats."""

from typing import Any

from adamk.artifact.artifact import Artifact
from adamk.artifact.vllm import engine_options
from adamk.checkpoint.quantisation.settings import CONFIG_KEYS, KEY
from adamk.errors import InputError
from adamk.graph import Graph
from adamk.graph.codecs import WHOLE_ROW, WeightFormat
from adamk.graph.quantised import linears

_HEAD = r"re:(.*\.)?lm_head$"
_ROUTER = r"re:.*\.(gate|router|router\.layer)$"


def model_config(artifact: Artifact) -> dict[str, Any]:
    """The formats are the graph's, as adamk may have packed more than the checkpoint did."""
    config = {key: value for key, value in artifact.model_config.items() if key not in CONFIG_KEYS}
    config["dtype"] = engine_options(artifact)["dtype"]
    if not config.get("architectures"):  # vLLM would take the model without its head.
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]]]
    if any(form.is_fp4 for form in artifact.graph.formats().values()):
        return config | {KEY: _own_settings(artifact)}
    layers, head = _formats(artifact.graph)
    if head:  # A packed head is a copy of a tied table in adamk too.
        config["tie_word_embeddings"] = False
    parts = ("layers", "Linear", layers), ("head", _HEAD, head)
    if groups := {name: _group(target, form) for name, target, form in parts if form}:
        config[KEY] = {
            "quant_method": "compressed-tensors",
            "format": next(iter(groups.values()))["format"],
            "config_groups": groups,
            "ignore": [_ROUTER] if head else [_ROUTER, _HEAD],
        }
    return config


def _own_settings(artifact: Artifact) -> Any:
    """vLLM picks its kernels for 4-bit floats by the checkpoint's method."""
    model = artifact.record.deployment.model
    if KEY not in artifact.model_config or model.head_quantization or model.quantization_rules:
        raise InputError("adamk can give it 4-bit floats only as a checkpoint has them, with nothing else rounded.")
    return artifact.model_config[KEY]


def _formats(graph: Graph) -> tuple[WeightFormat | None, WeightFormat | None]:
    """Of the layers' matrices, and of the head. None is 16 bits."""
    formats = graph.formats()
    found = [(formats.get(weight.in_layer(layer or 0)), layer) for _, weight, layer in linears(graph)]
    layers = {form for form, layer in found if layer is not None}
    if len(layers) > 1:
        raise InputError("The layers' matrices differ in format, and adamk can give it only one format for them all.")
    return layers.pop(), next(form for form, layer in found if layer is None)


def _group(target: str, form: WeightFormat) -> dict[str, Any]:
    """Activations stay in 16 bits, as in adamk."""
    floats = form.codes == "fp8"
    scales: dict[str, Any]
    if form.group == WHOLE_ROW:
        scales = {"strategy": "channel"}
    elif floats:  # vLLM has no FP8 with a scale for each group of one row.
        scales = {"strategy": "block", "block_structure": [128, form.group]}
    else:
        scales = {"strategy": "group", "group_size": form.group}
    return {
        "targets": [target],
        "format": "float-quantized" if floats else "pack-quantized",
        "weights": {"type": "float" if floats else "int", "num_bits": form.bits, "symmetric": form.symmetric, **scales},
    }
