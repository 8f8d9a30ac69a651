"""From a new repository to a serving pod and back, with the real passes, docker-registry and cosign."""

import json
import os
import shutil
import signal
from pathlib import Path

import httpx
import pytest
import yaml

from adamk.artifact.manifest import MANIFEST, MODELPACK
from adamk.artifact.record import PLAN, RECORD
from adamk.compiler.pass_runner import Runner
from tests.artifact.samples import read_tree
from tests.checkpoint.samples import write_checkpoint, write_tokenizer
from tests.gitops.pods import Node, pod_of, probed_paths
from tests.registry.conftest import _isolated, certificate, dead_host, guarded_registry, new_host, unrelated_ca  # noqa: F401
from tests.registry.samples import BASIC, log_in, need, run, start_adamk

FILE, LOCK, MANIFESTS = Path("repo/prod.yaml"), Path("repo/prod.lock"), Path("repo/cluster/ranker.yaml")
QUICK = ("batch.max_context=64", "search.pin.page_bytes=16384", "search.pin.loader_warps=4")


class Site:
    """A registry with TLS and a password, a signing key, and one node that keeps its store."""

    def __init__(self, adamk, host, ca_file):
        self.adamk, self.repository, self.ca_file = adamk, f"{host}/models/ranker", ca_file
        log_in(login := {"auths": {host: {"auth": BASIC}}})
        run("cosign", "generate-key-pair")
        secrets = {"registry": {".dockerconfigjson": json.dumps(login)}, "api": {"api-key": "sesame"}}
        self.node = Node(Path("node").absolute(), secrets)

    def release(self):
        return self.adamk("deploy", "-f", FILE, "--locked", "--push", self.repository, *self.trust, "--json")

    def sign(self, reference):
        offline = ("--use-signing-config=false", "--tlog-upload=false", "--registry-cacert", self.ca_file)
        run("cosign", "sign", "--yes", "--key", "cosign.key", *offline, reference)

    def render(self):
        places = ("--repository", self.repository, "--image", "example.com/adamk:1", "--store-host-path", "/var/adamk")
        secrets = ("--key", "cosign.pub", "--pull-secret", "registry", "--api-key-secret", "api")
        self.adamk("render", FILE, *places, *secrets, *self.trust, "--out", MANIFESTS)
        return list(yaml.safe_load_all(MANIFESTS.read_text()))

    def pull(self, items, code=0):
        words, environment = self.node.command(items, pod_of(items)["initContainers"][0])
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("DOCKER_CONFIG")
            for name, value in environment.items():
                patch.setenv(name, value)
            return self.adamk(*words, "--json", code=code)

    def serve(self, items):
        """The digest that answers."""
        words, environment = self.node.command(items, pod_of(items)["containers"][0])
        environment = os.environ | {"DOCKER_CONFIG": "none", "HF_HUB_OFFLINE": "1"} | environment
        with start_adamk(*words, "--device=cpu", "--host=127.0.0.1", "--port=0", env=environment) as server:
            try:
                log = []
                while "Ready at" not in (line := server.stderr.readline()):
                    assert line, "".join(log)
                    log.append(line)
                with httpx.Client(base_url=line.split()[4].removesuffix(","), timeout=60, trust_env=False) as http:
                    probes, metrics = probed_paths(items)
                    assert {http.get(path).status_code for path in (*probes, metrics)} == {200}
                    body = {"model": "ranker", "prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
                    assert http.post("/v1/completions", json=body).status_code == 401
                    reply = http.post("/v1/completions", json=body, headers={"Authorization": "Bearer sesame"})
                    assert reply.json()["usage"]["completion_tokens"] == 2
                    digest = http.get("/version").json()["digest"]
                server.send_signal(signal.SIGTERM)
                assert server.wait(60) == 0
                return digest
            finally:
                server.kill()

    @property
    def trust(self):
        return "--ca-file", self.ca_file


def test_two_lines_reach_a_pod_and_a_revert_needs_no_build(adamk, guarded_registry, certificate, new_host, monkeypatch):  # noqa: F811
    need("cosign")
    monkeypatch.setenv("COSIGN_PASSWORD", "")
    site = Site(adamk, guarded_registry, certificate.file)
    write_tokenizer(write_checkpoint(Path("repo/ckpt")), "bytes")
    adamk("init", FILE, "model.source=repo/ckpt", "name=ranker", "version=1.9", "bundle_weights=true", *QUICK)
    first = adamk("deploy", "-f", FILE, "--push", site.repository, *site.trust, "--json")
    site.sign(first["reference"])
    running = site.render()
    assert site.pull(running)["digest"] == first["digest"]
    shutil.copytree("repo", "before")

    FILE.write_text(FILE.read_text().replace('"1.9"', "1.10").replace("tpot_ms: null", "tpot_ms: 0.025s"))
    assert adamk("deploy", "-f", FILE, "--locked", "--json", code=4)["stale"] == ["version", "slo.tpot_ms"]
    diff = adamk("diff", "before/prod.yaml", FILE, "--json")
    assert [tuple(each.values()) for each in diff["config"]] == [("version", "1.9", "1.10"), ("slo.tpot_ms", None, 25)]
    assert diff["verdict"] == {"old": "no-slo", "new": "meets"} and diff["new"]["stale_lock"]
    assert diff["rebuild"] == {"artifact": True, "kernels": [], "weights": False, "certain": False}
    second = adamk("deploy", "-f", FILE, "--json")
    assert second["kernel_digest"] == first["kernel_digest"] and second["digest"] != first["digest"]
    proposed, lock = site.render(), LOCK.read_text()

    new_host()
    released = site.release()
    assert (released["cached"], LOCK.read_text()) == (False, lock)
    assert released["reference"] == f"{site.repository}@{second['digest']}"

    monkeypatch.setattr(Runner, "__init__", lambda *_: pytest.fail("a pass ran"))
    new_host()
    tags = adamk("diff", f"{site.repository}:1.9", f"{site.repository}:1.10", *site.trust, "--json")
    assert (tags["config"], tags["rebuild"]) == (diff["config"], diff["rebuild"] | {"certain": True})
    assert not list(Path(os.environ["ADAMK_CACHE"]).rglob("*.safetensors"))

    assert "is not signed" in site.pull(proposed, code=4)["error"]["message"]
    site.sign(released["reference"])
    pulled = site.pull(proposed)
    assert pulled["digest"] == second["digest"] and pulled["signature_checked"]
    old, new = (read_tree(Path(built["path"])) for built in (first, second))
    moved = {name: len(data) for name, data in new.items() if data != old[name] and name != MANIFEST}
    assert pulled["transferred_bytes"] == sum(moved.values()) and moved.keys() == {RECORD, PLAN, MODELPACK}

    for file in (FILE, LOCK):
        shutil.copy(Path("before", file.name), file)
    assert site.render() == running != proposed
    site.node.secrets["registry"][".dockerconfigjson"] = "{}"
    assert site.pull(running)["transferred_bytes"] == 0
    shutil.rmtree("repo")
    assert site.serve(running) == first["digest"]
