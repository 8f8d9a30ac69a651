"""Signatures that the real cosign made, in both of its formats."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from adamk.artifact.encoding import digest_of, encode
from adamk.artifact.manifest import MANIFEST
from adamk.cli.host import serve
from adamk.cli.main import main
from adamk.registry.signatures import FOLDER, Signature, as_files, kept_signatures, referrers_tag, signature_tag
from adamk.registry.sources import MANIFEST_TYPES, encode_index
from adamk.store.places import store_folder
from adamk.store.writing import write_into
from tests.registry.mock import Reply, forbid_what_is_absent
from tests.registry.samples import TENSORS, WEIGHTS, WEIGHTS_DIGEST, bundled, need, run, written

FORMATS = {"bundle": "--new-bundle-format=true", "simple": "--new-bundle-format=false"}
OFFLINE = ("--yes", "--use-signing-config=false", "--tlog-upload=false")
ED25519 = (
    ed25519.Ed25519PrivateKey.from_private_bytes(bytes(32))
    .public_key()
    .public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    need("cosign")
    folder = tmp_path_factory.mktemp("keys")
    for name in ("release", "other"):
        command = [shutil.which("cosign"), "generate-key-pair", "--output-key-prefix", name]
        subprocess.run(command, cwd=folder, env={"COSIGN_PASSWORD": ""}, check=True, capture_output=True)
    return folder


@pytest.fixture(autouse=True)
def _no_passphrase(monkeypatch):
    monkeypatch.setenv("COSIGN_PASSWORD", "")


@pytest.fixture
def release(keys):
    return "--key", keys / "release.pub"


@pytest.fixture
def pinned(adamk, repository, folder):
    return adamk("push", folder, repository)["reference"]


@pytest.fixture(scope="module")
def signed_folders():
    return {}


@pytest.fixture(params=FORMATS)
def signed(request, signed_folders, keys, adamk, new_host, tmp_path_factory):
    """A folder that was pulled with its signature. Signing is slow, so each format is signed once."""
    if request.param not in signed_folders:
        sign(reference := request.getfixturevalue("pinned"), keys / "release.key", request.param)
        signed_folders[request.param] = adamk("pull", reference, "--out", tmp_path_factory.mktemp("signed"))["path"]
        new_host()
    return Path(shutil.copytree(signed_folders[request.param], "signed"))


@pytest.fixture
def serving(monkeypatch):
    """Gives `adamk serve`'s exit code, and the digests that got as far as being loaded."""

    def serving(*words):
        loaded = []
        monkeypatch.setattr(serve, "_serve", lambda artifact, _: loaded.append(artifact.digest))
        return main(["serve", *map(str, words)]), loaded

    return serving


def sign(reference, key, form="bundle"):
    run("cosign", "sign", "--key", key, *OFFLINE, FORMATS[form], reference)


def cosign_accepts(reference, key, form):
    root = {"mediaType": "application/vnd.dev.sigstore.trustedroot+json;version=0.1"}
    Path("root.json").write_text(json.dumps(root))
    offline = ["--insecure-ignore-tlog", *(["--trusted-root", "root.json"] if form == "bundle" else [])]
    run("cosign", "verify", "--key", key, *offline, FORMATS[form], reference)


def test_what_is_unsigned_is_refused_before_its_weights_move(adamk, serving, mock, bundle, folder, release):
    assert "is not signed" in adamk("pull", mock.hold(bundle), *release, "--out", "out", exits=4)
    assert serving(mock.reference(), *release) == (4, [])
    assert not mock.downloads(WEIGHTS_DIGEST) and not Path("out").exists()

    adamk("pull", mock.reference())
    for name in (mock.reference(), mock.reference(f"@{bundle.digest}"), bundle.digest, folder):
        assert "is not signed" in adamk("pull", name, *release, exits=4)
        assert serving(name, *release) == (4, [])
        assert serving(name) == (0, [bundle.digest])


