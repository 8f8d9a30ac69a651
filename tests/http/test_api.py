"""The API over the CPU engine and a tiny model, through the official client where it can say the thing."""

import json
import socket
from dataclasses import astuple

import openai
import pytest
import torch
from transformers import AutoTokenizer

import adamk
from tests.checkpoint.samples import read, write_checkpoint, write_json, write_tokenizer
from tests.http.harness import TEMPLATE, running
from tests.runtime.samples import write_artifact
from tests.serving.clients import serving

GREEDY = {"model": "tiny", "temperature": 0}
USER = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def client(served):
    return served.openai()


@pytest.fixture(scope="module")
def engine(artifact):
    return adamk.load(artifact, device="cpu")


@pytest.fixture(scope="module")
def theirs(checkpoint):
    return AutoTokenizer.from_pretrained(checkpoint)


def ids_of(served, **body):
    answer = served.answer(**{"prompt": "hello", "return_token_ids": True, "ignore_eos": True} | body)
    return [choice["token_ids"] for choice in answer["choices"]]


def test_a_completion_is_what_run_gives_with_usage_and_sixteen_tokens_by_default(client, engine):
    answer = client.completions.create(prompt="hello", **GREEDY)
    expected = engine.generate("hello", 16)
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == (expected.text, "length", None)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (6, 16, 22)
    assert (answer.object, answer.model, answer.id[:5]) == ("text_completion", "tiny", "cmpl-")
    assert answer._request_id == answer.id


def test_a_chat_may_fill_the_context_by_default(client, engine):
    answer = client.chat.completions.create(messages=USER, **GREEDY, extra_body={"ignore_eos": True})
    assert answer.choices[0].message.content == engine.generate("hi", 200, chat=True, ignore_eos=True).text
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", 128)
    assert (answer.object, answer.choices[0].message.role) == ("chat.completion", "assistant")


def test_a_streamed_chat_adds_up_to_the_whole_one(client):
    body = {"messages": USER, "model": "tiny", "n": 2, "seed": 5, "max_completion_tokens": 20, "logprobs": True}
    whole = client.chat.completions.create(**body)
    with client.chat.completions.stream(**body, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.current_completion_snapshot
    for ours, expected in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", expected.message.content)
        assert ours.finish_reason == expected.finish_reason
    for index, expected in enumerate(whole.choices):
        entries = [e for c in chunks[:-1] if c.choices[0].index == index for e in c.choices[0].logprobs.content]
        assert [entry.bytes for entry in entries] == [entry.bytes for entry in expected.logprobs.content]
    assert {chunk.object for chunk in chunks} == {"chat.completion.chunk"} and len({chunk.id for chunk in chunks}) == 1
    assert [chunk.usage is not None for chunk in chunks] == [False] * whole.usage.completion_tokens + [True]
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)


@pytest.mark.parametrize("prompt", [["ab", "cde"], [[1, 67, 68], [1, 69, 70, 71]]])
def test_several_prompts_give_each_ones_samples_in_turn(served, prompt):
    answer = served.answer(prompt=prompt, n=2, max_tokens=3, ignore_eos=True, return_token_ids=True, seed=1)
    assert [choice["index"] for choice in answer["choices"]] == [0, 1, 2, 3]
    assert [choice["prompt_token_ids"] for choice in answer["choices"]] == [[1, 67, 68]] * 2 + [[1, 69, 70, 71]] * 2
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (7, 12)


def test_a_seed_repeats_and_no_two_samples_share_one(served):
    first, second = ids_of(served, seed=7, n=2)
    assert ids_of(served, seed=7, n=2) == [first, second] and ids_of(served, seed=7) == [first]
    others = [*ids_of(served, seed=8), *ids_of(served, seed=-7), *ids_of(served, n=2)]
    assert len({tuple(tokens) for tokens in (first, second, *others)}) == 6


def test_a_seed_of_minus_one_is_no_seed(served):
    assert len({tuple(tokens) for _ in range(2) for tokens in ids_of(served, seed=-1, n=2)}) == 4


def test_do_sample_false_is_greedy_unless_the_request_asks_to_sample(tmp_path, engine):
    folder = write_tokenizer(write_checkpoint(tmp_path / "model"), "bytes")
    write_json(folder / "generation_config.json", {"do_sample": False, "temperature": 3.0})
    greedy = [engine.generate("hello", 16, ignore_eos=True).token_ids]
    with running(write_artifact(tmp_path, read(folder))) as served:
        assert ids_of(served) == ids_of(served, seed=1, top_p=1, top_k=-1) == greedy
        assert greedy not in [ids_of(served, **asked) for asked in ({"temperature": 1}, {"top_p": 0.9}, {"top_k": 50})]
    assert any("do_sample false" in note for note in served.notes)


