"""Gathers what the other passes gave into an artifact."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from adamk.artifact.bundle import Bundle
from adamk.artifact.encoding import digest_of, encode
from adamk.artifact.plan import Plan
from adamk.artifact.record import MODEL_CONFIG, WEIGHT_INDEX, HostNeeds, Record, Tools, WeightIndex, origin_of
from adamk.checkpoint import Checkpoint
from adamk.checkpoint.bundling import bundled_files
from adamk.checkpoint.config import config_file
from adamk.ir.opgraph import OpGraph
from adamk.ir.schedule import Kernels, Proven
from adamk.passes.pipeline import outside_versions
from adamk.spec import Deployment, Target
from adamk.version import __version__

_FIRST_DRIVER: Mapping[int, int] = {12: 525, 13: 580}
"""By CUDA's major version. Within one, a cubin loads on every driver."""


@dataclass(frozen=True)
class Package:
    name: ClassVar[str] = "package"
    needs: ClassVar[tuple[type, ...]] = (Deployment, Checkpoint, Target, OpGraph, Proven, Plan, Kernels)
    gives: ClassVar[type] = Bundle

    def run(
        self,
        deployment: Deployment,
        checkpoint: Checkpoint,
        target: Target,
        graph: OpGraph,
        schedule: Proven,
        plan: Plan,
        kernels: Kernels,
    ) -> Bundle:
        # A pass may have rewritten the graph since capture matched it to the checkpoint.
        checkpoint.account_for(graph.whole)
        infos = kernels.every
        record = Record(
            deployment=_resolved(deployment, checkpoint, target),
            model_origin=origin_of(deployment.model, checkpoint.hub_id),
            end_tokens=tuple(checkpoint.end_tokens),
            tools=Tools(__version__, kernels.nvrtc_version, outside_versions(deployment.pipeline)),
            host=_host_needs(target, plan, kernels),
            kernels=kernels.infos,
            kernel_digest=digest_of(encode([(info, digest_of(kernels.cubins[info.cubin])) for info in infos])),
            plain_kernels=kernels.plain,
            chain_kernel=kernels.chain,
        )
        index = WeightIndex(checkpoint.weight_files(), graph.whole.tensors(), checkpoint.text_files())
        bundled = bundled_files(checkpoint) if deployment.bundle_weights else {}
        bundled |= checkpoint.adapter.contents() if checkpoint.adapter else {}
        bundle = Bundle(record, {MODEL_CONFIG: config_file(checkpoint.config), WEIGHT_INDEX: encode(index)}, bundled)
        for value in (graph, plan, kernels):
            bundle = bundle.with_files(value.files())
        return bundle.with_files({f"schedule/{name}": data for name, data in schedule.files().items()})


def _resolved(deployment: Deployment, checkpoint: Checkpoint, target: Target) -> Deployment:
    batch = replace(deployment.batch, max_context=target.max_context)
    return replace(deployment, model=checkpoint.settled(), batch=batch)


def _host_needs(target: Target, plan: Plan, kernels: Kernels) -> HostNeeds:
    cuda = int(kernels.nvrtc_version.split(".")[0])
    return HostNeeds(
        arch=target.gpu.arch,
        sms=max(info.blocks for info in kernels.infos),
        smem_bytes=max(info.smem_bytes for info in kernels.every),
        memory_bytes=plan.memory.needed_bytes,
        cuda=cuda,
        driver=_FIRST_DRIVER.get(cuda),
        gpus=target.gpu.count,
    )
