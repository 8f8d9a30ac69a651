"""Registries' quirks and faults, on a mock."""

import random
import threading
import time
from dataclasses import replace
from email.utils import formatdate
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from adamk.artifact.content import Blob, OnDisk
from adamk.artifact.encoding import digest_of
from adamk.artifact.folder import visible_names
from adamk.artifact.manifest import MANIFEST, MANIFEST_TYPE
from adamk.cli.terminal import progress
from adamk.registry import Access, Reference, client, fetch_description
from adamk.registry.client import PAUSES_S
from adamk.registry.pushing import Upload
from adamk.registry.repository import Repository
from adamk.registry.sources import INDEX_TYPE
from adamk.store.places import store_folder
from tests.registry.mock import Reply, complaint, forbid_what_is_absent, times
from tests.registry.samples import MIB, TENSORS, WEIGHTS, WEIGHTS_DIGEST, bundled, holds_exactly, written

CHUNKS = ("--chunk-size", "1MiB")
seeded = settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def sent(mock, method):
    return [len(request.body) for request in mock.requests if request.method == method]


def cutting(mock, count, digest=WEIGHTS_DIGEST):
    return lambda request: request.gets(digest) and replace(mock.answer(request), cut_at=count)


def test_a_registry_that_takes_no_chunks_gets_one_put(adamk, mock, folder):
    mock.hooks.append(lambda request: request.method == "PATCH" and Reply(405, complaint("no chunks")))
    assert "Try without --chunk-size" in adamk("push", folder, mock.reference(), *CHUNKS, exits=5)
    assert not mock.manifests
    mock.requests.clear()
    adamk("push", folder, mock.reference())
    assert len(WEIGHTS) in sent(mock, "PUT") and not sent(mock, "PATCH")
    assert mock.blobs[WEIGHTS_DIGEST] == WEIGHTS


@pytest.mark.parametrize("status", [201, 202])
def test_a_chunk_may_be_answered_with_201_or_202(adamk, mock, folder, status):
    mock.hooks.append(lambda request: request.method == "PATCH" and replace(mock.answer(request), status=status))
    adamk("push", folder, mock.reference(), *CHUNKS)
    assert sent(mock, "PATCH") == [MIB, MIB, MIB, 17]
    assert mock.blobs[WEIGHTS_DIGEST] == WEIGHTS


def test_a_limit_on_requests_is_explained_and_a_least_chunk_honoured(adamk, mock, folder):
    def limits(request):
        reply = Reply(413) if len(request.body) > 2 * MIB else mock.answer(request)
        return replace(reply, headers=reply.headers | {"OCI-Chunk-Min-Length": 2 * MIB})

    mock.hooks.append(limits)
    assert "--chunk-size" in adamk("push", folder, mock.reference(), exits=5)
    adamk("push", folder, mock.reference(), *CHUNKS)
    assert sent(mock, "PATCH") == [2 * MIB, MIB + 17]


def test_a_cut_put_is_sent_again(adamk, mock, folder):
    mock.hooks.append(times(2, lambda request: request.body == WEIGHTS and Reply(None)))
    adamk("push", folder, mock.reference())
    assert mock.blobs[WEIGHTS_DIGEST] == WEIGHTS


@seeded
@given(st.integers(1, 600), st.integers(20, 200), st.lists(st.none() | st.floats(0, 1), max_size=5))
def test_a_chunked_upload_goes_on_from_what_the_registry_has(mock, size, chunk, cuts):
    """Each cut is the share of a chunk that arrives before the connection drops."""
    data, plan = random.Random(size).randbytes(size), iter(cuts)

    def cut(request):
        if request.method == "PATCH" and (share := next(plan, None)) is not None:
            mock.answer(replace(request, body=request.body[: int(share * len(request.body))]))
            return Reply(None)

    mock.hooks, mock.blobs, mock.requests = [cut], {}, []
    (file := Path("blob")).write_bytes(data)
    repository = Repository(Reference.parse(mock.reference()), Access(plain_http=True))
    Upload(repository.session, "blob", OnDisk(file, Blob(digest_of(data), size)), lambda *_: None).run(chunk)
    assert mock.blobs == {digest_of(data): data}
    assert sum(sent(mock, "PATCH")) <= size + len(cuts) * chunk


