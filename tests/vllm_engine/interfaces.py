"""Runs in vLLM's environment. Checks what only its GPU path would call."""

import copy
import dataclasses
import inspect
import re
from types import SimpleNamespace as Bag
from typing import get_args
from unittest.mock import patch

from adamk.runtime.plugins.vllm.checks import _LOOKUPS
from adamk.runtime.plugins.vllm.runner import model_state
from tests.vllm_stand_in import Metadata, SamplerOutput


def check(words):
    """`words` follow `vllm serve`."""
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    _check_model_state("DefaultModelState", is_hybrid=False)
    _check_model_state("MambaHybridModelState", is_hybrid=True)
    _check_sampler()
    parser = make_arg_parser(FlexibleArgumentParser())
    args = parser.parse_args(words)
    assert args.enable_prefix_caching is False
    assert parser.parse_args([*words, "--enable-prefix-caching"]).enable_prefix_caching
    odd = copy.deepcopy(args.compilation_config)
    odd.decode_cudagraph_capture_request_sizes = [1, 3]  # As drafts or batch sizes can be, 3 is off the prompts' grid.
    assert _graphs(odd, 3).decode_cudagraph_capture_request_sizes == [1, 3]
    ours, stock = _graphs(args.compilation_config, args.max_num_seqs), _graphs(type(args.compilation_config)(), 256)
    found = {"context": args.max_model_len, "block_size": args.block_size, "backend": args.attention_backend}
    prefill = [each.prefill_cudagraph_capture_token_sizes for each in (ours, stock)]
    return found | {"graphs": ours.decode_cudagraph_capture_request_sizes, "prefill_graphs": prefill}


def _graphs(compilation, max_num_seqs):
    """With the sizes that vLLM would capture on a GPU."""
    from vllm.config import CUDAGraphMode, VllmConfig

    config = VllmConfig()
    config.model_config, config.compilation_config = Bag(enforce_eager=False, is_diffusion=False), compilation
    config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens = max_num_seqs, 8192
    compilation.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config._set_cudagraph_sizes()
    return compilation


def _check_model_state(base, is_hybrid):
    from vllm.config import CUDAGraphMode
    from vllm.config.speculative import SpeculativeMethod
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata
    from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadata
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_states import resolve_model_state_cls

    for kind in (FlashAttentionMetadata, TritonAttentionMetadata):
        assert Metadata.__annotations__.keys() <= {field.name for field in dataclasses.fields(kind)}
    assert {"num_tokens_after_padding", "num_reqs_after_padding"} <= InputBatch.__annotations__.keys()
    assert set(_LOOKUPS) <= set(get_args(SpeculativeMethod))

    kind = resolve_model_state_cls(None, Bag(get_model_state_cls=lambda: model_state(is_hybrid)))
    (stock,) = kind.__bases__
    assert stock.__name__ == base
    assert list(inspect.signature(stock.prepare_attn).parameters)[1:4] == [
        "input_batch",
        "cudagraph_mode",
        "block_tables",
    ]
    assert list(inspect.signature(stock.custom_sampler).parameters)[1:] == ["sampler"]
    state, announced = object.__new__(kind), []
    adapter = Bag(expect=lambda *both: announced.append(both), replay_reads_only=lambda *_: False)
    state.prefix_caching, state.model = False, Bag(adamk=adapter)
    batch = Bag(num_tokens_after_padding=8, num_reqs_after_padding=2, seq_lens=None, query_start_loc=None)
    with patch.object(stock, "prepare_attn"):
        state.preprocess_state(None, (), None, None)
        for mode in (CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE, CUDAGraphMode.NONE):
            state.prepare_attn(batch, mode, (), for_capture=False)
    assert announced == [((8, 2), False), (None, True), (None, True)]


def _check_sampler():
    """It cannot be built without a GPU. A new setting of its own might be one that a greedy batch needs too."""
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.sample import output, sampler

    assert tuple(it.name for it in dataclasses.fields(output.SamplerOutput))[:-1] == SamplerOutput._fields
    read = {"has_prefill", "num_computed_tokens_np", "num_scheduled_tokens", "prefill_len_np", "idx_mapping_np"}
    assert read | {"seq_lens", "query_start_loc"} <= InputBatch.__annotations__.keys()
    assert set(re.findall(r"self\.(\w+)", inspect.getsource(sampler.Sampler.__call__))) == {
        "compute_nans", "get_logprobs_dims", "sample", "trace_replay_state", "logprobs_mode",
        "logprob_token_ids_state", "req_states", "return_sampling_mask", "sampling_states",
    }  # fmt: skip
    assert "self.needs_logits_processing[" in inspect.getsource(sampler.Sampler.apply_sampling_params)
