"""Whether an artifact suits an engine as it is set up. Each error's message is a reason to decline."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.engines import require_servable
from adamk.checkpoint.compare import require_same_model
from adamk.checkpoint.config import canonical_config
from adamk.errors import InputError
from adamk.graph import PACKED_COPY, Graph, Op
from adamk.graph.quantised import orderings
from adamk.runtime.plugins.pool import Pool
from adamk.runtime.plugins.routers import Recorder
from adamk.runtime.rebuild import require_runnable
from adamk.runtime.weights.dtypes import torch_dtype

_STACKS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_MERGED = re.compile(r"merged_proj_\w+")
"""vLLM names any other stack after its parts, each behind its length, as in `merged_proj_2_w1_2_w3`."""


@dataclass(frozen=True)
class Host:
    """What any engine knows at start-up."""

    device: torch.device
    dtype: torch.dtype
    max_context: int
    """The longest sequence that it schedules. A replayed graph cannot hand a longer one back."""
    page_tokens: int | None = None
    """None if it is settled only with the pool."""
    config: Mapping[str, Any] | None = None
    """Its model's config.json, with any overrides. A short comparison would miss a window or a slow frequency."""
    cache_bytes: int | None = None
    """None if its KV cache takes whatever is left."""
    share: float = 1
    """Of a GPU's memory, the most that it will take."""
    changes_weights: bool = False
    """Whether it is set up to drop or replace its weights."""
    recorder: Recorder | None = None
    """For a mixture."""


def check_host(artifact: Artifact, host: Host) -> None:
    require_servable(artifact)
    require_runnable(artifact)
    if host.device.type == "cuda":
        from adamk.runtime.device.host import check_card, describe  # CUDA's bindings are imported only for a GPU.

        check_card(artifact, describe(host.device))
    elif host.device.type != "cpu":
        raise InputError(f"The engine runs on {host.device}, and the megakernel needs a CUDA GPU.")
    if host.config is not None:
        where = "The engine's config"
        require_same_model(artifact.model_config, canonical_config(host.config, where), where)
    # On a CPU, the graph runs in whatever type the engine does.
    if host.device.type == "cuda" and host.dtype != (dtype := torch_dtype(artifact.graph.dtype)):
        raise InputError(f"The engine runs in {host.dtype}, and the artifact in {dtype}. Give the engine that type.")
    if host.max_context > artifact.max_context:
        raise InputError(
            f"The engine takes sequences of {host.max_context:,} tokens, and the artifact {artifact.max_context:,}. "
            f"Lower the engine's limit, or build with batch.max_context={host.max_context}."
        )
    if host.page_tokens is not None:
        _check_page_tokens(artifact, host.page_tokens)


def check_pool(artifact: Artifact, pool: Pool, weights: Mapping[str, Tensor]) -> None:
    graph = artifact.graph
    _check_page_tokens(artifact, pool.page_tokens)
    if (shapes := tuple((shape[1], shape[3]) for shape, _ in pool.layouts)) != graph.cache_shapes:
        found, needed = (
            " and ".join(str((count, *shape)) for shape, count in Counter(each).items())
            for each in (shapes, graph.cache_shapes)
        )
        raise InputError(f"The engine's KV cache has {found} layers, heads and head size, and the artifact {needed}.")
    table = weights[graph.prologue[0].weights[0].name]
    if (pool.dtype, pool.device) != (table.dtype, table.device):
        raise InputError(
            f"The engine's KV cache is {pool.dtype} on {pool.device}, and its weights {table.dtype} on {table.device}. "
            "The kernel needs them alike."
        )


def _check_page_tokens(artifact: Artifact, page_tokens: int) -> None:
    if page_tokens != artifact.page_tokens:
        raise InputError(
            f"The engine's KV blocks hold {page_tokens} tokens, and the kernel's {artifact.page_tokens}. Set the "
            f"engine's block size to {artifact.page_tokens}, or build with batch.page_tokens={page_tokens}."
        )


def weight_views(graph: Graph, parameters: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views by the checkpoint's names. Nothing is copied. What is in `own` is not looked for."""
    finder = _Finder(graph, parameters)
    return {name: own[name] if name in own else finder.view(name) for name in graph.tensors()}


def not_read(graph: Graph, parameters: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters for which the kernel reads `own`, in whole or in part. Engines give them names of their own."""
    finder, borrowed, copied = _Finder(graph, parameters), set[object](), set[object]()
    for name in graph.tensors():
        with suppress(InputError):
            (copied if name in own else borrowed).add(finder.view(name).untyped_storage())
    borrowed -= copied
    return {name: it for name, it in parameters.items() if it.untyped_storage() not in borrowed}


def as_the_engine_has_it(
    graph: Graph, weights: Mapping[str, Tensor], parameters: Mapping[str, Tensor]
) -> tuple[Graph, dict[str, Tensor]] | None:
    """The graph and its weights, with the engine's 16-bit matrices wherever only adamk packs one. None if nowhere."""
    finder, plain = _Finder(graph, parameters), {}
    for name in graph.formats().keys() - {name for order in orderings(graph).values() for name in order.matrices}:
        with suppress(InputError):
            plain[name] = finder.view(name)
    if not plain:
        return None

    def unpacked(op: Op, layers: int) -> Op:
        if op.kind != "linear":
            return op
        matrix, *bias = op.weights
        formats = (None if matrix.in_layer(layer) in plain else matrix.format_in(layer) for layer in range(layers))
        return replace(op, weights=(replace(matrix, formats=tuple(formats)), *bias))

    body = tuple(unpacked(op, graph.layers) for op in graph.body)
    return replace(graph, body=body, epilogue=tuple(unpacked(op, 1) for op in graph.epilogue)), {**weights, **plain}


class _Finder:
    def __init__(self, graph: Graph, parameters: Mapping[str, Tensor]) -> None:
        self._shapes, self._parameters = graph.tensors(), parameters
        merged = {stack for name in parameters for stack in _MERGED.findall(name)}
        self._stacks = _STACKS | {stack: tuple(re.split(r"_\d+_", stack)[1:]) for stack in merged}
        self._table = graph.prologue[0].weights[0].name
        self._by_token = {self._table, *(it.name for op in graph.epilogue if op.kind == "linear" for it in op.weights)}

    def view(self, name: str) -> Tensor:
        shape, stored = self._shapes[name], name.removesuffix(PACKED_COPY)
        view = self._parameters[stored].detach() if stored in self._parameters else self._part(name)
        if name in self._by_token:
            view = view[: shape[0]]
        dtype = self._parameters.get(self._table, view).dtype
        if (tuple(view.shape), view.dtype) != (shape, dtype):
            raise InputError(
                f"The engine's {name} is {view.dtype} {list(view.shape)}, and the artifact needs {dtype} {list(shape)}."
            )
        return view

    def _part(self, name: str) -> Tensor:
        *path, module, kind = name.split(".")
        for stack, parts in self._stacks.items():
            if module in parts and (whole := ".".join([*path, stack, kind])) in self._parameters:
                stacked = self._parameters[whole].detach()
                rows: list[int] = []
                for part in parts:  # Where the values are the keys, the engine has that matrix twice.
                    rows.append(self._shapes.get(".".join([*path, part, kind]), rows[-1:] or [0])[0])
                if len(stacked) != sum(rows):
                    raise InputError(f"The engine's {whole} has {len(stacked)} rows, and the artifact's {sum(rows)}.")
                return stacked.split_with_sizes(rows)[parts.index(module)]
        raise InputError(f"The engine's model has no {name}. Is it quantised, and the artifact not?")
