from argparse import Namespace
from dataclasses import replace

import pytest

import adamk
from adamk.artifact.store import open_artifact
from adamk.cli.host.verify.logits import verify_variants
from adamk.errors import CheckError
from adamk.runtime.runner import ModelRunner
from adamk.verify.variants import cases_of, check_variants
from tests.bench.samples import on_kernel, write_artifact
from tests.graphs import decoder
from tests.kernels.rig import Rig


def with_ranges(artifact, *ranges):
    variants = tuple(replace(artifact.plan.variants[0], batch=batch, context=context) for batch, context in ranges)
    return replace(artifact, plan=replace(artifact.plan, variants=variants))


@pytest.fixture
def engine(tmp_path):
    artifact = open_artifact(write_artifact(tmp_path, sizes=(1, 8), max_context=90))
    return adamk.load(with_ranges(artifact, (1, 90), (8, 40), (8, 90)), "random", "cpu")


def test_the_longest_row_stays_inside_its_range(tmp_path):
    artifact = open_artifact(write_artifact(tmp_path, sizes=(1, 16), max_context=32768))
    ranges = [(1, 1), (1, 20), (1, 8192), (1, 32768), (16, 512), (16, 32768)]
    cases = cases_of(with_ranges(artifact, *ranges))
    assert [(case.batch, case.context) for case in cases] == ranges
    for case, lower in zip(cases, (0, 1, 20, 8192, 0, 512), strict=True):
        assert lower < max(case.starts) + 1 <= case.longest <= case.context
        assert len(set(case.starts)) == case.batch


def test_every_sound_variant_passes(engine, capsys):
    verify_variants(Namespace(json=False), engine)
    assert capsys.readouterr().out.count("bit-identical") == 3


def test_a_fault_in_one_row_of_one_range_is_found(engine, monkeypatch):
    def faulty(runner, rows, batch):
        logits, choices = honest(runner, rows, batch)
        if len(rows) == 8 and max(row.end for row in rows) <= 40:
            logits[5] *= 1.2
        return logits, choices

    honest = ModelRunner.decode
    monkeypatch.setattr(ModelRunner, "decode", faulty)
    with pytest.raises(CheckError, match="At batch 8, context 40: The logits") as caught:
        verify_variants(Namespace(json=False), engine)
    assert "context 90" not in str(caught.value)


def test_a_real_kernel_passes_on_the_emulator(tmp_path):
    rig = Rig(decoder(), batch=8, max_context=64)
    artifact = with_ranges(open_artifact(write_artifact(tmp_path, sizes=(8,), max_context=64)), (8, 64))
    engine = adamk.load(artifact, rig.weights, "cpu")
    ((_, check),) = check_variants(on_kernel(engine, rig))
    assert not check.faults
    assert check.distance > 0


@pytest.mark.parametrize("cache_tokens", [300, 420, 1000])
def test_rows_that_share_a_small_cache_are_shorter_or_fewer(tmp_path, cache_tokens):
    artifact = open_artifact(write_artifact(tmp_path, sizes=(8,), max_context=300, cache_tokens=cache_tokens))
    checks = check_variants(adamk.load(with_ranges(artifact, (8, 200), (8, 300)), "random", "cpu"))
    for (case, check), lower in zip(checks, (0, 200), strict=True):
        assert not check.faults and case.starts[-1] >= lower
        assert len(case.starts) == (4 if lower and cache_tokens == 300 else 8)


def test_a_chain_that_forgets_its_ancestors_is_found(tmp_path, monkeypatch):
    artifact = with_ranges(open_artifact(write_artifact(tmp_path, drafted=4)), (1, 96), (5, 96))
    engine = adamk.load(artifact, "random", "cpu")
    assert [(case.chained, check.faults) for case, check in check_variants(engine)] == [(False, []), (True, [])]
    monkeypatch.setattr("adamk.runtime.eager.interpreter._slots", lambda tree, row: ([0] * row, []))
    with pytest.raises(CheckError, match="At a chain of 5 rows, context 96: The logits"):
        verify_variants(Namespace(json=False), engine)