def test_a_failed_push_shows_no_tag_and_its_repeat_sends_only_the_rest(adamk, mock, folder):
    mock.hooks.append(lambda request: request.body == WEIGHTS and Reply(503))
    assert "Gave up after 6 tries" in adamk("push", folder, mock.reference(), exits=5)
    assert not mock.manifests
    mock.hooks.clear()
    held = sum(map(len, mock.blobs.values()))
    pushed = adamk("push", folder, mock.reference())
    assert held and pushed["transferred_bytes"] == pushed["total_bytes"] - held


def test_a_tag_that_is_taken_during_the_upload_stays(adamk, mock, folder):
    rival = bundled(cubin=b"the other pipeline's")
    mock.hooks.append(lambda request: mock.hold(rival) and None if request.body == WEIGHTS else None)
    assert rival.digest in adamk("push", folder, mock.reference(), exits=4)
    assert digest_of(mock.manifests["1"]) == rival.digest


def test_a_tag_that_cannot_be_read_does_not_count_as_free(adamk, mock, folder):
    mock.hooks.append(lambda request: request.gets("manifests/1") and Reply(400, complaint("not today")))
    assert "not today" in adamk("push", folder, mock.reference(), exits=5)
    assert not mock.manifests


def test_a_registry_that_rewrites_the_manifest_is_found_out(adamk, mock, folder):
    rewritten = Reply(201, headers={"Docker-Content-Digest": WEIGHTS_DIGEST})
    mock.hooks.append(lambda request: request.method == "PUT" and "manifests" in request.path and rewritten)
    assert "changed the manifest" in adamk("push", folder, mock.reference(), exits=4)


def test_a_file_that_changes_during_the_push_is_not_published(adamk, mock, folder):
    mock.hooks.append(times(1, lambda _: (folder / TENSORS).write_bytes(WEIGHTS[::-1]) and Reply(404)))
    assert "has changed" in adamk("push", folder, mock.reference(), exits=4)
    assert not mock.manifests


@pytest.mark.parametrize(("version", "tag"), [("1.10", "1.10"), ("2.0+cu13", "2.0_cu13"), ("spring 26", None)])
def test_the_default_tag_is_the_version(adamk, mock, tmp_path, version, tag):
    folder = written(tmp_path, bundled(b"", version))
    if tag:
        assert adamk("push", folder, mock.reference(""))["tag"] == tag and tag in mock.manifests
    else:
        assert "cannot be a tag" in adamk("push", folder, mock.reference(""), exits=2)


def test_a_download_that_is_cut_again_and_again_goes_on_where_it_stopped(adamk, mock):
    """More cuts than an operation has tries: progress earns new ones."""
    bundle = bundled(weights := WEIGHTS[:100_000])
    mock.hooks.append(cutting(mock, 12_000, digest_of(weights)))
    pulled = adamk("pull", mock.hold(bundle))
    assert holds_exactly(pulled["path"], bundle)
    assert mock.downloads(digest_of(weights)) == [None, *(f"bytes={at}-" for at in range(12_000, 100_000, 12_000))]


def test_a_registry_that_ignores_ranges(adamk, mock, bundle):
    mock.hooks += [times(1, cutting(mock, MIB + 5)), lambda request: request.headers["Range"] and Reply(200, WEIGHTS)]
    assert holds_exactly(adamk("pull", mock.hold(bundle))["path"], bundle)


def test_a_pull_that_gave_up_is_resumed_by_the_next(adamk, mock, bundle):
    mock.hooks += [times(1, cutting(mock, 2 * MIB)), lambda request: request.gets(WEIGHTS_DIGEST) and Reply(None)]
    assert "goes on where it stopped" in adamk("pull", mock.hold(bundle), exits=5)
    assert not visible_names(store_folder() / "artifacts")
    mock.hooks, mock.requests = [], []
    assert holds_exactly(adamk("pull", mock.reference())["path"], bundle)
    assert mock.downloads(WEIGHTS_DIGEST) == [f"bytes={2 * MIB}-"]


