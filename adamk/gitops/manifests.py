"""Kubernetes objects that serve one artifact. They are built as data, so the operator's text is never parsed."""

import hashlib
import re
from typing import Any

from adamk.artifact.encoding import digest_of, encode
from adamk.config.yaml_text import to_yaml
from adamk.errors import InputError
from adamk.gitops.rollout import Release, Rollout
from adamk.gitops.scaling import INSTANCE, Scaling
from adamk.spec import GpuSpec

MARK = "# Written by `adamk render`"
Json = dict[str, Any]
PORT = 8000
_KEY_FILE, _CA_FILE = "cosign.pub", "ca.pem"
USER = 10001
"""As in the Dockerfile."""
_TRUST, _CREDENTIALS, _WEIGHTS = "/etc/adamk/trust", "/etc/adamk/registry", "/weights"
_PRODUCT = "nvidia.com/gpu.product"
_CORES, _MEMORY_GIB = 2, 8
"""For each GPU, since each has a process."""
_SPARE_GIB = 2
"""Of disk, for kernels, the tokenizer, logs and /tmp."""
_ENGINE_TYPE = ("inference.networking.k8s.io/engine-type", "llm-d.ai/engine-type")
"""The endpoint picker's label, before and since it moved to llm-d."""
_PROBE_SECONDS = 5
_UNLIST_SECONDS = 5
"""A terminating pod still gets requests until every proxy has heard of it, so SIGTERM waits this long."""
_EXIT_SECONDS = 10
_MOST = 63
# What the driver calls the cards whose presets use the datasheet's name.
_DRIVER_NAMES = {
    "NVIDIA A100 40GB": ("NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"),
    "NVIDIA A100 80GB SXM": ("NVIDIA A100-SXM4-80GB",),
    "NVIDIA H100 SXM": ("NVIDIA H100 80GB HBM3",),
}


def manifests(release: Release, rollout: Rollout) -> list[Json]:
    deployment = release.deployment
    name = rollout.name or object_name(deployment.name)
    # A Deployment's selector can never change, so nothing of the version or the card is in it.
    selector = {"app.kubernetes.io/name": "adamk", INSTANCE: name}

    def item(api: str, kind: str, name: str = name, annotations: Json | None = None, **body: object) -> Json:
        metadata = {"name": name, "namespace": rollout.namespace, "labels": selector, "annotations": annotations}
        return {"apiVersion": api, "kind": kind, "metadata": {k: v for k, v in metadata.items() if v}, **body}

    items, trust = [], None
    if files := {file: pem for file, pem in ((_KEY_FILE, rollout.public_key), (_CA_FILE, rollout.certificates)) if pem}:
        # Named by content, so that a new key restarts the pods, and a revert brings the old key back.
        trust = f"{name}-trust-{digest_of(encode(files))[-10:]}"
        items.append(item("v1", "ConfigMap", trust, immutable=True, data=files))

    annotations = {"adamk/name": deployment.name, "adamk/version": deployment.version}
    annotations["adamk/digest"] = str(release.reference.digest)
    server = rollout.server
    scraping = {"prometheus.io/scrape": "true", "prometheus.io/port": str(PORT)}
    scraping["prometheus.io/path"] = server.metrics_path
    version = {"app.kubernetes.io/version": _label_value(deployment.version)}
    pod = {
        "labels": selector | version | dict.fromkeys(_ENGINE_TYPE, server.engine_type),
        "annotations": annotations | ({} if rollout.pod_monitor else scraping),
    }
    pace = {"maxSurge": int(rollout.surge), "maxUnavailable": int(not rollout.surge)}
    spec = {
        # Each sync would undo what an autoscaler has set.
        **({} if rollout.max_replicas else {"replicas": rollout.replicas}),
        "selector": {"matchLabels": selector},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": pace},
        # As long again for the pull, which no probe times.
        "progressDeadlineSeconds": 2 * rollout.startup_seconds,
        "template": {"metadata": pod, "spec": _pod_spec(release, rollout, trust)},
    }
    # Flux would otherwise replace ${NAME} in the operator's text.
    verbatim = {"kustomize.toolkit.fluxcd.io/substitute": "disabled"} if "$" in str(spec) else {}
    items.append(item("apps/v1", "Deployment", annotations=annotations | verbatim, spec=spec))
    ports = [{"name": "http", "port": PORT, "targetPort": "http"}]
    items.append(item("v1", "Service", spec={"selector": selector, "ports": ports}))

    pods = {"selector": {"matchLabels": selector}}
    if rollout.isolated:
        items.append(item("networking.k8s.io/v1", "NetworkPolicy", spec=_isolation(selector, rollout)))
    if (rollout.max_replicas or rollout.replicas) > 1:
        items.append(item("policy/v1", "PodDisruptionBudget", spec=pods | {"maxUnavailable": 1}))
    if rollout.pod_monitor:
        endpoints = {"podMetricsEndpoints": [{"port": "http", "path": server.metrics_path}]}
        monitor = {**pods, **endpoints, "podTargetLabels": [INSTANCE]}
        items.append(item("monitoring.coreos.com/v1", "PodMonitor", spec=monitor))
    if most := rollout.max_replicas:
        scaling = Scaling(name, server, rollout.replicas, most, rollout.queue_target, deployment.batch.sizes[-1])
        if rollout.keda and rollout.namespace:
            scaled = scaling.scaled_object(rollout.keda, rollout.namespace)
            items.append(item("keda.sh/v1alpha1", "ScaledObject", spec=scaled))
        else:
            items.append(item("autoscaling/v2", "HorizontalPodAutoscaler", spec=scaling.horizontal_pod_autoscaler()))
    return items


