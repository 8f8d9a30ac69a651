"""Plans for several cards, and what a build makes of gpu.count. The graphs are written out, as capture is slow."""

from dataclasses import replace

import pytest

from adamk.artifact.plan import Plan
from adamk.checkpoint import open_checkpoint
from adamk.cli.terminal import report
from adamk.config import load_deployment
from adamk.errors import InputError
from adamk.ir.opgraph import OpGraph
from adamk.ir.schedule import Proven
from adamk.passes.fuse import fuse
from adamk.passes.plan import Judge
from adamk.passes.search import Search
from adamk.passes.shard import Shard, require_sharded
from adamk.passes.smem import solve
from adamk.spec import Target
from tests.graphs import decoder, mixture

LLAMA_70B = decoder(8192, 28672, 64, 8, 128, layers=80, vocabulary=32000)
FALCON_LIKE = decoder(4544, 18176, 71, 1, 64, layers=32, vocabulary=65024)
SMALL = decoder(512, 1024, 8, 8, 64, layers=12, vocabulary=2000)
QUICK = ("search.pin.page_bytes=16384", "search.pin.consumer_warps=8")


@pytest.fixture(autouse=True)
def _no_other_cards(monkeypatch):
    """Trying them takes most of the time."""
    monkeypatch.setattr("adamk.passes.plan.advice.gpu_presets", dict)


def plan_of(graph, *overrides):
    deployment = load_deployment(["model=llama70b", *QUICK, *overrides])
    target = Target(deployment.gpu, graph.dtype, deployment.batch.sizes, 256, 32, deployment.search.pin)
    sharded = Shard().run(OpGraph.from_graph(graph), target)
    proven = Proven(Search().run(solve(fuse(sharded.graph), target), target), 0)
    return Judge().run(sharded, proven, deployment, open_checkpoint(deployment.model), target)


def test_llama_70b_needs_two_h100s_and_the_plan_is_for_each_card(capsys):
    alone = plan_of(LLAMA_70B, "gpu=h100")
    assert alone.verdict == "impossible" and "It needs 2 of these cards: gpu.count=2" in alone.advice
    plan = plan_of(LLAMA_70B, "gpu=h100", "gpu.count=2")
    assert (plan.verdict, plan.gpus, plan.calibrated, alone.calibrated) == ("no-slo", 2, False, True)
    assert plan.model.parameters == alone.model.parameters == 68_976_648_192
    kept_whole = (32000 + 161) * 8192 * 2
    assert plan.memory.weight_bytes == (alone.memory.weight_bytes + kept_whole) // 2
    assert plan.memory.cache_bytes == alone.memory.cache_bytes // 2
    assert plan.latency.tpot.limit_ms == pytest.approx(alone.latency.tpot.limit_ms / 2, rel=1e-4)
    assert Plan.from_json(plan.to_json()) == plan
    report.print_plan(plan)
    printed = " ".join(capsys.readouterr().out.split())
    assert "on each of 2 cards" in printed and "not calibrated on several cards" in printed


@pytest.mark.parametrize(
    ("graph", "overrides", "sentences"),
    [
        (LLAMA_70B, ["gpu=l20", "gpu.count=2"], ["It needs 4 of these cards: gpu.count=4"]),
        (LLAMA_70B, ["gpu=l4", "gpu.memory_bytes=16GiB"], ["It does not fit on 8 of these cards, the most that adamk"]),
        (FALCON_LIKE, ["gpu=l4", "gpu.memory_bytes=8GiB"], ["not fit on 1 card, the most that this model can be"]),
        (LLAMA_70B, ["gpu=h100", "slo.tpot_ms=20"], ["It needs 2 of these cards to fit", "pass on 4 of these cards"]),
    ],
)
def test_the_advice_counts_cards(graph, overrides, sentences):
    advice = " ".join(plan_of(graph, *overrides).advice)
    assert all(sentence in advice for sentence in sentences), advice


def test_a_slow_link_delays_the_first_token():
    slow = plan_of(SMALL, "gpu=l20", "gpu.count=4", "gpu.link_gb_s=0.01")
    # 192 tokens of 512 columns, in 24 sums, of which a card sends three quarters twice.
    assert slow.latency.ttft.limit_ms == pytest.approx(192 * 512 * 2 * 24 * 1.5 / 1e4)
    assert slow.latency.ttft.predicted_ms > 2 * slow.latency.ttft.limit_ms


def test_a_mixture_s_plan_counts_active_and_resident_weights_apart(capsys):
    plan, dense = plan_of(mixture(SMALL), "gpu=l20", "gpu.count=2"), plan_of(SMALL, "gpu=l20")
    skipped = 12 * 6 * 3 * 512 * 1024
    assert plan.model.parameters - plan.model.active_parameters == skipped
    assert plan.memory.weight_bytes - plan.memory.active_bytes == (skipped // 2 + 1999 * 512) * 2
    assert (dense.model.active_parameters, dense.memory.active_bytes) == (None, None)
    report.print_plan(plan)
    assert "active for a token" in " ".join(capsys.readouterr().out.split())


def test_a_pipeline_must_end_its_graph_with_shard():
    gpu, captured = load_deployment(["model=llama7b", "gpu=l20", "gpu.count=2"]).gpu, OpGraph.from_graph(SMALL)
    target = Target(gpu, "bf16", (1,), 256)
    sharded = Shard().run(captured, target)
    assert Shard().run(captured, replace(target, gpu=replace(gpu, count=1))) is captured
    for graph, remedy in ((captured, "Add adamk.passes.shard.Shard"), (OpGraph(sharded.mlir), "ahead of shard")):
        with pytest.raises(InputError, match=remedy):
            require_sharded(graph, gpu)
    with pytest.raises(InputError, match="only once"):
        Shard().run(sharded, target)


@pytest.mark.parametrize("count", ["0", "3", "16", "two", "2.5"])
def test_other_counts_are_refused(count):
    with pytest.raises(InputError, match=r"gpu\.count"):
        load_deployment(["model=llama7b", "gpu=l20", f"gpu.count={count}"])


def test_the_count_outlives_the_choice_of_another_card(tmp_path):
    file = tmp_path / "deployment.yaml"
    file.write_text("defaults:\n  - gpu: l20\nmodel: llama7b\ngpu: {count: 4}\n")
    own, other = (load_deployment(words, file).gpu for words in ([], ["gpu=h100"]))
    assert [(gpu.count, gpu.link_gb_s) for gpu in (own, other)] == [(4, 32), (4, 450)]
