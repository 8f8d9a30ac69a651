"""An artifact's weights, brought onto a device that has been checked for them."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from adamk.artifact.artifact import Artifact
from adamk.checkpoint.heads import head_of
from adamk.checkpoint.tensors.headers import FLOATS, StoredTensor
from adamk.errors import DoesNotFitError, UnavailableError
from adamk.graph import cost
from adamk.graph.codecs import ELEMENT_BYTES
from adamk.graph.quantised import own_copies
from adamk.registry import obtain
from adamk.runtime.rebuild import require_runnable
from adamk.runtime.runner import Capacity, ModelRunner, open_runner
from adamk.runtime.weights.dtypes import tensor_types, torch_dtype
from adamk.runtime.weights.given import adopt_weights, random_weights, usable
from adamk.runtime.weights.heads import head_weights
from adamk.runtime.weights.lossless import (
    MAY_CHANGE,
    NO_ROOM,
    Copies,
    beside_weights,
    copies_within,
    could_go_stale,
    pass_through_codec,
)
from adamk.runtime.weights.sources import OTHER_WAYS, FoundWeights, TokenizerSource, find_mtp, find_weights
from adamk.runtime.weights.streaming import stream_weights
from adamk.scheduling.memory.window_size import WindowSize

if TYPE_CHECKING:
    from adamk.runtime.ranks.group import RankGroup

Given = str | Path | Mapping[str, Tensor] | None
"""A checkpoint folder, "random", tensors by name, or None for the artifact's own."""


@dataclass(frozen=True)
class Model:
    """An artifact with its weights on a device."""

    artifact: Artifact
    weights: Mapping[str, Tensor]
    tokenizers: TokenizerSource
    end_tokens: frozenset[int]
    notes: tuple[str, ...]
    group: "RankGroup | None" = None
    """Where several cards share the model. The weights are then the first one's."""
    is_random: bool = False
    draft: "Model | None" = None
    copies: Copies | None = None
    """What the kernels read in place of the losslessly packed matrices."""
    found: FoundWeights | None = None
    """Where the weights came from, if that is a checkpoint."""

    @property
    def device(self) -> torch.device:
        return next(iter(self.weights.values())).device

    @property
    def page_bytes(self) -> int:
        """Of a page of the KV cache, with the hidden states and the draft's page that go with it."""
        artifact, element_bytes = self.artifact, next(iter(self.weights.values())).element_size()
        tapped = len(artifact.kernels[0].taps) * artifact.graph.prologue[-1].width
        cached = cost.token_bytes(artifact.graph) * self._widening
        return (cached + tapped * element_bytes) * artifact.page_tokens + (self.draft.page_bytes if self.draft else 0)

    def cache_bytes(self, pages: int, rows: int, chunk_tokens: int) -> int:
        """Of so many pages, less what the layers with a window do without."""
        saved = size.saved_bytes(pages, rows, chunk_tokens) if (size := WindowSize.of(self.artifact)) else 0
        return pages * self.page_bytes - saved * self._widening

    @property
    def _widening(self) -> int:
        """A CPU may cache in float32."""
        element_bytes = next(iter(self.weights.values())).element_size()
        return 1 if self.artifact.graph.caches_fp8 else element_bytes // ELEMENT_BYTES

    def runner(self, capacity: Capacity, cuda_graphs: bool) -> ModelRunner:
        with loading(self.device):
            if self.group:
                return self.group.runner(capacity)
            return open_runner(self.artifact, self.weights, capacity, cuda_graphs, copies=self.copies)


def open_model(
    artifact: str | Path | Artifact, weights: Given, device: str | torch.device, cache_tokens: int | None = None
) -> Model:
    """The first three arguments are those of `adamk.load`. `cache_tokens` is a KV cache in place of the plan's."""
    if not isinstance(artifact, Artifact):
        artifact = obtain(artifact)
    if artifact.sharding:
        from adamk.runtime.ranks.group import open_ranks

        return open_ranks(artifact, weights, str(device), cache_tokens)
    target = usable_device(artifact, str(device), weights if isinstance(weights, Mapping) else {})
    with loading(target):
        return with_copies(load_model(artifact, weights, target), beside_weights(artifact, cache_tokens))


def with_copies(model: Model, later_bytes: int) -> Model:
    """Or else with the kernels that need none, if they would not leave `later_bytes` free."""
    if not model.artifact.record.plain_kernels:
        return model
    if (copies := copies_within(model.artifact, model.weights, later_bytes)) is None:
        return replace(model, artifact=model.artifact.without_copies(), notes=(*model.notes, NO_ROOM))
    return replace(model, copies=copies)


def with_draft(model: Model, cache_tokens: int | None = None) -> Model:
    """On the model's device, or its first. The weights are the draft's own, unless the model's are random."""
    if (draft := model.artifact.draft) is None:
        return model
    try:
        with loading(model.device):
            held = draft.plan.memory.weight_bytes + draft.plan.memory.packed_bytes
            later_bytes = beside_weights(model.artifact, cache_tokens) - held
            return replace(model, draft=with_copies(_load_draft(draft, model), later_bytes))
    except UnavailableError as error:  # The output is the same without it, and the SLO's verdict too.
        speculation = model.artifact.record.deployment.speculation
        note = (
            "The draft model is not in use, so drafts are looked up instead. To do without the hub, deploy with "
            f"bundle_weights=true, or name the draft's folder. {str(error).removesuffix(OTHER_WAYS).strip()}"
        )
        return replace(model, notes=(*model.notes, note if speculation.has_checkpoint else str(error)))