def test_min_p_defaults_to_the_checkpoints(tmp_path):
    folder = write_tokenizer(write_checkpoint(tmp_path / "model"), "bytes")
    write_json(folder / "generation_config.json", {"temperature": 3.0, "min_p": 1})
    with running(write_artifact(tmp_path, read(folder))) as served:
        assert ids_of(served, seed=1) == ids_of(served, seed=1, min_p=1) != ids_of(served, seed=1, min_p=0)
    assert any(note.endswith("temperature 3.0, min_p 1.") for note in served.notes)


def test_answers_have_every_field_that_the_specification_requires(served):
    labels = {"metadata": {"run": "7"}, "safety_identifier": "a", "prompt_cache_key": "b", "stop": "", "top_p": 0}
    chat = served.answer(messages=USER, max_tokens=2, logprobs=True, top_logprobs=1, **labels)
    (choice,) = chat["choices"]
    assert choice["message"]["refusal"] is choice["logprobs"]["refusal"] is None
    chunks = served.events(messages=USER, max_tokens=2, logprobs=True, stream_options={"include_usage": True})
    assert chunks[0]["choices"][0]["logprobs"]["refusal"] is None
    openai.types.chat.ChatCompletion.model_validate(chat, strict=True)
    openai.types.Completion.model_validate(served.answer(prompt="a", logprobs=1, **labels), strict=True)
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk, strict=True)
    assert ids_of(served, top_p=0) == ids_of(served, temperature=0)


def test_sampling_settings_reach_the_engine(served):
    greedy = ids_of(served, temperature=0, max_tokens=60)
    assert ids_of(served, top_k=1) == [greedy[0][:16]]
    # top_p keeps every token that ties with the likeliest, and in bf16 some do.
    narrow = served.answer(prompt="hello", top_p=1e-6, logprobs=1, ignore_eos=True)["choices"][0]["logprobs"]
    assert narrow["token_logprobs"] == [max(top.values()) for top in narrow["top_logprobs"]]
    assert len(set(greedy[0])) < 60
    for penalty in ({"presence_penalty": 2}, {"frequency_penalty": 2}, {"repetition_penalty": 50}):
        assert len(set(*ids_of(served, temperature=0, max_tokens=60, **penalty))) > len(set(greedy[0]))
    assert ids_of(served, top_k=-1, seed=1) == ids_of(served, top_k=10**30, seed=1) == ids_of(served, seed=1)


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 5e-324}, {"temperature": 1e308}, {"top_p": 5e-324}, {"seed": -(10**40)}, {"max_tokens": 10**30}],
)
def test_an_extreme_number_is_served(served, extreme):
    assert ids_of(served, prompt=[5] * 125, **{"max_tokens": 3} | extreme)[0][2] >= 0


def test_logprobs_are_the_models_own_in_both_forms(client, engine, theirs):
    prompt = theirs.apply_chat_template(USER, add_generation_prompt=True)["input_ids"]
    new = engine.generate(prompt, 4).token_ids
    expected = torch.log_softmax(engine.teacher_force(prompt[:-1], [prompt[-1], *new[:-1]]), -1)
    chosen = pytest.approx([expected[step, token].item() for step, token in enumerate(new)], abs=0.05)

    chat = client.chat.completions.create(messages=USER, max_tokens=4, logprobs=True, top_logprobs=3, **GREEDY)
    entries = chat.choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == chosen
    for entry, row in zip(entries, expected, strict=True):
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=0.05)
    assert bytes(b for e in entries for b in e.bytes).decode(errors="replace") == chat.choices[0].message.content

    for count in (0, 3):
        legacy = client.completions.create(prompt=prompt, max_tokens=4, logprobs=count, **GREEDY).choices[0].logprobs
        assert legacy.token_logprobs == chosen and legacy.tokens == [entry.token for entry in entries]
        assert [top[token] for top, token in zip(legacy.top_logprobs, legacy.tokens, strict=True)] == chosen
        assert max(map(len, legacy.top_logprobs)) == max(count, 1)


