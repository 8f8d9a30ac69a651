"""Artifacts with a real graph and no real cubin, which is all that the CPU needs."""

from dataclasses import replace

from adamk.artifact.bundle import Bundle
from adamk.artifact.encoding import encode
from adamk.artifact.graph import graph_to_json
from adamk.artifact.kernel import TREE_ARGUMENTS
from adamk.artifact.record import GRAPH, MODEL_CONFIG, WEIGHT_INDEX, WeightIndex
from adamk.measure.workload import KernelStep, random_workload
from adamk.runtime.eager.interpreter import InterpretedKernel, Interpreter
from adamk.runtime.kv_cache import PagedCache
from adamk.spec import BatchSpec, SloSpec, SpeculationSpec
from tests.artifact.samples import CUBIN, sample_bundle, sample_plan, write_sample
from tests.graphs import decoder

# What `decoder()` builds by default.
CONFIG = {
    "model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4,
    "num_key_value_heads": 2, "num_hidden_layers": 2, "vocab_size": 203, "rms_norm_eps": 1e-5, "rope_theta": 1e4,
    "tie_word_embeddings": False,
}  # fmt: skip


def write_artifact(
    parent, graph=None, config=CONFIG, sizes=(1,), max_context=96, cache_tokens=None, drafted=None, **slo
):
    """With `drafted` tokens, it speculates."""
    graph, record = graph or decoder(), sample_bundle().record
    speculation = SpeculationSpec("lookup", drafted) if drafted else SpeculationSpec()
    batch = BatchSpec(sizes, max_context, cache_tokens=cache_tokens)
    deployment = replace(record.deployment, batch=batch, slo=SloSpec(**slo), speculation=speculation)
    kernels = tuple(
        replace(
            record.kernels[0],
            batch=size,
            max_context=max_context,
            arguments=record.kernels[0].arguments + TREE_ARGUMENTS * (size in deployment.tree_rows),
        )
        for size in sorted({*sizes, *deployment.tree_rows})
    )
    index = WeightIndex({}, graph.tensors())
    texts = {GRAPH: graph_to_json(graph), MODEL_CONFIG: config, WEIGHT_INDEX: index}
    layers = {path: encode(text) for path, text in texts.items()} | {CUBIN: b"machine code"}
    bundle = Bundle(replace(record, deployment=deployment, kernels=kernels), {**layers, **sample_plan().files()})
    return write_sample(parent, bundle)


def workload_of(graph, batch=2, context=40, dtype=None):
    return random_workload(graph, PagedCache(graph, 4 * batch + 1, 16, "cpu", dtype), batch, context, 64)


def with_attrs(graph, kind, **attrs):
    body = tuple(replace(op, attrs={**op.attrs, **attrs}) if op.kind == kind else op for op in graph.body)
    return replace(graph, body=body)


def interpreted_step(weights, workload):
    kernel = InterpretedKernel(Interpreter(workload.graph, weights, workload.cache), workload.batch, workload.context)
    return KernelStep(kernel, workload)


def on_kernel(engine, rig):
    """The engine's checks then run the rig's kernel, over the rig's cache."""
    prefill = Interpreter(engine.graph, engine.weights, rig.cache)
    engine.runner = replace(engine.runner, cache=rig.cache, kernels={rig.batch: rig.kernel}, prefill=prefill)
    return engine
