"""A real kube-apiserver with its etcd, on loopback. It has no nodes and no controllers, so it only admits objects."""

import secrets
import socket
import ssl
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import httpx

from adamk.bench.transfer.loopback import Certificate

ADDRESS = "127.0.0.1"
START_SECONDS = 300


@dataclass
class Cluster:
    http: httpx.Client

    def apply(self, item):
        """Server-side, as Flux does, and refusing any field that the kind does not have."""
        group, metadata = item["apiVersion"], item["metadata"]
        root = f"/apis/{group}" if "/" in group else f"/api/{group}"
        (plural,) = (
            each["name"]
            for each in self.http.get(root).json()["resources"]
            if each["kind"] == item["kind"] and "/" not in each["name"]
        )
        place = f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
        return self.http.patch(
            f"{root}{place}/{plural}/{metadata['name']}",
            params={"fieldManager": "sync", "force": "true", "fieldValidation": "Strict"},
            headers={"Content-Type": "application/apply-patch+yaml"},
            json=item,
        )

    def add_restricted_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        for kind, metadata in (
            ("Namespace", {"name": name, "labels": labels}),
            ("ServiceAccount", {"name": "default", "namespace": name}),
        ):
            self.apply({"apiVersion": "v1", "kind": kind, "metadata": metadata}).raise_for_status()

    def start_pod(self, deployment):
        """As its ReplicaSet would. The security level is enforced on pods, and only warned of on a Deployment."""
        template, metadata = deployment["spec"]["template"], deployment["metadata"]
        pod = template | {"metadata": template["metadata"] | {"generateName": f"{metadata['name']}-"}}
        return self.http.post(f"/api/v1/namespaces/{metadata['namespace']}/pods", json=pod)


@contextmanager
def running_cluster(folder):
    with ExitStack() as held:
        ports = [held.enter_context(socket.create_server((ADDRESS, 0))).getsockname()[1] for _ in range(3)]
    store, peer = (f"http://{ADDRESS}:{port}" for port in ports[:2])
    certificate, token = Certificate.make(folder), secrets.token_hex()
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    commands = {
        "etcd": {
            "data-dir": folder / "etcd",
            "listen-client-urls": store,
            "advertise-client-urls": store,
            "listen-peer-urls": peer,
            "initial-advertise-peer-urls": peer,
            "initial-cluster": f"default={peer}",
        },
        "kube-apiserver": {
            "etcd-servers": store,
            "bind-address": ADDRESS,
            "advertise-address": ADDRESS,
            "endpoint-reconciler-type": "none",  # It refuses to advertise loopback.
            "secure-port": ports[2],
            "cert-dir": folder,
            "tls-cert-file": certificate.file,
            "tls-private-key-file": certificate.key,
            "token-auth-file": folder / "tokens",
            "authorization-mode": "RBAC",
            "service-account-issuer": f"https://{ADDRESS}",
            "service-account-key-file": certificate.file,
            "service-account-signing-key-file": certificate.key,
            "service-cluster-ip-range": "10.96.0.0/24",
        },
    }
    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for program, flags in commands.items():
            words = [program, *(f"--{name}={value}" for name, value in flags.items())]
            processes.append(stack.enter_context(subprocess.Popen(words, stdout=log, stderr=log)))
            stack.callback(processes[-1].kill)
        http = httpx.Client(
            base_url=f"https://{ADDRESS}:{ports[2]}",
            headers={"Authorization": f"Bearer {token}"},
            verify=ssl.create_default_context(cafile=certificate.file),
            timeout=START_SECONDS,
            trust_env=False,
        )
        stack.enter_context(http)
        deadline = time.monotonic() + START_SECONDS
        while not _is_ready(http):
            alive = all(process.poll() is None for process in processes)
            assert alive and time.monotonic() < deadline, (folder / "log").read_text()[-4000:]
            time.sleep(0.1)
        yield Cluster(http)


def _is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/readyz").status_code == 200
    return False
