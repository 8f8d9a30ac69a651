"""Manifests and references that are wrong, by accident or on purpose."""

import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from adamk.artifact.encoding import digest_of, encode
from adamk.artifact.manifest import FORMAT_VERSION, MANIFEST
from adamk.cli.main import main
from adamk.errors import AdamkError, InputError
from adamk.registry import Reference, is_reference
from adamk.registry.pulling import checked_listing
from tests.registry.samples import WEIGHTS_DIGEST, bundled

PATH, TITLE = "org.cncf.model.filepath", "org.opencontainers.image.title"
SMALL = bundled(b"weights")
seeded = settings(max_examples=200, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))


def layer(path="extra", **changes):
    annotations = {PATH: path, TITLE: path}
    kind = "application/vnd.cncf.model.code.v1.raw"
    return {"mediaType": kind, "digest": digest_of(b"!"), "size": 1, "annotations": annotations} | changes


def manifest_with(*layers, **changes):
    document = json.loads(SMALL.files()[MANIFEST])
    return encode(document | {"layers": [*document["layers"], *layers]} | changes)


LEAVING = ["../x", "/x", "a/../../x", "..\\x", "C:x", "~/x", "a//b", "", ".", "x\0", "x\n", ".signatures/x", "x" * 300]
CLASHING = ["plan.json", "PLAN.json", "manifest.json", "manifest.json/x", "modelpack.json", "kernels", "plan.json/x"]
HOSTILE = {
    **{f"path {path:.20}": (manifest_with(layer(path)), "not a plain path") for path in LEAVING},
    **{f"clash {path}": (manifest_with(layer(path)), "twice|clashes") for path in CLASHING},
    "title": (manifest_with(layer(annotations={PATH: "x", TITLE: "../x"})), "another path as its title"),
    "tar": (manifest_with(layer(mediaType="application/vnd.cncf.model.code.v1.tar")), "could hold links"),
    "digest": (manifest_with(layer(digest="sha256:../../x")), "needs a SHA-256"),
    "negative": (manifest_with(layer(size=-1)), "needs a SHA-256"),
    "fraction": (manifest_with(layer(size=1.5)), "cannot be 1.5"),
    "huge": (manifest_with(layer(size=1 << 29)), "absurd size"),
    "huge weights": (manifest_with(layer("weights/x.safetensors", size=1 << 63)), "absurd size"),
    "huge together": (manifest_with(*(layer(f"x{n}", size=1 << 28) for n in range(5))), "absurd size together"),
    "two sizes": (manifest_with(layer("a"), layer("b", size=2)), "not its size"),
    "long": (manifest_with(padding=" " * (4 << 20)), "over 4 MiB"),
    "deep": (b"[" * 100_000, "is refused"),
    "page": (b"<html>Sign in</html>", "is refused"),
}


@pytest.mark.parametrize("case", HOSTILE)
def test_a_hostile_manifest_is_refused_before_anything_is_fetched_or_written(adamk, mock, empty_cache, case):
    manifest, fault = HOSTILE[case]
    mock.hold_manifest(manifest)
    message = adamk("pull", mock.reference(), "--out", "out", exits=4)
    assert any(words in message for words in fault.split("|")), message
    assert len(mock.requests) == 1 and not [*Path().iterdir(), *empty_cache.iterdir()]


def test_the_same_layer_with_nothing_amiss_is_taken(adamk, mock):
    mock.hold(SMALL)
    mock.hold_manifest(manifest_with(layer()))
    mock.blobs[digest_of(b"!")] = b"!"
    assert Path(adamk("pull", mock.reference())["path"], "extra").read_bytes() == b"!"


def test_a_newer_format_asks_for_an_upgrade(adamk, mock):
    mock.hold_manifest(
        manifest_with(annotations={"adamk.format-version": str(FORMAT_VERSION + 1)}, layers="laid out otherwise")
    )
    assert "Upgrade adamk" in adamk("pull", mock.reference(), exits=2)


def test_a_manifest_that_is_sound_but_lists_no_artifact_is_not_kept(adamk, mock, empty_cache):
    mock.hold(SMALL)
    mock.hold_manifest(manifest := manifest_with(layers=[]))
    message = adamk("pull", mock.reference(), "--out", "out", exits=4)
    assert "adamk.json is not listed" in message and mock.reference() in message
    assert not Path("out").exists() and not list(empty_cache.rglob(f"artifacts/{digest_of(manifest)[7:]}"))


def test_a_registrys_words_cannot_drive_the_terminal(mock, capsys):
    mock.hold_manifest(encode({"artifactType": "\x1b[2J"}))
    assert main(["pull", mock.reference()]) == 2
    assert "\\x1b[2J" in capsys.readouterr().err


@seeded
@given(st.data())
def test_no_edit_of_a_manifest_ends_in_a_traceback_or_outside_the_folder(data):
    node = document = json.loads(manifest_with(layer()))
    while True:
        key = data.draw(st.sampled_from(sorted(node) if isinstance(node, dict) else range(len(node))))
        if not isinstance(node[key], dict | list) or not data.draw(st.integers(0, 4)):
            break
        node = node[key]
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text("a./\\1", max_size=6)
    node[key] = data.draw(scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.just(PATH), scalars))
    try:
        listed = checked_listing(json.dumps(document).encode(), "it")
    except AdamkError as error:
        assert error.exit_code in (2, 4)
    else:
        assert all(Path("out").resolve() in Path("out", name).resolve().parents for name in listed)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("registry.example/team/ranker:1.10", ("registry.example", "team/ranker", "1.10", None)),
        (" oci://Registry.Example:5000/ranker\r\n", ("registry.example:5000", "ranker", None, None)),
        (f"[::1]:5000/a:B@{WEIGHTS_DIGEST.upper()}", ("[::1]:5000", "a", "B", WEIGHTS_DIGEST)),
        ("https://models/a", ("models", "a", None, None)),
    ],
)
def test_references(text, parts):
    assert Reference.parse(text) == Reference(*parts)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("team/ranker:1", "does not start with a registry's host"),
        ("a.example:99999/a", "does not start with a registry's host"),
        ("a.example/", "names no repository"),
        ("a.example/Ranker", "lower-case"),
        ("a.example/../a", "lower-case"),
        ("a.example/a:1?x", "a tag has"),
        ("a.example/a@sha256:abc", "all 64"),
        ("user:secret@a.example/a", "cannot hold a user"),
    ],
)
def test_a_wrong_reference_is_explained(text, fault):
    with pytest.raises(InputError, match=fault) as raised:
        Reference.parse(text)
    assert "secret" not in str(raised.value)


@seeded
@given(st.lists(st.sampled_from(["http://", "a", "B", ".", ":", "/", "5", "@", WEIGHTS_DIGEST, "-", "é"]), max_size=6))
def test_a_reference_is_refused_or_reads_back_as_it_prints(pieces):
    for text in ("".join(pieces), "a.example/a" + "".join(pieces)):
        try:
            reference = Reference.parse(text)
        except InputError:
            continue
        assert Reference.parse(str(reference)) == reference


def test_a_folder_that_looks_like_a_host_is_a_folder():
    assert is_reference("builds.old/tiny") and not is_reference("builds/tiny")
    Path("builds.old").mkdir()
    assert not is_reference("builds.old/tiny")
