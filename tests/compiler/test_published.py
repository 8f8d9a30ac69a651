"""Every published config gives its listed parameter count and builds, or is refused by name.

ADAMK_TEST_ALL_PRESETS=1 builds them all, as CI does. Without it, only the mixtures of experts are captured.
"""

import os
import re
from pathlib import Path

import pytest

import adamk
from adamk.errors import InputError
from adamk.graph import cost
from tests.capture.harness import capture_config, published

FOLDER = Path(__file__).parents[3] / "shared" / "configs"
pytestmark = pytest.mark.skipif(
    not FOLDER.is_dir(), reason="needs the published configs, which are kept outside the repository"
)
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/config.json")) or ["absent"]
REFUSED = {
    "mamba-2.8b": r"\(MambaMixer\): .*conv1d",
    **dict.fromkeys(("qwen3-8b-dflash", "qwen3-8b-eagle3"), "describes a draft model .* cannot run alone"),
}
"""What adamk cannot compile as a model, with the reason that it gives. tests/drafts opens the two drafts as drafts."""


def listed_parameters(name):
    (count,) = re.findall(rf"(?m)^\| {re.escape(name)} \| ([\d,]+)", (FOLDER / "README.md").read_text())
    return int(count.replace(",", ""))


@pytest.mark.parametrize(("name", "active"), [("mixtral-8x7b", 12_879_925_248), ("qwen3-30b-a3b-2507", 3_353_032_704)])
def test_a_mixture_has_its_listed_parameters(name, active):
    graph = capture_config(published(name)).graph
    assert (graph.parameters, cost.active_parameters(graph)) == (listed_parameters(name), active)


@pytest.mark.skipif(not os.environ.get("ADAMK_TEST_ALL_PRESETS"), reason="takes minutes: set ADAMK_TEST_ALL_PRESETS=1")
@pytest.mark.parametrize("name", NAMES)
def test_a_config_builds_on_a_card_that_holds_it(name, tmp_path):
    parameters = listed_parameters(name)
    card = "l20" if parameters < 2e10 else "h100" if parameters < 3.5e10 else "h200"
    overrides = f"model.source={FOLDER / name}", f"+gpu={card}", "batch.max_context=512"
    if name in REFUSED:
        with pytest.raises(InputError, match=REFUSED[name]):
            adamk.build(*overrides, out=tmp_path)
    else:
        built = adamk.build(*overrides, out=tmp_path)
        assert built.plan.model.parameters == parameters
        assert built.artifact.kernels
