"""A small, complete artifact that no compiler made: its cubin is a few bytes of text."""

import json
from dataclasses import replace
from importlib import metadata

from adamk.artifact.bundle import Bundle
from adamk.artifact.encoding import digest_of, encode
from adamk.artifact.graph import SHARDING
from adamk.artifact.kernel import KernelInfo
from adamk.artifact.manifest import MANIFEST
from adamk.artifact.plan import Candidate, Memory, ModelSize, Plan, SmemPeaks, Variant
from adamk.artifact.record import GRAPH, MODEL_CONFIG, WEIGHT_INDEX, HostNeeds, Record, Tools, WeightFile, WeightIndex
from adamk.spec import BatchSpec, Deployment, GpuSpec, ModelSpec
from adamk.store.writing import write_folder
from adamk.version import __version__
from tests.graphs import decoder

GPU = GpuSpec("l20", "NVIDIA L20", "8.9", 92, 101376, 65536, 45 << 30, 864.0, 119.5, "cp.async")
CUBIN = "kernels/batch1.cubin"


def sample_plan(verdict="no-slo", needed_bytes=1 << 30):
    choices = {"page_bytes": 16384, "pages": 5, "in_flight": 3, "attention_splits": 2, "o_proj.tile_rows": 8}
    loser = Candidate(choices | {"pages": 4}, 1.625, "It loses most in o_proj.")
    variant = Variant(1, 64, 1.25, 1.5, 90112, SmemPeaks(90112, 102400, 153600, 180224), choices, 12, (loser,))
    bad = verdict in ("misses", "impossible")
    return Plan(
        ModelSize("tiny", 347_520, "bf16"),
        "l20",
        Memory(needed_bytes - 3072, 1024, 2048, needed_bytes, GPU.memory_bytes),
        (variant,),
        False,
        verdict,
        ("It is over by a third.",) * bad,
        ("Try a larger card.",) * bad,
    )


def sample_bundle(name="tiny", version="0", plan=None, cubin=b"machine code"):
    model = ModelSpec("tiny", "org/tiny", None, "bf16")
    kernel = KernelInfo(1, 64, 32, "cp.async", CUBIN, "decode", 92, 288, 90112, 96, 4096, ("a",), ("b",), ("c",))
    record = Record(
        Deployment(name, version, model, GPU, BatchSpec(max_context=64)),
        "hub",
        (0, 2),
        Tools(__version__, metadata.version("nvidia-cuda-nvrtc"), {}),
        HostNeeds("sm_89", 92, 90112, 1 << 30, 13, 580),
        (kernel,),
        digest_of(cubin),
    )
    graph = decoder()
    index = WeightIndex({"model.safetensors": WeightFile("ab" * 32, 695_040)}, graph.tensors())
    layers = {GRAPH: encode(graph), MODEL_CONFIG: encode({"model_type": "llama"}), WEIGHT_INDEX: encode(index)}
    return Bundle(record, {**layers, **(plan or sample_plan()).files(), CUBIN: cubin})


def on_several_cards(count):
    bundle = sample_bundle()
    record = bundle.record
    deployment = replace(record.deployment, gpu=replace(GPU, count=count))
    record = replace(record, deployment=deployment, host=replace(record.host, gpus=count))
    return replace(bundle, record=record).with_files({SHARDING: encode({"whole": decoder(), "cuts": {}})})


def write_sample(parent, bundle=None):
    bundle = bundle or sample_bundle()
    folder = parent / bundle.record.folder_name(bundle.digest)
    write_folder(folder, bundle.files())
    return folder


def edit_manifest(folder, change):
    manifest = json.loads((folder / MANIFEST).read_bytes())
    change(manifest)
    (folder / MANIFEST).write_bytes(encode(manifest))


def replace_file(folder, path, data):
    """As someone would who also brings the manifest up to date."""

    def relist(manifest):
        (layer,) = (layer for layer in manifest["layers"] if path in layer["annotations"].values())
        layer.update(digest=digest_of(data), size=len(data))

    (folder / path).write_bytes(data)
    edit_manifest(folder, relist)


def read_tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
