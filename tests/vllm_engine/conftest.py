import pytest

from tests.vllm_engine.samples import ROOT


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        settings = {
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_HOST_IP": "127.0.0.1",  # Otherwise it looks its address up with a socket to a public one.
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("vllm")),
            "TORCHDYNAMO_DISABLE": "1",  # Even an eager engine compiles parts of its sampler.
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(ROOT),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield
