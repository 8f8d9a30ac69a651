import shutil

import pytest

from adamk.cache import recall, remember
from adamk.checkpoint.hub import open_repository
from adamk.errors import InputError, UnavailableError
from tests.checkpoint.mock_hub import HUB_ID, go_offline
from tests.checkpoint.samples import CONFIG, GRAPH, INDEX, TIED, read, tensors, write_checkpoint, write_json


def facts(checkpoint):
    return checkpoint.config, checkpoint.end_tokens, checkpoint.tensors, checkpoint.weight_files()


def test_the_hub_gives_what_the_folder_gives_and_no_weights_move(tmp_path, hub):
    folder = write_checkpoint(tmp_path / "repository", shards=2)
    write_json(folder / "generation_config.json", {"eos_token_id": [5, 6]})
    commit = hub.publish(folder)
    checkpoint = read(HUB_ID)
    checkpoint.account_for(GRAPH)
    assert facts(checkpoint) == facts(read(folder))
    assert (checkpoint.hub_id, checkpoint.revision, checkpoint.folder) == (HUB_ID, commit, None)
    assert sorted(hub.downloads) == ["config.json", "generation_config.json", INDEX]


def test_tensors_on_the_hub_are_accounted_for(tmp_path, hub):
    hub.publish(write_checkpoint(tmp_path / "repository", tensors(TIED)))
    with pytest.raises(InputError, match=f"{HUB_ID} lacks the tensor lm_head"):
        read(HUB_ID).account_for(GRAPH)


def test_a_branch_is_followed_and_a_commit_stays(tmp_path, hub):
    first = hub.publish(write_checkpoint(tmp_path / "first"))
    before = facts(read(HUB_ID))
    second = hub.publish(write_checkpoint(tmp_path / "second", tensors(seed=1)))
    assert read(HUB_ID).revision == second
    assert facts(read(HUB_ID)) != before
    hub.requests.clear()
    assert facts(read(HUB_ID, revision=first)) == before
    assert not hub.requests


def test_what_was_read_once_is_read_again_without_the_hub(tmp_path, hub, monkeypatch):
    hub.publish(write_checkpoint(tmp_path / "repository"))
    before = facts(read(HUB_ID))
    go_offline(monkeypatch)
    assert facts(read(HUB_ID)) == before


def test_another_tools_download_serves_without_the_hub(tmp_path, hub, monkeypatch, empty_cache):
    folder = write_checkpoint(tmp_path / "repository")
    hub.publish(folder)
    open_repository(HUB_ID, None).download(["model.safetensors"])
    shutil.rmtree(empty_cache)
    go_offline(monkeypatch)
    assert facts(read(HUB_ID)) == facts(read(folder))


@pytest.mark.parametrize("mask", ["*" * 64, "", "a" * 40, "a" * 64 + "\n"])
def test_a_masked_hash_is_neither_trusted_nor_kept(tmp_path, hub, empty_cache, mask):
    folder = write_checkpoint(tmp_path / "repository")
    commit, hub.mask = hub.publish(folder), mask
    checkpoint = read(HUB_ID)
    hub.refusal = "GatedRepo"
    with pytest.raises(UnavailableError, match="is gated"):
        checkpoint.weight_files()
    hub.refusal = None
    assert checkpoint.weight_files() == read(folder).weight_files()
    assert recall("listing", HUB_ID, commit) is None


def test_a_masked_listing_in_the_cache_is_replaced(tmp_path, hub, empty_cache):
    folder = write_checkpoint(tmp_path / "repository")
    masked = {path.name: (path.stat().st_size, "*" * 64) for path in folder.iterdir()}
    remember(masked, "listing", HUB_ID, hub.publish(folder))
    assert read(HUB_ID).weight_files() == read(folder).weight_files()
    assert hub.downloads == ["config.json"]


def test_a_hub_out_of_reach(hub, monkeypatch):
    go_offline(monkeypatch)
    with pytest.raises(UnavailableError, match=f"Cannot fetch {HUB_ID}"):
        read(HUB_ID)


def test_each_refusal_of_the_hub_is_explained(tmp_path, hub):
    write_json(tmp_path / "empty" / "other.json", {})
    hub.publish(tmp_path / "empty")
    with pytest.raises(InputError, match=r"has no config\.json"):
        read(HUB_ID)
    with pytest.raises(InputError, match="has no revision 'v9'"):
        read(HUB_ID, revision="v9")
    with pytest.raises(UnavailableError, match="not a folder here, and the model hub shows no such model"):
        read("some-owner/tyni")
    hub.refusal = "GatedRepo"
    with pytest.raises(UnavailableError, match=r"is gated.*HF_TOKEN"):
        read(HUB_ID)


def test_a_pickle_on_the_hub_is_not_fetched(tmp_path, hub):
    for name in ("config.json", "pytorch_model.bin"):
        write_json(tmp_path / "repository" / name, CONFIG)
    hub.publish(tmp_path / "repository")
    with pytest.raises(InputError, match="That is a pickle"):
        read(HUB_ID)
    assert hub.downloads == ["config.json"]


def test_a_hub_that_hangs_up_is_not_waited_for(tmp_path, hub, empty_cache):
    hub.publish(write_checkpoint(tmp_path / "repository"))

    def refused(action):
        hub.hang_ups = 100
        with pytest.raises(UnavailableError, match=f"Cannot fetch {HUB_ID}"):
            action()
        assert hub.hang_ups >= 97

    refused(lambda: read(HUB_ID))
    hub.hang_ups = 1  # One lost connection is forgiven.
    repository = open_repository(HUB_ID, None)
    refused(lambda: repository.download(["model.safetensors"]))
    shutil.rmtree(empty_cache)  # The hub's own cache still has config.json, but the listing is gone.
    refused(lambda: read(HUB_ID))


def test_a_url_is_not_taken_for_a_folder():
    with pytest.raises(InputError, match=r"https://example\.invalid/a/b is a URL.*OWNER/NAME"):
        read("https://example.invalid/a/b")
