"""A tiny gpt-oss: its config, weights in which every sink, bias and clamp matters, and its published files."""

from dataclasses import replace

import torch

from adamk.graph import Weight
from tests.models import GPT_OSS, tiny_model

QUANTISED = GPT_OSS | {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}


def mxfp4_tensors():
    """In bf16, with random codes and scales in place of the experts' matrices."""
    generator, found = torch.Generator().manual_seed(0), {}
    for name, tensor in tiny_model(GPT_OSS).state_dict().items():
        if tensor.ndim < 3:
            found[name] = tensor.bfloat16()
            continue
        experts, columns, rows = tensor.shape
        shape = experts, rows, columns // 32
        found[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator).byte()
        found[f"{name}_scales"] = torch.randint(120, 123, shape, generator=generator).byte()
    return found


def with_sinks(graph):
    def changed(op):
        sinks = Weight("model.layers.{layer}.self_attn.sinks", (op.attrs["heads"],))
        return replace(op, weights=(sinks,))

    return replace(graph, body=tuple(changed(op) if op.kind == "attention" else op for op in graph.body))


def like_gpt_oss(mixture):
    """Sinks, biases in the router and the experts, and a clamped SwiGLU whose limit is often reached."""

    def changed(op):
        if op.output.startswith("mlp."):
            (matrix,) = op.weights
            return replace(op, weights=(matrix, Weight(matrix.name.replace(".weight", ".bias"), matrix.shape[:-1])))
        if op.output == "gated":
            inputs, attrs = ("mlp.gate_proj", "mlp.up_proj"), {"alpha": 1.702, "limit": 1.25}
            return replace(op, kind="clamped_swiglu", inputs=inputs, attrs=attrs)
        return op

    return with_sinks(replace(mixture, body=tuple(changed(op) for op in mixture.body if op.output != "gate")))
