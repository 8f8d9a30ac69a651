"""Structured output and enforced calls. Neither the model with random weights nor the `Walker` knows any JSON."""

import json
import re
import threading
from contextlib import contextmanager
from random import Random
from typing import Literal

import pytest
from anthropic import Anthropic
from jsonschema import Draft202012Validator, validate
from pydantic import BaseModel, Field

from adamk.runtime.http.schema import MAX_GRAMMAR_CHARACTERS, MAX_SCHEMA_CHARACTERS, MAX_TOOL_DEPTH, MAX_TOOL_VALUES
from adamk.runtime.serving.api import Event
from adamk.runtime.serving.grammar import Vocabulary
from tests.checkpoint.dialects import FAMILIES, SCHEMA
from tests.checkpoint.samples import read
from tests.graphs import decoder
from tests.http.harness import Scripted, running
from tests.runtime.samples import write_artifact

USER = [{"role": "user", "content": "Hi"}]


class Trip(BaseModel):
    city: Literal["Oslo", "Rome 聪"]
    days: int = Field(ge=1, le=30)


def tool(name, schema, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


SCHEMAS = {
    "trip": Trip.model_json_schema() | {"additionalProperties": False},
    "note.v2": {
        "properties": {"text": {"$ref": "#/$defs/T"}}, "required": ["text"], "additionalProperties": False,
        "$defs": {"T": {"type": "string", "maxLength": 5}},
    },
}  # fmt: skip
TOOLS = [tool(*each) for each in SCHEMAS.items()]


class Walker(Scripted):
    """Says its script, as far as the grammar allows, and then draws from what that allows. It favours endings."""

    def __init__(self, artifact, tokenizer):
        super().__init__(artifact)
        self.random = Random(0)
        closing = [tokenizer.encode_continuations([letter])[0][0] for letter in '"]},\n']
        self._favoured = {*closing, *tokenizer.added}

    def _events(self, request):
        matcher, script = request.matcher, list(self.script)
        for count in range(1, request.max_tokens + 1):
            (mask,) = matcher.masks()
            allowed = [it for it in range(matcher.vocabulary) if mask[it // 8] >> it % 8 & 1]
            script = script if script and script[0] in allowed else []
            weights = [30 if it in self._favoured else 1 for it in allowed]
            matcher.advance(token := script.pop(0) if script else self.random.choices(allowed, weights)[0])
            reason = "stop" if matcher.is_complete else "length" if count == request.max_tokens else None
            yield Event(request.id, token, reason, token in matcher.end_tokens)


@pytest.fixture(scope="module")
def walking(tmp_path_factory, checkpoint):
    artifact = write_artifact(tmp_path_factory.mktemp("a"), read(checkpoint), decoder(vocabulary=320), max_context=4096)

    @contextmanager
    def started(family, kind="bytes"):
        tokenizer = FAMILIES[family].tokenizer(tmp_path_factory.mktemp("tokenizer"), kind)
        with running(artifact, service=(service := Walker(artifact, tokenizer)), tokenizer=tokenizer) as served:
            served.says = lambda text: setattr(service, "script", tokenizer.encode_continuations([text])[0])
            yield served

    return started


@pytest.fixture(scope="module")
def walker(walking):
    with walking("hermes") as served:
        yield served


def choices_of(served, **body):
    return served.answer(messages=USER, **body)["choices"]


def test_the_clients_parse_their_own_types(served):
    client, settings = served.openai(), {"model": "tiny", "temperature": 1}
    answer = client.chat.completions.parse(messages=USER, response_format=Trip, n=2, logprobs=True, **settings)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Trip] * 2
    with client.chat.completions.stream(messages=USER, response_format=Trip, **settings) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Trip)
    response = client.responses.parse(input="Hi", text_format=Trip, **settings)
    assert isinstance(response.output_parsed, Trip) and response.text.format.name == "Trip"
    form = {"format": {"type": "json_schema", "schema": SCHEMAS["trip"]}}
    messages = Anthropic(base_url=served.url, api_key="none", max_retries=0).messages
    message = messages.create(model="tiny", max_tokens=60, messages=USER, output_config=form)
    assert Trip.model_validate_json(message.content[0].text) and message.stop_reason == "end_turn"


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"regex": r" \d{2}/é<s>"}, r" [0-9]{2}/é<s>"),
        ({"grammar": 'root ::= "(" root ")" | [x-z]'}, r"\(*[x-z]\)*"),
        ({"grammar": 'start: WORD "!"\nWORD: "yes" | "no"'}, "(yes|no)!"),
        ({"json": '{"type": "boolean", "x-guidance": {"whitespace_pattern": "a"}}'}, "true|false"),
        ({"json_object": True}, r"\{\}"),
    ],
)
def test_vllms_ways(served, outputs, pattern):
    closing = {str(served.server.state.dispatcher.parser.tokenizer.encode("}")[-1]): 100}
    (choice,) = served.answer(prompt="a", structured_outputs=outputs, logit_bias=closing, seed=0)["choices"]
    assert re.fullmatch(pattern, choice["text"]) and choice["finish_reason"] == "stop"