def _isolation(selector: Json, rollout: Rollout) -> Json:
    """The kubelet's probes pass any policy."""
    peers: list[Json] = [{"podSelector": {}}]
    if names := list(rollout.allowed_namespaces):
        named = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": names}
        peers.append({"namespaceSelector": {"matchExpressions": [named]}})
    rule = {"from": peers, "ports": [{"protocol": "TCP", "port": PORT}]}
    return {"podSelector": {"matchLabels": selector}, "policyTypes": ["Ingress"], "ingress": [rule]}


def manifests_text(items: list[Json]) -> str:
    header = f"{MARK}. Change its options or patch it with Kustomize; edits here are lost.\n"
    return header + "---\n".join(map(to_yaml, items))


class _Container:
    def __init__(self, name: str, arguments: list[str]) -> None:
        self.name, self.arguments = name, arguments
        self.env = [_variable("ADAMK_CACHE", "/data/cache"), _variable("HOME", "/tmp")]
        self.mounts: list[Json] = [{"name": "data", "mountPath": "/data"}, {"name": "tmp", "mountPath": "/tmp"}]

    def mount(self, volume: str, path: str, **options: str) -> None:
        self.mounts.append({"name": volume, "mountPath": path, "readOnly": True, **options})

    def to_json(self, image: str) -> Json:
        return {
            "name": self.name,
            "image": image,
            "command": ["adamk"],
            # Kubernetes expands $(NAME) in arguments, and reads $$ as one dollar sign.
            "args": [argument.replace("$", "$$") for argument in (self.name, *self.arguments)],
            "env": self.env,
            "volumeMounts": self.mounts,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
        }


def _pod_spec(release: Release, rollout: Rollout, trust: str | None) -> Json:
    """`trust` names the ConfigMap with the public key and the certificates."""
    gpus = release.deployment.gpu.count
    requests = {"cpu": rollout.cpu or str(_CORES * gpus), "memory": rollout.memory or f"{_MEMORY_GIB * gpus}Gi"}
    requests["ephemeral-storage"] = rollout.disk or f"{_disk_gib(release, rollout)}Gi"
    health = {"httpGet": {"path": "/health", "port": "http"}, "periodSeconds": _PROBE_SECONDS, "timeoutSeconds": 4}
    pull = _pull(release, rollout).to_json(rollout.image) | {"resources": {"requests": requests}}
    serve = _serve(release, rollout).to_json(rollout.image) | {
        "ports": [{"name": "http", "containerPort": PORT}],
        "resources": {"requests": requests, "limits": {"nvidia.com/gpu": str(gpus)}},
        "startupProbe": health | {"failureThreshold": -(-rollout.startup_seconds // _PROBE_SECONDS)},
        "readinessProbe": health | {"failureThreshold": 2},
        "livenessProbe": health | {"failureThreshold": 6},
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_UNLIST_SECONDS)]}}},
    }
    spec = {
        **_nodes(release, rollout),
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}],
        "runtimeClassName": rollout.runtime_class,
        "imagePullSecrets": [{"name": rollout.pull_secret}] if rollout.pull_secret else None,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": _UNLIST_SECONDS + rollout.drain_seconds + _EXIT_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            **({"fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"} if rollout.store_claim else {}),
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "initContainers": [pull],
        "containers": [serve],
        "volumes": _volumes(rollout, trust, _shares_memory(release, rollout)),
    }
    return {key: value for key, value in spec.items() if value is not None}


