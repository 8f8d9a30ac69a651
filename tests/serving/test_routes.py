"""The choice of launches, and short prompts as chains on the CPU."""

import pytest

from adamk.runtime.serving import service
from adamk.runtime.serving.api import Beam
from adamk.scheduling.beam_plan import SearchPlan
from adamk.scheduling.limits import rows_fit
from adamk.scheduling.loop import EngineLoop
from adamk.scheduling.routes import Routes
from adamk.scheduling.sequences import CheckedRequest
from adamk.spec import SpeculationSpec
from tests.runtime.samples import preset, write_artifact
from tests.serving import chain_contract, contract
from tests.serving.clients import serving

TIMES = {1: 1.0, 4: 1.1, 16: 1.4, 32: 2.0, 64: 4.5, 256: 7.0}


def routes(**fields):
    return Routes(list(TIMES), [16, 32], lambda size, _: TIMES[size], **fields)


@pytest.mark.parametrize(
    ("plain", "trees", "launches"),
    [
        (3, [], [(4, 3)]),
        (33, [], [(32, 32), (1, 1)]),
        (64, [], [(32, 32), (32, 32)]),
        (130, [], [(256, 130)]),
        (258, [], [(256, 256), (4, 2)]),
        (1, [2], [(16, 3)]),
        (25, [20, 10, 9], [(32, 30), (32, 32), (4, 2)]),
    ],
)
def test_rows_take_the_quickest_launches_and_no_tree_is_split(plain, trees, launches):
    assert routes().launches(plain, 100, trees) == launches


def test_a_prompt_is_a_chain_only_where_that_adds_less_than_prefill_takes():
    assert [routes(prefill_ms=1.5).chain_room(tokens, 0, 100) for tokens in (16, 17)] == [32, 0]
    assert [routes(prefill_ms=1.5).chain_room(tokens, 4, 100) for tokens in (28, 40, 41)] == [28, 28, 0]
    assert [routes(prefill_ms=99).chain_room(tokens, 0, 100) for tokens in (64, 65)] == [32, 0]
    assert routes(prefill_ms=99).chain_room(1, 32, 100) == 0


def test_a_search_joins_others_only_within_the_slo_and_the_widest_step():
    def fit(widths, budget_ms=None):
        searches = [width and SearchPlan(Beam(width), [1, width], 1, 16) for width in widths]
        return rows_fit([CheckedRequest("", [1], 2, search=it) for it in searches], routes(budget_ms=budget_ms))

    assert fit([256], 0.1) and fit([None, None], 0.1) and fit([256, None]) and not fit([256, 1])
    assert fit([15, None], 1.5) and not fit([16, None], 1.5)


@pytest.fixture(scope="module")
def chaining(artifact, tmp_path_factory):
    shape, options = (contract.BATCH_SIZES, contract.CONTEXT), {"speculation": SpeculationSpec("lookup", 7)}
    return write_artifact(
        tmp_path_factory.mktemp("chains"), preset(eos_token_id=[0, 2]), artifact.graph, *shape, **options
    )


@pytest.mark.parametrize("check", chain_contract.CHECKS)
def test_contract_of_chains(check, chaining, weights, reference, monkeypatch):
    def loop(scheduler, executor, deliver):
        executor.depth = 2
        return EngineLoop(scheduler, executor, deliver)

    monkeypatch.setattr(service, "EngineLoop", loop)
    chain_contract.slow_prefill_down(monkeypatch)
    check(
        lambda poisoned=None, **options: serving(chaining, contract.with_poison(weights, poisoned), **options),
        reference,
    )