def draw_schema(random, depth):
    low = random.randint(-50, 50)
    leaves = [
        {"type": random.choice(["null", "boolean", "integer", "string", ["string", "null"]])},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + 20, "multipleOf": random.randint(1, 7)},
        {"type": "number", "minimum": low / 4, "maximum": low / 4 + random.choice([0.5, 30])},
        {"type": "string", "minLength": (least := random.randint(0, 3)), "maxLength": least + random.randint(0, 4)},
        {"type": "string", "pattern": random.choice(["^[a-c]{2}-[0-9]+$", '^["\\\\é]+$', "^(x|聪)?$"])},
        {"type": "string", "format": random.choice(["uuid", "ipv4"])},
        {"enum": random.sample([1, -2.5, 'a"b', "</s>", "<think>", "\n", None, [1], {"k": "聪"}], 3)},
        {"$ref": "#/$defs/chain"},
    ]
    kind = random.choice(["leaf", "array", "object", "object", "union"]) if depth else "leaf"
    inner = [draw_schema(random, depth - 1) for _ in range(0 if kind == "leaf" else random.randint(1, 3))]
    if kind == "array":
        return {"type": "array", "prefixItems": inner[1:], "items": inner[0], "minItems": least, "maxItems": least + 2}
    if kind == "object":
        names = random.sample(["a", "ab", "a b", 'q"', "é", "</think>"], len(inner))
        required, others = random.sample(names, random.randint(0, len(names))), random.choice([False, False, inner[0]])
        own = dict(zip(names, inner, strict=True))
        return {"type": "object", "properties": own, "required": required, "additionalProperties": others}
    return {"anyOf": inner} if inner else random.choice(leaves)


def test_every_finished_answer_validates_against_a_drawn_schema(walker):
    random, finished = Random(0), 0
    chain = {"type": "object", "properties": {"next": {"$ref": "#/$defs/chain"}}, "additionalProperties": False}
    walker.says("")
    for _ in range(40):
        schema = draw_schema(random, 3) | {"$defs": {"chain": chain}}
        validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        for choice in choices_of(walker, n=2, max_tokens=200, **formatted(schema)):
            if choice["finish_reason"] == "stop":
                validator.validate(json.loads(choice["message"]["content"]))
                finished += 1
    assert finished > 60


THOUGHTS = {
    "hermes": "<think>\nNot {JSON}.\n</think>\n\n",
    "qwen-xml": "Not {JSON}.\n</think>\n\n",
    "glm": "<think>Not {JSON}.</think>",
    "gemma": "<|channel>thought\nNot {JSON}.\n<channel|>",
    "mistral": "[THINK]Not {JSON}.[/THINK]",
    "harmony": "<|channel|>analysis<|message|>Not {JSON}.<|end|>",
}
ENFORCED = ("hermes", "phi", "mistral", "mistral-list", "llama", "harmony", "qwen-xml", "glm", "gemma")


