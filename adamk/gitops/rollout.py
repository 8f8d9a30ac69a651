"""What is to run, and how. A deployment file's digest comes from its lock, so nothing is built."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from adamk.artifact.plan import Plan
from adamk.artifact.store import open_stored
from adamk.compiler import Progress
from adamk.compiler.deploy import Source
from adamk.compiler.inputs import Inputs
from adamk.errors import InputError
from adamk.gitops.diff import described, is_deployment_file
from adamk.gitops.servers import SERVERS, Server
from adamk.registry import Access, Reference, is_reference
from adamk.spec import Deployment
from adamk.store.places import place as place_in_store


@dataclass(frozen=True)
class Release:
    inputs: Inputs
    reference: Reference
    """By digest."""
    plan: Callable[[], Plan]
    """For a deployment file whose artifact is not at hand, this plans it."""

    @property
    def deployment(self) -> Deployment:
        """As the artifact records it."""
        return self.inputs.deployment

    def planned_replicas(self) -> int | None:
        """None without `slo.requests_per_s`, and where no number of replicas would hold the SLO."""
        capacity = self.plan().capacity if self.deployment.slo.requests_per_s else None
        return capacity.replicas if capacity else None

    def weight_bytes(self) -> int:
        """Of the checkpoint's files. A preset records none, and its checkpoint is 16-bit."""
        return self.inputs.weight_bytes or 2 * self.plan().model.parameters

    def draft_bytes(self) -> int:
        return (self.inputs.draft.weight_bytes or self.plan().memory.draft_bytes) if self.inputs.draft else 0


@dataclass(frozen=True)
class Rollout:
    """The options of `adamk render`."""

    image: str
    name: str | None
    namespace: str | None
    engine: str | None
    replicas: int
    """With `max_replicas`, the least."""
    max_replicas: int | None
    queue_target: int
    keda: str | None
    """The address of the Prometheus that KEDA asks."""
    allowed_namespaces: tuple[str, ...]
    surge: bool
    drain_seconds: int
    startup_seconds: int
    cpu: str | None
    memory: str | None
    """None for either goes by the number of GPUs."""
    disk: str | None
    """None goes by the weights."""
    gpu_products: tuple[str, ...]
    node_labels: tuple[tuple[str, str], ...]
    runtime_class: str | None
    pod_monitor: bool
    public_key: str | None
    certificates: str | None
    """Both in PEM."""
    plain_http: bool
    pull_secret: str | None
    api_key_secret: str | None
    hub_token_secret: str | None
    weights_claim: str | None
    """A claim's name, and after a slash any folder in it."""
    store_claim: str | None
    store_host_path: str | None
    """Where the local store outlives a pod. With neither, each pod pulls everything."""
    serve_arguments: tuple[str, ...]

    @property
    def server(self) -> Server:
        return SERVERS[self.engine]

    @property
    def isolated(self) -> bool:
        """Whether only some namespaces may reach the pods."""
        return bool(self.allowed_namespaces) or not (self.api_key_secret and self.server.key_guards_all)


def read_pem(path: Path, kind: str, option: str) -> str:
    """Only the blocks of this `kind`. Whatever else the file holds must not end up in Git."""
    try:
        with path.open("rb") as file:
            data = file.read(1 << 20)
    except OSError as error:
        raise InputError(f"Cannot read {option} {path}: {error.strerror}.") from None
    text = data.decode("utf-8", errors="replace").replace("\r\n", "\n")
    if blocks := re.findall(rf"-----BEGIN {kind}-----[A-Za-z0-9+/=\s]+-----END {kind}-----", text):
        return "\n".join(blocks) + "\n"
    found = "is a private key, which stays out of manifests" if "PRIVATE KEY" in text else f"holds no {kind.lower()}"
    raise InputError(f"{option} {path} {found}. Give a PEM file with a block that starts -----BEGIN {kind}-----.")


def find_release(
    word: str, overrides: Sequence[str], is_file: bool, repository: str | None, access: Access | None
) -> Release:
    is_file = is_file or is_deployment_file(word)
    if repository is None and (is_file or not is_reference(word)):
        raise InputError(f"Pods pull from a registry. Say where {word} is pushed: --repository HOST/PATH.")
    place = Reference.parse(word if repository is None else repository)
    if is_file:
        source = Source.load(overrides, Path(os.path.expanduser(word)))
        inputs = Inputs.of_deployment(source.deployment, source.checkpoint())
        digest = source.require_current(inputs).digest
        plan: Callable[[], Plan] = cache(partial(_plan_of, source, digest))
    else:
        artifact = described(word, overrides, access, place)
        inputs, digest, plan = Inputs.of_artifact(artifact), artifact.digest, lambda: artifact.plan
    if place.digest not in (None, digest):
        raise InputError(f"--repository names {place.digest}, but {word} is {digest}. Give only HOST/PATH.")
    return Release(inputs, place.pinned(digest), plan)


def _plan_of(source: Source, digest: str) -> Plan:
    if os.path.isdir(place_in_store("artifacts", digest)):
        return open_stored(digest, whole=False).plan
    return source.plan(Progress())
