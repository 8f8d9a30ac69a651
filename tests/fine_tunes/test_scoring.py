"""What `verify` scores of a file, and its thresholds."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adamk.errors import InputError
from adamk.verify.quality import Quality, measure_quality
from adamk.verify.samples import Sample, Window, sample_of
from adamk.verify.upstream import Upstream
from tests.bench.samples import write_artifact
from tests.bench.test_verify import verify
from tests.checkpoint.samples import (
    CONFIG,
    GRAPH,
    VOCABULARY,
    read,
    sample_tokenizer,
    tensors,
    write_checkpoint,
    write_tokenizer,
)
from tests.fine_tunes.samples import CHAT_TEMPLATE

CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, ["hi", "yes", "so", "no"], strict=True)
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return sample_tokenizer(tmp_path_factory.mktemp("tokenizer"), "bytes", chat_template=CHAT_TEMPLATE)


def scored(tokenizer, file, content, positions=512):
    """The text that is scored in each window."""
    file.write_bytes(content.encode())
    windows = sample_of(tokenizer, VOCABULARY, positions, file).windows
    assert all(len(it.tokens) <= positions and it.scored[0] > 0 for it in windows)
    return [tokenizer.literal.decode([it.tokens[place] for place in it.scored]) for it in windows]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(text=st.text("abc \n", min_size=1, max_size=1500), positions=st.sampled_from([2, 3, 17, 4096]))
def test_every_token_of_a_text_is_scored_once(tokenizer, tmp_path_factory, text, positions):
    file = tmp_path_factory.getbasetemp() / "text.txt"
    assert "".join(scored(tokenizer, file, "\ufeff" + text.replace("\n", "\r\n"), positions)) == text


@pytest.mark.parametrize(
    ("record", "wanted"),
    [
        ({"messages": CHAT}, "yes</s>no</s>"),
        ({"messages": [CHAT[0], {"role": "assistant", "content": [{"text": "a"}], "tool_calls": None}]}, "a</s>"),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, "no</s>"),
        ({"prompt": "one ", "completion": "two"}, "two"),
        ({"text": "a\u2028b", "id": 7}, "a\u2028b"),
    ],
)
def test_only_the_replies_in_a_record_are_scored(tokenizer, tmp_path, record, wanted):
    line = json.dumps(record, ensure_ascii=False)
    assert scored(tokenizer, tmp_path / "a.jsonl", f"\ufeff{line}\r\n\r\n{line}") == [wanted] * 2
    assert scored(tokenizer, tmp_path / "a.JSON", json.dumps([record], indent=2)) == [wanted]
    assert "".join(scored(tokenizer, tmp_path / "a.jsonl", line, positions=9)) == wanted


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'text': 1}", "2 is not valid JSON"),
        ('{"question": "?"}', "2: A record must be"),
        ("[1]", "2: A record must be"),
        ('{"messages": ["hi"]}', "2: A message must have a role"),
        (json.dumps({"messages": CHAT[:1]}), "2: No message with the role assistant"),
    ],
)
def test_a_bad_record_is_named_by_its_line(tokenizer, tmp_path, line, message):
    with pytest.raises(InputError, match=f"a.jsonl:{message}"):
        scored(tokenizer, tmp_path / "a.jsonl", f'{{"text": "fine"}}\n{line}\n')


def test_windows_of_any_lengths_score_as_each_does_alone():
    models = [Upstream(CONFIG, tensors(seed=seed)) for seed in (0, 1)]
    windows = [Window.of(range(3, 9)), Window(range(50, 90), [7, 39]), Window.of(range(9, 20), 5)]
    alone = [measure_quality(*models, Sample("", [it])) for it in windows]
    together = measure_quality(*models, Sample("", windows))
    assert together.tokens == 5 + 2 + 6
    assert together.kl_divergence == pytest.approx(sum(it.kl_divergence * it.tokens for it in alone) / 13, rel=1e-4)


def test_a_figure_that_is_no_number_passes_no_threshold():
    assert len(Quality("", 1, torch.nan, torch.nan, 1, 1).faults(1e9, 0)) == 2


def test_verify_fails_beyond_a_threshold_and_where_it_cannot_judge(tmp_path, capsys):
    folder, chats = write_checkpoint(tmp_path / "model"), tmp_path / "chats.jsonl"
    artifact = write_artifact(tmp_path, read(folder, quantization="w4a16").quantised(GRAPH), CONFIG, max_context=8)
    code, result, _ = verify(capsys, artifact, "--max-kl", "9", weights=folder)
    assert code == 2 and "means nothing on random tokens" in result["error"]["message"]

    write_tokenizer(folder, "bytes", chat_template=CHAT_TEMPLATE)
    chats.write_text(f"{json.dumps({'messages': CHAT})}\n" * 3)

    def judged(*options):
        return verify(capsys, artifact, "--text", str(chats), *options, weights=folder)[:2]

    code, result = judged("--max-kl", "9", "--min-agreement", "1%")
    assert (code, result["quantization"]["tokens"]) == (0, 21)
    code, result = judged("--max-kl", str(result["quantization"]["kl_divergence"] * 0.99))
    assert code == 4 and "above --max-kl" in result["error"]["message"] and result["quantization"]["tokens"] == 21
    for options in (("--max-kl", "nan"), ("--min-agreement", "95")):
        assert judged(*options)[0] == 2
