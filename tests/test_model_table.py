"""docs/model-table.md is what scripts/try_models.py gives. Trying every model takes minutes, so this tries a few."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "model-table.md").read_text(encoding="utf-8")
pytestmark = pytest.mark.skipif(
    f"transformers {transformers.__version__}." not in PAGE, reason="the table is for another version of transformers"
)


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts" / "try_models.py"))


def test_every_type_has_a_row_and_none_differs_from_transformers(script):
    assert set(re.findall(r"(?m)^\| `(.+?)` \|", PAGE)) == {"model_type", *script["CAUSAL"], *script["WRAPPERS"]}
    assert "Differs" not in PAGE


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen2_moe", "paligemma"])
def test_a_row_is_true(script, kind):
    with torch.random.fork_rng(devices=[]):
        assert script["row"](kind) in PAGE.splitlines()
