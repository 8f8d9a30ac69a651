"""Results of earlier builds. A hit gives the bytes that the passes would; anything doubtful is a miss."""

import io
import json
import pickle
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

from adamk.artifact.artifact import Artifact
from adamk.artifact.plan import Plan
from adamk.artifact.store import open_stored
from adamk.checkpoint import Checkpoint
from adamk.checkpoint.bundling import bundled_hashes
from adamk.checkpoint.config import config_file
from adamk.compiler.draft import Draft
from adamk.compiler.fingerprint import toolchain_fingerprint
from adamk.errors import AdamkError
from adamk.passes.base import PassCache
from adamk.passes.pipeline import outside_entries
from adamk.spec import Deployment
from adamk.store.sealed import SealedCache

T = TypeVar("T")
_ENTRIES = SealedCache("builds", 256 << 20)


class BuildCache(PassCache):
    """Each entry is keyed by the toolchain and by what its work reads: a pass's inputs, or all of a build's."""

    def __init__(
        self,
        deployment: Deployment,
        checkpoint: Checkpoint,
        draft: Draft | None = None,
        catalogues: Mapping[str, str] | None = None,
    ) -> None:
        self._catalogues = catalogues or {}
        self._draft = draft and BuildCache(draft.deployment, draft.checkpoint)
        self._deployment = deployment
        self._checkpoint = checkpoint
        self._toolchain = toolchain_fingerprint(deployment.pipeline)

    def cached(self, reads: object, compute: Callable[[], T]) -> T:
        if (data := self._get(reads)) is not None:
            with suppress(pickle.UnpicklingError):
                kept: T = _Values(io.BytesIO(zlib.decompress(data))).load()
                self.hits += 1
                return kept
        value = compute()
        self._put(reads, zlib.compress(pickle.dumps(value), 1))
        return value

    def plan(self) -> Plan | None:
        data = self._get(self._whole("plan"))
        return None if data is None else Plan.from_json(json.loads(data))

    def keep_plan(self, plan: Plan) -> None:
        self._put(self._whole("plan"), json.dumps(plan.to_json()).encode())

    def artifact(self) -> Artifact | None:
        """The local store's copy."""
        digest = self._get(self._whole("artifact"))
        try:
            return None if digest is None else open_stored(digest.decode())
        except AdamkError:
            return None

    def keep_artifact(self, digest: str) -> None:
        self._put(self._whole("artifact"), digest.encode())

    def _whole(self, kind: str) -> object:
        deployment, checkpoint = self._deployment, self._checkpoint
        adapter = checkpoint.settled().adapter
        # Hashing weights is slow, and no built-in pass reads them on the way to the plan.
        reads_weights = kind == "artifact" or outside_entries(deployment.pipeline)
        return [
            kind,
            replace(deployment, model=replace(deployment.model, source=checkpoint.hub_id, adapter=adapter)),
            repr(deployment.pipeline),  # `encode` sorts keys, but a pass sees its options in the order written
            config_file(checkpoint.config).decode(),
            [checkpoint.dtype, checkpoint.max_positions, checkpoint.end_tokens, checkpoint.revision],
            {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.tensors.items()},
            [checkpoint.weight_files(), checkpoint.text_files()] if reads_weights else None,
            bundled_hashes(checkpoint) if deployment.bundle_weights and kind == "artifact" else None,
            checkpoint.adapter and [checkpoint.adapter.revision, checkpoint.adapter.hashes()],
            self._draft and self._draft._whole(kind),
            [self._catalogues, checkpoint.text_files()] if self._catalogues else None,
        ]

    def _get(self, reads: object) -> bytes | None:
        return None if self._toolchain is None else _ENTRIES.get([self._toolchain, reads])

    def _put(self, reads: object, data: bytes) -> None:
        # If the code changed while the passes ran, there is no telling which version made `data`.
        if self._toolchain is not None and self._toolchain == toolchain_fingerprint(self._deployment.pipeline):
            _ENTRIES.put([self._toolchain, reads], data)


class _Values(pickle.Unpickler):
    """It makes only the compiler's own values, so that an entry cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(("adamk.graph.", "adamk.ir.", "adamk.artifact.")) and "." not in name:
            found = super().find_class(module, name)
            if is_dataclass(found) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"{module}.{name} is no value of the compiler's")
