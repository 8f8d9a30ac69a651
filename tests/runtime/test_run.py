import json

import pytest

from adamk.cli.main import main
from adamk.runtime import load
from tests.checkpoint.samples import read, write_checkpoint, write_tokenizer
from tests.runtime.samples import write_artifact


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    checkpoint = write_tokenizer(write_checkpoint(folder / "checkpoint"), chat_template="do {{ messages[0].content }}")
    return write_artifact(folder, read(checkpoint))


def run(capsys, artifact, *words):
    code = main(["run", str(artifact.path), "--device", "cpu", *words])
    return code, *capsys.readouterr()


@pytest.mark.parametrize("chat", [False, True])
def test_standard_output_holds_the_new_text_or_one_object(capsys, artifact, chat):
    expected = load(artifact, device="cpu").generate("hello", 9, chat=chat)
    words = ["--prompt", "hello", "--max-tokens", "9", *["--chat"] * chat]
    code, out, err = run(capsys, artifact, *words)
    assert (code, out) == (0, expected.text + "\n")
    assert "megakernel is not in use" in err
    code, out, _ = run(capsys, artifact, *words, "--json")
    assert json.loads(out) == {
        "token_ids": expected.token_ids,
        "text": expected.text,
        "finish_reason": "length",
        "steps": 8,
    }


@pytest.mark.parametrize("ids", ["0,2,3", "0, 2, 3,", "[0, 2, 3]", "0 2 3"])
def test_without_a_tokenizer_ids_go_in_and_come_out(capsys, tmp_path, ids):
    artifact = write_artifact(tmp_path)
    expected = load(artifact, "random", "cpu").generate([0, 2, 3], 4).token_ids
    code, out, err = run(capsys, artifact, "--weights", "random", "--token-ids", ids, "--max-tokens", "4")
    assert (code, out) == (0, ",".join(map(str, expected)) + "\n")
    assert "weights are random" in err


def test_a_full_context_is_noted(capsys, artifact):
    code, _, err = run(capsys, artifact, "--token-ids", ",".join(["5"] * 37))
    assert code == 0
    assert "Stopped after 3 new tokens, as the context of 40 is full" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "--prompt --token-ids is required"),
        (["--prompt", "a", "--token-ids", "1"], "not allowed with"),
        (["--prompt", ""], "empty"),
        (["--token-ids", ""], "empty"),
        (["--token-ids", "1,x"], "'x' is not a token id"),
        (["--token-ids", "1,,2"], "'' is not a token id"),
        (["--token-ids", "320", "--weights", "never-opened"], "outside the model's vocabulary"),
        (["--token-ids", "1", "--max-tokens", "0"], "1 or more"),
        (["--token-ids", "1", "--chat"], "--chat needs --prompt"),
        (["--prompt", "hello " * 50], "context of 40"),
    ],
)
def test_bad_input_exits_2_and_prints_no_text(capsys, artifact, words, message):
    code, out, err = run(capsys, artifact, *words)
    assert (code, out) == (2, "")
    assert message in err
