"""OpenAI's Responses API, through its client."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from adamk.runtime.serving.api import Event
from tests.checkpoint.dialects import TOOL
from tests.http.scripts import CALLS, OSLO, ROME

USER = {"role": "user", "content": "Weather?"}
ASK = {"model": "m", "input": [USER], "tools": [{"type": "function", "strict": False, **TOOL["function"]}]}
EVENT = TypeAdapter(ResponseStreamEvent)


def events_of(actor, **body):
    frames = actor.http.post("/v1/responses", json=body | {"stream": True}).text.removesuffix("\n\n").split("\n\n")
    events = [EVENT.validate_json(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def test_the_client_gets_reasoning_text_and_calls_and_sends_them_back(actor):
    client = actor.openai("one")
    actor.says(CALLS)
    with client.responses.stream(**ASK) as stream:
        streamed = stream.get_final_response()
    whole = client.responses.with_raw_response.create(**ASK, store=True, metadata={"a": "b"})
    assert Response.model_validate_json(whole.text).usage.output_tokens == len(actor.service.script)
    for response in (streamed, whole.parse()):
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text) == ("completed", "Two cities.")
        assert (response.output_text, [json.loads(call.arguments) for call in calls]) == ("Let me look.", [OSLO, ROME])
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "wet"} for call in calls]
        items = [{"role": "developer", "content": "Two."}, USER, *response.output, *results]
        client.responses.create(**ASK | {"input": items}, instructions="One.")
        turns = f"<s>system:One.\n\nTwo.</s><s>user:Weather?</s><s>assistant:{CALLS}</s>" + "<s>tool:wet</s>" * 2
        assert actor.prompt() == f"<s>tools{json.dumps([TOOL])}</s>{turns}<s>assistant:"


def test_a_streams_events_have_the_clients_types_and_add_up_to_the_answer(actor):
    actor.says(CALLS)
    events = events_of(actor, **ASK)
    output = events[-1].response.output
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    for item in output:
        text = "".join(event.delta for event in events if event.type.endswith("delta") and event.item_id == item.id)
        assert text == (item.arguments if item.type == "function_call" else item.content[0].text)


def test_an_answer_that_is_cut_off_or_fails_says_so(actor, monkeypatch):
    actor.says("Hello")
    response = events_of(actor, input="a", max_output_tokens=2)[-1].response
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output_text, response.output[0].status) == ("He", "incomplete")
    monkeypatch.setattr(actor.service, "_events", lambda it: iter([Event(it.id, None, "error", error="No.")]))
    last = events_of(actor, input="a")[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "No.")


def test_a_refusal_names_this_apis_parameter(actor):
    for body, parameter in (
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [ASK["tools"][0] | {"strict": True, "parameters": {"not": {}}}]}, "tools[0].parameters"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [USER | {"content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input[].call_id"),
        ({"input": "a" * 3000}, "input"),
    ):
        with pytest.raises(openai.BadRequestError) as refusal:
            actor.openai("one").responses.create(**ASK | body)
        assert refusal.value.param == parameter, refusal.value


def test_a_number_that_the_answer_could_not_repeat_is_refused(actor):
    content = json.dumps(ASK).replace('"integer"', "1e999")
    assert "finite numbers" in actor.http.post("/v1/responses", content=content).json()["error"]["message"]
