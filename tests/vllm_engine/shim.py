"""Lets vLLM's CUDA wheel run on a CPU, by supplying in PyTorch what its CPU build has in C++.

The scheduler, the block manager, the loader, the models and the model runner stay vLLM's. Attention is this file's,
over pages laid out as vLLM's FLASH_ATTN backend documents them.
"""

import gc
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from unittest.mock import Mock

import torch
from torch.nn.functional import gelu, linear, silu

from tests.vllm_engine import recurrent_shim


def spans(requests, starts):
    """For each row of a batch: its number, its request's number, and where its tokens start and end."""
    bounds = starts.tolist()
    return [(row, request, bounds[row], bounds[row + 1]) for row, request in enumerate(requests.tolist())]


def gather_block_table_cpu(table, output, requests, counts, padded):
    for row, request in enumerate(requests.tolist()):
        output[row, : counts[request]] = table[request, : counts[request]]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, block_size, enabled, no_slot):
    slots.fill_(no_slot)
    for _, request, start, end in spans(requests, starts) if enabled else ():
        at = positions[start:end]
        slots[start:end] = table[request, at // block_size] * block_size + at % block_size


def prepare_prefill_inputs_cpu(ids, upcoming, requests, starts, all_ids, prompt_lengths, computed):
    for _, request, start, end in spans(requests, starts):
        if (done := int(computed[request])) < prompt_lengths[request]:
            ids[start:end] = all_ids[request, done : done + end - start]


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, request, start, end in spans(requests, starts):
        positions[start:end] = computed[request] + torch.arange(end - start)
        lengths[row] = computed[request] + end - start


def prepare_mrope_positions_cpu(positions, of_prompts, shifts, requests, starts, prompt_lengths, computed):
    for _, request, start, end in spans(requests, starts):  # Text has the same position on every axis.
        positions[:, start:end] = computed[request] + torch.arange(end - start)


def combine_sampled_and_draft_tokens_cpu(ids, requests, last_sampled, starts, lengths, prompt_lengths, *drafts):
    for row, request, _, end in spans(requests, starts):
        if lengths[row] > prompt_lengths[request]:
            ids[end - 1] = last_sampled[request].item()
    return starts[1 : len(requests) + 1].long() - 1


def post_update_cpu(requests, computed, last_sampled, bins, sampled, counts, rejected, starts, all_ids, lengths):
    for row, request, start, end in spans(requests, starts):
        if counts[row]:
            last_sampled[request] = all_ids[request, lengths[request]] = sampled[row, 0].item()
            lengths[request] += 1
        computed[request] += end - start - rejected[row]


def gumbel_sample_cpu(logits, *settings):
    return logits.argmax(-1)


def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, all_ids):
    following = torch.zeros(count, dtype=torch.int64)
    for _, request, start, end in spans(requests, starts):
        following[start:end] = all_ids[request, computed[request] + 1 :][: end - start]
    return following