def calls_of(choice):
    calls = [call["function"] for call in choice["message"].get("tool_calls", ())]
    for call in calls:
        validate(json.loads(call["arguments"]), SCHEMAS[call["name"]])
    return [call["name"] for call in calls]


@pytest.mark.parametrize("family", ENFORCED)
def test_a_format_and_calls_are_enforced_after_the_reasoning(walking, family):
    with walking(family, "metaspace" if "mistral" in family else "bytes") as served:
        served.says(THOUGHTS.get(family, "") + "Hello")
        reasoning = "Not {JSON}." if family in THOUGHTS else None
        (choice,) = choices_of(served, structured_outputs={"regex": " [0-9]{3}"})
        assert re.fullmatch(" [0-9]{3}", choice["message"]["content"])
        assert choice["message"].get("reasoning") == reasoning
        required = choices_of(served, tools=TOOLS, tool_choice="required", n=8)
        assert {(it["finish_reason"], it["message"]["content"]) for it in required} == {("tool_calls", None)}
        assert {name for it in required for name in calls_of(it)} == set(SCHEMAS)
        assert (max(len(calls_of(it)) for it in required) > 1) == (family not in ("llama", "harmony"))
        (named,) = choices_of(served, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "note.v2"}})
        assert (calls_of(named), named["message"].get("reasoning")) == (["note.v2"], reasoning)


@pytest.mark.parametrize(
    ("family", "text", "opener"),
    [
        ("hermes", "Well <b>", "<tool_call>"),
        ("mistral", "Well [b]", "[TOOL_CALLS]"),
        ("glm", "Well <b>", "<tool_call>"),
        ("gemma", "Well <b>", "<|tool_call>"),
        ("llama", "Well {b}", "{"),
        ("harmony", "<|channel|>final<|message|>Well", "<|channel|>commentary"),
    ],
)
def test_strict_tools_leave_the_text_free(walking, family, text, opener):
    with walking(family) as served:
        served.says(text + "</s>")
        (choice,) = choices_of(served, tools=TOOLS)
        assert (choice["message"]["content"], choice["finish_reason"]) == (text.rpartition("|>")[2], "stop")
        served.says(text * (family not in ("llama", "harmony")) + opener + "wrong")
        (choice,) = choices_of(served, tools=TOOLS, parallel_tool_calls=False)
        assert len(calls_of(choice)) == 1


@pytest.mark.parametrize("family", ["qwen-xml", "glm", "gemma"])
def test_every_finished_call_that_is_not_json_validates_against_a_drawn_schema(walking, family):
    random, finished = Random(0), 0
    chain = {"type": "object", "properties": {"next": {"$ref": "#/$defs/chain"}}, "additionalProperties": False}
    with walking(family) as served:
        served.says(THOUGHTS[family])
        for _ in range(24):
            named = {name: draw_schema(random, random.randint(0, 2)) for name in random.sample(["b", "a b", "é"], 2)}
            schema = {"properties": named, "required": [*named][: random.randint(1, 2)], "$defs": {"chain": chain}}
            body = {"tools": [tool("f", schema)], "tool_choice": "required", "parallel_tool_calls": False}
            response = served.post(messages=USER, max_tokens=300, **body)
            if response.status_code == 400:
                assert re.search("held to format|no way to write", response.text), response.text
            elif (choice := response.json()["choices"][0])["finish_reason"] != "length":
                assert "tool_calls" in choice["message"], (schema, choice)
                (call,) = choice["message"]["tool_calls"]
                Draft202012Validator(schema).validate(json.loads(call["function"]["arguments"]))
                finished += 1
    assert finished >= 8