def test_only_the_right_key_passes_wherever_the_artifact_goes(adamk, serving, signed, mock, bundle, keys, new_host):
    adamk("push", signed, mock.reference())
    assert adamk("export", signed, "--out", "file.tar")["signatures"] == 1
    for name in (mock.reference(), "file.tar", signed):
        new_host()
        assert "has no signature" in adamk("pull", name, "--key", keys / "other.pub", exits=4)
        assert serving(name, "--key", keys / "other.pub") == (4, [])
        assert adamk("pull", name, "--key", keys / "release.pub")["signature_checked"] is True
        assert serving(name, "--key", keys / "release.pub") == (0, [bundle.digest])


def test_a_cached_digest_is_checked_with_the_registry_down(adamk, serving, signed, mock, bundle, dead_host, release):
    adamk("push", signed, mock.reference())
    assert adamk("pull", mock.reference())["signature_checked"] is False
    assert serving(f"{dead_host}/tiny@{bundle.digest}", *release) == (0, [bundle.digest])


def test_a_signature_does_not_pass_for_other_content(adamk, signed, mock, bundle, tmp_path, release):
    """Even where its manifest, which is not signed, is rewritten to point there."""
    forged = bundled(cubin=b"malice")
    (signature,) = kept_signatures(signed, bundle.digest)
    manifest = signature.manifest.replace(bundle.digest.encode(), forged.digest.encode())
    mock.blobs |= signature.blobs
    mock.hold_manifest(manifest, signature_tag(forged.digest))
    assert "has no signature" in adamk("pull", mock.hold(forged), *release, exits=4)

    shutil.copytree(signed / FOLDER, (folder := written(tmp_path, forged)) / FOLDER)
    adamk("pull", folder, *release, exits=4)


def test_a_signed_folder_with_changed_weights_is_not_served(serving, signed, release):
    (signed / TENSORS).unlink()
    (signed / TENSORS).write_bytes(WEIGHTS[::-1])
    assert serving(signed, *release) == (4, [])


def test_broken_entries_do_not_hide_a_good_signature(adamk, signed, mock, bundle, release):
    adamk("push", signed, mock.reference())
    (signature,) = kept_signatures(signed, bundle.digest)
    document = signature.document
    lost = encode(document | {"layers": [document["layers"][0] | {"digest": digest_of(b"gone")}]})
    rotten, absent = digest_of(b"rotten"), digest_of(b"absent")
    mock.manifests |= {digest_of(lost): lost, digest_of(b"[]"): b"[]", rotten: b"something else"}
    names = (digest_of(lost), digest_of(b"[]"), rotten, absent, digest_of(signature.manifest))
    mock.hold_manifest(encode_index([{"digest": name} for name in names]), referrers_tag(bundle.digest))
    adamk("pull", mock.reference(), *release)


@pytest.mark.parametrize("status", [400, 401, 403, 405])
def test_a_registry_that_balks_at_the_referrers_api(adamk, signed, mock, release, status):
    mock.hooks.append(lambda request: "/referrers/" in request.path and Reply(status))
    adamk("push", signed, mock.reference())
    adamk("pull", mock.reference(), *release)


@pytest.mark.parametrize("signed", ["bundle"], indirect=True)
def test_a_registry_with_the_referrers_api_in_pages(adamk, signed, mock, bundle, release):
    def referrers(request):
        if request.method == "PUT" and b'"subject"' in request.body and "/manifests/" in request.path:
            return Reply(mock.answer(request).status, headers={"OCI-Subject": bundle.digest})
        if "/referrers/" in request.path and not request.query:
            return Reply(200, encode_index([]), {"Link": f'<{request.path}?page=2>; rel="next"'})
        return "/referrers/" in request.path and Reply(200, encode_index([signature.entry()]))

    (signature,) = kept_signatures(signed, bundle.digest)
    mock.hooks.append(referrers)
    adamk("push", signed, mock.reference())
    assert referrers_tag(bundle.digest) not in mock.manifests
    adamk("pull", mock.reference(), *release)


