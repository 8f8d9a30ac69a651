import json
from collections import defaultdict
from pathlib import Path
from random import Random

import pytest

from adamk.catalogue import build
from adamk.catalogue.build import stored_catalogue
from adamk.catalogue.catalogue import Catalogue
from adamk.catalogue.encoder import ItemEncoder
from adamk.catalogue.files import CatalogueFile
from adamk.errors import InputError
from tests.catalogue.test_tree import paths_of
from tests.checkpoint.samples import sample_tokenizer

END, VOCABULARY, CONTEXT = 2, 320, 32
pytestmark = pytest.mark.usefixtures("empty_cache")


def encoder_of(folder, kind="bytes", **settings):
    return ItemEncoder(sample_tokenizer(folder, kind, **settings), VOCABULARY, {END, VOCABULARY}, CONTEXT)


def file_of(rows):
    return CatalogueFile(Path("items.jsonl"), "\n".join(map(json.dumps, rows)).encode())


def built(rows, encoder):
    return Catalogue.from_bytes(stored_catalogue(file_of(rows), encoder))


@pytest.mark.parametrize("seed", range(20))
def test_every_path_gives_the_ids_of_its_items(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(build, "_BATCH", 7)
    random, expected, rows = Random(seed), defaultdict(list), []
    for _ in range(random.randint(1, 80)):
        tokens = random.choices(range(3, 6), k=random.randint(1, 4))
        rows.append({"token_ids": tokens, "id": (name := random.choice([None, "é", "007", *"abcdef"]))})
        expected[tuple(tokens)] += [name] if name and name not in expected[tuple(tokens)] else []
    tree = built(rows, encoder_of(tmp_path)).tree(True)
    assert {tuple(token for token in path if token != END): tree.ids(path) for path in paths_of(tree)} == expected


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "metaspace"])
@pytest.mark.parametrize("continues", [False, True])
def test_every_path_reads_as_its_item(tmp_path, kind, continues):
    encoder = encoder_of(tmp_path, kind, added=["<a_1>", "<b_2>"])
    texts = ["hello", "hello world", " hello", "<a_1><b_2>", "<a_1>", "<s>ing", "do <s> n", "聪"]
    tree = built([{"text": text, "id": text} for text in texts], encoder).tree(continues)
    tokenizer, read = encoder.tokenizer.literal, []
    for path in paths_of(tree):
        tokens = [token for token in path if token != END]
        text = tokenizer.decode_continuations([tokens])[0] if continues else tokenizer.decode(tokens)
        assert tree.ids(path) == [text]
        read.append(text)
    assert set(read) == set(texts) and read.count("<a_1><b_2>") == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([5, VOCABULARY], "outside"),
        ([-1], "outside"),
        ([2**70], "outside"),
        ("a</s>", "end token 2"),
        ([5] * CONTEXT, "no room for a prompt"),
    ],
)
def test_an_item_that_the_model_cannot_write_is_named(tmp_path, monkeypatch, row, cause):
    monkeypatch.setattr(build, "_BATCH", 3)
    with pytest.raises(InputError, match=f"items.jsonl, line 6: The model cannot write .*{cause}"):
        built(["a", [4], None, "b", [5], row, "c"], encoder_of(tmp_path))


def test_it_is_built_again_only_when_something_has_changed(tmp_path, empty_cache):
    def builds(rows, encoder):
        shares = []
        data = stored_catalogue(file_of(rows), encoder, shares.append)
        assert data == build.build_catalogue(file_of(rows), encoder).to_bytes()
        return bool(shares)

    encoder = encoder_of(tmp_path)
    assert [builds(rows, encoder) for rows in (["a"], ["a"], ["b"], ["b"])] == [True, False, True, False]
    assert not builds(["b"], ItemEncoder.of_settings(encoder.settings))
    for entry in (empty_cache / "catalogues").glob("[!.]*"):
        entry.write_bytes(entry.read_bytes()[:-1] + b"\xff")
    assert builds(["b"], encoder) and builds(["b"], encoder_of(tmp_path, "sentencepiece"))
