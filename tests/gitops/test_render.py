import re
import shutil
from argparse import ArgumentParser
from dataclasses import replace
from importlib import import_module

import kubernetes_validate
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from adamk.artifact.encoding import encode
from adamk.artifact.plan import Capacity
from adamk.artifact.record import WEIGHT_INDEX, WeightFile, WeightIndex
from adamk.artifact.store import open_artifact
from adamk.cli.host.engines import require_suitable_flags
from adamk.cli.main import COMMANDS
from adamk.config import gpu_presets
from adamk.gitops import manifests
from adamk.spec import SloSpec
from adamk.store.places import store_folder
from tests.artifact.samples import on_several_cards, sample_bundle, sample_plan, write_sample
from tests.checkpoint.samples import write_checkpoint
from tests.config.test_properties import examples
from tests.gitops.pods import CERTIFICATE, EVERYTHING, PLACES, PUBLIC, container_words, kinds, pod_of, probed_paths
from tests.gitops.test_story import QUICK
from tests.http.harness import listening, metric


def parsed(container):
    command, *words = container_words(container)
    parser = ArgumentParser(allow_abbrev=False)
    import_module(f"adamk.cli.{COMMANDS[command][0]}.{command}").add_arguments(parser)
    return parser.parse_args(words)


def check(items):
    """The schema, and the rules of the API server that it leaves out."""
    for item in items:
        kubernetes_validate.validate(item, "1.31", strict=True)
    pod, template = pod_of(items), kinds(items)["Deployment"]["spec"]["template"]["metadata"]
    mounted = {mount["name"] for each in pod["initContainers"] + pod["containers"] for mount in each["volumeMounts"]}
    assert mounted == {volume["name"] for volume in pod["volumes"]}
    assert kinds(items)["Service"]["spec"]["selector"].items() <= template["labels"].items()
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", kinds(items)["Service"]["metadata"]["name"])
    for value in template["labels"].values():
        assert re.fullmatch(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", value, re.ASCII)


def test_the_least_is_valid_and_pinned(sample, adamk):
    printed = adamk("render", sample, *PLACES)
    items = list(yaml.safe_load_all(printed.out))
    check(items)
    assert list(kinds(items)) == ["Deployment", "Service", "NetworkPolicy"]
    assert items == adamk("render", sample, *PLACES, "--json")["items"]
    assert kinds(items)["Deployment"]["spec"]["replicas"] == 1
    pod = pod_of(items)
    pull, serve = parsed(pod["initContainers"][0]), parsed(pod["containers"][0])
    assert pull.reference == f"registry.example.com/models/ranker@{sample_bundle().digest}"
    assert (serve.artifact, serve.host) == (sample_bundle().digest, "0.0.0.0")
    assert serve.port == pod["containers"][0]["ports"][0]["containerPort"]
    assert pod["nodeSelector"] == {"nvidia.com/gpu.product": "NVIDIA-L20"}
    assert 'prometheus.io/port: "8000"' in printed.out
    assert "newest weights of org/tiny" in printed.err


def test_every_option_is_valid_and_reaches_its_command(sample, adamk):
    items = adamk("render", sample, *PLACES, *EVERYTHING, "--json")["items"]
    check(items)
    found, pod = kinds(items), pod_of(items)
    pull, serve = parsed(pod["initContainers"][0]), parsed(pod["containers"][0])
    assert {item["metadata"]["namespace"] for item in items} == {"prod"} and "PodDisruptionBudget" in found
    assert found["ConfigMap"]["data"] == {pull.key.name: PUBLIC, pull.ca_file.name: CERTIFICATE}
    assert (serve.key, pull.plain_http, serve.weights, serve.drain_seconds) == (pull.key, True, "/weights", 90)
    assert pod["terminationGracePeriodSeconds"] > 90 + int(
        pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1]
    )
    probe = pod["containers"][0]["startupProbe"]
    assert probe["periodSeconds"] * probe["failureThreshold"] == 605
    spec = found["Deployment"]["spec"]
    assert (spec["replicas"], spec["strategy"]["rollingUpdate"]) == (3, {"maxSurge": 0, "maxUnavailable": 1})
    assert "['NVIDIA-L20-x', 'NVIDIA-L20']" in str(pod["affinity"]) and "'subPath': 'llama/7b'" in str(pod)
    assert serve.max_queue == 64 and pod["securityContext"]["fsGroup"] == pod["securityContext"]["runAsGroup"]
    assert {"name": "data", "persistentVolumeClaim": {"claimName": "store"}} in pod["volumes"]
    assert "registry" not in [mount["name"] for mount in pod["containers"][0]["volumeMounts"]]


