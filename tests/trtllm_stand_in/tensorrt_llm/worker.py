"""Loads a model as the engine's worker does, and generates greedily."""

import gc
import os
import weakref
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from tensorrt_llm._torch import kv_cache
from tensorrt_llm._torch.model_engine import ModelEngine
from tensorrt_llm._torch.models.modeling_utils import get_registered_model_class, register_external_model_modules
from tensorrt_llm._torch.pyexecutor.py_executor import LlmRequest, PyExecutor
from transformers import AutoConfig


class Worker:
    def __init__(self, model, args, device, weights, manager):
        self.args = args
        device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.model = _load(Path(model), args, device, weights)
        self.engine = ModelEngine(self.model, args, device)

        version2 = args.kv_cache_config.use_kv_cache_manager_v2
        self.manager_class = manager or (kv_cache.KVCacheManagerV2 if version2 else kv_cache.KVCacheManager)
        self.replace_cache(spare_blocks=1)  # This one only serves to measure memory.
        self.replace_cache(spare_blocks=9)

    def replace_cache(self, spare_blocks):
        args, config, engine = self.args, self.model.config, self.engine
        if engine.manager:
            old = weakref.ref(engine.manager.pool.untyped_storage())
            engine.release()
            gc.collect()
            assert old() is None, "The old pool is still held, so the new one might not fit."
        # Only speculation adds to it (_torch/pyexecutor/py_executor_creator.py, 00458fc2).
        longest = args.max_seq_len
        tokens_per_block = args.kv_cache_config.tokens_per_block
        manager = self.manager_class(
            config.num_hidden_layers,
            config.num_key_value_heads,
            self.model.model.layers[0].self_attn.size,
            config.dtype,
            engine.device,
            args.max_batch_size * -(-longest // tokens_per_block) + spare_blocks,
            tokens_per_block,
            longest,
            args.kv_cache_config.max_attention_window,
        )
        engine.use(manager)

    def generate(self, inputs, sampling_params):
        sampling = sampling_params if isinstance(sampling_params, list) else [sampling_params] * len(inputs)
        requests = [LlmRequest(index, prompt, sampling[index].max_tokens) for index, prompt in enumerate(inputs)]
        PyExecutor(self.engine, self.args.max_batch_size).run(requests)
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=each.sent)], error=each.error) for each in requests]

    def shutdown(self):
        self.engine.release()


_hosted = None
"""The worker of a spawned process."""


def start(model, args, device, external_modules):
    """In the order of `worker_main` (executor/worker.py, since NVIDIA/TensorRT-LLM#18284). Gives the model's class."""
    global _hosted
    os.environ.update(args.env_overrides)
    register_external_model_modules(external_modules)
    _hosted = Worker(model, args, device, None, None)
    return name_of(type(_hosted.model))


def call(method, *arguments):
    return getattr(_hosted, method)(*arguments)


def name_of(cls):
    return f"{cls.__module__}.{cls.__name__}"


def _load(folder, args, device, weights):
    config = AutoConfig.from_pretrained(folder)
    config._name_or_path = str(folder)
    config.dtype = getattr(torch, args.model_kwargs["dtype"]) if "dtype" in args.model_kwargs else config.dtype
    sizes = (args.tensor_parallel_size, args.pipeline_parallel_size, args.context_parallel_size)
    kv_format = {"auto": None, "fp8": "FP8"}[args.kv_cache_config.dtype]
    model_config = SimpleNamespace(
        pretrained_config=config,
        mapping=SimpleNamespace(**dict(zip(("tp_size", "pp_size", "cp_size"), sizes, strict=True))),
        quant_config=SimpleNamespace(quant_algo=None, kv_cache_quant_algo=kv_format),
        max_seq_len=args.max_seq_len,
        attn_backend=args.attn_backend,
        spec_config=args.speculative_config,
        lora_config=args.lora_config,
        sparse_attention_config=args.sparse_attention_config,
    )
    # _torch/models/modeling_auto.py, 00458fc2
    if (cls := get_registered_model_class(config.architectures[0])) is None:
        raise ValueError(f"Unknown architecture for AutoModelForCausalLM: {config.architectures[0]}")
    with torch.device("meta"):
        model = cls(model_config)
    files = folder.glob("*.safetensors")
    model.load_weights(weights or {name: x for file in files for name, x in load_file(file).items()}, device)
    model.post_load_weights()
    # The hooks of a model's modules run after its own, and may replace their weights.
    linear = model.model.layers[0].self_attn.o_proj
    stale, linear.weight = linear.weight, torch.nn.Parameter(linear.weight.clone(), requires_grad=False)
    stale.fill_(torch.nan)
    if args.torch_compile_config is not None:
        # Only the decoder is compiled, for all steps or for prefill alone (_torch/pyexecutor/engine/model_setup.py,
        # 0a02f20b).
        compiled = torch.compile(model.model, backend="eager")
        if args.torch_compile_config.get("compile_only_piecewise_graphs"):
            object.__setattr__(model.model, "compiled_model", compiled)
        else:
            model.model = compiled
    return model
