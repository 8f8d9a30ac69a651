"""A whole request as fast as PyTorch alone runs it: prefill and every step, with nothing between them for the host.

A layer is compiled as two parts, before and after attention. That leaves the growing context out of the compiled code,
so each step attends to exactly its own tokens, with no mask and no new compile.
"""

from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from adamk.errors import InputError
from adamk.graph import CARRIED, Graph
from adamk.graph.ops import Positional
from adamk.measure.baseline import Operands, run_block, run_calls
from adamk.measure.dense import by_position
from adamk.measure.joining import JoinedRun, Joiner, merge_siblings
from adamk.runtime.eager.interpreter import ATTENTION_KERNELS

Request = Callable[[], tuple[Tensor, Tensor]]

_DENSE = torch.contiguous_format


class TorchRequest:
    """It uses up the packed matrices in `weights`. `prompts` is [batch, tokens], and is read anew by each run."""

    def __init__(self, graph: Graph, weights: MutableMapping[str, Tensor], prompts: Tensor, output_tokens: int) -> None:
        (batch, length), device = prompts.shape, prompts.device
        self._attrs = next(op.attrs for op in graph.body if op.kind == "attention")
        if any(0 < window < length + output_tokens for window in self._attrs["windows"]):
            raise InputError(f"The baseline needs attention windows of at least {length + output_tokens} tokens.")
        if graph.pattern or any(op.attrs.keys() & {"cap", "tables"} for op in graph.body):
            raise InputError("The baseline has neither soft caps on attention nor layers that differ.")
        if any(op.kind == "attention" and op.weights for op in graph.body):
            raise InputError("The baseline has no attention sinks.")
        joiner = Joiner(graph, weights, prompts.numel(), consume=True)
        self._prompts = prompts
        self._prologue, self._body, self._epilogue = map(merge_siblings, (graph.prologue, graph.body, graph.epilogue))

        def stored(block: JoinedRun, layer: int = 0) -> Operands:
            return [joiner.operands(call, layer) for call in block.calls]

        self._first, self._last = stored(self._prologue), stored(self._epilogue)
        layers = [stored(self._body, layer) for layer in range(graph.layers)]
        shape = batch, self._attrs["kv_heads"], length + output_tokens, self._attrs["head_dim"]
        self._caches = [[torch.zeros(shape, dtype=joiner.dtype, device=device) for _ in "kv"] for _ in layers]
        self._passes: list[tuple[Tensor, int, list[Operands]]] = []
        for end in range(length, length + output_tokens):
            positions = torch.arange(0 if end == length else end - 1, end, device=device)
            turns = {
                index: by_position(call.ops[0], positions.repeat(batch).view(-1, 1, 1), device, 0)
                for index, call in enumerate(self._body.calls)
                if call.ops[0].is_a(Positional)
            }
            operands: list[Operands] = [[turns.get(index, own) for index, own in enumerate(each)] for each in layers]
            self._passes.append((positions, end, operands))

    def bind(self, **compiler: Any) -> Request:
        """A function that gives the replies and the last logits. With arguments for `torch.compile`, it is compiled.

        Every model shares the compiled functions, and the compiler gives up on one after a few versions: call
        `torch.compiler.reset` between models.
        """
        calls, result, epilogue = self._body.calls, self._body.result, self._epilogue
        middle = next(index for index, call in enumerate(calls) if call.ops[0].kind == "attention")
        early, attention, late = calls[:middle], calls[middle], calls[middle + 1 :]
        kept = {part.value for call in late for part in call.inputs}
        batch, size, scale = len(self._prompts), self._attrs["head_dim"], self._attrs["scale"]

        def before(
            hidden: Tensor, operands: Operands, cache: list[Tensor], positions: Tensor
        ) -> tuple[Tensor, dict[str, Tensor]]:
            values = run_calls(early, {CARRIED: hidden}, operands[:middle])
            q, *new = (part.of(values).view(batch, len(positions), -1, size) for part in attention.inputs)
            for held, heads in zip(cache, new, strict=True):
                held[:, :, positions] = heads.transpose(1, 2)
            return q, {name: value for name, value in values.items() if name in kept}

        def after(values: Mapping[str, Tensor], mixed: Tensor, operands: Operands) -> Tensor:
            return result.of(run_calls(late, {**values, attention.ops[0].output: mixed}, operands[middle + 1 :]))

        def head(hidden: Tensor, operands: Operands) -> tuple[Tensor, Tensor]:
            logits = run_block(epilogue, hidden, operands)
            return logits, logits.argmax(-1)

        parts: list[Callable[..., Any]] = [before, after, head]
        if compiler:
            parts = [torch.compile(part, fullgraph=True, dynamic=False, **compiler) for part in parts]
        run_before, run_after, run_head = parts

        @torch.no_grad()
        def request() -> tuple[Tensor, Tensor]:
            tokens, replies = self._prompts.flatten(), []
            with sdpa_kernel(list(ATTENTION_KERNELS)):
                for positions, end, layers in self._passes:
                    hidden = run_block(self._prologue, tokens, self._first)
                    for operands, cache in zip(layers, self._caches, strict=True):
                        q, values = run_before(hidden, operands, cache, positions)
                        k, v = (held[:, :, :end] for held in cache)
                        mixed = F.scaled_dot_product_attention(
                            q.transpose(1, 2), k, v, is_causal=len(positions) > 1, scale=scale, enable_gqa=True
                        )
                        hidden = run_after(values, mixed.transpose(1, 2).reshape(len(hidden), -1), operands)
                    if len(positions) > 1:
                        hidden = hidden.view(batch, len(positions), -1)[:, -1].clone(memory_format=_DENSE)
                    logits, tokens = run_head(hidden, self._last)
                    replies.append(tokens)
            return torch.stack(replies, dim=1), logits

        return request