def test_a_store_on_the_node(sample, adamk):
    check(items := adamk("render", sample, *PLACES, "--store-host-path", "/var/lib/adamk", "--json")["items"])
    assert {"name": "data", "hostPath": {"path": "/var/lib/adamk", "type": "Directory"}} in pod_of(items)["volumes"]


def test_the_probes_and_the_scraper_get_answers_without_the_api_key(sample, adamk):
    probes, metrics = probed_paths(adamk("render", sample, *PLACES, "--json")["items"])
    with listening(open_artifact(sample), "--api-key", "sesame") as loading:
        assert {loading.http.get(path).status_code for path in probes} == {503}
        assert "# TYPE" in loading.http.get(metrics).text


def test_a_pod_monitor_replaces_the_annotations(sample, adamk):
    items = adamk("render", sample, *PLACES, "--pod-monitor", "--json")["items"]
    assert kinds(items)["PodMonitor"]["spec"]["podMetricsEndpoints"] == [{"port": "http", "path": "/metrics"}]
    assert "prometheus.io" not in str(items)


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("no", "1.10"),
        ("--api-key", "1e3"),
        ("$(HF_TOKEN) $$ ${HOME}", "{{ x }}"),
        ('a": [b] # \\n\u2028---', "-"),
        ("排序", "版本"),
        ("7B" * 50, "v" * 100),
    ],
)
def test_the_operators_text_stays_text(tmp_path, adamk, name, version):
    folder, alias = write_sample(tmp_path, sample_bundle(name, version)), name.replace("\u2028", "")
    items = list(yaml.safe_load_all(adamk("render", folder, *PLACES, f"--serve-arg=--served-model-name={alias}").out))
    check(items)
    assert parsed(pod_of(items)["containers"][0]).served_model_name == [alias]
    annotations = kinds(items)["Deployment"]["metadata"]["annotations"]
    assert (annotations["adamk/name"], annotations["adamk/version"]) == (name, version)
    assert ("kustomize.toolkit.fluxcd.io/substitute" in annotations) == ("$" in name)


@examples(200)
@given(text=st.text(min_size=1, max_size=80) | st.text("a1-._ ", min_size=1, max_size=80))
def test_any_text_gives_a_name(text):
    assert re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", manifests.object_name(text))
    assert manifests.object_name(text + "模") != manifests.object_name(text + "型")


def test_a_pod_gets_every_gpu_of_a_sharded_deployment(tmp_path, adamk):
    render = ("render", write_sample(tmp_path, on_several_cards(4)), *PLACES, "--json")
    check(items := adamk(*render)["items"])
    (serve,) = pod_of(items)["containers"]
    requests = {"cpu": "8", "memory": "32Gi", "ephemeral-storage": "3Gi"}
    assert serve["resources"] == {"requests": requests, "limits": {"nvidia.com/gpu": "4"}}
    assert {"name": "shm", "mountPath": "/dev/shm"} in serve["volumeMounts"]
    (serve,) = pod_of(adamk(*render, "--cpu=3", "--memory=5Gi", "--disk=1Ti")["items"])["containers"]
    assert serve["resources"]["requests"] == {"cpu": "3", "memory": "5Gi", "ephemeral-storage": "1Ti"}


