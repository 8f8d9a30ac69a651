"""An engine's calls as they reach the kernels, with as many steps in flight as on a GPU."""

import pytest
import torch

import adamk
from adamk.artifact.kernel import NOT_FINITE
from adamk.errors import CheckError
from adamk.runtime.eager.interpreter import InterpretedKernel, greedy
from adamk.scheduling.rows import Row
from tests.checkpoint.samples import read, tensors, write_checkpoint
from tests.runtime.samples import write_artifact


@pytest.fixture
def engine(tmp_path):
    artifact = write_artifact(
        tmp_path, read(write_checkpoint(tmp_path / "model")), batch_sizes=(1, 2, 4), max_context=40
    )
    engine = adamk.load(artifact, {name: tensor.float() for name, tensor in tensors().items()}, "cpu")
    engine.executor.depth = 2
    return engine


@pytest.fixture
def launches(monkeypatch):
    """The batch size and the lengths of each."""
    seen, step = [], InterpretedKernel.step

    def noting(kernel, tokens, lengths, *others, **named):
        seen.append((len(kernel.logits), lengths.tolist()))
        step(kernel, tokens, lengths, *others, **named)

    monkeypatch.setattr(InterpretedKernel, "step", noting)
    return seen


def test_rows_that_finish_leave_the_rest_to_the_smallest_variant(engine, launches):
    prompts = [list(range(length)) for length in (36, 9, 37)]
    together = engine.generate_batch(prompts, 7, ignore_eos=True)
    assert launches == [(4, [37, 10, 38]), (4, [38, 11, 39]), (2, [39, 12]), (1, [13]), (1, [14]), (1, [15])]
    assert together == [engine.generate(prompt, 7, ignore_eos=True) for prompt in prompts]


def test_a_waiting_prompt_takes_the_place_of_one_that_has_finished(engine, launches):
    prompts = [list(range(39)), *([number] for number in range(4))]
    together = engine.generate_batch(prompts, 6, ignore_eos=True)
    assert launches[:2] == [(4, [2, 2, 2]), (4, [3, 3, 3, 2])]
    assert together == [engine.generate(prompt, 6, ignore_eos=True) for prompt in prompts]


def test_one_step_is_always_queued_ahead_but_none_beyond_the_last(engine, launches):
    assert [len(launches) for _ in engine.stream([1, 2, 3], 5, ignore_eos=True)] == [1, 2, 3, 4, 4]


def test_a_single_step_gives_logits_that_the_next_does_not_overwrite(engine):
    rows = [Row([4], 0, [0]), Row([5], 0, [1])]
    logits, _ = engine.runner.decode(rows)
    engine.runner.decode([Row([6], 0, [0]), Row([7], 0, [1])])
    torch.testing.assert_close(logits, engine.runner.prefill.forward(rows), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "call", [lambda it: it.generate([1, 2], 5).token_ids, lambda it: it.teacher_force([1], [2] * 5)]
)
def test_a_fault_is_reported_as_itself_and_fails_one_call(engine, call):
    engine.runner.kernels[1].fault.fill_(1)
    with pytest.raises(CheckError, match="The kernel refused its input"):
        call(engine)
    assert len(call(engine)) == 5


def test_greedy_takes_the_first_of_equal_logits_and_never_one_beside_a_nan():
    logits = torch.tensor([[-3, -1, -1], [0, torch.nan, 9], [0, torch.inf, 9], [-torch.inf, 0, 9]])
    assert greedy(logits) == [1, NOT_FINITE, NOT_FINITE, NOT_FINITE]
