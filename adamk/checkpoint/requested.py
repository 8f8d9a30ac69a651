"""The formats that `model.quantization` and the keys beside it ask for."""

from collections.abc import Iterator, Mapping

from adamk.errors import InputError
from adamk.graph import LAYER, Graph
from adamk.graph.codecs import MXFP4, NVFP4, WeightFormat
from adamk.graph.quantised import linears
from adamk.spec import ModelSpec, QuantizationRule

# The scales' types are those of most published checkpoints, which a preset's artifact can then load as they are.
FORMATS: Mapping[str, WeightFormat] = {
    "w4a16": WeightFormat("int4", 128, True, "fp16"),
    "w8a16": WeightFormat("int8", 128, True, "fp16"),
    "fp8": WeightFormat("fp8", 128, True, "fp32"),
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
}


def requested_formats(graph: Graph, model: ModelSpec, stored: Mapping[str, WeightFormat]) -> dict[str, WeightFormat]:
    """By matrix. Those that the checkpoint has `stored` packed keep their format: none is quantised twice."""
    rules = model.quantization_rules or ()
    for number, rule in enumerate(rules):
        _check_rule(graph, rule, f"model.quantization_rules.{number}")
    labels = sorted({form.label for form in stored.values()})
    if labels and model.quantization and model.quantization not in labels:
        raise InputError(
            f"model.quantization is {model.quantization}, but the checkpoint is quantised already, as "
            f"{' and '.join(labels)}. Leave the key out, or give the model's 16-bit checkpoint."
        )

    formats = dict(stored)
    for name, weight, layer in linears(graph):
        key, wanted = "model.head_quantization", model.head_quantization
        if layer is not None:
            key, wanted = "model.quantization", None if stored else model.quantization
        asked: str | None = wanted
        for number, rule in enumerate(rules):
            named = not rule.modules or any(_is_in(weight.name, module) for module in rule.modules)
            if named and layer in _layers(graph, rule):
                key, asked = f"model.quantization_rules.{number}", rule.quantization
        if name in stored and asked not in (None, stored[name].label):
            raise InputError(
                f"{key} asks for {asked}, but the checkpoint has '{name}' in {stored[name].label} already. "
                "Leave it out, or give the model's 16-bit checkpoint."
            )
        if name not in stored and asked and asked in FORMATS:
            formats[name] = FORMATS[asked]
    return formats


def _layers(graph: Graph, rule: QuantizationRule) -> list[int]:
    return [layer % graph.layers for layer in rule.layers or range(graph.layers)]


def _inner_name(name: str) -> str:
    """Such as `mlp.down_proj`."""
    return name.rpartition(f"{LAYER}.")[2].removesuffix(".weight")


def _is_in(name: str, module: str) -> bool:
    return f".{module}." in f".{_inner_name(name)}."


def _matrices(graph: Graph) -> Iterator[str]:
    return (weight.name for _, weight, layer in linears(graph) if layer is not None)


def _check_rule(graph: Graph, rule: QuantizationRule, key: str) -> None:
    for layer in rule.layers or ():
        if not -graph.layers <= layer < graph.layers:
            raise InputError(
                f"{key}.layers has {layer}, but the model's layers are 0 to {graph.layers - 1}, or -1 for the last."
            )
    for module in rule.modules or ():
        if not any(_is_in(name, module) for name in _matrices(graph)):
            raise InputError(
                f"{key}.modules has {module!r}, which is none of {', '.join(map(_inner_name, _matrices(graph)))}, "
                "nor a part of their names between dots. For the head, set model.head_quantization."
            )
