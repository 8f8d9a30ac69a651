import json
import re
import shlex
from queue import SimpleQueue

import pytest

from adamk.cli.main import main
from adamk.cli.terminal import progress
from tests.artifact.samples import CUBIN, on_several_cards, sample_bundle, write_sample
from tests.checkpoint.samples import write_tokenizer


@pytest.fixture
def adamk(capsys):
    def run(*words, code=0):
        assert main(words) == code
        return capsys.readouterr()

    return run


def test_deploy_tells_a_person_what_was_built_and_what_to_do_next(toy, adamk):
    write_tokenizer(toy.checkpoint)
    text = adamk("deploy", "-f", "toy.yaml", "--out", "my builds")
    assert re.search(r"judge .* s .*\n.* pack .* s ", text.err)
    for expected in ("Built tiny version 0 for NVIDIA L20", "needs 1.0 GiB of 45.0 GiB", "not calibrated"):
        assert expected in text.out
    commands = re.findall("adamk (.*)", text.out)
    assert [command.split()[0] for command in commands] == ["verify", "serve"] and len(text.out.splitlines()) <= 15
    assert "shared" not in text.out
    inspected = adamk("inspect", shlex.split(commands[0])[1]).out
    assert re.search(r"limit +predicted .*\n +1 +1-64 +1.25 ms +1.50 ms +88.0 KiB +176.0 KiB +50%\n", inspected)
    assert re.fullmatch("Unchanged: tiny .* in artifacts/tiny-.*\n", adamk("deploy", "-f", "toy.yaml").out)


def test_a_step_that_goes_on_says_so_without_a_terminal(monkeypatch):
    lines = SimpleQueue()
    monkeypatch.setattr(progress, "_LINE_EVERY_S", 0.01)
    monkeypatch.setattr(progress.stderr, "print", lambda text, **_: lines.put(text))
    with progress.ProgressDisplay() as display:
        display.begin("search")
        assert re.fullmatch(" +search .* s  still running", lines.get(timeout=60))


def test_several_cards_are_named_and_what_needs_one_says_so(tmp_path, adamk, capsys):
    folder = str(write_sample(tmp_path, on_several_cards(2)))
    text = adamk("inspect", folder).out
    assert "tiny version 0 for 2 x NVIDIA L20" in text and "2 x sm_89" in text and "on each GPU" in text
    for words in (["bench", folder], ["trace", folder, "--out", "trace.json"]):
        assert main(words) == 2
        assert f"adamk {words[0]} works on one GPU only" in capsys.readouterr().err


def test_deploy_plan_and_inspect_agree_in_json(toy, adamk):
    deployed = json.loads(adamk("deploy", "-f", "toy.yaml", "--json").out)
    assert json.loads(adamk("plan", "-f", "toy.yaml", "--json").out) == deployed["plan"]
    inspected = json.loads(adamk("inspect", deployed["path"], "--json").out)
    for key in ("digest", "path", "kernel_digest", "plan"):
        assert inspected[key] == deployed[key]
    assert inspected["host"]["arch"] == "sm_89" and inspected["format_version"] == 2 and CUBIN in inspected["files"]


@pytest.mark.parametrize("needed_gib", [1, 100])
def test_a_refusal_exits_3_and_still_prints_the_plan(toy, adamk, needed_gib):
    toy.write_pipeline(judge={"verdict": "impossible", "needed_gib": needed_gib})
    planned = json.loads(adamk("plan", "-f", "toy.yaml", "--json", code=3).out)
    assert (planned["verdict"], planned.pop("error")["exit_code"]) == ("impossible", 3)
    assert json.loads(adamk("deploy", "-f", "toy.yaml", "--json", code=3).out)["plan"] == planned
    for command in ("plan", "deploy"):
        text = adamk(command, "-f", "toy.yaml", code=3)
        assert re.search(r"impossible\n +It is over by a third.\n +Try a larger card.\n$", text.out)
        assert "Try a larger card." not in text.err
    assert ("--allow-miss" in text.err) == (needed_gib == 1)
    adamk("deploy", "-f", "toy.yaml", "--allow-miss", code=0 if needed_gib == 1 else 3)


def test_inspect_shows_the_choices_and_the_candidates_that_lost(tmp_path, adamk):
    text = adamk("inspect", str(write_sample(tmp_path))).out
    assert "page_bytes=16384 pages=5 in_flight=3 attention_splits=2" in text
    assert re.search(r"lost +\+125.00 us predicted with pages=4\n", text)
    assert re.search(r"stage +tile_rows\no_proj +8\n", text)


def test_inspect_exits_4_naming_the_damaged_file(tmp_path, adamk):
    folder = write_sample(tmp_path)
    (folder / CUBIN).write_bytes(b"machine c0de")
    assert CUBIN in adamk("inspect", str(folder), code=4).err


def test_names_are_neither_markup_nor_terminal_codes(tmp_path, adamk):
    folder = write_sample(tmp_path, sample_bundle("[bold]a[/x] :tada:", "\x1b[2J"))
    assert adamk("inspect", str(folder)).out.startswith("[bold]a[/x] :tada: version \\x1b[2J for")
