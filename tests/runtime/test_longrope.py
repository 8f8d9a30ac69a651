from dataclasses import replace

import pytest

import adamk
from adamk.capture import capture
from adamk.cli.main import main
from adamk.spec import SpeculationSpec
from adamk.verify.logits import check_logits
from adamk.verify.variants import check_variants
from tests.checkpoint.samples import read
from tests.models import save_tiny, tiny_model
from tests.runtime import longrope
from tests.runtime.longrope import CONFIG, CONTEXT
from tests.runtime.samples import write_artifact


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return read(save_tiny(tmp_path_factory.mktemp("phi3"), CONFIG))


@pytest.fixture(scope="module")
def artifact(tmp_path_factory, checkpoint):
    graph = capture(checkpoint.config, "bf16", CONTEXT)
    return write_artifact(tmp_path_factory.mktemp("built"), checkpoint, graph, (1, 4), CONTEXT)


def with_one_table(graph, name):
    def changed(op):
        return replace(
            op, attrs={key: op.attrs[key] for key in ("head_dim", "scale")} | {"frequencies": op.attrs[name]}
        )

    return replace(graph, body=tuple(changed(op) if op.kind == "rope" else op for op in graph.body))


def test_the_engine_goes_by_each_sequences_length(artifact):
    engine = adamk.load(artifact, tiny_model(CONFIG).state_dict(), "cpu")
    longrope.assert_the_engine_goes_by_each_length(engine, tolerance=1e-4, margin=1e-4)


def test_the_service_goes_by_each_sequences_length(artifact):
    longrope.assert_the_service_goes_by_each_length(artifact, tiny_model(CONFIG).state_dict(), "cpu", margin=1e-4)


def test_no_draft_and_no_chain_of_verify_crosses_the_threshold(artifact, checkpoint, tmp_path):
    speculating = write_artifact(
        tmp_path, checkpoint, artifact.graph, (1, 4), CONTEXT, speculation=SpeculationSpec("lookup", 6)
    )
    longrope.assert_the_service_goes_by_each_length(speculating, tiny_model(CONFIG).state_dict(), "cpu", margin=1e-4)
    chains = [(case, check) for case, check in check_variants(adamk.load(speculating, device="cpu")) if case.chained]
    assert chains and not any(check.faults for _, check in chains)


def test_beam_search_goes_by_each_length(artifact, checkpoint, tmp_path):
    searching = write_artifact(tmp_path, checkpoint, artifact.graph, (1, 4), CONTEXT, beam_width=3)
    longrope.assert_searches_go_by_each_length(searching, tiny_model(CONFIG).state_dict(), "cpu", margin=1e-4)


def test_verify_passes_it(artifact):
    engine = adamk.load(artifact, device="cpu")
    assert not check_logits(engine).faults
    checks = check_variants(engine)
    assert {case.batch for case, _ in checks} == {1, 4} and not any(check.faults for _, check in checks)


@pytest.mark.parametrize("table", ["frequencies", "long_frequencies"])
def test_verify_fails_a_graph_with_one_set_of_factors(artifact, checkpoint, tmp_path, monkeypatch, table):
    monkeypatch.setattr("adamk.runtime.model.require_runnable", lambda _: None)
    flawed = write_artifact(tmp_path, checkpoint, with_one_table(artifact.graph, table), max_context=CONTEXT)
    assert check_logits(adamk.load(flawed, device="cpu")).faults


@pytest.mark.parametrize("command", [("run", "--token-ids", "1"), ("serve", "--port", "0"), ("verify",)])
def test_an_artifact_with_the_long_factors_alone_opens_and_is_not_run(artifact, checkpoint, tmp_path, capsys, command):
    stored = write_artifact(tmp_path, checkpoint, with_one_table(artifact.graph, "long_frequencies"), (1,), CONTEXT)
    assert main(["inspect", str(stored.path)]) == 0
    assert main([*command, str(stored.path), "--device", "cpu"]) == 4
    error = " ".join(capsys.readouterr().err.split())
    assert "sequences of up to 40" in error and "adamk deploy" in error and "batch.max_context=96" in error
