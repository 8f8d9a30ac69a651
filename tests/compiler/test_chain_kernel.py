"""Which deployments get a chain kernel, and that it changes nothing else."""

from dataclasses import replace

import pytest

import adamk
from adamk.cli.main import main
from adamk.errors import InputError
from adamk.passes.fuse import fuse
from adamk.passes.plan.packing import with_packable
from adamk.passes.search import Search
from adamk.passes.smem.solve import solve
from adamk.verify.variants import cases_of
from tests.checkpoint.samples import write_json
from tests.graphs import decoder
from tests.models import FAMILIES
from tests.passes.shapes import target
from tests.passes.test_presets import graph_of

PIN = {"page_bytes": 16384, "loader_warps": 4}
TINY, LARGE = decoder(), decoder(1024, 4096, 8, 8, 128, layers=8, vocabulary=4096)


def searched(graph, chains="auto", batch=1, **more):
    wanted = replace(target(graph, "l20", batch, 64), **{"pin": PIN, "chains": chains, **more})
    wanted = with_packable(stages := fuse(graph), wanted)
    return Search(beam_width=1).run(solve(stages, wanted), wanted)


def test_a_build_with_it_has_the_other_kernels_and_the_memory_of_one_without(tmp_path, capsys):
    write_json(tmp_path / "config.json", FAMILIES["qwen3"] | {"torch_dtype": "float16"})
    words = [
        f"model.source={tmp_path}",
        "gpu=l20",
        "batch.max_context=64",
        *(f"search.pin.{k}={v}" for k, v in PIN.items()),
    ]
    own, other = (adamk.build(*words, f"batch.chains={it}", out=tmp_path / it).artifact for it in ("always", "auto"))
    assert own.kernels == other.kernels and own.read(own.kernels[0].cubin) == other.read(other.kernels[0].cubin)
    assert replace(own.plan, chains=other.plan.chains) == other.plan and own.kernel_digest != other.kernel_digest
    assert [(info.batch, info.takes_trees) for info in own.engine_kernels] == [(1, False), (16, True)]
    assert [case.batch for case in cases_of(own) if case.chained] == [16]
    assert other.engine_kernels == other.kernels
    for artifact, said in ((own, "a kernel of 16 rows takes short prompts"), (other, "less time than the host needs")):
        assert main(["inspect", str(artifact.path)]) == 0
        assert said in " ".join(capsys.readouterr().out.split())


def test_it_is_the_default_where_it_gains_and_reads_no_copy_of_its_own():
    found = searched(replace(LARGE, dtype="bf16"), packing="auto")
    assert found.chains.rows == 16 and found.chains.chain_ms < 2 * found.winners[0].predicted_ms
    packed = {name for winner in found.winners for name in winner.schedule.packed_matrices}
    assert found.chain_schedule.takes_trees and set(found.chain_schedule.packed_matrices) <= packed


def test_its_rows_are_those_of_no_batch():
    found = searched(TINY, "always", batch=16)
    assert (found.chain_schedule.batch, found.winners[0].schedule.takes_trees) == (15, False)


@pytest.mark.parametrize("more", [{"chains": "never"}, {"chains": "always", "tree_rows": (4,)}])
def test_there_is_none_unasked_or_beside_other_kernels_for_trees(more):
    found = searched(TINY, **more)
    assert found.chains is None and found.chain_schedule is None


def test_where_it_cannot_be_built_the_plan_says_why_and_always_is_refused():
    hybrid = graph_of("qwen3.5-9b", "model.architecture.num_hidden_layers=4")
    narrow = {"pin": PIN | {"chunk_columns": 4096}}
    for graph, more, reason in (
        (hybrid, {}, "recurrent state"),
        (decoder(4096, 4096, 32, 8, 128, layers=2), narrow, "no layout"),
    ):
        found = searched(graph, **more)
        assert reason in found.chains.reason and found.winners and not found.chain_schedule
    with pytest.raises(InputError, match="is always, but no layout"):
        searched(graph, "always", **more)
