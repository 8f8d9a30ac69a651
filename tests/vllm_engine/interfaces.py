"""Runs in vLLM's environment, on the words after `vllm serve`. Checks what only its GPU path would call."""

import dataclasses
import inspect
import json
import sys
from types import SimpleNamespace as Bag
from unittest.mock import patch

from tests.vllm_engine import shim

if __name__ == "__main__":
    shim.install()
    from vllm.config import CUDAGraphMode
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadata
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_states import resolve_model_state_cls

    from adamk.runtime.plugins.vllm.models import model_state
    from tests.vllm_stand_in import Metadata

    assert Metadata.__annotations__.keys() <= {field.name for field in dataclasses.fields(FlashAttentionMetadata)}
    assert "num_tokens_after_padding" in InputBatch.__annotations__

    kind = resolve_model_state_cls(None, Bag(get_model_state_cls=model_state))
    (stock,) = kind.__bases__
    assert list(inspect.signature(stock.prepare_attn).parameters)[1:3] == ["input_batch", "cudagraph_mode"]
    state, announced = object.__new__(kind), []
    state.model = Bag(adamk=Bag(expect=announced.append))
    with patch.object(stock, "prepare_attn"):
        for mode in (CUDAGraphMode.FULL, CUDAGraphMode.PIECEWISE, CUDAGraphMode.NONE):
            state.prepare_attn(Bag(num_tokens_after_padding=4), mode, for_capture=False)
    assert announced == [4, None, None]

    parser = make_arg_parser(FlexibleArgumentParser())
    args = parser.parse_args(sys.argv[1:])
    assert args.enable_prefix_caching is False
    assert parser.parse_args([*sys.argv[1:], "--enable-prefix-caching"]).enable_prefix_caching
    graphs = args.compilation_config.decode_cudagraph_capture_request_sizes
    found = {"context": args.max_model_len, "block_size": args.block_size, "backend": args.attention_backend}
    print(json.dumps(found | {"graphs": graphs}))
