"""A stand-in for vLLM's GPU model runner, for machines that lack vLLM. It is not the engine.

It calls a model as vLLM 0.35's does: a profiling pass, a warm-up and a full CUDA graph for each size, padded rows,
prompts in piecewise graphs, and `compute_logits` outside the graphs. tests/vllm_engine runs the real one, which has no
graphs and no speculation on a CPU.
"""

import os
import sys
from collections import namedtuple
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from math import log
from types import ModuleType
from types import SimpleNamespace as Bag
from unittest import mock

import torch
from torch import nn
from torch.nn.functional import linear, rms_norm, silu
from transformers import AutoConfig

Mode = Enum("Mode", "NONE PIECEWISE FULL FULL_AND_PIECEWISE")
ORDERS = {"LBNHC": (0, 1, 3, 2, 4), "LBHNC": (0, 1, 2, 3, 4), "BHLNC": (1, 2, 0, 3, 4)}
"""Physical orders of the axes layer, block, head, token and content."""
CONTEXT = Bag(attn_metadata=None, slot_mapping={}, is_padding=None, cudagraph_runtime_mode=Mode.NONE)


@dataclass
class Metadata:
    num_actual_tokens: int
    max_query_len: int
    query_start_loc: torch.Tensor
    max_seq_len: int
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    scheduler_metadata: None = None