def write_cache(self, layer, keys, values, cache, slots):
    (real,) = torch.where(slots >= 0)
    block_size = cache.shape[2]
    cache[slots[real] // block_size, :, slots[real] % block_size] = torch.cat((keys[real], values[real]), -1)


def attend(self, layer, queries, keys, values, cache, metadata, output, *scales, **more):
    if metadata is None:
        return output.zero_()
    starts, block_size = metadata.query_start_loc.tolist(), cache.shape[2]
    for row, length in enumerate(metadata.seq_lens.tolist()):
        own, at = slice(starts[row], starts[row + 1]), torch.arange(length)
        seen = cache[metadata.block_table[row, at // block_size].long(), :, at % block_size].float()
        k, v = seen.repeat_interleave(queries.shape[1] // seen.shape[1], 1).chunk(2, -1)
        behind = at[length - len(queries[own]) :, None] - at
        hidden = (behind < 0) | (behind >= (layer.sliding_window or length))
        scores = torch.einsum("qhd,khd->hqk", queries[own].float(), k) * self.scale
        if self.logits_soft_cap:
            scores = self.logits_soft_cap * torch.tanh(scores / self.logits_soft_cap)
        scores = scores.masked_fill(hidden, -torch.inf)
        if self.sinks is not None:
            scores = torch.cat((scores, self.sinks[:, None, None].expand(-1, scores.shape[1], 1)), -1)
        output[own] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], v)
    return output


def mla_decode_kvcache_cpu(output, queries, cache, scale, tables, lengths):
    for row, length in enumerate(lengths.tolist()):
        seen = cache[tables[row].long()].flatten(0, 1)[:length].float()
        output[row] = (queries[row].float() @ seen.T * scale).softmax(-1) @ seen[:, : output.shape[-1]]


def product_of_gptq(self, layer, x, bias=None):
    """For 4 bits without zero points, as the checkpoint has them."""
    words, scales, *_ = self._get_weight_params(layer)
    codes = (words[:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
    return linear(x, ((codes - 8) * scales.repeat_interleave(self.config.group_size, 0)).T.to(x.dtype), bias)


def fused_experts(output, x, inward, outward, inner_bias, outer_bias, weights, chosen, activation, *others):
    def product(rows, stack, bias):
        return (stack[chosen.long()] @ rows[..., None])[..., 0] + (0 if bias is None else bias[chosen.long()])

    both = product(x[:, None], inward, inner_bias)
    if activation in ("silu", "gelu_tanh"):
        gate, up = both.chunk(2, -1)
        inner = (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")) * up
    elif activation == "relu2_no_mul":
        inner = both.relu().square()
    else:  # gpt-oss's
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        inner = gate * torch.sigmoid(1.702 * gate) * (up + 1)
    output.copy_((product(inner, outward, outer_bias) * weights[..., None]).sum(1))


@cache
def install():
    from vllm import _cpu_ops
    from vllm.config import model
    from vllm.model_executor.kernels.linear import CPUWNA16LinearKernel
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.models import registry
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends import cpu_attn

    for name, function in globals().items():
        if name.endswith("_cpu"):
            assert hasattr(_cpu_ops, name), name
            setattr(_cpu_ops, name, function)
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    torch.ops._C.gelu_quick = None  # Towers for images look it up as they are built.
    for module in ("got_ocr2.image_processing_got_ocr2", "internvl.video_processing_internvl"):
        sys.modules[f"transformers.models.{module}"] = Mock()  # It needs torchvision.
    # Only x86 needs Triton: any other CPU gets vLLM's plain PyTorch model runner.
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: setattr(layer, "cpu_linear", linear)
    CPUWNA16LinearKernel.process_weights_after_loading = lambda self, layer: None
    CPUWNA16LinearKernel.apply_weights = product_of_gptq
    cpu_moe.cpu_fused_moe, cpu_moe.cpu_prepack_moe_weight = fused_experts, lambda stack, isa: stack
    _allow_ungated_experts(cpu_moe.CPUUnquantizedExperts)
    cpu_attn.ops.cpu_attn_get_scheduler_metadata = lambda **shapes: None
    cpu_attn.CPUAttentionBackendImpl.forward = attend
    cpu_attn.CPUAttentionBackendImpl.do_kv_cache_update = write_cache
    # vLLM starts a process for each model class that it inspects, only so as not to initialise CUDA.
    registry._run_in_subprocess = lambda function: function()
    model.processor_has_attr = lambda *_, **__: False  # Mistral 3's processor needs torchvision.
    # It also collects all garbage a dozen times for each engine, which takes longer than the rest of a start.
    collect = gc.collect
    gc.collect = lambda generation=0: collect(0)
    recurrent_shim.install()
    _adapt_options()


def _allow_ungated_experts(experts):
    """Nemotron 3's. The config's last check refuses them on a CPU."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

    experts._supports_no_act_and_mul = experts._supports_activation = staticmethod(lambda *_: True)

    def checked(config, stock=FusedMoEConfig.__post_init__):
        with suppress(NotImplementedError):
            stock(config)

    FusedMoEConfig.__post_init__ = checked


def _adapt_options():
    """The options that adamk gives vLLM are for a GPU."""
    import vllm

    from adamk.runtime.plugins.vllm.metadata import BACKENDS

    stock = vllm.LLM

    def on_the_cpu(model, compilation_config=(), attention_backend="FLASH_ATTN", **options):
        assert attention_backend in BACKENDS
        options |= {"enforce_eager": True, "distributed_executor_backend": "uni", "kv_cache_memory_bytes": 16 << 20}
        return stock(model, compilation_config=dict(compilation_config) | {"custom_ops": ["none"]}, **options)

    vllm.LLM = on_the_cpu
    BACKENDS.update(("CPU_ATTN", "CPU_MLA"))  # The first has FLASH_ATTN's layout now.


if __name__ == "__main__":  # `python -m tests.vllm_engine.shim MODULE ...` in the place of `python -m MODULE ...`
    install()
    import_module(sys.argv[1]).main(*sys.argv[2:])
