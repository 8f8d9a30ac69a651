"""From tokens to text: split characters, spaces and stop strings, with the tokens chosen by the test."""

from contextlib import ExitStack

import pytest

from adamk.runtime.http.benchmark_tokenizer import stand_in_tokenizer
from tests.checkpoint.samples import sample_tokenizer
from tests.http.harness import TEMPLATE, Scripted, eventually, running

USER = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    kinds = ("bytes", "sentencepiece")
    return {kind: sample_tokenizer(tmp_path_factory.mktemp(kind), kind, chat_template=TEMPLATE) for kind in kinds}


@pytest.fixture(scope="module")
def saying(artifact, tokenizers):
    """Gives a server whose model says the text, and that model."""
    with ExitStack() as stack:
        servers = {}
        for kind in ("bytes", "sentencepiece"):
            service = Scripted(artifact)
            servers[kind] = stack.enter_context(running(artifact, service=service, tokenizer=tokenizers[kind])), service

        def saying(kind, text):
            served, service = servers[kind]
            service.script = tokenizers[kind].encode(text, special_tokens=False)
            return served, service

        yield saying


def both_ways(served, **body):
    """The text and the reason, which must not depend on streaming, and the streamed pieces."""
    body = {"prompt": "hello", "max_tokens": 100} | body
    (whole,) = served.answer(**body)["choices"]
    pieces = [event["choices"][0] for event in served.events(**body)]
    assert "".join(piece["text"] for piece in pieces) == whole["text"]
    assert [piece["finish_reason"] for piece in pieces] == [None] * (len(pieces) - 1) + [whole["finish_reason"]]
    return whole["text"], whole["finish_reason"], [piece["text"] for piece in pieces]


def test_a_character_is_never_split(saying):
    served, _ = saying("bytes", "a聪🙂\u2028")
    assert both_ways(served)[2] == ["a", "", "", "聪", "", "", "", "🙂", "", "", "\u2028"]
    assert both_ways(served, max_tokens=3)[:2] == ("a\N{REPLACEMENT CHARACTER}", "length")
    assert served.post(prompt="a", stream=True).content.isascii()


def test_a_completion_keeps_its_leading_space_and_a_chat_has_none(saying):
    served, _ = saying("sentencepiece", "world hello")
    assert both_ways(served)[2] == [" world", " hello"]
    assert [event["choices"][0]["delta"]["content"] for event in served.events(messages=USER)] == ["world", " hello"]
    begun = [*USER, {"role": "assistant", "content": "do"}]
    assert (
        served.answer(messages=begun, continue_final_message=True)["choices"][0]["message"]["content"] == " world hello"
    )


@pytest.mark.parametrize(
    ("kind", "said", "stop", "text", "reason", "tokens"),
    [
        ("bytes", "ab END cd", "END", "ab ", "stop", 6),
        ("bytes", "END", ["x", "END"], "", "stop", 3),
        ("bytes", "aaab.", "aab", "a", "stop", 4),
        ("bytes", "a EN b EN", "END", "a EN b EN", "length", 9),
        ("bytes", "a EN</s>D", "END", "a EN", "stop", 5),
        ("bytes", "a END", "END", "a ", "stop", 5),
        ("bytes", "a聪明b", "明", "a聪", "stop", 7),
        ("bytes", "ab<s>cd", "<s>", "ab", "stop", 3),
        ("bytes", "ab<s>cd", "b<s>c", "a", "stop", 4),
        ("bytes", "ab", ["", "x"], "ab", "length", 2),
        ("bytes", "ab", "", "ab", "length", 2),
        ("bytes", "ab", "hello", "ab", "length", 2),
        ("sentencepiece", "hello world do", ["rld", "wo"], " hello ", "stop", 2),
        ("sentencepiece", "hello\n\n\n do", "\n", " hello", "stop", 2),
    ],
)
def test_a_stop_string_ends_the_text_before_it(saying, kind, said, stop, text, reason, tokens):
    served, _ = saying(kind, said)
    ours, why, pieces = both_ways(served, stop=stop)
    assert (ours, why, len(pieces)) == (text, reason, tokens)
    assert served.answer(prompt="hello", stop=stop)["usage"]["completion_tokens"] == tokens


def test_a_stop_string_takes_the_request_from_the_engine(saying):
    served, service = saying("bytes", "a.")
    service.script *= 10**6
    assert served.answer(prompt="a", stop=".", n=2, max_tokens=10**7)["usage"]["completion_tokens"] == 4
    eventually(lambda: not service.statistics().running, seconds=2)


def test_an_end_token_stops_unless_ignored(saying):
    served, _ = saying("bytes", "a</s>b")
    assert both_ways(served)[:2] == ("a", "stop")
    assert both_ways(served, ignore_eos=True)[:2] == ("ab", "length")


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_the_bytes_of_tokens_join_to_their_text(tokenizers, kind):
    tokenizer, text = tokenizers[kind], "hello 聪\x00\x7f\xa0\xad🙂</s>"
    joined = b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, special_tokens=False)))
    assert joined.decode().lstrip(" ") == text
    assert tokenizer.token_bytes(319) == b""


@pytest.mark.parametrize("vocabulary", [203, 20_000])
def test_the_stand_in_has_text_for_every_token(vocabulary):
    tokenizer = stand_in_tokenizer(vocabulary)
    assert all(tokenizer.token_bytes(token) for token in range(vocabulary))
    assert tokenizer.decode(tokenizer.encode("Any 聪 text")) == "Any 聪 text"
    assert len(tokenizer.encode(" the of a")) == (3 if vocabulary > 256 else 9)