def _load_draft(draft: Artifact, model: Model) -> Model:
    if not (head := head_of(draft.model_config)):
        return load_model(draft, "random" if model.is_random else None, model.device)
    if model.is_random:
        found = None
    elif head.kind != "mtp":
        found = find_weights(draft, None)
    elif not (found := find_mtp(head, draft.graph, model.found)):
        raise UnavailableError("These weights came without an MTP head, so drafts are looked up instead.")
    weights = head_weights(head, draft.graph, found, model.artifact.graph, model.weights)
    return Model(draft, weights, model.tokenizers, model.end_tokens, (), is_random=model.is_random)


@contextmanager
def loading(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DoesNotFitError(f"{device} ran out of memory while loading. Free some, and try again. {error}") from None


def usable_device(artifact: Artifact, name: str, given: Mapping[str, Tensor]) -> torch.device:
    require_runnable(artifact)
    if name == "cpu":
        _check_host_memory(artifact)
        return torch.device(name)
    from adamk.runtime.device import host

    device = host.select_device(name)
    used = ((given.get(name), dtype) for name, (dtype, _) in tensor_types(artifact.graph).items())
    resident = (tensor for tensor, dtype in used if isinstance(tensor, Tensor) and usable(tensor, device, dtype))
    host.check_host(artifact, device, resident_bytes=sum(tensor.nbytes for tensor in resident))
    return device


def _check_host_memory(artifact: Artifact) -> None:
    """The system would let the allocations through, and kill the process once they fill."""
    memory = artifact.plan.memory
    needed = (memory.weight_bytes + memory.cache_bytes + memory.state_bytes) * artifact.gpu.count + memory.draft_bytes
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise DoesNotFitError(
            f"The weights and the KV cache take {needed / 2**30:.1f} GiB, and this machine has "
            f"{installed / 2**30:.1f} GiB of memory. Use a larger machine, or build a smaller model, batch or context."
        )


def load_model(artifact: Artifact, given: Given, device: torch.device) -> Model:
    graph = artifact.graph
    found = None
    if isinstance(given, Mapping):
        weights = adopt_weights(given, graph, device)
        if could_go_stale(artifact, weights, given):
            plan = replace(artifact.plan, memory=replace(artifact.plan.memory, unpacked_bytes=0))
            model = model_of(replace(artifact.without_copies(), plan=plan), weights, None, is_random=False)
            return replace(model, notes=(*model.notes, MAY_CHANGE))
    elif given == "random":
        weights = random_weights(graph, device)
    else:
        found = find_weights(artifact, given)
        weights = stream_weights(found.folder, found.tensors, graph, device, torch_dtype(graph.dtype))
    pass_through_codec(artifact, weights)
    return model_of(artifact, weights, found, is_random=not (found or isinstance(given, Mapping)))


def model_of(artifact: Artifact, weights: Mapping[str, Tensor], found: FoundWeights | None, is_random: bool) -> Model:
    """`found` is where the weights came from, if that is a checkpoint."""
    notes = ["The weights are random, so the output means nothing."] * is_random
    if found:
        notes += [*found.notes, *_conversion_notes(found, artifact)]
    if next(iter(weights.values())).device.type == "cpu":
        notes.append("The megakernel is not in use: on the CPU, PyTorch runs the artifact's graph.")
    # Where the digest covers the checkpoint, no edit of its config.json may move the end of an answer.
    end_tokens = frozenset({*artifact.end_tokens, *(found.end_tokens if found and artifact.text_files is None else ())})
    return Model(
        artifact, weights, TokenizerSource(artifact, found), end_tokens, tuple(notes), is_random=is_random, found=found
    )


def load_own_copies(artifact: Artifact, given: str | Path | None, device: torch.device) -> dict[str, Tensor]:
    """Only the tensors that a plugin cannot borrow from its engine. `given` is a folder, found as for `adamk.load`."""
    graph = artifact.graph
    if not (names := own_copies(graph)):
        return {}
    found = find_weights(artifact, given)
    with loading(device):
        return stream_weights(found.folder, found.tensors, graph, device, torch_dtype(graph.dtype), set(names))


def _conversion_notes(found: FoundWeights, artifact: Artifact) -> list[str]:
    graph, notes = artifact.whole_graph, []
    plain = {name: tensor for name, tensor in found.tensors.items() if isinstance(tensor, StoredTensor)}
    stored, _ = FLOATS[max(plain.values(), key=lambda tensor: tensor.size).dtype]
    if getattr(torch, stored) != torch_dtype(graph.dtype):
        notes.append(f"The weights are stored in {stored} and run in {graph.dtype}, as the artifact was built.")
    if labels := sorted({form.label for name, form in graph.formats().items() if name in plain}):
        notes.append(
            f"Weights were rounded to {' and '.join(labels)} as they loaded. `adamk verify` shows what that costs."
        )
    return notes
