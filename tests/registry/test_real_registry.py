"""Against docker-registry and the oras CLI."""

import gzip
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from adamk.artifact.manifest import MANIFEST, MODELPACK
from adamk.bench.transfer.loopback import running_registry
from tests.artifact.samples import read_tree
from tests.registry.samples import (
    BASIC,
    PASSWORD,
    USER,
    WEIGHTS,
    WEIGHTS_DIGEST,
    bundled,
    holds_exactly,
    log_in,
    need,
    run,
    written,
)

RELEASES = Path(__file__).parents[1] / "releases"


@pytest.mark.parametrize("flags", [(), ("--chunk-size", "1MB")])
def test_what_is_pushed_is_pulled_under_the_same_digest(adamk, repository, folder, bundle, flags):
    pushed = adamk("push", folder, repository, *flags)
    assert (pushed["digest"], pushed["tag"]) == (bundle.digest, "1")
    assert pushed["reference"] == f"{repository}@{bundle.digest}"
    pulled = adamk("pull", f"{repository}:1", "--out", "out")
    assert (pulled["digest"], pulled["path"]) == (bundle.digest, str(Path("out").absolute()))
    assert holds_exactly("out", bundle)
    assert adamk("inspect", bundle.digest)["digest"] == bundle.digest


@pytest.mark.parametrize("export", sorted(RELEASES.glob("*/*.tar.gz")), ids=lambda path: "-".join(path.parts[-2:]))
def test_what_a_release_stored_keeps_its_digest(adamk, repository, new_host, export):
    Path("file.tar").write_bytes(gzip.decompress(export.read_bytes()))
    with tarfile.open("file.tar") as archive:
        digest = json.load(archive.extractfile("index.json"))["manifests"][0]["digest"]
    assert adamk("push", "file.tar", f"{repository}:1")["digest"] == digest
    new_host()
    assert adamk("pull", f"{repository}:1")["digest"] == digest


def test_a_new_kernel_moves_kilobytes_and_a_repeat_moves_nothing(adamk, repository, folder, tmp_path):
    def moved(artifact, tag):
        return [adamk(*words, f"{repository}:{tag}")["transferred_bytes"] for words in (("push", artifact), ("pull",))]

    assert min(moved(folder, "1")) > len(WEIGHTS)
    assert moved(folder, "1") == [0, 0]
    assert all(0 < count < 10_000 for count in moved(written(tmp_path, bundled(cubin=b"faster code")), "2"))


def test_a_version_tag_moves_only_on_request(adamk, repository, folder, bundle, tmp_path):
    other = bundled(cubin=b"other code")
    adamk("push", folder, repository)
    adamk("pull", f"{repository}:1")
    assert bundle.digest in adamk("push", written(tmp_path, other), repository, exits=4)
    assert adamk("pull", f"{repository}:1")["digest"] == bundle.digest

    assert bundle.digest in adamk("push", written(tmp_path, other), repository, "--move-tag")["stderr"]
    pulled = adamk("pull", f"{repository}:1")
    assert pulled["digest"] == other.digest
    assert "has moved since the last pull" in pulled["stderr"]


def test_latest_moves_with_a_note_and_is_the_default_of_a_pull(adamk, repository, folder, tmp_path):
    adamk("push", folder, f"{repository}:latest")
    other = bundled(version="2")
    assert "has been moved" in adamk("push", written(tmp_path, other), f"{repository}:latest")["stderr"]
    assert adamk("pull", repository)["digest"] == other.digest


def test_a_push_by_digest_writes_no_tag_and_must_name_the_artifact(adamk, repository, folder, bundle):
    assert bundle.digest in adamk("push", folder, f"{repository}@{WEIGHTS_DIGEST}", exits=4)
    assert adamk("push", folder, f"{repository}@{bundle.digest}")["tag"] is None
    assert "has no tag 1" in adamk("pull", f"{repository}:1", exits=5)
    assert adamk("pull", f"{repository}@{bundle.digest}")["digest"] == bundle.digest