class Attention(nn.Module):
    """It reads nothing back from the device, so that it can be captured."""

    def __init__(self, layer_name, backend):
        super().__init__()
        self.layer_name, self.kv_cache, self.sliding_window = layer_name, torch.empty(0), None
        self.get_attn_backend = lambda: Bag(get_name=lambda: backend)

    def forward(self, q, k, v):
        if CONTEXT.attn_metadata is None:
            return torch.zeros_like(q)
        metadata, slots = CONTEXT.attn_metadata[self.layer_name], CONTEXT.slot_mapping[self.layer_name]
        assert metadata.num_actual_tokens <= len(q)
        cache, tokens = self.kv_cache, torch.arange(len(q), device=q.device)
        size = cache.shape[2]
        # A token without a slot puts back what lies in a slot of the null block.
        where = torch.where(slots >= 0, slots, 0)
        old = cache[where // size, :, where % size]
        cache[where // size, :, where % size] = torch.where(slots[:, None, None] >= 0, torch.cat((k, v), -1), old)
        mixed, starts = torch.zeros_like(q), metadata.query_start_loc
        at = torch.arange(metadata.max_seq_len, device=q.device)
        for row, length in enumerate(metadata.seq_lens):
            seen = cache[metadata.block_table[row, at // size].long(), :, at % size]
            seen = torch.where(at[:, None, None] < length, seen, 0).float()
            keys, values = seen.repeat_interleave(q.shape[1] // k.shape[1], 1).chunk(2, -1)
            scores = torch.einsum("qhd,khd->hqk", q.float(), keys) * q.shape[-1] ** -0.5
            scores = scores.masked_fill(at > (tokens + length - starts[row + 1])[:, None], -1e30)
            mine = (starts[row] <= tokens) & (tokens < starts[row + 1]) & (tokens < metadata.num_actual_tokens)
            found = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(q.dtype)
            mixed = torch.where(mine[:, None, None], found, mixed)
        return mixed


class Qwen3ForCausalLM(nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        names = (f"model.layers.{layer}.self_attn.attn" for layer in range(config.num_hidden_layers))
        self.attentions = nn.ModuleList(Attention(name, vllm_config.backend) for name in names)

    def load_weights(self, weights, device, dtype):
        """Stacks the projections, and pads the vocabulary with NaN."""
        tensors = {name: tensor.to(device, dtype, copy=True) for name, tensor in weights.items()}
        for stack, parts in (("qkv_proj", ("q_proj", "k_proj", "v_proj")), ("gate_up_proj", ("gate_proj", "up_proj"))):
            for name in [name for name in tensors if f".{parts[0]}." in name]:
                tensors[name.replace(parts[0], stack)] = torch.cat(
                    [tensors.pop(name.replace(parts[0], p)) for p in parts]
                )
        for name in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
            tensors[name] = torch.cat((tensors[name], torch.full_like(tensors[name][:5], torch.nan)))
        for name, tensor in tensors.items():
            *path, leaf = name.split(".")
            module = self
            for part in path:
                if not hasattr(module, part):
                    module.add_module(part, nn.Module())
                module = getattr(module, part)
            module.register_parameter(leaf, nn.Parameter(tensor, requires_grad=False))

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        config, size = self.config, self.config.head_dim
        if CONTEXT.cudagraph_runtime_mode == Mode.PIECEWISE:
            assert input_ids.data_ptr() == CONTEXT.ids.data_ptr(), "A graph reads the buffer that it was captured with."
            CONTEXT.piecewise_runs += 1
        exponents = torch.arange(0, size, 2, device=positions.device).repeat(2) / size
        angles = positions[:, None, None] * torch.exp(-exponents * log(config.rope_parameters["rope_theta"]))

        def norm(x, module):
            return rms_norm(x.float(), x.shape[-1:], eps=config.rms_norm_eps).to(x.dtype) * module.weight

        def rotate(x):
            low, high = x.chunk(2, -1)
            return (x * angles.cos() + torch.cat((-high, low), -1) * angles.sin()).to(x.dtype)

        x = self.model.embed_tokens.weight[input_ids.long()]
        for index, attention in enumerate(self.attentions):
            layer = self.model.layers.get_submodule(str(index))
            own = layer.self_attn
            heads = linear(norm(x, layer.input_layernorm), own.qkv_proj.weight).view(len(x), -1, size)
            q, k, v = heads.split((config.num_attention_heads, *[config.num_key_value_heads] * 2), 1)
            mixed = attention(rotate(norm(q, own.q_norm)), rotate(norm(k, own.k_norm)), v)
            x = x + linear(mixed.flatten(1), own.o_proj.weight)
            gate, up = linear(norm(x, layer.post_attention_layernorm), layer.mlp.gate_up_proj.weight).chunk(2, -1)
            x = x + linear(silu(gate) * up, layer.mlp.down_proj.weight)
        return norm(x, self.model.norm)

    def compute_logits(self, hidden_states):
        head = getattr(self, "lm_head", self.model.embed_tokens)
        return linear(hidden_states, head.weight[: self.config.vocab_size])


class DefaultModelState:
    def __init__(self, vllm_config, model, max_num_reqs, device):
        self.vllm_config, self.model, self.max_num_reqs, self.device = vllm_config, model, max_num_reqs, device
        self.built = 0

    def preprocess_state(self):
        pass

    def prepare_attn(self, input_batch, cudagraph_mode, block_tables, metadata):
        self.built += 1
        return {attention.layer_name: metadata() for attention in self.model.attentions}


SamplerOutput = namedtuple("SamplerOutput", "sampled_token_ids logprobs_tensors num_nans num_sampled num_rejected")


@contextmanager
def stand_in(version="0.35.0"):
    """The modules of vLLM that the plugin imports. Gives the registry of model classes."""
    qwen3 = "vllm.model_executor.models.qwen3"
    models = {"Qwen3ForCausalLM": Bag(module_name=qwen3, class_name="Qwen3ForCausalLM")}

    def register_model(architecture, target):
        models[architecture] = Bag(module_name=target.split(":")[0], class_name=target.split(":")[1])

    contents = {
        "vllm": {"__version__": version, "ModelRegistry": Bag(models=models, register_model=register_model)},
        "vllm.forward_context": {"get_forward_context": lambda: CONTEXT},
        "vllm.platforms": {"current_platform": Bag(is_cuda=lambda: True)},
        "vllm.v1.worker.gpu.model_states.default": {"DefaultModelState": DefaultModelState},
        "vllm.v1.worker.gpu.sample.output": {"SamplerOutput": SamplerOutput},
        "vllm.v1.core.sched.scheduler": {"Scheduler": type("Scheduler", (), {"update_from_output": lambda: None})},
        qwen3: {"Qwen3ForCausalLM": Qwen3ForCausalLM},
    }
    for name, content in contents.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(content)
    try:
        with mock.patch.dict(os.environ):
            yield models
    finally:
        for name in contents:
            del sys.modules[name]


def engine_config(folder, dtype, max_model_len, backend="FLASH_ATTN"):
    model = Bag(hf_config=AutoConfig.from_pretrained(folder), dtype=dtype, max_model_len=max_model_len)
    model.model, model.runner_type = str(folder), "generate"
    model.enable_prompt_embeds = model.enable_sleep_mode = model.supports_multimodal_inputs = False
    kinds = ("tensor", "pipeline", "data", "prefill_context", "decode_context")
    return Bag(
        model_config=model,
        parallel_config=Bag(**{f"{kind}_parallel_size": 1 for kind in kinds}),
        offload_config=Bag(uva=Bag(cpu_offload_gb=0), prefetch=Bag(offload_group_size=0)),
        cache_config=Bag(cache_dtype="auto", kv_cache_memory_bytes=None, resolved_gpu_memory_utilization=0.92),
        load_config=Bag(load_format="auto"),
        compilation_config=Bag(cudagraph_mode=Mode.FULL_AND_PIECEWISE),
        **dict.fromkeys(
            f"{it}_config" for it in ("speculative", "lora", "kv_transfer", "weight_transfer", "watermark")
        ),
        backend=backend,
        copies_lengths=False,
    )


class Runner:
    """`step` takes tokens by request, a prompt for one that is new, and gives float32 logits in the same order.

    With a `speculative_config`, full graphs take a token and its draft for each request, and give logits for all.
    With `copies_lengths`, the metadata has them in a buffer of its own, as a recurrent layer's has its blocks.
    """

    def __init__(self, config, weights, device, graph_sizes, block_size, order="LBNHC"):
        entry = sys.modules["vllm"].ModelRegistry.models["Qwen3ForCausalLM"]
        model = getattr(sys.modules[entry.module_name], entry.class_name)(vllm_config=config)
        model.load_weights(weights, device, config.model_config.dtype)
        getattr(model, "process_weights_after_loading", lambda: None)()
        self.model, self.config, self.device = model, config, torch.device(device)
        kind = getattr(model, "get_model_state_cls", lambda: DefaultModelState)()
        self.state = kind(config, model, max(graph_sizes), self.device)
        self.sizes, self.block_size, self.order = sorted(graph_sizes), block_size, ORDERS[order]
        self.longest, rows = config.model_config.max_model_len, self.sizes[-1]
        self.width = -(-self.longest // block_size)
        self.each = 1 + getattr(config.speculative_config, "num_speculative_tokens", 0)

        def buffer(*shape, dtype=torch.int32):
            return torch.zeros(shape, dtype=dtype, device=device)

        self.ids, self.positions, self.slots = (
            buffer(rows * self.longest, dtype=t) for t in (torch.int32, *[torch.int64] * 2)
        )
        self.lengths, self.starts, self.tables = buffer(rows), buffer(rows + 1), buffer(rows, self.width)
        self.seen_lengths = buffer(rows) if config.copies_lengths else self.lengths
        self.hidden = buffer(rows * self.each, model.config.hidden_size, dtype=config.model_config.dtype)
        self._forward(None, rows, Mode.NONE)
        self.replace_cache(rows * self.width + 3)

    @torch.inference_mode()
    def replace_cache(self, blocks):
        """Free blocks hold NaN, and are given out in a shuffled order. Block 0 is the null block."""
        config = self.model.config
        shape = (config.num_hidden_layers, blocks, config.num_key_value_heads, self.block_size, 2 * config.head_dim)
        pool = self.hidden.new_full([shape[axis] for axis in self.order], torch.nan)
        self.pool = pool.permute([self.order.index(axis) for axis in range(5)])
        self.pool[:, 0] = 0
        for attention, cache in zip(self.model.attentions, self.pool, strict=True):
            attention.kv_cache = cache
        self.free = (1 + torch.randperm(blocks - 1, generator=torch.Generator().manual_seed(0))).tolist()
        self.blocks, self.cached, self.graphs = {}, {}, {}
        for size in reversed(self.sizes):
            each, tokens = self.each, size * self.each
            starts = list(range(0, tokens + 1, each))
            self._fill([1] * tokens, [*range(each)] * size, [-1] * tokens, [each] * size, starts, [[]] * size)
            metadata = self._prepare(size, tokens, each, Mode.NONE)
            self._forward(metadata, tokens, Mode.NONE)
            self._forward(metadata, tokens, Mode.PIECEWISE)
            assert CONTEXT.piecewise_runs == 1, "The engine's layers must be in its piecewise graph."
            self.graphs[size] = self._capture(metadata, tokens)

    @torch.inference_mode()
    def step(self, batch):
        ids, positions, slots, lengths, starts, tables = [], [], [], [], [0], []
        decoding = all(request in self.cached and len(tokens) == self.each for request, tokens in batch.items())
        for request, tokens in batch.items():
            own, first = self.blocks.setdefault(request, []), self.cached.get(request, 0)
            self.cached[request] = end = first + len(tokens)
            own += [self.free.pop() for _ in range(len(own) * self.block_size, end, self.block_size)]
            ids, positions = ids + tokens, positions + list(range(first, end))
            slots += [own[at // self.block_size] * self.block_size + at % self.block_size for at in range(first, end)]
            lengths, starts, tables = [*lengths, end], [*starts, len(ids)], [*tables, own]
        size = next((size for size in self.sizes if size >= len(batch)), 0) if decoding else 0
        padding, most = max(size - len(batch), 0), max(map(len, batch.values()))
        # Rows that pad a graph keep whatever token was in their place.
        count = size * self.each or (len(ids) if most == 1 else -(-len(ids) // 4) * 4)
        slots += [-1] * (count - len(ids))
        self._fill(ids, positions, slots, lengths + [0] * padding, starts + [len(ids)] * padding, tables)
        self.state.preprocess_state()
        if size:
            self._prepare(size, count, most, Mode.FULL)
            self.graphs[size]()
            wanted = self.hidden[: len(ids)]
        else:
            mode = Mode.NONE if most == 1 else Mode.PIECEWISE
            hidden = self._forward(self._prepare(len(batch), len(ids), most, mode, count), count, mode)
            wanted = hidden[self.starts[1 : len(batch) + 1].long() - 1]
        logits = self.model.compute_logits(wanted)
        result = logits.to(torch.float32, copy=True)
        logits.fill_(torch.nan)  # The sampler changes them in place.
        return result

    @torch.inference_mode()
    def finish(self, request):
        del self.cached[request]
        self.pool[:, self.blocks[request]] = torch.nan
        self.free += self.blocks.pop(request)

    def _fill(self, ids, positions, slots, lengths, starts, tables):
        buffers = (self.ids, self.positions, self.slots, self.lengths, self.starts)
        self.tables.zero_()
        for buffer, values in (
            *zip(buffers, (ids, positions, slots, lengths, starts), strict=True),
            *zip(self.tables, tables, strict=False),
        ):
            buffer[: len(values)] = torch.tensor(values)

    def _prepare(self, rows, tokens, most, mode, padded=None):
        def metadata():
            lengths = self.seen_lengths[:rows].copy_(self.lengths[:rows])
            inputs = lengths, self.tables[:rows], self.slots[: padded or tokens]
            return Metadata(tokens, most, self.starts[: rows + 1], self.longest, *inputs)

        batch = Bag(seq_lens=self.lengths[:rows], query_start_loc=self.starts[: rows + 1])
        batch.num_tokens_after_padding, batch.num_reqs_after_padding = tokens, rows
        return self.state.prepare_attn(batch, mode, (self.tables[:rows],), metadata)

    @torch.inference_mode()
    def _forward(self, metadata, tokens, mode):
        CONTEXT.attn_metadata, CONTEXT.cudagraph_runtime_mode = metadata, mode
        CONTEXT.ids, CONTEXT.piecewise_runs = self.ids, 0
        CONTEXT.slot_mapping = {name: each.slot_mapping for name, each in (metadata or {}).items()}
        inputs = {"input_ids": self.ids[:tokens], "positions": self.positions[:tokens]}
        return self.model(**inputs, inputs_embeds=None, intermediate_tensors=None)

    def _capture(self, metadata, size):
        def run():
            self.hidden[:size] = self._forward(metadata, size, Mode.FULL)

        if self.device.type == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                run()
            return graph.replay
        run()

        def replay():
            """A CPU has no graphs. The model runs again, but leaves the adapter's attributes as a replay would."""
            with mock.patch.dict(vars(getattr(self.model, "adamk", Bag()))):
                run()

        return replay
