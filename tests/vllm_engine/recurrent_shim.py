"""Gated DeltaNet and Mamba-2 for shim.py, a token at a time. The state lies as vLLM's kernels for a GPU keep it."""

import sys
from unittest.mock import MagicMock

import torch
from torch.nn.functional import normalize, silu, softplus


def convolve(inputs, state, taps, bias):
    """`state` is `[taps - 1, columns]`, the oldest first."""
    window = torch.cat((state, inputs[None])).float()
    state.copy_(window[1:])
    return silu((window * taps.view(len(inputs), -1).T).sum(0) + (0 if bias is None else bias))


def tokens_of(starts, blocks, resumes, caches):
    """Each token's number, with its sequence's convolution state and matrices."""
    for row, block in enumerate(blocks.flatten().tolist()):
        states = [cache[block] for cache in caches]
        for state in () if resumes is None or resumes[row] else states:
            state.zero_()
        yield from ((token, *states) for token in range(starts[row], starts[row + 1]) if block)


def gated_delta(mixed, b, a, core_attn_out, name):
    from vllm.forward_context import get_forward_context
    from vllm.utils.torch_utils import _resolve_layer_name

    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    step = context.attn_metadata[layer.prefix]
    rows = step.non_spec_query_start_loc, step.non_spec_state_indices_tensor, step.has_initial_state
    for token, tail, matrices in tokens_of(*rows, layer.kv_cache):
        q, k, v = convolve(mixed[token], tail, layer.conv1d.weight, None).split([*[layer.key_dim] * 2, layer.value_dim])
        group = layer.num_v_heads // layer.num_k_heads
        q, k = (normalize(x.view(layer.num_k_heads, -1), dim=1).repeat_interleave(group, 0)[..., None] for x in (q, k))
        matrices *= (-layer.A_log.exp() * softplus(a[token].float() + layer.dt_bias)).exp()[:, None, None]
        matrices += b[token].sigmoid()[:, None, None] * (v.view(len(k), -1, 1) - matrices @ k) * k.mT
        core_attn_out[token] = (matrices @ q)[..., 0] * layer.head_k_dim**-0.5


def mamba2(layer, projected_states, output):
    from vllm.forward_context import get_forward_context

    if (described := get_forward_context().attn_metadata) is None:
        output.zero_()
        return
    step, heads, size = described[layer.prefix], layer.num_heads, layer.ssm_state_size
    decoding = step.num_decodes
    parts = [(range(decoding + 1), step.state_indices_tensor_d, None)] * bool(decoding)
    if step.num_prefills:
        parts.append((step.query_start_loc_p + decoding, step.state_indices_tensor_p, step.has_initial_states_p))
    for token, tail, matrices in (it for part in parts for it in tokens_of(*part, layer.kv_cache)):
        _, mixed, raw = projected_states[token].split([layer.intermediate_size, tail.shape[1], heads])
        mixed = convolve(mixed, tail, layer.conv1d.weight, layer.conv1d.bias)
        x, *shared = mixed.split([layer.intermediate_size, *[layer.n_groups * size] * 2])
        b, c = (it.view(-1, 1, size).repeat_interleave(heads // layer.n_groups, 0) for it in shared)
        x, time = x.view(heads, -1, 1), softplus(raw.float() + layer.dt_bias)[:, None, None]
        matrices *= (layer.A[:, None, None] * time).exp()
        matrices += time * x * b
        output[token] = (matrices @ c.mT + layer.D[:, None, None] * x).flatten()


def install():
    from transformers.utils import is_torchvision_available
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    gdn_attention.register_cpu_gdn_attention_ops = lambda: None
    torch.ops.vllm.cpu_gdn_attention_core = gated_delta
    MambaMixer2.conv_ssm_forward = mamba2
    if not is_torchvision_available():  # Qwen3.5's module imports it, for images alone.
        sys.modules.update(dict.fromkeys(("torchvision.transforms", "torchvision.transforms.v2"), MagicMock()))