def _disk_gib(release: Release, rollout: Rollout) -> int:
    """What a pod writes to its node's disk. The kubelet first evicts the pods that use more than they request."""
    if rollout.store_claim or rollout.store_host_path:
        return _SPARE_GIB
    mounted = rollout.weights_claim and not release.deployment.bundle_weights
    return _SPARE_GIB + -(-(release.draft_bytes() + (0 if mounted else release.weight_bytes())) // 2**30)


def _shares_memory(release: Release, rollout: Rollout) -> bool:
    """NCCL, and the processes of another engine, need more than the 64 MiB that a container gets."""
    return release.deployment.gpu.count > 1 or rollout.engine is not None


def _nodes(release: Release, rollout: Rollout) -> Json:
    """The operator's labels replace the card's, since Karpenter starts no node for a label that it does not know."""
    products = [*map(_product_label, rollout.gpu_products)]
    if not (products or rollout.node_labels):
        products = product_labels(release.deployment.gpu)
    if not all(products):
        raise InputError(
            "The card's name gives no node label. Give --gpu-product, with the name that nvidia-smi shows."
        )
    wanted: dict[str, list[str]] = {}
    for key, value in dict.fromkeys((*((_PRODUCT, product) for product in products), *rollout.node_labels)):
        wanted.setdefault(key, []).append(value)
    if all(len(values) == 1 for values in wanted.values()):
        return {"nodeSelector": {key: value for key, (value,) in wanted.items()}}
    expressions = [{"key": key, "operator": "In", "values": values} for key, values in wanted.items()]
    nodes = {"nodeSelectorTerms": [{"matchExpressions": expressions}]}
    return {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": nodes}}}


def _pull(release: Release, rollout: Rollout) -> _Container:
    container = _Container("pull", [str(release.reference)])
    if rollout.public_key:
        container.arguments.append(f"--key={_TRUST}/{_KEY_FILE}")
    if rollout.certificates:
        container.arguments.append(f"--ca-file={_TRUST}/{_CA_FILE}")
    if rollout.public_key or rollout.certificates:
        container.mount("trust", _TRUST)
    if rollout.plain_http:
        container.arguments.append("--plain-http")
    if rollout.pull_secret:
        container.env.append(_variable("DOCKER_CONFIG", _CREDENTIALS))
        container.mount("registry", _CREDENTIALS)
    return container


def _serve(release: Release, rollout: Rollout) -> _Container:
    deployment, server = release.deployment, rollout.server
    # By digest, from the store that the pull has filled: this container gets no registry credentials.
    arguments = [str(release.reference.digest), "--host=0.0.0.0", f"--port={PORT}", *server.arguments]
    if server.drain_option:
        arguments.append(f"{server.drain_option}{rollout.drain_seconds}")
    container = _Container("serve", [*arguments, *rollout.serve_arguments])
    if rollout.public_key:
        container.arguments.append(f"--key={_TRUST}/{_KEY_FILE}")
        container.mount("trust", _TRUST)
    if rollout.weights_claim:
        folder = rollout.weights_claim.partition("/")[2]
        container.arguments.append(f"--weights={_WEIGHTS}")
        container.mount("weights", _WEIGHTS, **({"subPath": folder} if folder else {}))
    elif not deployment.bundle_weights and not deployment.model.source:
        raise InputError(
            "A pod would find no weights: the artifact holds none, and names no hub id. Build it with "
            "bundle_weights: true, or give the volume that holds the checkpoint with --weights-claim."
        )
    if _shares_memory(release, rollout):
        container.mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    container.env.append(_variable("HF_HOME", "/data/hub"))
    if rollout.engine:  # PyTorch's compiler asks for the user's name, and an engine's image has no user of this id.
        container.env.append(_variable("USER", "adamk"))
    for name, secret, key in (
        ("ADAMK_API_KEY", rollout.api_key_secret, "api-key"),
        ("HF_TOKEN", rollout.hub_token_secret, "token"),
    ):
        if secret:
            container.env.append({"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}})
    return container


def _volumes(rollout: Rollout, trust: str | None, shared_memory: bool) -> list[Json]:
    store: Json = {"emptyDir": {}}
    if rollout.store_claim:
        store = {"persistentVolumeClaim": {"claimName": rollout.store_claim}}
    elif rollout.store_host_path:
        # A folder that the kubelet made would belong to root, so it must be there already.
        store = {"hostPath": {"path": rollout.store_host_path, "type": "Directory"}}
    volumes: list[Json] = [{"name": "data", **store}, {"name": "tmp", "emptyDir": {}}]
    if shared_memory:
        volumes.append({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "1Gi"}})
    if trust:
        volumes.append({"name": "trust", "configMap": {"name": trust}})
    if rollout.pull_secret:
        items = [{"key": ".dockerconfigjson", "path": "config.json"}]
        volumes.append({"name": "registry", "secret": {"secretName": rollout.pull_secret, "items": items}})
    if rollout.weights_claim:
        claim = {"claimName": rollout.weights_claim.partition("/")[0], "readOnly": True}
        volumes.append({"name": "weights", "persistentVolumeClaim": claim})
    return volumes


def _variable(name: str, value: str) -> Json:
    return {"name": name, "value": value}


def object_name(text: str) -> str:
    """Fit for a Service, the strictest kind. Where more than case and punctuation is lost, a hash keeps names apart."""
    name = re.sub(r"[._ ]", "-", text.lower())
    if re.fullmatch(rf"[a-z]([-a-z0-9]{{0,{_MOST - 2}}}[a-z0-9])?", name):
        return name
    stem = re.sub(r"^(?![a-z])", "model-", re.sub(r"[^a-z0-9]+", "-", name).strip("-"))
    return f"{stem[: _MOST - 9].rstrip('-')}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def _label_value(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "_", text)[:_MOST].strip("._-")


def _product_label(product: str) -> str:
    """As NVIDIA's GPU Feature Discovery spells `nvidia.com/gpu.product`."""
    return _label_value("-".join(re.sub(r"[^A-Za-z0-9._ -]", "", product).split()))


def product_labels(gpu: GpuSpec) -> list[str]:
    return [_product_label(name) for name in _DRIVER_NAMES.get(gpu.product, (gpu.product,))]
