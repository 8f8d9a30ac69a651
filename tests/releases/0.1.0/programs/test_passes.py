"""extending.md's passes in a copy of the default pipeline, built with cli.md's `adamk.build`."""

import logging
from pathlib import Path

import pytest
import torch

import adamk
from adamk.compiler import RefusedError
from adamk.errors import AdamkError, InputError

PIPELINE = """\
passes:
  - _target_: vendor_passes.WriteNotice
    owner: "007"
    approved: true
  - _target_: adamk.passes.capture.Capture
  - _target_: vendor_passes.ScaleLogits
    factor: 0.5
  - _target_: vendor_passes.NegateLogits
  - _target_: adamk.passes.shard.Shard
  - _target_: adamk.passes.fuse.Fuse
  - _target_: adamk.passes.smem.Smem
  - _target_: adamk.passes.search.Search
  - _target_: adamk.passes.check.Check
  - _target_: adamk.passes.plan.Judge
  - _target_: adamk.passes.codegen.Codegen
    trace: true
  - _target_: adamk.passes.package.Package
  - _target_: vendor_passes.AddNotice
  - _target_: adamk.passes.helpers.Helpers
  - _target_: adamk.passes.trtllm.TrtLlm
"""
DEPLOYMENT = """\
name: ranker
model: {source: ./model}
gpu: l20
batch: {max_context: 64}
slo: {tpot_ms: 0.001}
search: {pin: {page_bytes: 8192, pages: 4}}
"""
OVERRIDES = ("pipeline=acme", "pipeline.passes.2.factor=2")


@pytest.fixture(scope="module", autouse=True)
def passes(workplace):
    Path("pipeline").mkdir()
    Path("pipeline/acme.yaml").write_text(PIPELINE)
    Path("ranker.yaml").write_text(DEPLOYMENT)
    Path("code").mkdir()
    Path("code/vendor_passes.py").write_text(Path(__file__).with_name("vendor_passes.py").read_text())
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(workplace / "code")
        yield


@pytest.fixture(scope="module")
def built(passes):
    return adamk.build(*OVERRIDES, file="ranker.yaml", out="built", dump="dump", allow_miss=True, update=True)


def test_what_a_build_gives(built, shell):
    assert built.path == Path("built", f"ranker-0-l20-{built.digest.removeprefix('sha256:')[:12]}").absolute()
    assert built.kernel_digest == shell(f"adamk inspect {built.path} --json")["kernel_digest"]
    assert built.plan.verdict == "misses"


def test_the_engine_follows_the_rewritten_graph(built):
    """The sample has the same weights, but rounds one matrix of each layer to 4 bits."""
    rewritten = adamk.load(built, device="cpu").teacher_force([1, 17, 40], [99])
    plain = adamk.load("artifact", device="cpu").teacher_force([1, 17, 40], [99])
    assert torch.dist(rewritten, -2 * plain) < 0.25 * rewritten.norm()


def test_a_pass_adds_files_to_the_artifact_and_the_dump(built):
    assert (built.path / "NOTICE").read_text() == "ranker belongs to 007"
    assert Path("dump/01-write-notice/notice.txt").read_text() == "ranker belongs to 007"
    names = "write-notice capture scale-logits negate-logits shard fuse smem search check plan codegen package"
    assert [folder.name for folder in sorted(Path("dump").iterdir())] == [
        f"{number:02}-{name}" for number, name in enumerate((*names.split(), "add-notice", "helpers", "trtllm"), 1)
    ]


def test_a_locked_build_is_pushed(built, repository, shell):
    again = adamk.build(*OVERRIDES, file="ranker.yaml", allow_miss=True, locked=True, push=repository)
    assert again.digest == built.digest == shell(f"adamk pull {repository}:0 --json")["digest"]


def test_a_failing_verdict_has_its_plan(built):
    with pytest.raises(RefusedError) as caught:
        adamk.build(*OVERRIDES, file="ranker.yaml")
    assert isinstance(caught.value, AdamkError)
    assert (caught.value.exit_code, caught.value.plan.verdict) == (3, "misses")


def test_a_pass_refuses_what_the_operator_can_fix(caplog):
    with caplog.at_level(logging.INFO, "adamk"), pytest.raises(InputError, match="007 has not approved"):
        adamk.build("+model.source=./model", "+gpu=l20", "pipeline=acme", "pipeline.passes.0.approved=false")
    assert "adamk" in {record.name.partition(".")[0] for record in caplog.records}
