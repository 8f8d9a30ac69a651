"""Generated kernels, run on the emulator."""

from dataclasses import replace
from functools import partial

import pytest

from adamk.graph import CARRIED, Op, Weight
from tests.graphs import decoder
from tests.kernels import contract, expert_contract, rank_contract
from tests.kernels.accesses import assert_proof_matches
from tests.kernels.cases import CASES
from tests.kernels.rig import Rig, distance


@pytest.mark.parametrize("case", CASES)
def test_results_match_float32_and_accesses_match_the_proof(case):
    graph, options, steps = CASES[case]
    rig = Rig(graph, **options)
    for seed, lengths in enumerate(steps):
        rig.assert_matches(lengths, seed)
    if "ranks" not in options:
        assert_proof_matches(rig, steps[-1])


@pytest.mark.parametrize(
    ("name", "wrong", "complaint"),
    [
        ("Unit.has_new_token", property(lambda unit: unit.split == 0), "mixed of layer 0 .* has not read"),
        ("Unit.writes", property(lambda unit: unit.split == 0), "the cache"),
        ("Unit.tiles", lambda *_: range(0), "the cache"),
    ],
)
def test_a_checker_that_has_drifted_from_the_kernel_is_found_out(split, monkeypatch, name, wrong, complaint):
    assert_proof_matches(split, [40])
    monkeypatch.setattr(f"adamk.passes.check.cache_entries.{name}", wrong)
    with pytest.raises(AssertionError, match=complaint):
        assert_proof_matches(split, [40])


@pytest.fixture(scope="module")
def split():
    return Rig(decoder(layers=1, kv_heads=1), attention_splits=3)


@pytest.fixture(scope="module", params=contract.RIGS)
def rig(request):
    graph, options = contract.RIGS[request.param]
    return Rig(graph, **options)


@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(rig, check):
    check(rig)


@pytest.fixture(scope="module", params=expert_contract.OPTIONS)
def experts(request):
    return Rig(expert_contract.GRAPH, **expert_contract.OPTIONS[request.param])


@pytest.mark.parametrize("check", expert_contract.CHECKS)
def test_contract_of_experts(experts, check):
    check(experts)


@pytest.mark.parametrize("lengths", [[9, 9], [0, 9]])
@pytest.mark.parametrize("experts", ["the step's"], indirect=True)
def test_a_step_reads_the_experts_of_its_rows_once_each_and_no_others(experts, lengths):
    stacks = [tensor for tensor in experts.weights.values() if tensor.dim() == 3]
    experts.fill(lengths)
    for tokens in ([4, 5], [4, 4]):
        log = experts.kernel._launcher.log(stacks, partial(experts.step, tokens, lengths))
        chosen = experts.kernel.expert_choices()[0, [length > 0 for length in lengths]].unique().tolist()
        matrices = [stack[expert] for stack in stacks for expert in chosen]
        wanted = [at for it in matrices for at in range(it.data_ptr(), it.data_ptr() + it.nbytes, 2)]
        assert len(stacks) == 3 and sorted(log[:, 0].tolist()) == sorted(wanted)


@pytest.fixture(scope="module")
def ranks():
    return Rig(rank_contract.GRAPH, ranks=2, sms=2, **rank_contract.OPTIONS)


@pytest.mark.parametrize("check", rank_contract.CHECKS)
def test_contract_of_ranks(ranks, check):
    check(ranks)


@pytest.mark.parametrize("flaw", contract.STALLS)
def test_a_stall_ends_in_an_error_that_names_the_wait(flaw):
    contract.assert_stall_is_named(flaw, "cpu", "bulk", timeout_us=1000)


def test_a_new_arrangement_of_known_ops_needs_no_new_cuda():
    """An ungated MLP beside attention, on the same norm, with a scaled embedding and scaled logits."""
    plain = decoder()
    attention = plain.body[: [op.output for op in plain.body].index("middle")]

    def linear(name, source, width, columns):
        return Op("linear", (source,), name, width, (Weight(f"layers.{{layer}}.{name}.weight", (width, columns)),))

    altered = replace(
        plain,
        prologue=(*plain.prologue, Op("scale", ("embedded",), "scaled", 128, attrs={"factor": 3.0})),
        body=(
            *attention,
            linear("widen", "input_layernorm", 200, 128),
            Op("silu", ("widen",), "active", 200),
            linear("narrow", "active", 128, 200),
            Op("add", ("narrow", "self_attn.o_proj"), "both", 128),
            Op("add", (CARRIED, "both"), "out", 128),
        ),
        epilogue=(*plain.epilogue, Op("scale", ("logits",), "cooled", 203, attrs={"factor": 0.25})),
    )
    assert distance(Rig(altered).assert_matches([50]), Rig(plain).assert_matches([50])) > 0.5
