"""Verdicts and advice, through the real search. The graphs are written out, as capture is slow."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.artifact.plan import Plan
from adamk.checkpoint import open_checkpoint
from adamk.compiler import RefusedError
from adamk.compiler.driver import enforce
from adamk.compiler.target import resolve_target
from adamk.config import gpu_presets, load_deployment
from adamk.errors import InputError
from adamk.ir.opgraph import OpGraph
from adamk.ir.schedule import Proven
from adamk.passes.fuse import fuse
from adamk.passes.plan import Judge
from adamk.passes.plan.estimates import latency_of, limit_ms
from adamk.passes.search import Search
from adamk.passes.search.costs import shipped_calibration
from adamk.passes.smem import solve
from adamk.scheduling.prediction.step_costs import KernelTime
from adamk.spec import SloSpec, Target, Tuning
from tests.graphs import decoder

GRAPHS = {
    "llama7b": decoder(4096, 11008, 32, 32, 128, layers=32, vocabulary=32000, dtype="fp16"),
    "small": decoder(512, 1024, 8, 8, 64, layers=12, vocabulary=2000),
    "wordy": decoder(2048, 4096, 16, 4, 128, layers=16, vocabulary=64000, tied=True),
}
CARDS = gpu_presets()
QUICK = ("search.pin.page_bytes=16384", "search.pin.consumer_warps=8")
"""The pins only shorten the search."""
_SEARCHED = {}


def searched(graph, target):
    """Many plans differ only in their SLO, which the search never sees."""
    if (key := repr((graph, target))) not in _SEARCHED:
        _SEARCHED[key] = Search().run(solve(fuse(graph), target), target)
    return _SEARCHED[key]


def plan_of(model, *overrides, tuning=None, chains="never"):
    """A later override of a key replaces an earlier one, as when an operator edits a command."""
    words = {word.partition("=")[0]: word for word in ("model=llama7b", "batch.max_context=2048", *overrides)}
    deployment = load_deployment(list(words.values()))
    checkpoint, batch = open_checkpoint(deployment.model), deployment.batch
    graph = checkpoint.quantised(GRAPHS[model])
    target = Target(deployment.gpu, graph.dtype, batch.sizes, batch.max_context, 32, deployment.search.pin, tuning)
    target = replace(target, cache_tokens=batch.cache_tokens, tree_rows=deployment.tree_rows, chains=chains)
    schedules = searched(graph, target)
    target = replace(target, beam_width=deployment.beam.width, beam_pages=deployment.beam_pages)
    return Judge().run(OpGraph.from_graph(graph), Proven(schedules, 0), deployment, checkpoint, target)


def test_a_plan_says_whether_the_engine_plugins_take_the_model():
    model = next(iter(GRAPHS))
    assert plan_of(model, "gpu=h100").plugins_decline == ()
    declined = plan_of(model, "gpu=h100", "model.cache_quantization=fp8").plugins_decline
    assert declined == ("an FP8 KV cache (model.cache_quantization)",)


def test_a_plan_counts_what_an_engine_holds_beside_the_plugins_copy():
    words = ("batch.max_context=64", "model.quantization=w4a16", *QUICK)
    plan = plan_of("llama7b", "gpu=l20", *words)
    memory, originals = plan.memory, 32 * (4 * 4096 * 4096 + 3 * 4096 * 11008) * 2
    assert plan.engine_bytes == memory.needed_bytes - memory.packed_bytes + originals
    assert plan.plugin_engines == ("trtllm", "vllm")
    small = plan_of("llama7b", "gpu=l20", f"gpu.memory_bytes={plan.engine_bytes - 1}", *words)
    assert small.memory.fits and "must load a second time" in small.plugins_decline[0] and not small.plugin_engines


def test_a_plan_counts_every_token_of_a_windowed_layer_in_an_engine(monkeypatch):
    monkeypatch.setitem(GRAPHS, "windowed", decoder(512, 1024, 8, 8, 64, vocabulary=2000, windows=[64, 64]))
    words = ("gpu=l20", "batch.max_context=8192", *QUICK)
    plan, whole = plan_of("windowed", *words), 8192 * 2 * 2 * 512 * 2
    memory = plan.memory
    assert memory.cache_bytes < whole == plan.engine_bytes - memory.weight_bytes - memory.working_bytes
    small = plan_of("windowed", f"gpu.memory_bytes={plan.engine_bytes - 1}", *words)
    assert small.memory.fits and "must keep every token" in small.plugins_decline[0]


def test_a_verdict_does_not_count_on_speculation():
    words = ("gpu=l20", "batch.max_context=64", "slo.prompt_tokens=8", "slo.output_tokens=8", "slo.tpot_ms=50", *QUICK)
    drafting = plan_of("llama7b", *words, "speculation.draft=lookup", "speculation.tokens=1")
    assert drafting.latency == plan_of("llama7b", *words).latency and drafting.latency.tpot.served_ms


def remedies(plan):
    """Each list of overrides that the advice says would pass."""
    offers = (sentence.partition("would pass: ")[2] for sentence in plan.advice)
    return [option.split() for offer in offers if offer for option in offer.split(" or ")]


def test_llama_7b_reads_13_21_gb_and_half_a_mib_a_cached_token():
    graph, l20 = GRAPHS["llama7b"], CARDS["l20"]
    per_token_ms = (limit_ms(graph, l20, 1, 1000) - limit_ms(graph, l20, 1, 0)) / 1000
    assert round(limit_ms(graph, l20, 1, 0) * 864e6 / 1e9, 2) == 13.21
    assert per_token_ms * 864e6 == pytest.approx(512 * 1024, rel=1e-5)
    assert round(limit_ms(graph, l20, 1, 1), 1) == 15.3


def test_llama_7b_on_an_l20_cannot_do_eight_rows_in_20_ms():
    plan = plan_of("llama7b", "gpu=l20", "batch.sizes=[8]", "slo.tpot_ms=20", *QUICK)
    assert plan.verdict == "impossible" and plan.memory.fits
    assert round(plan.memory.available_bytes / 2**30, 1) == 44.4
    assert round(plan.variants[-1].limit_ms, 1) == round(plan.latency.tpot.limit_ms, 1) == 25.2
    assert "limit of 25.2 ms" in plan.reasons[0]
    cards = {words[0] for words in remedies(plan) if words[0].startswith("gpu=")}
    assert {"gpu=h100", "gpu=h200"} <= cards and not cards & {"gpu=a100", "gpu=l40s", "gpu=l4", "gpu=rtx4090"}
    # 6.48 billion weights of 4.125 bits, a 16-bit head of 0.26 GB, and 8.59 GB of keys and values.
    narrow = plan_of("llama7b", "gpu=l20", "batch.sizes=[8]", "slo.tpot_ms=20", "model.quantization=w4a16", *QUICK)
    assert round(narrow.latency.tpot.limit_ms, 1) == 14.1
    assert (["model.quantization=w4a16"] in remedies(plan)) == (narrow.verdict == "meets")
    with pytest.raises(RefusedError) as refusal:
        enforce(plan)
    assert refusal.value.exit_code == 3 and "gpu=h100" in str(refusal.value)
    enforce(plan, allow_miss=True)


def test_llama_7b_in_4_bits_has_a_limit_of_4_2_ms_on_an_l20():
    words = ("gpu=l20", "batch.max_context=64", *QUICK)
    wide, narrow = (plan_of("llama7b", *words, f"model.quantization={it}") for it in ("none", "w4a16"))
    assert round(narrow.latency.tpot.limit_ms, 1) == 4.2
    packed = 32 * (4 * 4096 * 4096 + 3 * 4096 * 11008) * (128 * 4 + 16) // (128 * 8)
    assert narrow.memory.weight_bytes == packed + (2 * 32000 + 65) * 4096 * 2
    assert narrow.memory.working_bytes - wide.memory.working_bytes == 4096 * 11008 * 2
    assert (narrow.memory.plugin_bytes, wide.memory.plugin_bytes) == (packed, 0)
    assert (narrow.model.formats, narrow.model.parameters) == ({"int4/g128/sym/fp16": 224}, 6_738_415_616)
    assert narrow.latency.ttft.predicted_ms > wide.latency.ttft.predicted_ms  # Prefill unpacks first.
    assert Plan.from_json(narrow.to_json()) == narrow


@pytest.fixture
def one_card(monkeypatch):
    """Trying the others takes most of the time."""
    monkeypatch.setattr("adamk.passes.plan.advice.gpu_presets", dict)


EIGHT_BIT = "model.architecture.quantization_config={quant_method: gptq, bits: 8}"
HEAD = "model.head_quantization=w8a16"


@pytest.mark.parametrize(
    ("written", "offered"),
    [
        ([], ["model.quantization=w4a16"]),
        ([], ["model.quantization=w4a16", HEAD]),
        (["model.quantization=w4a16"], [HEAD]),
        ([EIGHT_BIT], [HEAD]),
        (
            ["model.quantization_rules=[{quantization: fp8}]"],
            ["model.quantization=w4a16", "model.quantization_rules=null"],
        ),
    ],
    ids=str,
)
def test_advice_offers_the_least_narrowing_that_passes(one_card, written, offered):
    words = ("gpu=l4", "batch.max_context=128", *QUICK, *written)
    step_ms = plan_of("wordy", *words, *offered).latency.tpot.predicted_ms
    words += (f"slo.tpot_ms={step_ms * 1.251}",)
    assert remedies(plan_of("wordy", *words))[-1] == offered
    assert plan_of("wordy", *words, *offered).verdict == "meets"


def test_a_quantised_checkpoint_is_not_told_to_quantise_again(one_card):
    words = ("gpu=l4", "batch.max_context=128", *QUICK)
    step_ms = plan_of("wordy", *words, "model.quantization=w4a16").latency.tpot.predicted_ms
    plan = plan_of("wordy", *words, EIGHT_BIT, f"slo.tpot_ms={step_ms * 1.251}")
    assert plan.advice[-1] == "A checkpoint with 4-bit weights would pass."


def test_all_three_times_are_given_without_an_slo():
    plan = plan_of("llama7b", "gpu=l20", *QUICK)
    latency = plan.latency
    assert (plan.verdict, plan.reasons, plan.advice) == ("no-slo", (), ())
    assert all(0 < time.limit_ms < time.predicted_ms and time.slo_ms is None for time in latency.times.values())
    # 2 x 512 x 6.48 billion for the matrices, and 1% more for attention, at 119 TFLOPS.
    assert latency.ttft.limit_ms == pytest.approx(56.3, abs=0.05)
    assert latency.request.predicted_ms == pytest.approx(latency.ttft.predicted_ms + 63 * latency.tpot.predicted_ms)
    assert Plan.from_json(plan.to_json()) == plan


@pytest.mark.parametrize("key", ["tpot_ms", "ttft_ms", "request_ms"])
def test_the_verdict_turns_at_the_limit_and_at_the_margin(key):
    words = ("gpu=l4", *QUICK)
    time = plan_of("small", *words).latency.times[key]
    for slo_ms, verdict in (
        (time.limit_ms * 0.999, "impossible"),
        (time.limit_ms * 1.001, "misses"),
        (time.predicted_ms * 1.249, "misses"),
        (time.predicted_ms * 1.251, "meets"),
    ):
        plan = plan_of("small", *words, f"slo.{key}={slo_ms}")
        assert plan.verdict == verdict and bool(plan.advice) == (verdict != "meets")
        if verdict != "impossible":
            assert (plan.latency.margin, plan.latency.prefill_basis) == (0.25, "assumed")
            assert f"{'within' if verdict == 'meets' else 'over'} slo.{key}=" in plan.reasons[0]


def test_a_tuned_card_has_the_narrow_margin_and_its_advice_drops_the_record():
    record = Tuning(**dict.fromkeys(Tuning.__dataclass_fields__) | {"timings": {"launch": 4000.0}, "variants": ()})
    words = ("gpu=l4", "batch.sizes=[4]", *QUICK)
    predicted_ms = plan_of("small", *words, "slo.tpot_ms=1000", tuning=record).latency.tpot.served_ms / 1.1
    meets, misses = (plan_of("small", *words, f"slo.tpot_ms={predicted_ms * x}", tuning=record) for x in (1.11, 1.09))
    assert (meets.verdict, meets.latency.margin, misses.verdict) == ("meets", 0.1, "misses")
    assert len(remedies(misses)) > 3
    for remedy in remedies(misses):
        assert ("search.record=null" in remedy) != remedy[0].startswith("slo.")


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    card=st.sampled_from(["l4", "l20", "a100", "h100"]),
    sizes=st.sampled_from([(1,), (2,), (1, 3), (6,)]),
    context=st.sampled_from([300, 1000, 4096]),
    keys=st.sets(st.sampled_from(["tpot_ms", "request_ms"]), min_size=1),
    slack=st.floats(0.6, 1.09),
)
def test_following_the_advice_gives_meets(card, sizes, context, keys, slack):
    words = [f"gpu={card}", f"batch.sizes={list(sizes)}", f"batch.max_context={context}"]
    words += ["slo.prompt_tokens=100", "slo.output_tokens=90"]
    times = plan_of("small", *words).latency.times
    words += [f"slo.{key}={times[key].predicted_ms * slack}" for key in sorted(keys)]
    plan = plan_of("small", *words)
    assert plan.verdict in ("misses", "impossible")
    cards = [remedy for remedy in remedies(plan) if remedy[0].startswith("gpu=")]
    # The first card has the least bandwidth, so it is the nearest to a miss.
    for remedy in (remedy for remedy in remedies(plan) if remedy not in cards[1:]):
        followed = plan_of("small", *words, *remedy)
        assert followed.verdict == "meets", remedy
        assert followed.latency.context >= 190


@pytest.mark.parametrize(("slo", "verdict"), [((), "no-slo"), (("slo.tpot_ms=60",), "meets")])
def test_advice_on_memory_also_keeps_to_the_slo(slo, verdict):
    words = ("gpu=a10", "batch.sizes=[16]", *slo, *QUICK)
    plan = plan_of("llama7b", *words)
    assert plan.verdict == "impossible" and "GiB too much" in plan.reasons[0]
    batch, context, *others = remedies(plan)
    assert not any(remedy[0].startswith("slo.") for remedy in remedies(plan))
    assert (batch[0][:11], context[0][:17]) == ("batch.sizes", "batch.max_context")
    assert [plan_of("llama7b", *words, *remedy).verdict for remedy in (batch, context, *others[: 1 if slo else 2])] == [
        verdict
    ] * (3 if slo else 4)


def test_where_nothing_would_pass_the_advice_says_so():
    plan = plan_of("small", "gpu=h100", "slo.tpot_ms=0.001", *QUICK)
    assert [remedy[0].partition("=")[0] for remedy in remedies(plan)] == ["slo.tpot_ms"]
    assert "No smaller batch" in plan.advice[0] and "None of the other" in plan.advice[1]
    assert re.fullmatch(
        r"4-bit .* GiB and have a limit of .*, but slo.tpot_ms would still rule it out.", plan.advice[-1]
    )


def test_a_request_that_the_context_cannot_hold_is_never_judged():
    words = ("gpu=l20", "batch.max_context=256", "slo.ttft_ms=1000", *QUICK)
    plan = plan_of("small", *words)
    assert (plan.verdict, plan.latency.prompt_tokens, plan.latency.output_tokens) == ("meets", 192, 64)
    assert "cut to 192 tokens in and 64 out" in plan.reasons[-1]
    words += ("slo.prompt_tokens=300", "slo.output_tokens=20")
    plan = plan_of("small", *words)
    assert (plan.verdict, remedies(plan)) == ("impossible", [["batch.max_context=320"]])
    assert plan_of("small", *words, "batch.max_context=320").verdict == "meets"


def test_a_token_in_a_full_batch_pays_for_its_neighbours_prefills(one_card):
    plan = plan_of("llama7b", "gpu=l20", "batch.sizes=[8]", "slo.tpot_ms=40", *QUICK)
    tpot, ttft = plan.latency.tpot, plan.latency.ttft
    assert plan.verdict == "misses" and tpot.predicted_ms * 1.25 < 40
    assert tpot.served_ms == pytest.approx(1.25 * (tpot.predicted_ms + 7 * ttft.predicted_ms / 63), rel=0.05)


def test_a_first_token_pays_for_the_pacing_that_a_tight_token_needs(one_card):
    words = ("gpu=h100", "batch.sizes=[8]", "batch.max_context=1024", *QUICK)
    words += ("slo.prompt_tokens=980", "slo.output_tokens=40")
    free = plan_of("llama7b", *words, "slo.tpot_ms=1000").latency
    words += (f"slo.tpot_ms={free.tpot.served_ms * 1.001}", f"slo.ttft_ms={free.ttft.served_ms * 1.001}")
    plan = plan_of("llama7b", *words)
    assert plan.latency.missed == ["ttft_ms"]
    looser = next(remedy for remedy in remedies(plan) if remedy[0].startswith("slo."))
    assert plan_of("llama7b", *words, *looser).verdict == "meets"


FLEET = ("gpu=l4", "batch.sizes=[4]", "slo.output_tokens=8", "slo.percentile=90", "slo.ttft_ms=12", *QUICK)


def test_a_rate_gives_the_fewest_replicas_that_hold_the_slo(one_card):
    plan, again = (plan_of("small", *FLEET, "slo.requests_per_s=5000") for _ in range(2))
    capacity = plan.capacity
    assert plan == again == Plan.from_json(plan.to_json()) and plan.verdict == "meets"
    assert (capacity.replicas - 1) * capacity.requests_per_s < 5000 <= capacity.replicas * capacity.requests_per_s
    assert plan.latency.ttft.predicted_ms * 1.25 < capacity.ttft_ms == plan.latency.ttft.served_ms <= 12
    assert plan_of("small", *FLEET, "slo.requests_per_s=5000", "slo.ttft_ms=9").capacity.replicas > capacity.replicas

    words = (*FLEET, "slo.requests_per_s=1", f"slo.ttft_ms={plan.latency.ttft.predicted_ms}")
    missed = plan_of("small", *words)
    assert (missed.verdict, missed.capacity) == ("misses", None)
    looser = next(remedy for remedy in remedies(missed) if remedy[0].startswith("slo."))
    assert plan_of("small", *words, *looser).capacity.replicas == 1


def test_a_trace_with_bursts_needs_more_replicas_than_an_even_one(tmp_path):
    def replicas(times):
        (tmp_path / "trace.csv").write_text(
            "time,prompt_tokens,output_tokens\n" + "".join(f"{t},512,8\n" for t in times)
        )
        return plan_of("small", *FLEET, "slo.requests_per_s=5000", f"slo.trace={tmp_path}/trace.csv").capacity.replicas

    assert replicas(index // 10 * 100 + index % 10 for index in range(100)) > 3 * replicas(range(100))


@pytest.mark.parametrize(
    ("card", "measured_ms"),
    [("h100", {512: 14.7, 4096: 99.3, 8192: 216.2, 30000: 1160}), ("h200", {512: 14.5, 4096: 103.6, 30000: 1195})],
)
def test_the_shipped_rates_give_the_first_tokens_that_were_timed(card, measured_ms):
    graph = decoder(4096, 12288, 32, 8, 128, layers=36, vocabulary=151936, head_norm=True)
    for tokens, ms in measured_ms.items():
        given = SloSpec(prompt_tokens=tokens), [KernelTime(1, 1, 1)], True
        latency = latency_of(graph, Target(CARDS[card], "bf16", (1,), 2**15), *given)
        assert (latency.ttft.predicted_ms, latency.prefill_basis) == (pytest.approx(ms, rel=0.05), "measured")
    assert shipped_calibration(CARDS[card])["prefill"].keys() == vars(latency.prefill).keys()


def test_a_prompt_that_fits_the_chain_kernel_is_predicted_as_one_step():
    short, longer, without = (
        plan_of("wordy", "gpu=h100", "model.dtype=bf16", f"slo.prompt_tokens={tokens}", *QUICK, chains=chains)
        for tokens, chains in ((16, "always"), (17, "always"), (16, "never"))
    )
    first, rates = short.latency.ttft, short.latency.prefill
    assert first.predicted_ms == pytest.approx(short.chains.prompt_ms + (rates.pass_us + rates.request_us) / 1e3, 0.01)
    assert first.limit_ms < short.chains.prompt_ms < short.chains.chain_ms
    assert first.predicted_ms < without.latency.ttft.predicted_ms <= longer.latency.ttft.predicted_ms


def test_a_window_shortens_the_prefill_of_a_long_prompt():
    target, slo = Target(CARDS["l20"], "bf16", (1,), 2**16), replace(SloSpec(), prompt_tokens=2**15)
    whole, windowed = (
        latency_of(decoder(windows=w), target, slo, [KernelTime(1, 1, 1)], False).ttft for w in ([0, 0], [64, 64])
    )
    assert windowed.limit_ms < whole.limit_ms / 10


SEARCH = ("gpu=h100", "batch.max_context=128", "slo.prompt_tokens=64", "slo.output_tokens=3", *QUICK)


def test_a_beam_has_its_kernel_and_its_pages_and_the_request_is_its_whole_search():
    plain, wide = plan_of("small", *SEARCH), plan_of("small", *SEARCH, "beam.width=64")
    assert [variant.batch for variant in wide.variants] == [1, 64]
    assert plain.calibrated and not wide.calibrated
    assert wide.memory.cache_bytes == plain.memory.cache_bytes // 4 * (4 + 64 * 2)
    assert wide.memory.working_bytes > plain.memory.working_bytes
    assert (wide.latency.tpot, wide.latency.ttft) == (plain.latency.tpot, plain.latency.ttft)
    assert wide.latency.request.predicted_ms > wide.latency.ttft.predicted_ms + 2 * wide.variants[-1].predicted_ms
    assert Plan.from_json(wide.to_json()) == wide and "beam_width" not in plain.to_json()["latency"]

    goal = f"slo.request_ms={wide.latency.request.predicted_ms}"
    missed = plan_of("small", *SEARCH, "beam.width=64", goal)
    assert (plan_of("small", *SEARCH, goal).verdict, missed.verdict) == ("meets", "misses")
    assert "A search of width 64 with 64 tokens in and 3 out" in missed.reasons[0]
    for remedy in (remedies(missed)[0], remedies(missed)[-1]):
        assert plan_of("small", *SEARCH, "beam.width=64", goal, *remedy).verdict == "meets", remedy


def test_a_cache_that_cannot_hold_the_slos_search_is_refused():
    deployment = load_deployment(["model=llama7b", *SEARCH, "beam.width=4", "batch.cache_tokens=319"])
    with pytest.raises(InputError, match=r"a beam of 4 over slo\.output_tokens=3 takes 320"):
        resolve_target(deployment, open_checkpoint(deployment.model))
