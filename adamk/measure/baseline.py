"""The step as fast as PyTorch alone runs it: joined weights, contiguous KV, compiled layers in one CUDA graph."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamk.graph import CARRIED
from adamk.graph.ops import Attention, Positional, Recurrent
from adamk.measure.dense import apply, by_position
from adamk.measure.joining import Call, JoinedRun, Joiner, merge_siblings
from adamk.measure.products import Operand, product_names
from adamk.measure.reference import distance
from adamk.measure.timing import Baselines, BaselineTime, median_ms
from adamk.measure.workload import Workload

Operands = Sequence[Sequence[Operand]]
"""For each call of a block, the operands of `dense.apply`."""

COMPILER_OPTIONS: Mapping[str, Mapping[str, Any]] = {
    "cuBLAS": {},
    # With this option the compiler writes its own matrix-vector products, and tunes every kernel on the card.
    "tuned Triton": {"coordinate_descent_tuning": True},
}
_ERROR_LINES = 6


class TorchStep:
    """A workload's step in plain PyTorch. `weights` and `consume` are as for `Joiner`."""

    def __init__(self, weights: MutableMapping[str, Tensor], workload: Workload, consume: bool = False) -> None:
        graph = workload.graph
        joiner = Joiner(graph, weights, workload.batch, consume)
        self._tokens = workload.tokens
        self._prologue, self._epilogue, *self._blocks = map(
            merge_siblings, (graph.prologue, graph.epilogue, *graph.blocks)
        )

        def own(call: Call, layer: int) -> Sequence[Operand]:
            if call.ops[0].is_a(Positional):
                return by_position(call.ops[0], workload.context - 1, workload.device, layer)
            if call.ops[0].is_a(Attention):
                return [tensor.to(joiner.dtype) for tensor in workload.in_view(layer)] + [*joiner.operands(call, layer)]
            if call.ops[0].is_a(Recurrent):
                return [*(weights[it.in_layer(layer)] for it in call.ops[0].weights), *workload.recurrent_state(layer)]
            if call.ops[0].kind == "route":
                # It still works out its own choices, which the compiler cannot know to be unused.
                given = torch.full((workload.batch, call.ops[0].attrs["top"]), -1, device=workload.device)
                biases = [weights[it.in_layer(layer)] for it in call.ops[0].weights]
                return [*biases, given if workload.choices is None else given.copy_(workload.choices[layer])]
            return joiner.operands(call, layer)

        def operands(block: JoinedRun, layer: int = 0) -> Operands:
            return [own(call, layer) for call in block.calls]

        self._first, self._last = operands(self._prologue), operands(self._epilogue)
        self._layers = [(block, operands(self._blocks[block], layer)) for layer, block in enumerate(graph.layer_blocks)]

    def bind(self, **compiler: Any) -> Callable[[], tuple[Tensor, Tensor]]:
        """A function that gives logits and greedy tokens. With arguments for `torch.compile`, it is compiled."""
        blocks, epilogue = self._blocks, self._epilogue

        def layer(hidden: Tensor, block: int, operands: Operands) -> Tensor:
            return run_block(blocks[block], hidden, operands)

        def head(hidden: Tensor, operands: Operands) -> tuple[Tensor, Tensor]:
            logits = run_block(epilogue, hidden, operands)
            return logits, logits.argmax(-1)

        run_layer: Callable[[Tensor, int, Operands], Tensor] = layer
        run_head: Callable[[Tensor, Operands], tuple[Tensor, Tensor]] = head
        if compiler:
            # Every model shares these two functions, and the compiler gives up on a function after a few versions.
            torch.compiler.reset()
            run_layer = torch.compile(layer, fullgraph=True, dynamic=False, **compiler)
            run_head = torch.compile(head, fullgraph=True, dynamic=False, **compiler)

        def step() -> tuple[Tensor, Tensor]:
            with torch.no_grad():
                hidden = run_block(self._prologue, self._tokens, self._first)
                for block, operands in self._layers:
                    hidden = run_layer(hidden, block, operands)
                return run_head(hidden, self._last)

        return step


def time_baselines(
    weights: MutableMapping[str, Tensor], workload: Workload, expected: Tensor, consume: bool = False
) -> Baselines:
    """Each baseline, with its distance from the `expected` logits. On the CPU there is one, and it is not compiled.

    `consume` is as for `Joiner`.
    """
    device, products = workload.device, product_names(workload.graph, workload.batch)
    try:
        model = TorchStep(weights, workload, consume)
    except Exception as error:
        return Baselines(failures=(failure("the PyTorch", error),))
    times, failures = [], []
    for kind, options in COMPILER_OPTIONS.items() if device.type == "cuda" else [("eager", None)]:
        name = " + ".join([*products, kind])
        try:
            times.append(BaselineTime(name, *_time(model, options, device, expected)))
        except Exception as error:  # Triton's errors, and some of the compiler's, are no RuntimeError
            failures.append(failure(f"the {name}", error))
    return Baselines(tuple(times), tuple(failures))


def failure(who: str, error: Exception) -> str:
    cause = "\n".join(str(error).strip().splitlines()[:_ERROR_LINES])
    return f"{who} baseline could not run on this host. {type(error).__name__}: {cause}"


def _time(
    model: TorchStep, options: Mapping[str, Any] | None, device: torch.device, expected: Tensor
) -> tuple[float, float]:
    if options is None:
        step = model.bind()
        return median_ms(step, device), distance(step()[0], expected)
    with torch.cuda.device(device):
        step = model.bind(options=dict(options))
        step()  # compiles and tunes, which it could not while being captured
        captured = torch.cuda.CUDAGraph()
        with torch.cuda.graph(captured):
            logits, _ = step()
        logits.fill_(torch.nan)  # the error must be that of the replays
        return median_ms(captured.replay, device), distance(logits, expected)


def run_calls(calls: Sequence[Call], values: dict[str, Tensor], operands: Operands) -> dict[str, Tensor]:
    """Adds each call's result to `values`."""
    for call, own in zip(calls, operands, strict=True):
        inputs = [part.of(values) for part in call.inputs] or [values[CARRIED]]
        values[call.ops[0].output] = apply(call.ops[0], inputs, own)
    return values


def run_block(block: JoinedRun, carried: Tensor, operands: Operands) -> Tensor:
    return block.result.of(run_calls(block.calls, {CARRIED: carried}, operands))