def test_a_wrong_tag_is_answered_with_the_right_ones(adamk, repository, folder):
    adamk("push", folder, f"{repository}:1.10")
    assert "has no tag 1.1. It has the tags 1.10" in adamk("pull", f"{repository}:1.1", exits=5)


def test_oras_reads_what_we_push(adamk, repository, folder, bundle):
    adamk("push", folder, repository)
    assert run("oras", "resolve", "--plain-http", f"{repository}:1").strip() == bundle.digest
    run("oras", "pull", "--plain-http", f"{repository}:1", "--output", "out", "--config", MODELPACK)
    assert read_tree(Path("out")) == {name: data for name, data in bundle.contents().items() if name != MANIFEST}


def test_we_read_what_oras_copied(adamk, repository, folder, bundle, new_host):
    adamk("push", folder, repository)
    run("oras", "cp", "--from-plain-http", "--to-plain-http", f"{repository}:1", f"{repository}-copy:2")
    run("oras", "cp", "--from-plain-http", "--to-oci-layout", f"{repository}:1", "layout:3")
    shutil.make_archive("packed", "tar", "layout")
    for name in (f"{repository}-copy:2", "layout", "layout:3", "packed.tar", f"packed.tar@{bundle.digest}"):
        new_host()
        assert holds_exactly(adamk("pull", name)["path"], bundle)


def test_oras_uploads_what_we_export(adamk, repository, folder, bundle):
    adamk("export", folder, "--out", "file.tar")
    run("oras", "cp", "--from-oci-layout", "--to-plain-http", "file.tar:1", f"{repository}:1")
    assert holds_exactly(adamk("pull", f"{repository}:1")["path"], bundle)


def test_another_tools_content_is_neither_pulled_nor_replaced(adamk, repository, folder):
    Path("notes.txt").write_text("hello")
    run("oras", "push", "--plain-http", "--artifact-type", "text/notes", f"{repository}:1", "notes.txt")
    assert "another tool made it (text/notes)" in adamk("pull", f"{repository}:1", exits=2)
    assert "already names other content" in adamk("push", folder, repository, exits=4)


def test_tls_and_a_password(adamk, guarded_registry, certificate, folder, bundle):
    reference, trust = f"{guarded_registry}/tiny:1", ("--ca-file", certificate.file)
    assert "is not trusted" in adamk("push", folder, reference, exits=5)
    assert f"docker login {guarded_registry}" in adamk("push", folder, reference, *trust, exits=5)
    log_in({"auths": {guarded_registry: {"username": USER, "password": "guessed-secret"}}})
    message = adamk("push", folder, reference, *trust, exits=5)
    assert f"credentials of {USER}" in message and "guessed-secret" not in message

    log_in({"auths": {guarded_registry: {"auth": BASIC}}})
    adamk("push", folder, reference, *trust)
    assert holds_exactly(adamk("pull", reference, *trust)["path"], bundle)


def test_the_login_of_oras_and_the_certificates_of_docker_serve(adamk, guarded_registry, certificate, folder, bundle):
    (certificates := Path("docker/certs.d", guarded_registry)).mkdir(parents=True)
    shutil.copy(certificate.file, certificates / "ca.crt")
    run("oras", "login", "--ca-file", certificate.file, "--username", USER, "--password", PASSWORD, guarded_registry)
    assert guarded_registry in json.loads(Path("docker/config.json").read_text())["auths"]
    adamk("push", folder, f"{guarded_registry}/other")
    assert adamk("pull", f"{guarded_registry}/other:1")["digest"] == bundle.digest


def test_a_blob_that_rots_in_the_registry_is_refused(adamk, folder, tmp_path):
    need("docker-registry")
    with running_registry(tmp_path) as host:
        adamk("push", folder, f"{host}/tiny")
        (stored,) = tmp_path.glob(f"storage/**/blobs/sha256/*/{WEIGHTS_DIGEST[7:]}/data")
        stored.write_bytes(WEIGHTS[::-1])
        assert "weights/model.safetensors" in adamk("pull", f"{host}/tiny:1", "--out", "out", exits=4)
    assert not Path("out").exists()
