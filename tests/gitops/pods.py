"""Reads rendered manifests as Kubernetes would, and runs their containers as processes."""

import re
from dataclasses import dataclass
from pathlib import Path

PLACES = ("--repository", "registry.example.com/models/ranker", "--image", "registry.example.com/adamk:0.1.0")
PUBLIC = "-----BEGIN PUBLIC KEY-----\nMFkw\n-----END PUBLIC KEY-----\n"
CERTIFICATE, PRIVATE = PUBLIC.replace("PUBLIC KEY", "CERTIFICATE"), PUBLIC.replace("PUBLIC", "EC PRIVATE")
EVERYTHING = [
    "--namespace=prod", "--replicas=3", "--no-surge", "--drain-seconds=90", "--startup-seconds=601", "--cpu=500m",
    "--memory=16Gi", "--runtime-class=nvidia", "--key=cosign.pub", "--ca-file=ca.pem", "--plain-http",
    "--pull-secret=registry", "--api-key-secret=api", "--hub-token-secret=hub", "--weights-claim=models/llama/7b",
    "--store-claim=store", "--serve-arg=--max-queue=64", "--gpu-product=NVIDIA L20 (x)", "--gpu-product=NVIDIA-L20",
]  # fmt: skip


def kinds(items):
    return {item["kind"]: item for item in items}


def pod_of(items):
    return kinds(items)["Deployment"]["spec"]["template"]["spec"]


def container_words(container):
    """The arguments after `adamk`, once the kubelet has expanded them."""
    assert container["command"] == ["adamk"]
    return [re.sub(r"\$(\$)|\$\(\w+\)", lambda found: found[1] or "A-SECRET", word) for word in container["args"]]


def probed_paths(items):
    """What the kubelet and Prometheus ask for."""
    template = kinds(items)["Deployment"]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    probes = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
    return probes, template["metadata"]["annotations"]["prometheus.io/path"]


@dataclass
class Node:
    """Volumes are folders under `folder`. A path that no mount covers is a failure: the root is read-only."""

    folder: Path
    secrets: dict

    def command(self, items, container):
        """Its arguments and its environment."""
        volumes = {volume["name"]: volume for volume in pod_of(items)["volumes"]}
        mounts = {each["mountPath"]: self._volume(items, volumes[each["name"]]) for each in container["volumeMounts"]}

        def outside(found):
            (mount,) = (mount for mount in mounts if Path(found[0]).is_relative_to(mount))
            return str(mounts[mount] / Path(found[0]).relative_to(mount))

        def value(variable):
            if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
                return self.secrets[secret["name"]][secret["key"]]
            return re.sub("^/.*", outside, variable["value"])

        words = [re.sub("(?<==)/.*", outside, word) for word in container_words(container)]
        return words, {variable["name"]: value(variable) for variable in container["env"]}

    def _volume(self, items, volume):
        folder, files = self.folder / volume["name"], {}
        if "configMap" in volume:
            assert kinds(items)["ConfigMap"]["metadata"]["name"] == volume["configMap"]["name"]
            files = kinds(items)["ConfigMap"]["data"]
        elif secret := volume.get("secret"):
            files = {item["path"]: self.secrets[secret["secretName"]][item["key"]] for item in secret["items"]}
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder
