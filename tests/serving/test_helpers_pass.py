"""What the pass adds to an artifact, and what the service makes of it."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from adamk.artifact.helpers import HELPERS_CUBIN
from adamk.artifact.store import open_artifact
from adamk.graph import Op
from adamk.passes.helpers import Helpers
from adamk.passes.helpers.build import generate
from adamk.runtime.device.helper_kernels import read_helper_info
from adamk.scheduling.memory.workspace import unpack_scratch_bytes
from adamk.scheduling.rows import buckets_up_to
from tests.artifact.samples import sample_bundle, write_sample
from tests.graphs import decoder
from tests.passes.shapes import LLAMA_7B, QWEN3_SMALL, target
from tests.serving.helper_cases import PACKED, packed_in_turn


def built(graph, card, folder):
    bundle = Helpers().run(sample_bundle(), SimpleNamespace(graph=graph), target(graph, card))
    return open_artifact(write_sample(folder, bundle))


@pytest.mark.parametrize(
    ("graph", "card"), [(LLAMA_7B, "a100"), (QWEN3_SMALL, "h100"), (PACKED["packed, reordered"], "a100")]
)
def test_an_artifact_gets_the_cubin_its_source_and_its_description(graph, card, tmp_path):
    artifact = built(graph, card, tmp_path)
    assert read_helper_info(artifact) == generate(graph, 32).info
    assert artifact.read(HELPERS_CUBIN).startswith(b"\x7fELF")
    assert {"source/helpers.cu", "source/ops/sampler.cuh"} <= set(artifact.folder.blobs)


def test_a_layer_is_seven_products_attention_and_four_kernels():
    kinds = [step.kind for step in generate(QWEN3_SMALL, 32).info.prefill.body]
    assert (kinds.count("linear"), len(kinds)) == (7, 12)


def test_the_buffer_for_unpacking_holds_the_largest_matrix_up_to_a_bound():
    assert unpack_scratch_bytes(LLAMA_7B) == 0
    assert unpack_scratch_bytes(packed_in_turn(decoder(hidden=72, inner=300), "int4/g128/sym/fp16")) == 304 * 128 * 2
    assert unpack_scratch_bytes(packed_in_turn(LLAMA_7B, "int4/g128/sym/fp16")) == 128 << 20


def test_a_graph_that_no_helper_covers_still_builds_and_keeps_the_sampler(tmp_path):
    plain = decoder()
    graph = replace(plain, prologue=(*plain.prologue, Op("novel", ("embedded",), "changed", 128)))
    info = read_helper_info(built(graph, "l20", tmp_path))
    assert (info.prefill, info.sampler.entry) == (None, "sampler")


@pytest.mark.parametrize("most", [1, 16, 17, 100, 1024, 5000])
def test_buckets_cover_every_length_with_little_padding(most):
    buckets = buckets_up_to(most)
    assert buckets == sorted(set(buckets)) and buckets[-1] == most
    assert all(after <= 1.25 * before for before, after in pairwise(buckets) if before >= 512)
