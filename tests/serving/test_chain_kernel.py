"""A service whose artifact has a chain kernel, on the CPU. `test_grammars.py` has it with forced tokens."""

from dataclasses import replace

import pytest

from adamk.artifact.plan import Chains
from adamk.runtime.serving import admission
from tests.runtime.samples import preset, write_artifact
from tests.serving import chain_contract, contract
from tests.serving.clients import serving
from tests.serving.contract import assert_all_greedy, prompt_of

pytestmark = pytest.mark.usefixtures("two_steps_in_flight")


@pytest.fixture(scope="module")
def built(artifact, tmp_path_factory):
    shape = artifact.graph, contract.BATCH_SIZES, contract.CONTEXT
    return write_artifact(tmp_path_factory.mktemp("chains"), preset(eos_token_id=[0, 2]), *shape, chain_rows=16)


@pytest.mark.parametrize("check", chain_contract.CHAIN_KERNEL_CHECKS)
def test_contract(check, built, weights, reference, monkeypatch):
    chain_contract.slow_prefill_down(monkeypatch)
    check(lambda **options: serving(built, weights, **options), reference)


def test_a_batch_passes_over_a_smaller_chain_kernel_and_a_cpu_prefills(artifact, weights, reference, tmp_path):
    wide = write_artifact(tmp_path, preset(), artifact.graph, (1, 32), 40, chain_rows=16)
    with serving(wide, weights) as client:
        assert_all_greedy(client, reference, [prompt_of(3, n) for n in range(3)], 3)
        figures = client.service.statistics()
        assert figures.steps[32] and not figures.steps[16] and figures.prefill_chunks


def test_pacing_counts_a_chain_as_one_step(built, weights):
    with serving(built, weights) as client:
        runner = client.service.parts.executor.runner
    step_ms = built.plan.variants[-1].predicted_ms
    planned = replace(built, plan=replace(built.plan, chains=Chains(16, step_ms, 1.1 * step_ms)))
    with_chains, without = (admission.pacer_of(replace(runner, artifact=it), 64) for it in (planned, built))
    assert with_chains._step_ms(16, 9) < 1.2 * step_ms < without._step_ms(16, 9)
    assert with_chains._step_ms(2, 9) == without._step_ms(2, 9)
