"""Anthropic's Messages API, through its client."""

import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from adamk.runtime.serving.api import Admission, Event
from tests.checkpoint.dialects import SCHEMA, TOOL
from tests.http.scripts import CALLS, OSLO, ROME

USER = {"role": "user", "content": "Weather?"}
PLAIN = {"model": "m", "messages": [USER], "max_tokens": 500}
ASK = PLAIN | {"tools": [{"name": "weather", "description": "Tells it.", "input_schema": SCHEMA}]}


def client_of(served, key="one"):
    return anthropic.Anthropic(base_url=served.url, api_key=key, max_retries=0, timeout=60)


def test_the_client_gets_thinking_text_and_calls_and_sends_them_back(actor):
    client = client_of(actor)
    actor.says(CALLS)
    with client.messages.stream(**ASK) as stream:
        streamed = stream.get_final_message()
    answer = actor.http.post("/v1/messages", json=ASK)
    for message in (streamed, Message.model_validate_json(answer.text), client.messages.create(**ASK)):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Two cities.", "Let me look.", "tool_use")
        assert ([call.input for call in calls], message.usage.output_tokens) == (
            [OSLO, ROME],
            len(actor.service.script),
        )
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "wet"} for call in calls]
        results[1] |= {"is_error": True, "content": [{"type": "text", "text": "lost"}]}
        turns = [
            USER,
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": [*results, {"type": "text", "text": "So?"}]},
        ]
        system = [{"type": "text", "text": "One.", "cache_control": {"type": "ephemeral"}}]
        usage = client.messages.create(**ASK | {"messages": turns}, system=system).usage
        assert actor.prompt() == (
            f"<s>tools{json.dumps([TOOL])}</s><s>system:One.</s><s>user:Weather?</s><s>assistant:{CALLS}</s>"
            "<s>tool:wet</s><s>tool:Error: lost</s><s>user:So?</s><s>assistant:"
        )
    counted = client.messages.count_tokens(model="m", messages=turns, system=system, tools=ASK["tools"])
    assert counted.input_tokens == usage.input_tokens == len(actor.service.requests[0].prompt)


def test_a_streams_events_have_the_clients_types(actor):
    actor.says(CALLS)
    frames = actor.http.post("/v1/messages", json=ASK | {"stream": True}).text.removesuffix("\n\n").split("\n\n")
    adapter = TypeAdapter(RawMessageStreamEvent)
    kinds = [adapter.validate_json(frame.partition("\ndata: ")[2]).type for frame in frames]
    blocks = ["content_block_start", "content_block_stop"] * 4
    assert [it for it in kinds if it != "content_block_delta"] == [
        "message_start",
        *blocks,
        "message_delta",
        "message_stop",
    ]


def test_each_way_of_ending_has_its_reason(actor):
    actor.says("ab cd")
    for body, expected in (
        ({}, ("ab cd", "end_turn", None)),
        ({"max_tokens": 2}, ("ab", "max_tokens", None)),
        ({"stop_sequences": ["x", " c"]}, ("ab", "stop_sequence", " c")),
    ):
        message = client_of(actor).messages.create(**PLAIN | body)
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_a_last_assistant_message_is_continued_and_thinking_can_be_turned_off(actor):
    actor.says("a")
    client_of(actor).messages.create(**PLAIN | {"messages": [USER, {"role": "assistant", "content": "It is"}]})
    assert actor.prompt().endswith("</s><s>assistant:It is")
    client_of(actor).messages.create(**PLAIN, thinking={"type": "disabled"})
    assert actor.prompt().endswith("assistant:<think>\n\n</think>\n\n")


def test_cached_tokens_are_counted_apart(actor, monkeypatch):
    monkeypatch.setattr(
        actor.service, "_events", lambda it: iter([Event(it.id, 2, "stop", True, None, Admission(0, 5))])
    )
    with client_of(actor).messages.stream(**PLAIN) as stream:
        usage = stream.get_final_message().usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (len(actor.service.requests[0].prompt) - 5, 5)


def test_errors_have_anthropics_shape(actor, monkeypatch):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    for key, body, kind, words in (
        ("three", {}, "authentication_error", "x-api-key"),
        ("one", {"model": "other"}, "not_found_error", "'other'"),
        ("one", {"tool_choice": {"type": "tool", "name": "f"}}, "invalid_request_error", "one of the tools"),
        (
            "one",
            {"output_config": {"format": {"type": "json_schema"}}},
            "invalid_request_error",
            "output_config.format",
        ),
        ("one", {"messages": [USER | {"content": [image]}]}, "invalid_request_error", "messages[0].content[0].type"),
    ):
        with pytest.raises(anthropic.APIStatusError) as refusal:
            client_of(actor, key).messages.create(**ASK | body)
        error = refusal.value.body
        assert (error["type"], error["error"]["type"]) == ("error", kind) and words in error["error"]["message"]
        assert refusal.value.request_id.startswith("msg_")
    assert actor.http.get("/v1/messages").json()["type"] == "error"

    monkeypatch.setattr(actor.service, "_events", lambda it: iter([Event(it.id, None, "error", error="It broke")]))
    with pytest.raises(anthropic.APIStatusError, match="It broke"):
        list(client_of(actor).messages.create(**PLAIN, stream=True))