@pytest.mark.parametrize(
    ("body", "options"),
    [
        ({}, {"add_generation_prompt": True}),
        ({"add_generation_prompt": False}, {}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
        ({"chat_template_kwargs": {"mood": "calm"}}, {"add_generation_prompt": True, "mood": "calm"}),
    ],
)
def test_messages_get_the_ids_that_transformers_gives(served, theirs, body, options):
    plain = [
        {"role": "system", "content": "é"},
        {"role": "user", "content": "a\nb", "name": "Al"},
        {"role": "assistant", "content": "聪 so"},
    ]
    given = [
        {"role": "developer", "content": "é"},
        plain[1] | {"content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        plain[2] | {"refusal": None, "annotations": [], "tool_calls": None},
    ]
    (choice,) = served.answer(messages=given, max_tokens=1, return_token_ids=True, **body)["choices"]
    assert choice["prompt_token_ids"] == theirs.apply_chat_template(plain, **options)["input_ids"]


@pytest.mark.parametrize(("text", "special"), [(" a\r\n\x00🙂 ", True), ("</s>x", False), ("", True)])
def test_a_prompt_gets_the_ids_that_transformers_gives(served, theirs, text, special):
    answer = served.answer(prompt=text, max_tokens=1, return_token_ids=True, add_special_tokens=special)
    assert answer["choices"][0]["prompt_token_ids"] == theirs(text, add_special_tokens=special).input_ids


def test_the_output_can_be_held_to_a_list(served):
    strings = ["red", "red shoes", " red", "聪明", "blue"]
    for way in ({"guided_choice": strings}, {"structured_outputs": {"choice": strings}}):
        choices = served.answer(prompt="a", n=40, seed=0, temperature=100, **way)["choices"]
        assert {(choice["text"], choice["finish_reason"]) for choice in choices} == {(s, "stop") for s in strings}
    events = served.events(messages=USER, guided_choice=["聪明"])
    assert "".join(event["choices"][0]["delta"]["content"] for event in events) == "聪明"


def test_nothing_cuts_a_restricted_answer_short(served):
    strings = ["approve the refund in full", "approve the refund in part"]
    for more in ({}, {"stop": " "}, {"stop_token_ids": list(range(259))}, {"max_tokens": 26}, {"prompt": [1, 167]}):
        (choice,) = served.answer(**{"prompt": "a", "guided_choice": strings} | more)["choices"]
        assert choice["text"] in strings and choice["finish_reason"] == "stop"
    for parameter, value in (("max_tokens", 25), ("prompt", [5] * 110)):
        error = served.post(**{"prompt": "a", "guided_choice": strings, parameter: value}).json()["error"]
        assert (error["param"], "The longest choice has 26 tokens" in error["message"]) == (parameter, True)


@pytest.mark.parametrize("kind", ["sentencepiece", "metaspace"])
def test_text_is_read_and_written_in_its_context_on_every_route(tmp_path, kind):
    folder = write_tokenizer(write_checkpoint(tmp_path / "model"), kind, chat_template=TEMPLATE)
    artifact, strings = write_artifact(tmp_path, read(folder)), [" hello", "hello", "  world", "ing"]
    engine = adamk.load(artifact, device="cpu")
    with running(artifact) as served:
        for route in ({"prompt": "do"}, {"prompt": ""}, {"messages": USER}):
            choices = served.answer(**route, guided_choice=strings, n=50, seed=0, temperature=100)["choices"]
            assert {it["message"]["content"] if "message" in it else it["text"] for it in choices} == set(strings)
        (choice,) = served.answer(prompt="do", guided_choice=[" hello"], return_token_ids=True)["choices"]
        assert choice["token_ids"] == [5]
        texts = [
            served.answer(prompt=chr(code), max_tokens=1, temperature=0)["choices"][0]["text"] for code in range(300)
        ]
    assert [it.text for it in engine.generate_batch(list(map(chr, range(300))), 1)] == texts
    assert any(text.startswith(" ") for text in texts)


def test_every_route_ends_on_the_token_that_only_the_tokenizer_names(tmp_path, engine):
    greedy = engine.generate([5, 6], 8, ignore_eos=True).token_ids
    folder = write_tokenizer(write_checkpoint(tmp_path / "model"), "bytes")
    names = AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(greedy)
    count = next(count for count, name in enumerate(names, 1) if count > 1 and name and name not in names[: count - 1])
    artifact = write_artifact(tmp_path, read(write_tokenizer(folder, "bytes", eos_token=names[count - 1])))
    wanted = greedy[:count], engine.generate([5, 6], count - 1).text, "stop"
    ours = adamk.load(artifact, device="cpu")
    assert astuple(ours.generate([5, 6], 8)) == (*wanted, count - 1)
    assert "".join(piece.text for piece in ours.stream([5, 6], 8)) == wanted[1]
    with running(artifact) as served:
        (choice,) = served.answer(prompt=[5, 6], temperature=0, return_token_ids=True)["choices"]
        assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == wanted
    with serving(artifact, None) as client:
        assert client.generate([[5, 6]], 8, ignore_eos=False) == [wanted[0]]


def test_documents_reach_the_template_in_both_spellings(tmp_path):
    template = "{% for it in documents or [] %}{{ it.text }}{% endfor %}" + TEMPLATE
    folder = write_tokenizer(write_checkpoint(tmp_path / "model"), "bytes", chat_template=template)
    documents = {"documents": [{"text": "abc"}]}
    with running(write_artifact(tmp_path, read(folder))) as served:
        sizes = [
            served.answer(messages=USER, max_tokens=1, **more)["usage"]["prompt_tokens"]
            for more in ({}, documents, {"chat_template_kwargs": documents})
        ]
    assert sizes[1:] == [sizes[0] + 3] * 2


def test_a_list_can_be_given_once_at_the_start(artifact, tmp_path):
    (tmp_path / "a=b.txt").write_bytes("\ufeffred shoes\r\n\r\n blue\r\n".encode())
    write_json(tmp_path / "more.json", ["two\nlines"])
    flags = "--choice-list", f"ads={tmp_path}/a=b.txt", "--choice-list", f"more={tmp_path}/more.json"
    with running(artifact, *flags) as served:
        for name, expected in (("ads", {"red shoes", " blue"}), ("more", {"two\nlines"})):
            choices = served.answer(prompt="a", n=12, seed=0, temperature=100, choice_list=name)["choices"]
            assert {choice["text"] for choice in choices} == expected
        assert "It has ads, more." in served.post(prompt="a", choice_list="other").text


def test_every_end_token_stops_and_the_checkpoint_sets_the_defaults(tmp_path, engine):
    greedy = engine.generate([5, 6], 8, ignore_eos=True).token_ids
    folder = write_tokenizer(write_checkpoint(tmp_path / "model", eos_token_id=[0]), "bytes")
    settings = {"eos_token_id": [319, 318, greedy[3]], "top_k": 1, "repetition_penalty": 1.001, "num_beams": 4}
    write_json(folder / "generation_config.json", settings)
    with running(write_artifact(tmp_path, read(folder))) as served:
        answer = served.answer(prompt=[5, 6], return_token_ids=True)
        (choice,) = answer["choices"]
        assert (choice["token_ids"], choice["finish_reason"]) == (greedy[:4], "stop")
        assert (choice["text"], answer["usage"]["completion_tokens"]) == (engine.generate([5, 6], 3).text, 4)
        assert ids_of(served, prompt=[5, 6], max_tokens=8) == [greedy] != ids_of(served, prompt=[5, 6], top_k=0)
        assert ids_of(served, prompt=[5, 6], stop_token_ids=[greedy[4]]) == [greedy[:5]]
        assert "has no chat template" in served.post(messages=USER).text
    assert [note for note in served.notes if "generation_config.json" in note] == [
        "Requests take their defaults from generation_config.json: top_k 1, repetition_penalty 1.001.",
        "generation_config.json sets num_beams (4), which adamk does not apply, so transformers' text can differ.",
    ]


@pytest.mark.parametrize(
    ("headers", "mark"),
    [({"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAMAAABk"}, ""), ({}, "\ufeff")],
)
def test_an_offer_of_http_2_and_a_byte_order_mark_change_nothing(served, engine, headers, mark):
    content = mark + json.dumps({"prompt": "hello", **GREEDY})
    response = served.http.post("/v1/completions", content=content, headers=headers)
    assert response.json()["choices"][0]["text"] == engine.generate("hello", 16).text


def test_a_proxy_that_speaks_http_1_0_gets_a_stream_without_chunks(served):
    content = json.dumps({"prompt": "a", "max_tokens": 2, "stream": True})
    with socket.create_connection(("127.0.0.1", served.http.base_url.port), timeout=30) as raw:
        raw.sendall(f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
        with raw.makefile("rb") as answer:
            body = answer.read().partition(b"\r\n\r\n")[2]
    assert body.startswith(b"data: {") and body.endswith(b"data: [DONE]\n\n")


def test_models_version_and_unknown_routes(served, client, artifact):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 128), ("acme/tiny", 128)]
    assert client.models.retrieve("acme/tiny").id == "acme/tiny"
    assert client.completions.create(model="acme/tiny", prompt="a", max_tokens=1).model == "tiny"
    with pytest.raises(openai.NotFoundError, match="This server has"):
        client.completions.create(model="other", prompt="a")
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.NotFoundError, match="no route POST /v1/embeddings"):
        client.embeddings.create(model="tiny", input="a")
    assert served.http.get("/v1/completions").status_code == 405
    version = {"version": adamk.__version__, "digest": artifact.digest, "catalogues": {}}
    assert served.http.get("/version").json() == version


def test_random_weights_without_a_tokenizer_get_a_stand_in(tmp_path):
    with running(write_artifact(tmp_path), "--weights", "random") as served:
        answer = served.answer(prompt=" a b z!", max_tokens=30, ignore_eos=True, temperature=0)
        assert answer["usage"]["prompt_tokens"] == 4 and len(answer["choices"][0]["text"]) > 20
        assert served.answer(messages=USER, max_tokens=2)["choices"][0]["message"]["role"] == "assistant"
    assert "No tokenizer is at hand, so a stand-in is used." in served.notes
