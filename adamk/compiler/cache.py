"""Plans and artifacts from earlier runs. A hit gives the bytes that the passes would; anything doubtful is a miss."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from adamk.artifact.artifact import Artifact
from adamk.artifact.bundling import bundled_hashes
from adamk.artifact.encoding import digest_of, encode
from adamk.artifact.plan import Plan
from adamk.artifact.store import open_stored
from adamk.artifact.writing import write_file
from adamk.cache import cache_folder
from adamk.checkpoint import Checkpoint
from adamk.checkpoint.config import config_file
from adamk.compiler.fingerprint import toolchain_fingerprint
from adamk.errors import AdamkError
from adamk.passes.outside import outside_entries
from adamk.spec import Deployment


class BuildCache:
    """The entries for one deployment of one checkpoint."""

    def __init__(self, deployment: Deployment, checkpoint: Checkpoint) -> None:
        self._deployment = deployment
        self._checkpoint = checkpoint
        self._toolchain = toolchain_fingerprint(deployment.pipeline)

    def plan(self) -> Plan | None:
        data = self._get("plan")
        return None if data is None else Plan.from_json(json.loads(data))

    def keep_plan(self, plan: Plan) -> None:
        self._put("plan", json.dumps(plan.to_json()).encode())

    def artifact(self) -> Artifact | None:
        """The local store's copy."""
        digest = self._get("artifact")
        try:
            return None if digest is None else open_stored(digest.decode())
        except AdamkError:
            return None

    def keep_artifact(self, digest: str) -> None:
        self._put("artifact", digest.encode())

    def _get(self, kind: str) -> bytes | None:
        if self._toolchain is None:
            return None
        path = self._path(kind)
        try:
            seal, _, data = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        return data if seal == _seal(path, data) else None

    def _put(self, kind: str, data: bytes) -> None:
        # If the code changed while the passes ran, there is no telling which version made `data`.
        if self._toolchain is not None and self._toolchain == toolchain_fingerprint(self._deployment.pipeline):
            path = self._path(kind)
            with suppress(OSError):
                write_file(path, _seal(path, data) + b"\n" + data)

    def _path(self, kind: str) -> Path:
        deployment, checkpoint = self._deployment, self._checkpoint
        # Hashing weights is slow, and no built-in pass reads them on the way to the plan.
        reads_weights = kind == "artifact" or outside_entries(deployment.pipeline)
        parts = [
            self._toolchain,
            replace(deployment, model=replace(deployment.model, source=checkpoint.hub_id)),
            repr(deployment.pipeline),  # `encode` sorts keys, but a pass sees its options in the order written
            config_file(checkpoint.config).decode(),
            [checkpoint.dtype, checkpoint.max_positions, checkpoint.end_tokens, checkpoint.revision],
            {name: (tensor.dtype, tensor.shape) for name, tensor in checkpoint.tensors.items()},
            [checkpoint.weight_files(), checkpoint.text_files()] if reads_weights else None,
            bundled_hashes(checkpoint) if deployment.bundle_weights and kind == "artifact" else None,
        ]
        return cache_folder() / "builds" / f"{digest_of(encode(parts)).removeprefix('sha256:')}.{kind}"


def _seal(path: Path, data: bytes) -> bytes:
    """Ties an entry's content to its key."""
    return digest_of(path.name.encode() + data).encode()
