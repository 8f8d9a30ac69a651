"""A real build for two cards, run on the CPU."""

import pytest

from adamk.artifact.engines import require_servable
from adamk.cli.main import main
from adamk.errors import InputError
from adamk.runtime.rebuild import rebuild_command
from tests.ranks import built


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    return built.build(tmp_path_factory.mktemp("built"), "qwen3", "gpu=h100")


def test_the_artifact_has_both_graphs_and_says_what_a_host_needs(artifact):
    assert (artifact.record.host.gpus, artifact.graph.ranks, artifact.whole_graph.ranks) == (2, 2, 1)
    assert artifact.plan.model.parameters == artifact.whole_graph.parameters > artifact.graph.parameters
    assert "gpu.count=2" in rebuild_command(artifact, "h200")


def test_verify_passes(artifact, capsys):
    built.check_verify(artifact, "cpu", capsys)


def test_what_works_on_one_card_only_says_so(artifact, capsys, tmp_path):
    for words in (["bench"], ["trace", "--out", str(tmp_path / "trace.json")]):
        assert main([*words, str(artifact.path)]) == 2
        assert "gpu.count=2" in capsys.readouterr().err
    with pytest.raises(InputError, match="several GPUs"):
        require_servable(artifact)
