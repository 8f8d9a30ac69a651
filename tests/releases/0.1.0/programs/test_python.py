"""running.md, engine.md with the api.py that it points to, parallel.md and tuning.md."""

import json
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue

import pytest
import torch
import yaml
from safetensors.torch import load_file

import adamk
from adamk.errors import AdamkError, InputError
from adamk.runtime.serving import open_service
from adamk.runtime.serving.api import (
    MAX_LOGPROBS,
    Admission,
    Event,
    Logprobs,
    NotServingError,
    Options,
    ParameterError,
    QueueFullError,
    Request,
    Sampling,
    Statistics,
)
from adamk.tune.fit import refit

PROMPT, FORCED = [1, 17, 40, 99], [200, 5, 64]


@pytest.fixture(scope="module")
def engine(workplace):
    with adamk.load("artifact", device="cpu") as engine:
        yield engine


def test_generate_and_stream(engine):
    completion = engine.generate("The capital of France is", max_tokens=6, ignore_eos=True)
    assert (len(completion.token_ids), completion.finish_reason) == (6, "length")
    pieces = list(engine.stream("The capital of France is", 6, ignore_eos=True))
    assert [piece.token_id for piece in pieces] == completion.token_ids
    assert "".join(piece.text for piece in pieces) == completion.text
    assert [piece.finish_reason for piece in pieces] == [None] * 5 + ["length"]
    assert engine.notes and all(isinstance(note, str) for note in engine.notes)


def test_a_chat_goes_through_the_template(engine):
    chat = engine.generate(prompt="Hi", max_tokens=4, chat=True).token_ids
    assert [piece.token_id for piece in engine.stream("Hi", max_tokens=4, chat=True)] == chat
    assert chat != engine.generate("Hi", 4, chat=False).token_ids


def test_a_batch_may_be_larger_than_the_compiled_one(engine):
    prompts = [list(range(100, 130)), PROMPT + FORCED, list(range(3, 43))]
    alone = [engine.generate(prompt, 2).token_ids for prompt in prompts]
    assert [completion.token_ids for completion in engine.generate_batch(prompts, max_tokens=2)] == alone


def test_an_answer_ends_with_the_context(engine):
    completion = engine.generate(list(range(3, 63)), ignore_eos=True)
    assert (len(completion.token_ids), completion.finish_reason) == (4, "length")


def test_the_engine_outlives_an_open_stream_and_an_error(engine):
    first = next(iter(engine.stream(PROMPT)))
    with pytest.raises(InputError) as caught:
        engine.generate([10**6])
    assert isinstance(caught.value, AdamkError) and caught.value.exit_code == 2
    assert engine.generate(PROMPT, 1).token_ids == [first.token_id]


@pytest.mark.parametrize("source", ["the artifact", "a folder", "tensors", "another engine", "random"])
def test_teacher_force_with_each_source_of_weights(engine, digest, source):
    tensors = load_file("model/model.safetensors")
    given = {"a folder": "model", "tensors": tensors, "another engine": engine.weights, "random": "random"}
    loaded = adamk.load(digest, weights=given.get(source), device="cpu")
    logits = loaded.teacher_force(prompt_ids=PROMPT, forced_ids=FORCED)
    loaded.close()
    assert (logits.shape, logits.dtype) == ((3, 272), torch.float32)
    then = torch.tensor(json.loads(Path("expected.json").read_text())["logits"])
    assert ((logits[-1] - then).norm() / then.norm() < 0.04) == (source != "random")


def test_a_model_on_two_gpus_needs_no_launcher():
    with adamk.load("sharded.tar", weights="random", device="cpu") as engine:
        tokens = engine.generate(PROMPT, 3, ignore_eos=True).token_ids
        assert engine.teacher_force(PROMPT, tokens[:2]).argmax(-1).tolist() == tokens[1:]


def test_the_serving_engine():
    steps = SimpleQueue()
    service = open_service("artifact", weights="random", device="cpu", options=Options(max_queue=8))
    service.start(steps.put)
    service.submit([Request("a", [1, 2, 3], max_tokens=12, sampling=Sampling(temperature=0.8, seed=7))])
    service.drain()
    service.close()
    events = []
    while not steps.empty():
        events += [(event.token, event.finish_reason) for event in steps.get()]
    assert all(isinstance(token, int) for token, _ in events)
    assert [reason for _, reason in events] in ([None] * 11 + ["length"], [None] * (len(events) - 1) + ["stop"])


