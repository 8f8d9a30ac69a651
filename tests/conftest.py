"""What holds for every test: a private cache, and no silent pass of a GPU test without a GPU."""

import gc
import os
from random import Random
from types import SimpleNamespace

import pytest

# Workers fill the cores between them, and idle threads of OpenMP and BLAS would spin on each other's.
if _IN_WORKER := "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000)

_QUICK_FOLDERS = ("registry", "plugins", "checkpoint", "config", "artifact", "ir")
"""No file in these takes long. They run last, so that the workers finish together."""


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Imports leave a million objects that never die. Walking them takes each full collection about a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """One cache for the whole run, so that an artifact from a shared fixture stays in the store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADAMK_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _repeatable_draws():
    """Requests without a seed still differ from each other, but draw the same tokens in every run of a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("adamk.scheduling.sequences.secrets", SimpleNamespace(token_bytes=Random(0).randbytes))
        yield


@pytest.fixture
def empty_cache(tmp_path_factory, monkeypatch):
    """A cache that only this test has used."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("ADAMK_CACHE", str(folder))
    return folder


@pytest.fixture
def two_steps_in_flight(monkeypatch):
    """A service on the CPU plans a step before the last has landed, as on a GPU."""
    from adamk.runtime.serving import service
    from adamk.scheduling.loop import EngineLoop

    def loop(scheduler, executor, deliver):
        executor.depth = 2
        return EngineLoop(scheduler, executor, deliver)

    monkeypatch.setattr(service, "EngineLoop", loop)


@pytest.fixture(autouse=True)
def _returned_gpu_memory(request):
    """Workers share the card, and PyTorch would keep the most that each had ever used."""
    yield
    if request.node.get_closest_marker("gpu"):
        import torch

        gc.collect()
        torch.cuda.empty_cache()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if _IN_WORKER:
        items.sort(key=lambda item: item.path.parent.name in _QUICK_FOLDERS)
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if not needing:
        return
    import torch

    if not torch.cuda.is_available():
        for item in needing:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
