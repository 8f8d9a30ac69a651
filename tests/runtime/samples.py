"""Artifacts for the CPU engine, which needs a real graph but no cubin."""

from dataclasses import replace

from adamk.artifact.bundle import Bundle
from adamk.artifact.encoding import encode
from adamk.artifact.kernel import TREE_ARGUMENTS, WINDOW_ARGUMENT
from adamk.artifact.record import GRAPH as GRAPH_FILE
from adamk.artifact.record import MODEL_CONFIG, WEIGHT_INDEX, WeightIndex
from adamk.artifact.store import open_artifact
from adamk.checkpoint import open_checkpoint
from adamk.spec import BatchSpec, BeamSpec, ModelSpec, SpeculationSpec
from adamk.store.places import remember_folder
from tests.artifact.samples import sample_bundle, write_sample
from tests.checkpoint.samples import CONFIG, GRAPH


def preset(hub_id=None, **config):
    return open_checkpoint(ModelSpec("tiny", hub_id, architecture=CONFIG | config))


def write_artifact(parent, checkpoint=None, *shape, **options):
    """What a build of this checkpoint leaves, the remembered folder included, but for the kernels' code."""
    artifact = open_artifact(write_sample(parent, bundle_of(checkpoint or preset(), *shape, **options)))
    if checkpoint and checkpoint.folder:
        remember_folder(artifact.digest, checkpoint.folder)
    return artifact


def bundle_of(
    checkpoint,
    graph=GRAPH,
    batch_sizes=(1,),
    max_context=40,
    plan=None,
    page_tokens=16,
    speculation=None,
    draft=None,
    beam_width=None,
    chain_rows=None,
):
    sample = sample_bundle(plan=plan)
    deployment = replace(
        sample.record.deployment,
        model=ModelSpec("tiny", checkpoint.hub_id, checkpoint.revision, graph.dtype),
        batch=BatchSpec(batch_sizes, max_context, page_tokens),
        speculation=speculation or SpeculationSpec(),
        beam=BeamSpec(beam_width),
    )
    (kernel,) = sample.record.kernels
    windowed = (WINDOW_ARGUMENT,) * bool(graph.held_window(max_context))
    kernels = tuple(
        replace(
            kernel,
            batch=size,
            max_context=max_context,
            page_tokens=page_tokens,
            arguments=kernel.arguments + TREE_ARGUMENTS * (size in deployment.tree_rows) + windowed,
        )
        for size in sorted({*batch_sizes, *deployment.tree_rows})
    )
    record = replace(sample.record, deployment=deployment, kernels=kernels, end_tokens=checkpoint.end_tokens)
    if chain_rows:
        chain = replace(kernels[0], batch=chain_rows, arguments=kernel.arguments + TREE_ARGUMENTS + windowed)
        record = replace(record, chain_kernel=chain)
    index = WeightIndex(checkpoint.weight_files(), graph.tensors(), checkpoint.text_files())
    layers = {GRAPH_FILE: encode(graph), MODEL_CONFIG: encode(checkpoint.config), WEIGHT_INDEX: encode(index)}
    bundle = Bundle(record, {**sample.layers, **layers})
    return bundle.with_draft(draft) if draft else bundle
