"""Whether an artifact suits an engine as it is set up. Each error's message is a reason to decline."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.artifact.servable import require_servable
from adamk.checkpoint.compare import require_same_model
from adamk.checkpoint.config import canonical_config
from adamk.errors import InputError
from adamk.runtime.dtypes import torch_dtype
from adamk.runtime.plugins.pool import Pool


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


def check_host(artifact: Artifact, host: Host) -> None:
    require_servable(artifact)
    if host.device.type == "cuda":
        from adamk.runtime.host import check_card, describe  # CUDA's bindings are imported only for a GPU.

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
    found = len(pool.keys), pool.shape[1], pool.shape[3]
    needed = graph.layers, graph.attention.attrs["kv_heads"], graph.attention.attrs["head_dim"]
    if found != needed:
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