def test_pods_request_the_disk_that_they_download_to(tmp_path, adamk):
    def disk(files, *words):
        plan = sample_plan()
        bundle = sample_bundle(plan=replace(plan, model=replace(plan.model, parameters=7 * 10**9)))
        index = WeightIndex({name: WeightFile("ab" * 32, size) for name, size in files.items()}, {})
        bundle = replace(bundle, layers={**bundle.layers, WEIGHT_INDEX: encode(index)})
        pod = pod_of(adamk("render", write_sample(tmp_path, bundle), *PLACES, *words, "--json")["items"])
        containers = pod["initContainers"] + pod["containers"]
        (asked,) = {each["resources"]["requests"]["ephemeral-storage"] for each in containers}
        return asked

    files = {"a.safetensors": 20 << 30, "b.safetensors": (10 << 30) + 1}
    assert (disk(files), disk({})) == ("33Gi", "16Gi")
    for elsewhere in ("--weights-claim=models", "--store-claim=store", "--store-host-path=/var/adamk"):
        assert disk(files, elsewhere) == "2Gi"


def test_replicas_come_from_the_plan(tmp_path, adamk):
    def render(capacity, *words, code=0):
        bundle = sample_bundle(plan=replace(sample_plan(), capacity=capacity))
        deployment = replace(bundle.record.deployment, slo=SloSpec(tpot_ms=15, requests_per_s=200))
        folder = write_sample(tmp_path, replace(bundle, record=replace(bundle.record, deployment=deployment)))
        printed = adamk("render", folder, *PLACES, *words, code=code)
        return kinds(yaml.safe_load_all(printed.out)), " ".join(printed.err.split())

    seven = Capacity(7, 30.0, 200.0, 14.0, 2000.0)
    found, said = render(seven)
    assert found["Deployment"]["spec"]["replicas"] == 7 and "PodDisruptionBudget" in found and "plan" not in said
    assert render(seven, "--max-replicas=9")[0]["HorizontalPodAutoscaler"]["spec"]["minReplicas"] == 7
    found, said = render(seven, "--replicas=3")
    assert found["Deployment"]["spec"]["replicas"] == 3 and "plan needs 7 replicas" in said
    assert "the plan's replicas are 7" in render(seven, "--max-replicas=5", code=2)[1]
    assert "Give --replicas N" in render(None, code=2)[1]


def test_no_pods_are_rendered_for_an_engine_that_would_decline(tmp_path, adamk):
    folder = write_sample(tmp_path, sample_bundle(plan=replace(sample_plan(), plugins_decline=("LayerNorm",))))
    assert "The model has LayerNorm" in adamk("render", folder, *PLACES, "--engine=vllm", code=2).err
    assert "Deployment" in kinds(yaml.safe_load_all(adamk("render", folder, *PLACES).out))


def test_pods_are_rendered_only_for_the_engine_that_takes_the_model(tmp_path, adamk):
    folder = write_sample(tmp_path, sample_bundle(plan=replace(sample_plan(), plugin_engines=("vllm",))))
    assert "with --engine vllm" in adamk("render", folder, *PLACES, "--engine=trtllm", code=2).err


def test_a_file_gives_the_same_replicas_with_its_artifact_and_without(tmp_path, monkeypatch, adamk):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ADAMK_CACHE", str(tmp_path / "cache"))
    words = "slo.tpot_ms=5", "slo.ttft_ms=50", "slo.requests_per_s=5000", "slo.prompt_tokens=8", "slo.output_tokens=8"
    adamk("init", "ranker.yaml", f"model.source={write_checkpoint(tmp_path / 'model')}", *QUICK, *words)
    built = adamk("deploy", "-f", "ranker.yaml", "--json")
    render = ("render", "ranker.yaml", *PLACES, "--weights-claim=models", "--json")
    items = adamk(*render)["items"]
    assert kinds(items)["Deployment"]["spec"]["replicas"] == open_artifact(built["path"]).plan.capacity.replicas > 1
    shutil.rmtree(store_folder())
    assert adamk(*render)["items"] == items


def test_labels_choose_nodes_in_place_of_the_card(sample, adamk):
    def pod(*words):
        check(items := adamk("render", sample, *PLACES, *words, "--json")["items"])
        return pod_of(items)

    pool, kind = "--node-selector=karpenter.sh/nodepool=gpu", "--node-selector=node.kubernetes.io/instance-type="
    assert pod(pool, pool)["nodeSelector"] == {"karpenter.sh/nodepool": "gpu"}
    assert pod(pool, "--gpu-product=L4")["nodeSelector"].keys() == {"karpenter.sh/nodepool", "nvidia.com/gpu.product"}
    (required,) = pod(pool, f"{kind}p5.4xlarge", f"{kind}p5.48xlarge")["affinity"]["nodeAffinity"].values()
    (term,) = required["nodeSelectorTerms"]
    assert [each["values"] for each in term["matchExpressions"]] == [["gpu"], ["p5.4xlarge", "p5.48xlarge"]]