def test_a_registry_that_fails_is_not_taken_for_a_missing_signature(adamk, mock, bundle, release):
    mock.hooks.append(lambda request: "/referrers/" in request.path and Reply(503))
    adamk("pull", mock.hold(bundle), *release, exits=5)
    assert "Could not look for signatures" in adamk("pull", mock.reference())["stderr"]


def test_a_signature_made_after_the_pull_is_fetched(adamk, pinned, keys, release):
    adamk("pull", pinned)
    sign(pinned, keys / "release.key")
    assert adamk("pull", pinned, *release)["transferred_bytes"] == 0


def test_cosign_accepts_what_crossed_an_air_gap_beside_a_local_signature(adamk, signed, repository, keys, bundle):
    form = "bundle" if kept_signatures(signed, bundle.digest)[0].is_referrer else "simple"
    adamk("export", signed, "--out", "file.tar")
    shutil.rmtree(signed / FOLDER)
    sign(inside := adamk("push", signed, f"{repository}-inside")["reference"], keys / "other.key", form)
    adamk("push", "file.tar", f"{repository}-inside")
    for name in ("release.pub", "other.pub"):
        cosign_accepts(inside, keys / name, form)
        adamk("pull", inside, "--key", keys / name)


@pytest.mark.parametrize("signed", ["bundle"], indirect=True)
def test_a_signature_survives_a_copy_by_oras(adamk, signed, repository, release, new_host):
    source, target = f"{repository}-a:1", f"{repository}-b:1"
    adamk("push", signed, source)
    run("oras", "cp", "--recursive", "--from-plain-http", "--to-plain-http", source, target)
    run("oras", "cp", "--recursive", "--from-plain-http", "--to-oci-layout", source, "layout:1")
    for name in (target, "layout"):
        new_host()
        adamk("pull", name, *release)


def test_an_attestation_is_no_signature(adamk, pinned, mock, bundle, keys, release):
    Path("scan.json").write_text('{"passed": false}')
    claim = ("--predicate", "scan.json", "--type", "https://scans.example/v1")
    run("cosign", "attest", "--key", keys / "release.key", *OFFLINE, *claim, pinned)
    adamk("pull", pinned, *release, exits=4)

    # Its predicate's type also stands in an annotation, which anyone can take out.
    run("oras", "cp", "--recursive", "--from-plain-http", "--to-oci-layout", pinned, "layout")
    mock.blobs |= {f"sha256:{file.name}": file.read_bytes() for file in Path("layout/blobs/sha256").iterdir()}
    (attestation,) = (json.loads(data) for data in mock.blobs.values() if b'"subject":{' in data)
    mock.hold_manifest(encode(attestation | {"annotations": {}}), signature_tag(bundle.digest))
    assert "has no signature" in adamk("pull", mock.hold(bundle), *release, exits=4)


@pytest.mark.parametrize(("kind", "form"), [("p384", "bundle"), ("rsa", "simple")])
def test_other_kinds_of_key(adamk, pinned, kind, form):
    key = rsa.generate_private_key(65537, 2048) if kind == "rsa" else ec.generate_private_key(ec.SECP384R1())
    spelling = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    Path("own.pem").write_bytes(key.private_bytes(*spelling))
    run("cosign", "import-key-pair", "--key", "own.pem", "--output-key-prefix", "own")
    sign(pinned, "own.key", form)
    adamk("pull", pinned, "--key", "own.pub")


@pytest.mark.parametrize("signed", ["bundle"], indirect=True)
def test_a_key_has_one_encoding(adamk, signed, keys):
    Path("saved.pub").write_text((keys / "release.pub").read_text(), "utf-8-sig", newline="\r\n")
    adamk("pull", signed, "--key", "saved.pub")
    Path("saved.pub").write_text((keys / "release.pub").read_text(), "utf-16")
    assert "saved as UTF-8" in adamk("pull", signed, "--key", "saved.pub", exits=2)


