"""Refuses a request whose working memory the plan has not counted and the card cannot spare.

Running out in the middle of a step would fail every request.
"""

import torch

from adamk.artifact.artifact import Artifact
from adamk.graph import cost
from adamk.runtime.kv_cache import room_for_cache
from adamk.runtime.serving.api import ParameterError, Request
from adamk.scheduling.memory.workspace import pass_bytes, workspace_in
from adamk.scheduling.rows import SCORED_TOKENS

_COPIES, _FLOAT_BYTES = 4, 4
"""Of a scored token's logits, and of its widest activation."""


def spare_bytes(device: torch.device) -> int:
    """With what PyTorch holds for reuse."""
    if device.type != "cuda":
        return room_for_cache(device)[0]
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def check_headroom(request: Request, artifact: Artifact, spare: int) -> None:
    graph, planned = artifact.graph, artifact.record.deployment.beam.width or 0
    if request.beam and request.beam.width > planned:
        parameter, work = "width", f"A beam of {request.beam.width}"
        needed = cost.search_bytes(graph, request.beam.width)
    elif request.sampling.prompt_logprobs is not None:
        parameter, work = "prompt_logprobs", "Scoring a prompt"
        row_bytes = (graph.vocabulary + cost.widest_value(graph)) * _FLOAT_BYTES
        needed = _COPIES * SCORED_TOKENS * row_bytes
        needed += pass_bytes(graph, workspace_in(graph, SCORED_TOKENS, 1, artifact.max_context))
    else:
        return
    if needed > spare:
        raise ParameterError(
            parameter,
            f"{work} takes {needed / 2**20:,.0f} MiB to work in, and this server has {spare / 2**20:,.0f} MiB to "
            "spare. Its operator can make room with a smaller KV cache.",
        )