@pytest.mark.parametrize("family", ["qwen-xml", "glm", "gemma"])
def test_a_call_as_its_template_writes_it_is_allowed(walking, family):
    arguments = {"city": '7 "a" <b>\n\nc', "days": 2, "more": [1, {"k": "v"}], "zip": "0150"}
    with walking(family) as served:
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(arguments)}}
        history = [*USER, {"role": "assistant", "tool_calls": [call]}]
        tokens = served.http.post("/tokenize", json={"messages": history, "add_generation_prompt": False}).json()
        written = served.http.post("/detokenize", json={"tokens": tokens["tokens"]}).json()["prompt"]
        served.says("</think>" * (family == "qwen-xml") + written.rpartition("assistant:")[2].replace("'", '"'))
        schema = SCHEMA | {"properties": dict(sorted(SCHEMA["properties"].items()))}
        (choice,) = choices_of(served, tools=[tool("weather", schema), tool("none", None)], tool_choice="required")
        assert [json.loads(it["function"]["arguments"]) for it in choice["message"]["tool_calls"]] == [arguments]
        (choice,) = choices_of(served, tools=[tool("none", None)], tool_choice="required", parallel_tool_calls=False)
        assert choice["message"]["tool_calls"][0]["function"] == {"name": "none", "arguments": "{}"}


def test_what_a_call_that_is_not_json_cannot_be_held_to_is_refused_only_if_strict(walking):
    with walking("glm") as served:
        for value, words, is_lenient in (
            ({"type": "string", "format": "date"}, "format", True),
            ({"allOf": [{"minLength": 1}, {"minLength": 2}]}, "minLength", True),
            ({"$ref": "#/properties/k"}, "only to itself", False),
            ({"$ref": "#/absent"}, "absent", False),
            ({"type": "string", "maxLength": "9"}, "whole number", False),
            ({"type": "string", "pattern": "(?=a)"}, "look-around", False),
            ({"anyOf": 3}, "wrong type", False),
        ):
            for strict in (True, False):
                body = {"tools": [tool("f", {"properties": {"k": value}}, strict)], "tool_choice": "required"}
                response = served.post(messages=USER, max_tokens=1, **body)
                assert response.status_code == (200 if is_lenient and not strict else 400), response.text
                assert response.is_success or words in response.json()["error"]["message"]


def test_with_a_format_and_tools_the_answer_is_one_or_the_other(walker):
    for opening, is_call in (("<tool_call>", True), ("{", False)):
        walker.says(opening)
        (choice,) = choices_of(walker, tools=TOOLS, **formatted(SCHEMAS["trip"]))
        assert calls_of(choice) if is_call else Trip.model_validate_json(choice["message"]["content"])


def test_the_other_apis_name_a_tool(walker):
    walker.says("<think></think>")
    flat = [{"type": "function", **each["function"]} for each in TOOLS]
    body = {"input": "Hi", "tools": flat, "tool_choice": {"type": "function", "name": "trip"}}
    assert walker.http.post("/v1/responses", json=body).json()["output"][-1]["name"] == "trip"
    tools = [{"name": "trip", "input_schema": SCHEMAS["trip"] | {"not": {"required": ["x"]}}}]
    for choice in ({"type": "any"}, {"type": "tool", "name": "trip"}):
        body = {"messages": USER, "max_tokens": 999, "tools": tools, "tool_choice": choice}
        assert Trip(**walker.http.post("/v1/messages", json=body).json()["content"][-1]["input"])


def test_the_llguidance_of_another_engine_is_refused(artifact, monkeypatch):
    monkeypatch.setattr("adamk.runtime.http.grammar_compiler.version", lambda _: "1.7.5")
    with running(artifact) as served:
        response = served.post(prompt="a", **formatted({"type": "object"}))
        assert (response.status_code, response.json()["error"]["param"]) == (400, "response_format")
        assert "llguidance, 1.7.5, is too old" in response.text
        assert served.post(prompt="a", max_tokens=1).status_code == 200