def test_a_registry_that_forbids_what_is_absent(adamk, signed, mock, bundle, release):
    forbid_what_is_absent(mock)
    adamk("push", signed, mock.reference())
    adamk("pull", mock.reference(), *release)
    assert "is not signed" in adamk("pull", mock.hold(bundled(version="2"), "2"), *release, exits=4)


def test_a_login_that_may_read_nothing_is_not_taken_for_a_missing_signature(adamk, mock, bundle, release):
    adamk("pull", mock.hold(bundle))
    mock.hooks.append(lambda _: Reply(403))
    assert "refused to let you pull" in adamk("pull", mock.reference(f"@{bundle.digest}"), *release, exits=5)


@pytest.mark.parametrize("signed", ["bundle"], indirect=True)
def test_the_list_of_referrers_loses_nothing(adamk, signed, mock, bundle):
    tag, foreign = referrers_tag(bundle.digest), {"digest": "sha512:" + "0" * 128}
    mock.hold_manifest(image := bundled(version="2").files()[MANIFEST], tag)
    assert "holds no index" in adamk("push", signed, mock.reference(), exits=4)
    assert mock.manifests[tag] == image

    mock.hold_manifest(encode(json.loads(encode_index([foreign])) | {"annotations": {"a": "b"}}), tag)
    adamk("push", signed, mock.reference())
    index, (signature,) = json.loads(mock.manifests[tag]), kept_signatures(signed, bundle.digest)
    assert (index["manifests"], index["annotations"]) == ([foreign, signature.entry()], {"a": "b"})


@pytest.mark.parametrize("signed", ["bundle"], indirect=True)
def test_a_signature_is_pushed_and_listed_as_what_it_says_it_is(adamk, signed, mock, bundle):
    (signature,) = kept_signatures(signed, bundle.digest)
    document = {key: value for key, value in signature.document.items() if key != "artifactType"}
    manifest = encode(document | {"mediaType": (docker := MANIFEST_TYPES[2])})
    shutil.rmtree(signed / FOLDER)
    write_into(signed, as_files([Signature(manifest, document, signature.blobs)]))
    adamk("push", signed, mock.reference())
    assert [request.headers["Content-Type"] for request in mock.requests if request.body == manifest] == [docker]
    (entry,) = json.loads(mock.manifests[referrers_tag(bundle.digest)])["manifests"]
    assert (entry["mediaType"], entry["artifactType"]) == (docker, document["config"]["mediaType"])


def test_the_examples_release_signs_what_has_only_an_attestation(adamk, pinned, keys, release, monkeypatch):
    """The script's `adamk render` and `adamk deploy` are played by a script, since a build takes too long."""
    need("jq")
    shutil.copy(Path(__file__).parents[2] / "docs/example/release", "release")
    shutil.copy(keys / "release.pub", "cosign.pub")
    Path("adamk").write_text(f"#!/bin/sh\necho '{json.dumps({'reference': pinned})}'\n")
    Path("adamk").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("COSIGN_KEY", (keys / "release.key").read_text())
    Path("scan.json").write_text("{}")
    claim = ("--predicate", "scan.json", "--type", "https://scans.example/v1")
    run("cosign", "attest", "--key", keys / "release.key", *OFFLINE, *claim, pinned)

    assert "released already" not in run("./release", "prod", "abc")
    adamk("pull", pinned, *release)
    assert "released already" in run("./release", "prod", "abc")


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (None, "Cannot read the key"),
        (b"", "is not an ECDSA"),
        pytest.param(ED25519, "is not an ECDSA or RSA", id="ed25519"),
        (b"\xff\xfe\x00", "is not an ECDSA"),
        (b"-----BEGIN ENCRYPTED SIGSTORE PRIVATE KEY-----", "is a private key"),
    ],
)
def test_a_key_that_is_none_stops_before_any_request(adamk, mock, content, fault):
    if content is not None:
        Path("cosign.pub").write_bytes(content)
    assert fault in adamk("pull", mock.reference(), "--key", "cosign.pub", exits=2)
    assert not mock.requests and not store_folder().exists()