@pytest.mark.parametrize(
    ("words", "others", "note"),
    [
        ([], [], "The server has no API key"),
        (["--allow-namespace=gateway", "--allow-namespace=monitoring"], ["gateway", "monitoring"], None),
        (["--api-key-secret=api"], None, None),
        (["--api-key-secret=api", "--allow-namespace=gateway"], ["gateway"], None),
        (["--api-key-secret=api", "--engine=vllm"], [], "routes that take no API key"),
    ],
)
def test_a_server_that_a_key_does_not_guard_is_closed_to_other_namespaces(sample, adamk, words, others, note):
    printed = adamk("render", sample, *PLACES, *words)
    check(items := list(yaml.safe_load_all(printed.out)))
    assert note in printed.err if note else "--allow-namespace" not in printed.err
    if others is None:
        assert "NetworkPolicy" not in kinds(items)
        return
    policy = kinds(items)["NetworkPolicy"]["spec"]
    ((own, *named),) = (rule["from"] for rule in policy["ingress"])
    assert policy["podSelector"] == kinds(items)["Deployment"]["spec"]["selector"] and own == {"podSelector": {}}
    assert [name for peer in named for name in peer["namespaceSelector"]["matchExpressions"][0]["values"]] == others


def test_autoscalers_ask_for_metrics_that_the_server_has(sample, adamk):
    words = ("render", sample, *PLACES, "--namespace=prod", "--replicas=2", "--max-replicas=9", "--json")
    check(items := adamk(*words, "--queue-target=5")["items"])
    own = kinds(items)["HorizontalPodAutoscaler"]["spec"]
    targets = {each["pods"]["metric"]["name"]: each["pods"]["target"]["averageValue"] for each in own["metrics"]}
    assert targets == {"adamk:num_requests_waiting": "5", "adamk:num_requests_running": "750m"}
    found = kinds(adamk(*words, "--keda=http://prometheus.monitoring:9090/", "--pod-monitor")["items"])
    keda = found["ScaledObject"]["spec"]
    assert (own["minReplicas"], own["maxReplicas"]) == (keda["minReplicaCount"], keda["maxReplicaCount"]) == (2, 9)
    assert "replicas" not in found["Deployment"]["spec"] and "HorizontalPodAutoscaler" not in found
    assert found["PodMonitor"]["spec"]["podTargetLabels"] == ["app.kubernetes.io/instance"]
    queue, batch = (trigger["metadata"] for trigger in keda["triggers"])
    assert (queue["serverAddress"], queue["threshold"]) == ("http://prometheus.monitoring:9090", "2")
    assert batch["query"] == 'sum(adamk:num_requests_running{namespace="prod",app_kubernetes_io_instance="tiny"})'
    with listening(open_artifact(sample)) as loading:
        text = loading.http.get("/metrics").text
    waiting, refused = re.findall(r"adamk:\w+", queue["query"])
    assert waiting in targets and {metric(text, name) for name in targets} == {metric(text, refused, status="429")} == {
        0
    }


@pytest.mark.parametrize(
    ("engine", "kind", "path", "queue", "word"),
    [
        ("vllm", "vllm", "/metrics", "vllm:num_requests_waiting", "--shutdown-timeout=60"),
        (
            "trtllm",
            "trtllm-serve",
            "/prometheus/metrics",
            "trtllm_num_requests_waiting",
            "--set=return_perf_metrics=true",
        ),
    ],
)
def test_pods_run_either_engine(sample, adamk, engine, kind, path, queue, word):
    words = f"--engine={engine}", "--max-replicas=2", "--serve-arg=--engine-arg=--seed=1"
    check(items := adamk("render", sample, *PLACES, *words, "--json")["items"])
    serve, found = parsed(pod_of(items)["containers"][0]), kinds(items)
    require_suitable_flags(serve, has_key=False)
    assert serve.engine == engine and {word, "--seed=1"} <= set(serve.engine_arg) and probed_paths(items)[1] == path
    labels = found["Deployment"]["spec"]["template"]["metadata"]["labels"]
    assert labels["inference.networking.k8s.io/engine-type"] == labels["llm-d.ai/engine-type"] == kind
    assert found["HorizontalPodAutoscaler"]["spec"]["metrics"][0]["pods"]["metric"]["name"] == queue