def test_what_cannot_be_honoured_gets_a_400_that_says_why(walker):
    unique, deep = {"type": "array", "uniqueItems": True}, '{"items":' * MAX_TOOL_DEPTH + "[0]" + "}" * MAX_TOOL_DEPTH
    regex, continued = {"structured_outputs": {"regex": "a"}}, [*USER, {"role": "assistant", "content": "{"}]
    nested = "start: R0\n" + "".join(f'R{n}: (R{n + 1} "b")*\n' for n in range(2000)) + 'R2000: "a"'
    for body, parameter, words in (
        ({"structured_outputs": {"grammar": nested}}, "structured_outputs.grammar", "1 s to compile"),
        (formatted(unique), "response_format", "uniqueItems"),
        (formatted({"type": "integer", "minimum": 2, "maximum": 1}), "response_format", "minimum"),
        (formatted({"$ref": "#/$defs/absent"}), "response_format", "absent"),
        (formatted({"enum": [0] * MAX_TOOL_VALUES}), "response_format", f"at most {MAX_TOOL_VALUES} "),
        (formatted({"const": "a" * MAX_SCHEMA_CHARACTERS}), "response_format", f"at most {MAX_SCHEMA_CHARACTERS} "),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs a schema"),
        ({"structured_outputs": {"json": deep}}, "structured_outputs.json", f"at most {MAX_TOOL_DEPTH} "),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs.json", "not valid JSON"),
        ({"structured_outputs": {"regex": "(?=a)b"}}, "structured_outputs.regex", "look-around"),
        ({"structured_outputs": {"grammar": "start: absent"}}, "structured_outputs.grammar", "absent"),
        ({"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs.grammar", "cannot be enforced"),
        ({"structured_outputs": {"regex": "a" * (MAX_GRAMMAR_CHARACTERS + 1)}}, "structured_outputs.regex", "at most"),
        (regex | formatted({}), "response_format", "only one"),
        (regex | {"guided_choice": ["a"]}, "guided_choice", "only one"),
        (regex | {"use_beam_search": True}, "structured_outputs.regex", "beam search"),
        (regex | {"messages": continued, "continue_final_message": True}, "structured_outputs.regex", "continued"),
        ({"tools": [*TOOLS, tool("f", {"properties": {"k": unique}})]}, "tools[2].function.parameters", "uniqueItems"),
        ({"tools": [tool("f", {"type": "array"})]}, "tools[0].function.parameters", "type object"),
        ({"tools": TOOLS, "tool_choice": tool("other", {})}, "tool_choice", "one of the tools"),
        ({"tool_choice": "required"}, "tools", "required"),
    ):
        response = walker.post(**{"messages": USER} | body)
        assert response.status_code == 400, body
        error = response.json()["error"]
        assert error["param"] == parameter and words in error["message"], error
    body = {"input": "Hi", "text": {"format": {"type": "json_schema", "schema": unique}}}
    assert walker.http.post("/v1/responses", json=body).json()["error"]["param"] == "text.format"


def test_a_long_chain_of_references_does_not_overflow_the_stack(walker):
    links = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(4000)}
    walker.says("null")
    (choice,) = choices_of(walker, **formatted({"$ref": "#/$defs/0", "$defs": links | {"4000": {"type": "null"}}}))
    assert choice["message"]["content"] == "null"


def test_the_vocabulary_is_indexed_before_any_request(artifact, monkeypatch):
    with running(artifact) as served:
        monkeypatch.setattr(Vocabulary, "__init__", None)
        assert served.answer(prompt="a", structured_outputs={"regex": "ok"})["choices"][0]["text"] == "ok"


def test_a_slow_compilation_holds_up_no_other_request(served, monkeypatch):
    begun, freed, matchers = threading.Event(), threading.Event(), Vocabulary.matchers

    def slow(self, grammar, *others):
        if "slow" in grammar:
            begun.set()
            freed.wait(30)
        return matchers(self, grammar, *others)

    def text(**body):
        return served.answer(prompt="a", max_tokens=4, **body)["choices"][0]["text"]

    monkeypatch.setattr(Vocabulary, "matchers", slow)
    (waiting := threading.Thread(target=text, kwargs={"structured_outputs": {"regex": "slow"}})).start()
    try:
        assert begun.wait(30)
        text()
        assert text(structured_outputs={"regex": "ok"}) == "ok" and waiting.is_alive()
    finally:
        freed.set()
        waiting.join()
