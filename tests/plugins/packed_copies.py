"""Lets a plugin on a CPU keep copies of every matrix, which the graph then reads as a packed kernel would."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace as Bag
from unittest.mock import patch

from adamk.artifact.kernel import LOSSLESS_COPY
from adamk.graph.quantised import linears
from adamk.runtime.plugins import delegate
from adamk.runtime.weights import lossless


def with_packed_kernels(artifact):
    pointers = tuple(weight.in_layer(layer or 0) + LOSSLESS_COPY for _, weight, layer in linears(artifact.graph))
    kernels = tuple(replace(info, pointers=pointers) for info in artifact.kernels)
    deployment = artifact.record.deployment
    deployment = replace(deployment, model=replace(deployment.model, packing="lossless"))
    record = replace(artifact.record, deployment=deployment, kernels=kernels, plain_kernels=artifact.kernels)
    record = replace(record, chain_kernel=record.chain_kernel and replace(record.chain_kernel, pointers=pointers))
    return replace(artifact, record=record)


@contextmanager
def reading_copies():
    """The copies are not packed, so that they can be float32."""

    def bind_kernel(artifact, info, weights, cache, copies, real=delegate.bind_kernel):
        return real(artifact, info, weights | {name: copies[name].matrix for name in info.packed}, cache)

    with (
        patch.object(lossless, "reads_copies", lambda _: True),
        patch.object(lossless, "pack", lambda matrix: Bag(matrix=matrix.clone(), nbytes=matrix.nbytes)),
        patch.object(delegate, "obtain", lambda name, real=delegate.obtain: with_packed_kernels(real(name))),
        patch.object(delegate, "bind_kernel", bind_kernel),
    ):
        yield
