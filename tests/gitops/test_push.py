"""`adamk deploy --push`."""

import re
import shlex
import shutil

import pytest

from adamk.artifact.encoding import digest_of
from tests.registry.conftest import _isolated, dead_host, mock, unrelated_ca  # noqa: F401

DEPLOY = ("deploy", "-f", "toy.yaml")


@pytest.fixture
def registry(mock):  # noqa: F811
    return mock


def test_the_version_is_the_tag_and_is_never_moved_unasked(toy, adamk, registry):
    push = ("--push", registry.reference(""))
    first = adamk(*DEPLOY, *push, "--json")
    assert first["reference"] == registry.reference(f"@{first['digest']}")
    assert first["reference"] in adamk(*DEPLOY, *push, "--locked").out

    toy.write_weights(1)
    refused = adamk(*DEPLOY, *push, "--json", code=4)
    assert f"adamk push artifacts/tiny-0-l20-{refused['digest'][7:19]} {push[1]}" in refused["error"]["message"]
    assert digest_of(registry.manifests["0"]) == first["digest"]
    adamk(*DEPLOY, *push, "--move-tag")
    assert digest_of(registry.manifests["0"]) == refused["digest"]


def test_what_is_stale_or_refused_is_never_pushed(toy, adamk, registry):
    adamk(*DEPLOY)
    toy.write_pipeline(judge={"verdict": "misses"})
    adamk(*DEPLOY, "--push", registry.reference(), "--locked", code=4)
    adamk(*DEPLOY, "--push", registry.reference(), code=3)
    assert registry.requests == []


def test_a_mistake_costs_no_build(toy, adamk, registry):
    assert "lower-case" in adamk(*DEPLOY, "--push", f"{registry.host}/Tiny", code=2).err
    assert "--move-tag is for a push" in adamk(*DEPLOY, "--move-tag", code=2).err
    assert toy.passes_run() == []


def test_a_lock_alone_is_rendered_from_the_registry(toy, adamk, registry):
    reference = adamk(*DEPLOY, "--push", registry.reference(), "--json")["reference"]
    for folder in ("cache", "tiny", "artifacts"):
        shutil.rmtree(toy.folder / folder)
    places = ("--repository", registry.reference(""), "--image", "adamk:1")
    assert adamk("render", "toy.lock", *places, "--json")["reference"] == reference


def test_a_push_and_a_pull_each_give_the_next_command(toy, adamk, registry):
    def suggested(command, printed):
        return shlex.split(re.search(f"(?m)^adamk ({command} .*)", printed.out)[1])

    pushed, digest = adamk(*DEPLOY, "--push", registry.reference(), "--plain-http"), toy.build().digest
    pinned = registry.reference(f"@{digest}")
    assert suggested("serve", pushed) == ["serve", pinned, "--plain-http"]
    assert pinned in adamk(*(word.lower() for word in suggested("render", pushed))).out
    assert suggested("serve", adamk("pull", pinned)) == ["serve", digest]


def test_from_python(toy, registry):
    built = toy.build(push=registry.reference(":2"))
    assert digest_of(registry.manifests["2"]) == built.digest
