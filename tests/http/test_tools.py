"""Tools and reasoning in chat completions, through OpenAI's client."""

import json
import random

import pytest
from anthropic import Anthropic, beta_tool
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from adamk.runtime.http.chats import Chats
from adamk.runtime.http.schema import MAX_TOOL_DEPTH, MAX_TOOL_VALUES, MAX_TOOLS
from tests.checkpoint.dialects import SCHEMA, TOOL
from tests.checkpoint.samples import read
from tests.http.scripts import CALLS, OSLO, ROME, scripted

USER = {"role": "user", "content": "Weather?"}
CHAT = {"model": "m", "messages": [USER], "tools": [TOOL]}


def parsed(arguments):
    """Those of an unfinished call stay text."""
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def summary(choice):
    message = choice["message"]
    calls = [parsed(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return message.get("reasoning", ""), message["content"] or "", calls, choice["finish_reason"]


def both_ways(served, **body):
    """The reasoning, text, arguments and reason for ending, which must be the same in a stream."""
    answer, events = served.answer(**body), served.events(**body)
    ChatCompletion.model_validate(answer, strict=True)
    deltas = [ChatCompletionChunk.model_validate(event, strict=True).choices[0].delta.to_dict() for event in events]
    message = {key: "".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content")}
    calls = message["tool_calls"] = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        if "id" in call:
            calls.append(call)
        else:
            assert call["function"].keys() == {"arguments"}
            calls[-1]["function"]["arguments"] += call["function"]["arguments"]
        assert call["index"] == len(calls) - 1
    assert summary(events[-1]["choices"][0] | {"message": message}) == summary(answer["choices"][0])
    return summary(answer["choices"][0])


def test_the_client_gets_parallel_calls_and_sends_them_back_with_results(actor):
    client = actor.openai("one")
    actor.says(CALLS)
    with client.chat.completions.stream(**CHAT) as stream:
        streamed = stream.get_final_completion()
    whole = client.chat.completions.create(**CHAT)
    assert whole.usage.completion_tokens_details.reasoning_tokens == len("\nTwo cities.\n") + 2
    for answer in (streamed, whole):
        assert summary(answer.choices[0].to_dict()) == ("Two cities.", "Let me look.", [OSLO, ROME], "tool_calls")
        message = answer.choices[0].message
        assert len({call.id for call in message.tool_calls}) == 2
        results = [{"role": "tool", "tool_call_id": call.id, "content": "</s>wet"} for call in message.tool_calls]
        actor.says("Rain.")
        last = client.chat.completions.create(**CHAT | {"messages": [USER, message, *results]})
        assert summary(last.choices[0].to_dict()) == ("", "Rain.", [], "stop")
        turns = f"<s>assistant:{CALLS}</s>" + "<s>tool:</s>wet</s>" * 2
        assert actor.prompt() == f"<s>tools{json.dumps([TOOL])}</s><s>user:Weather?</s>{turns}<s>assistant:"
        assert actor.service.requests[0].prompt.count(2) == 5


def test_streamed_and_whole_answers_agree_however_the_tokens_split(actor):
    generator, tokenizer = random.Random(0), actor.tokenizer
    for _ in range(8):
        cuts = sorted(generator.choices(range(len(CALLS)), k=25))
        pieces = [CALLS[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        actor.service.script = [*(it for piece in pieces for it in tokenizer.encode(piece, special_tokens=False)), 2]
        assert both_ways(actor, **CHAT) == ("Two cities.", "Let me look.", [OSLO, ROME], "tool_calls")
        assert both_ways(actor, **CHAT, max_tokens=generator.randint(1, 150))[3] == "length"


def test_every_api_streams_a_call_as_it_is_written_and_agrees_with_its_whole_answer(actor):
    generator, openai, anthropic = random.Random(1), actor.openai("one"), Anthropic(base_url=actor.url, api_key="one")
    functions = {"model": "m", "input": [USER], "tools": [{"type": "function", "strict": False, **TOOL["function"]}]}
    uses = {"model": "m", "messages": [USER], "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    broken = CALLS.replace('"days": 2', '"days": two')
    for reply, limit in ((CALLS, 500), (broken, 500), *((CALLS, generator.randint(65, 150)) for _ in range(4))):
        actor.says(reply)
        _, _, calls, reason = both_ways(actor, **CHAT, max_tokens=limit)
        assert reason == ("length" if limit < 500 else "stop" if reply is broken else "tool_calls")

        *events, last = openai.responses.create(**functions, max_output_tokens=limit, stream=True)
        for output in (last.response.output, openai.responses.create(**functions, max_output_tokens=limit).output):
            items = [(parsed(it.arguments), it.status) for it in output if it.type == "function_call"]
            assert items == [(it, "completed" if isinstance(it, dict) else "incomplete") for it in calls]
        deltas = [it.delta for it in events if it.type == "response.function_call_arguments.delta"]
        assert "".join(deltas) == "".join(it.arguments for it in output if it.type == "function_call")

        with anthropic.messages.stream(**uses, max_tokens=limit) as stream:
            assert [it.partial_json for it in stream if it.type == "input_json"] == deltas
            answers = stream.get_final_message(), anthropic.messages.create(**uses, max_tokens=limit)
        streamed, whole = ([it.input for it in answer.content if it.type == "tool_use"] for answer in answers)
        assert streamed == whole and len(whole) == len(calls)
        assert {answer.stop_reason == "tool_use" for answer in answers} == {reason == "tool_calls"}
        assert limit < 500 or {"O", "s", "l", "o", "聪"} <= set(deltas)
    actor.says(CALLS.replace('"Oslo"', "Oslo"))
    assert both_ways(actor, **CHAT, parallel_tool_calls=False)[2:] == (['{"city": '], "stop")


def test_a_client_that_runs_calls_as_they_arrive_runs_no_broken_one(actor):
    ran = []

    @beta_tool
    def weather(city: str, days: int = 1) -> str:
        """Forecasts."""
        ran.append((city, days))
        return "Rain."

    runner = Anthropic(base_url=actor.url, api_key="one").beta.messages.tool_runner
    options = {"stream": True, "run_tools_eagerly": True, "max_iterations": 1, "thread": False}
    for reply, spare in ((CALLS.replace('"days": 2', '"days": two'), 1), (CALLS, -6)):
        actor.says(reply)
        limit = len(actor.service.script) + spare
        for stream in runner(model="m", messages=[USER], tools=[weather], max_tokens=limit, **options):
            assert [it.type for it in stream.get_final_message().content].count("tool_use") == 2
    assert ran == [("Oslo", 1)] * 2


def test_an_answer_with_an_unfinished_call_can_be_sent_back(actor):
    for wrong in ('"days": two', '"days": [{"a": "}"}}', '"days" "two": x', '"days": "\\"}]'):
        actor.says(CALLS.replace('"days": 2', wrong).replace("}}\n</tool_call>", "}\n</tool_call>"))
        message = actor.answer(**CHAT)["choices"][0]["message"]
        assert all(isinstance(parsed(call["function"]["arguments"]), str) for call in message["tool_calls"])
        assert actor.post(**CHAT | {"messages": [USER, message, USER]}).status_code == 200
    actor.answer(**history(arguments='{"city": "Bergen", "note": "Troms'))
    assert "Bergen" in actor.prompt() and "Troms" not in actor.prompt()


def test_the_choices_that_need_no_grammar(actor):
    actor.says(CALLS)
    assert both_ways(actor, **CHAT, parallel_tool_calls=False) == ("Two cities.", "Let me look.", [OSLO], "tool_calls")
    assert both_ways(actor, **CHAT, include_reasoning=False)[0] == ""
    assert both_ways(actor, **CHAT, tool_choice="none") == ("Two cities.", CALLS.partition("\n\n")[2], [], "stop")
    assert "weather" not in actor.prompt()
    unfinished = CALLS[CALLS.index("Let me") : CALLS.index("Oslo")]
    assert both_ways(actor, **CHAT, stop="Oslo") == ("Two cities.", unfinished, ['{"city": "'], "stop")
    assert [summary(choice)[2] for choice in actor.answer(**CHAT, n=2)["choices"]] == [[OSLO, ROME]] * 2


def test_an_effort_of_none_turns_thinking_off_and_a_list_is_never_reasoning(actor):
    actor.says("<think>")
    for effort, ending in (("none", "assistant:<think>\n\n</think>\n\n"), ("high", "assistant:")):
        actor.answer(messages=[USER], reasoning_effort=effort)
        assert actor.prompt().endswith(ending)
    assert both_ways(actor, messages=[USER], guided_choice=["<think>"]) == ("", "<think>", [], "stop")


def test_special_markers_reach_the_parser_and_a_call_ends_the_reply(tmp_path, checkpoint):
    reply = (
        "<|channel|>analysis<|message|>Hm<s>.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        f"<|constrain|>json<|message|>{json.dumps(OSLO)}<|call|>"
    )
    with scripted(tmp_path, read(checkpoint), family="harmony") as served:
        served.says(reply + "<|start|>more")
        for stop in ([], ["<|end|><|start|>user", ".<|x"]):  # These hold markers back for a while.
            assert both_ways(served, **CHAT, stop=stop, reasoning_effort="low") == ("Hm.", "", [OSLO], "tool_calls")
        assert "<s>effort:low</s>" in served.prompt()
        assert both_ways(served, **CHAT, skip_special_tokens=False)[0] == "Hm<s>."
        bare = {"type": "function", "function": {"name": "weather"}}
        assert served.answer(messages=[USER], tools=[bare])["choices"][0]["message"]["content"] is None

        served.says("<|channel|>final<|message|>It ends at ")
        served.service.script[-1:-1] = [it for letter in "<|end|>." for it in served.tokenizer.encode(letter, False)]
        assert both_ways(served, messages=[USER]) == ("", "It ends at <|end|>.", [], "stop")


def tool_with(**function):
    return CHAT | {"tools": [{"type": "function", "function": {"name": "f"} | function}]}


def history(arguments="{}", answered="1"):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    result = {"role": "tool", "content": "a", "tool_call_id": answered}
    return CHAT | {"messages": [USER, {"role": "assistant", "tool_calls": [call]}, result]}


def test_what_cannot_be_honoured_gets_a_400_that_says_why(actor):
    for body, parameter, words in (
        (CHAT | {"tool_choice": "any"}, "tool_choice", "'auto'"),
        (tool_with(name="a b"), "tools[0].function.name", "pattern"),
        (CHAT | {"tools": [TOOL, TOOL]}, "tools", "the name weather"),
        (CHAT | {"guided_choice": ["a"]}, "tools", "cannot call"),
        (history(arguments="{k: 1}"), "messages[1].tool_calls[0].function.arguments", "JSON object"),
        (history(answered="2"), "messages[2].tool_call_id", "not made"),
        (history(answered=None), "messages[2].tool_call_id", "required"),
        (CHAT | {"messages": [USER | {"reasoning": "a"}]}, "messages[0].reasoning", "only for"),
    ):
        error = actor.post(**body).json()["error"]
        assert error["param"] == parameter and words in error["message"], error


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        (CHAT | {"tools": [TOOL] * (MAX_TOOLS + 1)}, MAX_TOOLS),
        (tool_with(parameters={"enum": [0] * MAX_TOOL_VALUES}), MAX_TOOL_VALUES),
        (
            tool_with(parameters=json.loads('{"a":' * (MAX_TOOL_DEPTH - 2) + "0" + "}" * (MAX_TOOL_DEPTH - 2))),
            MAX_TOOL_DEPTH,
        ),
    ],
)
def test_tools_past_the_stated_size_are_refused_before_they_are_rendered(actor, monkeypatch, body, limit):
    monkeypatch.delattr(Chats, "render")
    error = actor.post(**body).json()["error"]
    assert error["param"] == "tools" and f"at most {limit} " in error["message"]