def test_cards_go_by_the_drivers_names():
    labels = {name: manifests.product_labels(gpu) for name, gpu in gpu_presets().items()}
    assert labels["h100"] == ["NVIDIA-H100-80GB-HBM3"] and labels["a100"] == ["NVIDIA-A100-SXM4-80GB"]
    assert labels["a100-40gb"] == ["NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-PCIE-40GB"]
    assert labels["rtx4090"] == ["NVIDIA-GeForce-RTX-4090"] and labels["a100-pcie"] == ["NVIDIA-A100-80GB-PCIe"]


def test_a_deployment_file_is_rendered_from_its_lock(toy, adamk):
    render = ("render", "toy.yaml", *PLACES, "--weights-claim", "models", "--out", "k8s/toy.yaml")
    assert "toy.lock is missing" in adamk(*render, code=4).err
    digest, _ = toy.build().digest, toy.passes_run()
    assert "no weights" in adamk("render", "-f", "toy.yaml", *PLACES, code=2).err
    adamk(*render)
    first = (toy.folder / "k8s/toy.yaml").read_text()
    assert adamk(*render, "--json")["digest"] == digest and f"ranker@{digest}" in first and toy.passes_run() == []
    toy.write_weights(1)
    assert "model.safetensors" in adamk(*render, code=4).err
    assert (toy.folder / "k8s/toy.yaml").read_text() == first


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["--key", "ca.pem"], "is a private key"),
        (["--ca-file", "cosign.pub"], "holds no certificate"),
        (["--key", "absent"], "Cannot read --key absent"),
        (["--replicas", "-1"], "whole number"),
        (["--namespace", "Prod"], "lower-case"),
        (["--name", "7b"], "starting with a letter"),
        (["--memory", "8GB"], "8Gi"),
        (["--image", "a b"], "an image"),
        (["--weights-claim", "models/../x"], "claim's name"),
        (["--gpu-product", "卡"], "--gpu-product"),
        (["--repository", "ranker"], "not a registry reference"),
        (["--repository", "example.com/a@sha256:" + "0" * 64], "Give only HOST/PATH"),
        (["--out", "cosign.pub"], "did not write it"),
        (["--serve-arg=--max-queu=1"], "unrecognized arguments: --max-queu"),
        (["--serve-arg=--max-queue=many"], "whole number"),
        (["--serve-arg=--api-key=sesame"], "give --api-key-secret"),
        (["--serve-arg=--port=8000"], "cannot set --port"),
        (["--serve-arg=--engine=vllm"], "cannot set --engine"),
        (["--serve-arg=--engine-arg=--seed=1"], "is for another engine"),
        (["--engine=vllm", "--serve-arg=--max-queue=1"], "is for the built-in engine"),
        (["--engine=trtllm", "--api-key-secret=api"], "checks no API key"),
        (["--node-selector", "pool"], "a node's label"),
        (["--node-selector", "pool=a b"], "a node's label"),
        (["--allow-namespace", "a,b"], "lower-case"),
        (["--keda", "prometheus:9090", "--max-replicas=2"], "an address"),
        (["--keda", "http://prometheus", "--max-replicas=2"], "needs --namespace"),
        (["--keda", "http://prometheus"], "Add --max-replicas"),
        (["--queue-target=3"], "Add --max-replicas"),
        (["--replicas=3", "--max-replicas=2"], "--replicas is 3"),
        (["--replicas=0", "--max-replicas=2"], "1 or more"),
        (["--store-host-path", "var/adamk"], "an absolute path"),
        (["--store-host-path", "/var/adamk", "--store-claim", "store"], "not allowed with"),
        (["gpu=l4"], "Overrides apply to a deployment file"),
    ],
    ids=str,
)
def test_mistakes(sample, adamk, words, says):
    assert says in adamk("render", sample, *PLACES, *words, code=2).err
