"""A built artifact, as the runtime and the commands see it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from adamk.artifact.encoding import decode
from adamk.artifact.folder import Folder, damaged, open_folder
from adamk.artifact.graph import SHARDING, graph_from_json, sharding_from_json
from adamk.artifact.kernel import KernelInfo
from adamk.artifact.manifest import DRAFT, MANIFEST, WEIGHTS, is_adapter_file, is_own_weight
from adamk.artifact.plan import Plan
from adamk.artifact.record import (
    GRAPH,
    MODEL_CONFIG,
    PLAN,
    RECORD,
    SHORT_DIGEST,
    WEIGHT_INDEX,
    Record,
    WeightFile,
    WeightIndex,
)
from adamk.graph import Graph
from adamk.graph.sharding import Sharding
from adamk.spec import GpuSpec, SloSpec


@dataclass(frozen=True)
class Artifact:
    """Get one from `adamk.artifact.store.open_artifact`."""

    folder: Folder
    record: Record
    graph: Graph
    """What each card runs."""
    plan: Plan
    model_config: Mapping[str, Any]
    """The model's config.json."""
    weight_files: Mapping[str, WeightFile]
    """The checkpoint's files at the build, by name. Empty when it was built without weights."""
    text_files: Mapping[str, WeightFile] | None
    """The same for its tokenizer, chat template and sampling defaults. None if the digest does not cover them."""
    sharding: Sharding | None = None
    """None on one card."""

    @classmethod
    def from_folder(cls, path: Path, whole: bool = True) -> "Artifact":
        """Unless `whole`, the bundled weights and tokenizer are neither checked nor offered."""
        folder = open_folder(path, whole)
        record = folder.parse(RECORD, _record)
        # Nothing inside the folder vouches for the manifest, but the name that the build gave the folder does.
        stem = record.folder_name(folder.digest)[:-SHORT_DIGEST]
        named = re.fullmatch(f"{re.escape(stem)}([0-9a-f]{{{SHORT_DIGEST}}})", path.name)
        if named and not folder.digest.startswith(f"sha256:{named[1]}"):
            raise damaged(path, MANIFEST, "does not match the digest in the folder's name")
        for kernel in (*record.kernels, *record.plain_kernels, *filter(None, [record.chain_kernel])):
            if kernel.cubin not in folder.blobs:
                raise damaged(path, kernel.cubin, "is not listed in the manifest")
        graph = folder.parse(GRAPH, graph_from_json)
        index = folder.parse(WEIGHT_INDEX, partial(decode, WeightIndex))
        return cls(
            folder,
            record,
            graph,
            folder.parse(PLAN, partial(decode, Plan)),
            folder.parse(MODEL_CONFIG, partial(decode, dict)),
            index.files,
            index.text_files,
            folder.parse(SHARDING, partial(sharding_from_json, graph)) if record.host.gpus > 1 else None,
        )

    def __repr__(self) -> str:
        return f"Artifact({str(self.path)!r}, digest={self.digest!r})"

    @property
    def digest(self) -> str:
        return self.folder.digest

    @property
    def kernel_digest(self) -> str:
        return self.record.kernel_digest

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def name(self) -> str:
        return self.record.deployment.name

    @property
    def catalogues(self) -> Mapping[str, str]:
        """By name, the format and digest of the file that each was built from."""
        return self.record.deployment.catalogues

    @cached_property
    def draft(self) -> "Artifact | None":
        """The draft model's."""
        if not self.record.deployment.speculation.has_model:
            return None
        manifest = self.folder.read(f"{DRAFT}/{MANIFEST}")
        draft = Artifact.from_folder(self.path / DRAFT, self.folder.whole)
        if draft.folder.manifest != manifest:
            raise damaged(self.path, f"{DRAFT}/{MANIFEST}", "changed as it was read")
        return draft

    @property
    def whole_graph(self) -> Graph:
        """The model's, which a checkpoint is matched to."""
        return self.sharding.whole if self.sharding else self.graph

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        return self.record.kernels

    @property
    def engine_kernels(self) -> tuple[KernelInfo, ...]:
        """Those and any chain kernel, by their rows."""
        return tuple(sorted((*self.kernels, *filter(None, [self.record.chain_kernel])), key=lambda info: info.batch))

    def without_copies(self) -> "Artifact":
        """With kernels that read the weights as they are: for another engine's, or where packed copies have no room."""
        plain = {kernel.batch: kernel for kernel in self.record.plain_kernels}
        kernels = tuple(plain.get(kernel.batch, kernel) for kernel in self.kernels)
        chain = None if self.record.chain_kernel and self.record.chain_kernel.packed else self.record.chain_kernel
        record = replace(self.record, kernels=kernels, plain_kernels=(), chain_kernel=chain)
        return replace(self, record=record) if plain else self

    @property
    def batch_kernels(self) -> tuple[KernelInfo, ...]:
        """Those of `batch.sizes`, ascending. The others take drafts and beams, or a batch that is not full."""
        return tuple(kernel for kernel in self.kernels if kernel.batch in self.record.deployment.batch.sizes)

    @property
    def largest_batch(self) -> int:
        return self.record.deployment.batch.sizes[-1]

    @property
    def gpu(self) -> GpuSpec:
        return self.record.deployment.gpu

    @property
    def slo(self) -> SloSpec:
        return self.record.deployment.slo

    @property
    def max_context(self) -> int:
        assert self.record.deployment.batch.max_context is not None
        return self.record.deployment.batch.max_context

    @property
    def page_tokens(self) -> int:
        return self.record.deployment.batch.page_tokens

    @property
    def cache_pages(self) -> int:
        """Those that the plan counts."""
        tokens, page_tokens = self.record.deployment.batch.cache_tokens, self.page_tokens
        return -(-tokens // page_tokens) if tokens else self.largest_batch * -(-self.max_context // page_tokens)

    @property
    def model_name(self) -> str:
        return self.record.deployment.model.name

    @property
    def end_tokens(self) -> tuple[int, ...]:
        return self.record.end_tokens

    @property
    def hub_id(self) -> str | None:
        return self.record.deployment.model.source

    @property
    def revision(self) -> str | None:
        return self.record.deployment.model.revision

    def read(self, path: str) -> bytes:
        """One of the artifact's files, checked against its digest."""
        return self.folder.read(path)

    @property
    def adapter_files(self) -> Mapping[str, str]:
        """The digest of each of `model.adapter`'s files, by its name."""
        return {Path(path).name: blob.digest for path, blob in self.folder.blobs.items() if is_adapter_file(path)}

    @property
    def bundles_weights(self) -> bool:
        return any(map(is_own_weight, self.folder.blobs))

    def own_weights(self) -> Path | None:
        """The checkpoint folder inside the artifact, whose files were checked when it was opened."""
        return self.path / WEIGHTS if self.bundles_weights and self.folder.whole else None


def _record(data: Any) -> Record:
    record = decode(Record, data)
    if record.deployment.batch.max_context is None or not record.kernels:
        raise ValueError("it needs deployment.batch.max_context and a kernel")
    return record
