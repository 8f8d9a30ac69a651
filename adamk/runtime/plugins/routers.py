"""Finds out which experts an engine chose in a step, so that a reference can follow it through near-ties."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from adamk.graph import Graph
from adamk.graph.ops.expert_products import choices_of, route

Recorder = Callable[[], AbstractContextManager[list[Tensor]]]
"""Meanwhile, its list gets a tensor for each routed layer: the numbers of each token's experts, or all their scores."""


@contextmanager
def record_gates(gates: Sequence[torch.nn.Module]) -> Iterator[list[Tensor]]:
    """For an engine that calls each router as a module, which gives the scores."""
    found: list[Tensor] = []
    with ExitStack() as hooks:
        for gate in gates:
            hooks.callback(gate.register_forward_hook(lambda _, __, scores: found.append(scores.clone())).remove)
        yield found


@contextmanager
def record_runners(runners: Sequence[Any]) -> Iterator[list[Tensor]]:
    """For vLLM's `MoERunner`, which runs as Python even in a compiled model. Some of its kernels route unseen."""
    found: list[Tensor] = []

    def apply(stock: Callable[..., Any], **inputs: Any) -> Any:
        found.append(inputs["router_logits"].clone())
        return stock(**inputs)

    def select(stock: Callable[..., Any], **inputs: Any) -> Any:
        weights, experts = stock(**inputs)
        found[-1] = experts.long().clone()
        return weights, experts

    with ExitStack() as hooks:
        for runner in runners:
            hooks.enter_context(_around(runner, "_apply_quant_method", apply))
            hooks.enter_context(_around(runner.router, "select_experts", select))
        yield found


@contextmanager
def _around(owner: Any, method: str, hook: Callable[..., Any]) -> Iterator[None]:
    stock = getattr(owner, method)
    vars(owner)[method] = lambda **inputs: hook(stock, **inputs)
    try:
        yield
    finally:
        del vars(owner)[method]


def recorded_choices(graph: Graph, weights: Mapping[str, Tensor], recorded: Sequence[Tensor]) -> Tensor | None:
    """`[layers, tokens, top]`, or None if the engine did not show every routed layer."""
    if not (op := graph.route) or len(recorded) != len(graph.routed_layers):
        return None

    def routed(layer: int, found: Tensor) -> Tensor:
        if not found.is_floating_point():
            return torch.cat((found, found), dim=1)
        return route(op, found, *(weights[weight.in_layer(layer)] for weight in op.weights))

    layers = zip(graph.routed_layers, recorded, strict=True)
    return choices_of({layer: routed(layer, found) for layer, found in layers}, graph.layers)