def test_the_defaults_of_the_serving_engine(unlike):
    options = {"max_queue": 256, "max_batch": None, "cache_tokens": None, "prefix_reuse": True, "chunk_tokens": 1024}
    assert unlike(asdict(Options()), options | {"cuda_graphs": True, "stall_s": 60}) == []
    sampling = {"temperature": 0, "top_k": 0, "top_p": 1, "seed": None, "logprobs": None}
    penalties = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
    assert unlike(asdict(Sampling()), sampling | penalties) == []


def test_every_field_of_requests_and_events(engine, digest, unlike):
    long = list(range(3, 43))
    greedy = engine.generate(long, 1).token_ids[0]
    sampling = Sampling(
        temperature=0.8, top_k=40, top_p=0.9, seed=7, logprobs=MAX_LOGPROBS,
        presence_penalty=0.1, frequency_penalty=0.1, repetition_penalty=1.1,
    )  # fmt: skip
    options = Options(
        max_queue=8, max_batch=1, cache_tokens=256, prefix_reuse=True, chunk_tokens=16, cuda_graphs=False, stall_s=120
    )
    events, failures = [], []
    service = open_service("artifact", None, "cpu", options)
    with pytest.raises(NotServingError):
        service.submit([Request("early", long, 1)])
    service.start(on_events=events.extend, on_failure=failures.append)
    try:
        with pytest.raises(ParameterError) as caught:
            service.submit([Request("hot", long, 1, Sampling(temperature=-1))])
        assert caught.value.parameter == "temperature"
        with pytest.raises(QueueFullError):
            service.submit([Request(str(number), long, 1) for number in range(10)])
        service.submit(
            [
                Request(id="drawn", prompt=long, max_tokens=4, sampling=sampling, ignore_eos=True),
                Request("stopped", long, 4, stop_tokens=frozenset({greedy})),
                Request("chosen", PROMPT, 4, choices=[[7, 8], [9, 10]]),
                Request("slow", PROMPT, 60, ignore_eos=True),
                Request("cancelled", PROMPT, 60, ignore_eos=True),
            ]
        )
        service.cancel("cancelled")
        assert service.drain(timeout_s=120)
        statistics = service.statistics()
    finally:
        service.close()

    def of(request):
        return [event for event in events if event.request == request]

    first = of("drawn")[0]
    assert (type(first), type(first.logprobs), type(first.admission)) == (Event, Logprobs, Admission)
    assert first.logprobs.top[0][0] == greedy and len(first.logprobs.top) == 20
    assert first.logprobs.chosen <= first.logprobs.top[0][1] < 0
    assert first.admission.queue_s >= 0 and (first.admission.cached_tokens, first.error) == (0, None)
    (stopped,) = of("stopped")
    assert (stopped.token, stopped.finish_reason, stopped.is_end_token) == (greedy, "stop", True)
    assert stopped.admission.cached_tokens == 32
    assert [event.token for event in of("chosen")] in ([7, 8], [9, 10])
    assert (of("cancelled")[-1].token, of("cancelled")[-1].finish_reason) == (None, "cancelled")

    assert isinstance(statistics, Statistics) and sum(statistics.steps.values()) > 0
    counts = dict.fromkeys(("pages_cached", "prompt_tokens", "generated_tokens", "prefill_chunks"), int)
    idle = {"running": 0, "waiting": 0, "batch_limit": 1, "pages": 8, "pages_used": 0, "non_finite": 0}
    assert unlike(asdict(statistics), counts | idle | {"cached_prompt_tokens": 32}) == []
    assert (service.artifact.digest, service.end_tokens, service.failure, failures) == (digest, {2}, None, [])
    assert service.notes and service.tokenizers.require() is service.tokenizers.at_hand()


def test_saved_times_are_fitted_again():
    calibration = yaml.safe_load(refit("times.json").text())
    assert (calibration["card"], calibration["measurements"]) == ("h100", 2) and calibration["timings"]
