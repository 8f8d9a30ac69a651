"""The service on a CPU, with one launch in pending as there, and with two as on a GPU."""

import pytest

from adamk.runtime.serving import service
from adamk.scheduling.loop import EngineLoop
from tests.serving import contract


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(check, depth, open_client, reference, monkeypatch):
    def loop(scheduler, executor, deliver):
        executor.depth = depth
        return EngineLoop(scheduler, executor, deliver)

    monkeypatch.setattr(service, "EngineLoop", loop)
    check(open_client, reference)
