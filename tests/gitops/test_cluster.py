"""Rendered manifests in a real kube-apiserver, in namespaces that enforce the restricted pod security level."""

from itertools import count

import pytest

from tests.artifact.samples import on_several_cards, sample_bundle, write_sample
from tests.gitops.cluster import running_cluster
from tests.gitops.pods import EVERYTHING, PLACES, kinds
from tests.registry.samples import need

NUMBERS = count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need("kube-apiserver", "etcd")
    with running_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        nvidia = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
        cluster.apply(nvidia | {"handler": "nvidia"}).raise_for_status()
        yield cluster


@pytest.fixture
def render(cluster, sample, adamk):
    """Into a namespace of the test's own."""
    cluster.add_restricted_namespace(namespace := f"test-{next(NUMBERS)}")

    def render(*words, folder=sample):
        return adamk("render", folder, *PLACES, *words, "--namespace", namespace, "--json")["items"]

    return render


def within(ours, theirs):
    """Whether the server has only added defaults. Where it respells a value, Argo CD reports a difference for ever."""
    if isinstance(ours, dict):
        return all(key in theirs and within(value, theirs[key]) for key, value in ours.items())
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(within, ours, theirs))
    return ours == theirs


def sync(cluster, items):
    """Gives the objects as they are stored."""
    stored = []
    for item in items:
        reply = cluster.apply(item)
        assert reply.is_success and "Warning" not in reply.headers, (reply.headers, reply.text)
        assert within(item, reply.json()), reply.text
        stored.append(reply.json())
    reply = cluster.start_pod(kinds(items)["Deployment"])
    assert reply.is_success, reply.text
    return kinds(stored)


@pytest.mark.parametrize(
    "words",
    [
        [],
        EVERYTHING,
        ["--max-replicas=8", "--allow-namespace=gateway", "--node-selector=karpenter.sh/nodepool=gpu", "--disk=90Gi"],
        ["--engine=vllm", "--api-key-secret=api", "--max-replicas=2", "--node-selector=spare="],
        ["--engine=trtllm", "--max-replicas=2"],
    ],
    ids=["least", "everything", "autoscaled", "vllm", "trtllm"],
)
def test_every_object_and_its_pod_are_admitted(cluster, render, words):
    sync(cluster, render(*words))


def test_so_are_those_of_several_cards_and_of_a_long_name(cluster, render, tmp_path):
    for bundle in (on_several_cards(4), sample_bundle("7B 排序" * 20, "-版本 1" * 20)):
        sync(cluster, render("--max-replicas=2", "--key=cosign.pub", folder=write_sample(tmp_path, bundle)))


def test_the_level_is_enforced_and_rules_out_a_store_on_the_node(cluster, render):
    reply = cluster.start_pod(kinds(render("--store-host-path=/var/lib/adamk"))["Deployment"])
    assert reply.status_code == 403 and '"restricted:latest": restricted volume' in reply.json()["message"]


def test_a_new_release_goes_over_the_old_and_leaves_the_autoscalers_replicas(cluster, render, tmp_path):
    def scale_and_sync(*words):
        metadata = sync(cluster, render(*words))["Deployment"]["metadata"]
        scale = f"/apis/apps/v1/namespaces/{metadata['namespace']}/deployments/{metadata['name']}/scale"
        merge = {"Content-Type": "application/merge-patch+json"}
        cluster.http.patch(scale, headers=merge, json={"spec": {"replicas": 5}}).raise_for_status()
        newer = write_sample(tmp_path, sample_bundle(version="1"))
        return sync(cluster, render(*words, folder=newer))["Deployment"]["spec"]["replicas"]

    assert scale_and_sync("--replicas=2", "--max-replicas=8") == 5
    assert scale_and_sync("--replicas=2") == 2