@pytest.mark.parametrize(
    "damaged", [WEIGHTS[:-1] + b"!", WEIGHTS[:-1], WEIGHTS + b"!", b""], ids=["changed", "short", "long", "empty"]
)
def test_a_corrupted_blob_is_refused_and_poisons_nothing(adamk, mock, bundle, damaged):
    mock.hold(bundle)
    mock.blobs[WEIGHTS_DIGEST] = damaged
    assert f"{TENSORS} from" in adamk("pull", mock.reference(), "--out", "out", exits=4)
    assert not Path("out").exists() and not list(store_folder().rglob(f"{WEIGHTS_DIGEST[7:]}*"))
    assert not visible_names(store_folder() / "artifacts")
    assert holds_exactly(adamk("pull", mock.hold(bundle))["path"], bundle)


def test_a_blob_that_is_gone_is_named(adamk, mock, bundle):
    mock.hold(bundle)
    del mock.blobs[WEIGHTS_DIGEST]
    assert WEIGHTS_DIGEST in adamk("pull", mock.reference(), exits=5)


def test_a_digest_is_never_answered_with_another_manifest(adamk, mock, bundle):
    mock.hold(bundled(cubin=b"other"))
    mock.manifests[bundle.digest] = mock.manifests["1"]
    for suffix in (f"@{bundle.digest}", f":1@{bundle.digest}"):
        assert "does not match its digest" in adamk("pull", mock.reference(suffix), exits=4)


@pytest.mark.parametrize("status", [None, 408, 429, 500, 502, 503, 504])
def test_passing_failures_are_tried_again(adamk, mock, bundle, status):
    mock.hooks.append(times(5, lambda _: Reply(status, b"<html>busy</html>")))
    assert adamk("pull", mock.hold(bundle))["digest"] == bundle.digest


@pytest.mark.parametrize(("asked", "least"), [("", 0), ("7", 7), ("86400", 300), ("9" * 5000, 0), ("tomorrow", 0)])
def test_pauses_grow_and_honour_retry_after(adamk, mock, monkeypatch, asked, least):
    pauses = []
    monkeypatch.setattr(client, "PAUSES_S", (1, 2, 4))
    monkeypatch.setattr(client.time, "sleep", pauses.append)
    mock.hooks.append(lambda _: Reply(503, complaint("slow down"), {"Retry-After": asked}))
    assert "slow down" in adamk("pull", mock.reference(), exits=5)
    for pause, limit in zip(pauses, (1, 2, 4), strict=True):
        assert max(limit / 2, least) <= pause <= max(limit, least)


@pytest.mark.parametrize(("ahead_s", "least", "most"), [(100, 90, 100), (-100, 0, 0)])
def test_retry_after_as_a_date(adamk, mock, bundle, monkeypatch, ahead_s, least, most):
    pauses, date = [], formatdate(time.time() + ahead_s, usegmt=True)
    monkeypatch.setattr(client.time, "sleep", pauses.append)
    mock.hooks.append(times(1, lambda _: Reply(429, headers={"Retry-After": date})))
    adamk("pull", mock.hold(bundle))
    assert least <= pauses[0] <= most


def test_a_limit_for_each_minute_is_outlasted(adamk, mock, bundle, monkeypatch):
    pauses = []
    monkeypatch.setattr(client, "PAUSES_S", PAUSES_S)
    monkeypatch.setattr(client.random, "uniform", min)
    monkeypatch.setattr(client.time, "sleep", pauses.append)
    mock.hooks.append(lambda _: sum(pauses) < 60 and Reply(429))
    assert adamk("pull", mock.hold(bundle))["digest"] == bundle.digest


def test_a_first_push_to_a_registry_that_forbids_what_is_absent(adamk, mock, folder, bundle):
    forbid_what_is_absent(mock)
    adamk("push", folder, mock.reference())
    pulled = adamk("pull", mock.reference())
    assert holds_exactly(pulled["path"], bundle) and "Could not look" not in pulled["stderr"]


@pytest.mark.parametrize("hidden", ["listed", "listed on a later page", "all is forbidden"])
def test_a_forbidden_tag_that_may_be_taken_is_not_replaced(adamk, mock, folder, hidden):
    def hide(request):
        if hidden == "listed on a later page" and request.gets("tags/list") and not request.query:
            return Reply(200, b'{"tags": ["0"]}', {"Link": '<a>; rel="prev", <list?last=0>; title="a"; rel="next"'})
        reads = hidden == "all is forbidden" and request.method in ("GET", "HEAD")
        return (reads or request.gets("manifests/1")) and Reply(403)

    mock.hold(rival := bundled(cubin=b"released"))
    mock.hooks.append(hide)
    assert "must be read before" in adamk("push", folder, mock.reference(), exits=5)
    assert digest_of(mock.manifests["1"]) == rival.digest


