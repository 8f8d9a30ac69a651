from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from adamk.errors import CheckError, DoesNotFitError, InputError
from adamk.runtime import load
from adamk.runtime.eager.interpreter import Interpreter
from tests.artifact.samples import sample_plan
from tests.checkpoint.samples import TABLE, VOCABULARY, read, tensors, write_checkpoint, write_tokenizer
from tests.graphs import decoder
from tests.runtime.samples import preset, write_artifact

PROMPT = [3, 1, 4, 1, 5]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engine")
    checkpoint = read(write_tokenizer(write_checkpoint(folder / "checkpoint"), eos_token=None))
    return load(write_artifact(folder, checkpoint), device="cpu")


def test_each_token_is_the_largest_logit_after_those_before_it(engine):
    completion = engine.generate(PROMPT, 20)
    assert (len(completion.token_ids), completion.finish_reason) == (20, "length")
    logits = engine.teacher_force(PROMPT, completion.token_ids[:-1])
    assert logits.dtype == torch.float32
    assert logits.argmax(-1).tolist() == completion.token_ids[1:]
    assert "megakernel is not in use" in engine.notes[-1]


def test_prefill_is_one_pass(engine, monkeypatch):
    passes, forward = [], Interpreter.forward
    monkeypatch.setattr(Interpreter, "forward", lambda self, rows: passes.append(rows) or forward(self, rows))
    engine.generate(range(30), 3)
    assert [len(row.tokens) for (row,) in passes] == [30, 1, 1]


@pytest.mark.parametrize("position", [0, 3])
def test_any_end_token_stops_unless_ignored(engine, tmp_path, position):
    free = engine.generate(PROMPT, 4).token_ids
    unused = next(token for token in range(VOCABULARY) if token not in free)
    stopping = load(write_artifact(tmp_path, preset(eos_token_id=[unused, free[position]])), engine.weights, "cpu")
    completion = stopping.generate(PROMPT, 4)
    assert (completion.token_ids, completion.finish_reason) == (free[: position + 1], "stop")
    completion = stopping.generate(PROMPT, 4, ignore_eos=True)
    assert (completion.token_ids, completion.finish_reason, completion.text) == (free, "length", None)


@pytest.mark.parametrize(("length", "new"), [(33, 7), (39, 1)])
def test_generation_ends_with_the_context(engine, length, new):
    completion = engine.generate(range(length), 1000)
    assert (len(completion.token_ids), completion.finish_reason) == (new, "length")


def test_a_stream_joins_to_the_completion(engine):
    completion = engine.generate("hello world", 30)
    pieces = list(engine.stream("hello world", 30))
    assert [piece.token_id for piece in pieces] == completion.token_ids
    assert "".join(piece.text for piece in pieces) == completion.text != ""
    assert [piece.finish_reason for piece in pieces] == [None] * 29 + ["length"]


def test_an_abandoned_stream_leaves_the_engine_usable_and_cannot_go_on(engine):
    expected = engine.generate(PROMPT, 6)
    stream = engine.stream(range(20), 10)
    next(stream), next(stream)
    assert engine.generate(PROMPT, 6) == expected
    with pytest.raises(InputError, match="A later call on the engine ended this stream"):
        next(stream)


def test_threads_take_turns(engine):
    prompts = [range(start, start + 10) for start in range(6)]
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(lambda prompt: engine.generate(prompt, 6), prompts))
    assert together == [engine.generate(prompt, 6) for prompt in prompts]


def test_a_batch_gives_each_prompt_what_it_gets_alone(tmp_path):
    weights = {name: tensor.float() for name, tensor in tensors().items()}
    prompts = [PROMPT, range(36), [9], range(17), [7, 7]]
    end = load(write_artifact(tmp_path), weights, "cpu").generate([9], 3).token_ids[-1]
    engine = load(write_artifact(tmp_path, preset(eos_token_id=end), batch_sizes=(1, 3)), weights, "cpu")
    completions = engine.generate_batch(prompts, 8)
    assert completions == [engine.generate(prompt, 8) for prompt in prompts]
    assert [len(completion.token_ids) for completion in completions[:3]] == [8, 4, 3]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        (range(40), {}, "has 40 tokens.*context of 40.*batch.max_context"),
        ([1, VOCABULARY], {}, "id 320 is outside the model's vocabulary, 0 to 319"),
        ([-1], {}, "id -1 is outside"),
        ([1.0], {}, "whole number, not 1.0"),
        (["hello"], {}, "whole number, not 'hello'"),
        (b"hello", {}, "not bytes"),
        (None, {}, "not NoneType"),
        (PROMPT, {"max_tokens": 0}, "1 or more, not 0"),
        (PROMPT, {"chat": True}, "as text"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(engine, prompt, options, message):
    for call in (engine.generate, engine.stream):
        with pytest.raises(InputError, match=message):
            call(prompt, **options)


def test_forcing_stays_within_the_context(engine):
    assert engine.teacher_force(range(38), torch.tensor([1, 2])).shape == (2, VOCABULARY)
    with pytest.raises(InputError, match="exceed the artifact's context of 40"):
        engine.teacher_force(range(38), [1, 2, 3])


def test_logits_that_are_not_finite_fail_their_request_alone(engine):
    free = engine.generate(PROMPT, 3).token_ids
    weights = tensors()
    weights[TABLE][free[1]] = torch.nan
    broken = load(engine.artifact, weights, "cpu")
    stream = broken.stream(PROMPT, 3)
    assert [next(stream).token_id, next(stream).token_id] == free[:2]
    with pytest.raises(CheckError, match="new token 3 are not finite"):
        next(stream)
    assert broken.generate([9], 3) == engine.generate([9], 3)


def test_an_overflow_in_fp16_is_an_error_and_bf16_is_the_way_out(tmp_path):
    weights = tensors()
    for name in ("up_proj", "gate_proj"):
        weights[f"model.layers.0.mlp.{name}.weight"] *= 1000
    assert len(load(write_artifact(tmp_path), weights, "cpu").generate(PROMPT, 2).token_ids) == 2
    narrow = write_artifact(tmp_path, graph=decoder(vocabulary=VOCABULARY, dtype="fp16"))
    with pytest.raises(CheckError, match=r"model\.dtype=bf16"):
        load(narrow, weights, "cpu").generate(PROMPT, 2)


def test_a_model_larger_than_the_hosts_memory_is_refused(tmp_path):
    with pytest.raises(DoesNotFitError, match=r"take 1048576\.0 GiB"):
        load(write_artifact(tmp_path, plan=sample_plan(needed_bytes=1 << 50)), "random", "cpu")
