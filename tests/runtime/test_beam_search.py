"""`Engine.beam_search` and `adamk run --beam-width`: the ways to give choices, and what comes back."""

import json
from dataclasses import asdict, replace

import pytest
import torch

from adamk.catalogue.tree import PrefixTree
from adamk.cli.main import main
from adamk.errors import CheckError, InputError
from adamk.runtime import load
from adamk.runtime.eager.interpreter import InterpretedKernel
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.serving.api import Beam
from adamk.runtime.serving.beam.frontier import Frontier
from adamk.runtime.serving.checks import with_search
from adamk.runtime.serving.opening import planner_of
from adamk.scheduling.sequences import CheckedRequest
from tests.checkpoint.samples import read, tensors, write_checkpoint, write_tokenizer
from tests.runtime.samples import write_artifact
from tests.serving.beam_contract import GRID, UNEVEN

ITEMS = {" hello": ["a", "again"], " hello world": ["b"], " do<s>": ["c"], " world.": []}


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    checkpoint = write_tokenizer(write_checkpoint(folder / "checkpoint"), chat_template="do {{ messages[0].content }}")
    return write_artifact(folder, read(checkpoint), beam_width=4)


@pytest.fixture(scope="module")
def engine(artifact):
    """In float32, where no two logits tie."""
    return load(artifact, {name: tensor.float() for name, tensor in tensors().items()}, "cpu")


@pytest.fixture
def catalogue(tmp_path):
    rows = [f'{name},"{text}"' for text, names in ITEMS.items() for name in names or [""]]
    (file := tmp_path / "items.csv").write_text("\n".join(["id,text", *rows]))
    return file


def test_a_file_texts_and_token_ids_give_one_ranking(engine, catalogue):
    items = engine.beam_search("hello", 9, choices=catalogue)
    assert {item.text: item.item_ids for item in items} == ITEMS
    bare = [replace(item, item_ids=[]) for item in items]
    assert engine.beam_search("hello", 9, choices=list(ITEMS)) == bare
    assert engine.beam_search("hello", 9, choices=[item.token_ids for item in items]) == bare
    catalogue.write_text("text\n world")
    assert [item.text for item in engine.beam_search("hello", 9, choices=str(catalogue))] == [" world"]


def test_a_choice_that_can_start_a_reply_in_two_ways_is_given_once(engine):
    items = engine.beam_search("hello", 9, choices=["hello", "world"], chat=True)
    assert sorted(item.text for item in items) == ["hello", "world"]


def test_a_beam_of_one_is_greedy(engine):
    (item,), greedy = engine.beam_search("hello", 1, ignore_eos=True), engine.generate("hello", 16, ignore_eos=True)
    assert (item.token_ids, item.text, item.finish_reason) == (greedy.token_ids, greedy.text, "length")


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (0, {}, "from 1 to 256"),
        (2.0, {}, "from 1 to 256"),
        (2, {"length_penalty": float("nan")}, "from -4 to 4"),
        (2, {"max_tokens": 0}, "1 or more"),
        (200, {}, "deploy with beam.width"),
        (2, {"choices": []}, "at least one choice"),
        (2, {"choices": [" hello", ""]}, "No choice may be empty"),
        (2, {"choices": [5, 6]}, "text or a list of token ids"),
        (2, {"choices": [[5, 9999]]}, "outside the model's vocabulary"),
        (2, {"choices": [[5, 6, 7]], "max_tokens": 2}, "longest choice has 3 tokens"),
        (2, {"choices": "ads"}, "neither a file nor one of the artifact's catalogues"),
    ],
)
def test_bad_input_is_refused(engine, width, options, message):
    with pytest.raises(InputError, match=message):
        engine.beam_search("hello", width, **options)


def test_a_kernels_fault_has_its_own_error_and_the_engine_goes_on(engine, monkeypatch):
    expected, step = engine.beam_search([5], 3, max_tokens=3), InterpretedKernel.step
    with monkeypatch.context() as patch, pytest.raises(CheckError, match="refused its input"):
        patch.setattr(InterpretedKernel, "step", lambda own, tokens, *rest, **_: step(own, tokens - 999, *rest))
        engine.beam_search([5], 3, max_tokens=3)
    assert engine.beam_search([5], 3, max_tokens=3) == expected


@pytest.mark.parametrize("choices", [None, GRID, UNEVEN])
def test_choosing_and_moving_beams_reads_no_value_on_the_host(engine, choices):
    """A tensor on the meta device has none, so whatever would wait for a GPU raises."""
    tree, graph = choices and PrefixTree.of(choices, [0, 2]), engine.graph
    asked = CheckedRequest("", [5] * 14, 6, end_tokens=frozenset({0, 2}), tree=tree)
    request, cache = with_search(asked, Beam(4), planner_of(engine.executor)), PagedCache(graph, 99, 16, "meta")
    nodes, runner = tree and torch.from_numpy(tree.nodes).to("meta"), replace(engine.runner, cache=cache)
    frontier = Frontier(request, [range(request.search.pages)], nodes, runner)
    depths = frontier.advance(torch.empty((1, graph.vocabulary), device="meta"))
    while len(depths) < request.max_tokens:
        tokens = frontier.inputs().tokens
        depths += frontier.advance(torch.empty((len(tokens), graph.vocabulary), device="meta"), tokens)
    assert [len(each) for each in depths] == [4] * request.max_tokens


def test_run_shows_how_far_a_files_tree_has_been_built(artifact, catalogue, monkeypatch):
    shares = []
    monkeypatch.setattr("adamk.store.sealed.SealedCache.get", lambda *_: None)
    monkeypatch.setattr("adamk.cli.terminal.progress.ProgressDisplay.advance", lambda _, share: shares.append(share))
    words = ["--device", "cpu", "--prompt", "hello", "--choice-list", str(catalogue), "--beam-width", "2"]
    assert main(["run", str(artifact.path), *words]) == 0
    assert len(shares) == 1 and 0 < shares[0] <= 1


def test_run_prints_a_line_for_each_output_or_one_object(artifact, catalogue, capsys):
    words = ["run", str(artifact.path), "--device", "cpu", "--prompt", "hello", "--choice-list", str(catalogue)]
    assert main(words) == 2 and "Add --beam-width" in capsys.readouterr().err
    items, words = (
        load(artifact, device="cpu").beam_search("hello", 3, choices=catalogue),
        [*words, "--beam-width", "3"],
    )
    assert main(words) == 0
    lines = [line.split("\t") for line in capsys.readouterr().out.splitlines()]
    assert lines == [[f"{item.score:.4f}", f'"{item.text}"', *item.item_ids] for item in items]
    assert main([*words, "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert [each | {"steps": printed["steps"]} for each in printed["ranked"]] == list(map(asdict, items))


def test_the_callers_default_type_changes_nothing(artifact):
    def results():
        engine = load(artifact, {name: tensor.float() for name, tensor in weights.items()}, "cpu")
        return engine.beam_search([3, 5], 4, max_tokens=3), engine.generate([3, 5], 4).token_ids

    weights = tensors()
    expected = results()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert results() == expected
    finally:
        torch.set_default_dtype(torch.float32)