@pytest.mark.parametrize("conditional", [True, False])
def test_the_loser_of_two_simultaneous_pushes_is_told(adamk, mock, folder, conditional):
    def overtake(request):
        if request.method == "PUT" and request.path.endswith("manifests/1"):
            if not conditional:
                reply = mock.answer(request)
            mock.hold(rival)
            return request.headers["If-None-Match"] == "*" and Reply(412) if conditional else reply

    rival = bundled(cubin=b"the other pipeline's")
    mock.hooks.append(overtake)
    assert rival.digest in adamk("push", folder, mock.reference(), exits=4)
    assert digest_of(mock.manifests["1"]) == rival.digest


def test_a_412_for_another_reason_is_no_success(adamk, mock, folder):
    refusal = Reply(412, complaint("over quota"))
    mock.hooks.append(lambda request: request.method == "PUT" and "manifests" in request.path and refusal)
    assert "over quota" in adamk("push", folder, mock.reference(), exits=5)


def test_a_chunk_out_of_order_goes_on_from_the_registrys_offset(adamk, mock, folder):
    def keeps_half(request):
        return request.method == "PATCH" and mock.answer(replace(request, body=request.body[: MIB // 2]))

    mock.hooks.append(times(1, lambda request: not sent(mock, "PATCH")[1:] and keeps_half(request)))
    adamk("push", folder, mock.reference(), *CHUNKS)
    assert mock.blobs[WEIGHTS_DIGEST] == WEIGHTS


def test_uploads_that_are_given_up_are_cancelled(adamk, mock, folder):
    mock.hooks.append(lambda request: request.body == WEIGHTS and Reply(503))
    adamk("push", folder, mock.reference(), exits=5)
    begun = {request.path for request in mock.requests if request.body == WEIGHTS}
    assert len(begun) == 6 and begun <= {request.path for request in mock.requests if request.method == "DELETE"}


@pytest.mark.parametrize(("served", "code"), [(INDEX_TYPE, 4), (f"{MANIFEST_TYPE}; charset=utf-8", 0), ("text/xml", 0)])
def test_a_manifest_is_not_taken_as_another_type_of_manifest(adamk, mock, bundle, served, code):
    typed = Reply(200, bundle.files()[MANIFEST], {"Content-Type": served})
    mock.hooks.append(lambda request: request.gets("manifests/1") and typed)
    adamk("pull", mock.hold(bundle), exits=code)


def test_a_registrys_warning_is_reported_once(adamk, mock, bundle, caplog):
    warnings = {"Warning": '299 - "It is deprecated.", 299 - "\x1b[2J", 110 cache "stale"'}
    mock.hooks.append(lambda request: "/blobs/" not in request.path and replace(mock.answer(request), headers=warnings))
    adamk("pull", mock.hold(bundle))
    assert caplog.messages == [f"{mock.host} warns: It is deprecated."]


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_blobs_move_side_by_side(adamk, mock, folder, method):
    """The first three transfers wait for each other, which one at a time they would do in vain."""
    barrier, first = threading.Barrier(3, timeout=30), iter(range(3))

    def meet(request):
        if request.method == method and "/blobs/" in request.path and next(first, None) is not None:
            barrier.wait()

    mock.hooks.append(meet)
    adamk("push", folder, mock.reference())
    adamk("pull", mock.reference())
    assert next(first, None) is None and not barrier.broken


def test_progress_goes_to_standard_error(adamk, mock, bundle, monkeypatch):
    monkeypatch.setattr(progress, "_LINE_EVERY_S", 0)
    lines = adamk("pull", mock.hold(bundle))["stderr"].splitlines()
    assert any("2.0 MiB of 3.0 MiB" in line for line in lines)
    assert "3.0 MiB in " in lines[-1]


def test_a_description_pulls_no_weights(mock, bundle):
    described = fetch_description(mock.hold(bundle))
    assert (described.digest, described.bundles_weights, described.own_weights()) == (bundle.digest, True, None)
    assert mock.downloads(WEIGHTS_DIGEST) == []
