"""`adamk serve` at ten times its capacity. ADAMK_TEST_OVERLOAD_SECONDS sets how long."""

import os

import pytest

from adamk.measure.local import build_in_cache, local_deployment
from adamk.runtime.device.host import select_device
from tests.http.overload import OUTCOMES, overload

pytestmark = pytest.mark.gpu


def test_overloaded_every_request_ends_properly_and_nothing_leaks():
    deployment = local_deployment(["+model=qwen3-0.6b", "batch.sizes=[1,8]"], 2048, select_device("cuda"))
    seconds = float(os.environ.get("ADAMK_TEST_OVERLOAD_SECONDS", 180))
    assert set(overload(build_in_cache(deployment), "cuda", seconds)) == OUTCOMES
