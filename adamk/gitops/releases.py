"""Finds the digest to roll out. A deployment file's comes from its lock, so nothing is built."""

import os
from collections.abc import Sequence
from pathlib import Path

from adamk.errors import InputError
from adamk.gitops.deploying import Source
from adamk.gitops.inputs import Inputs
from adamk.gitops.rollout import Release
from adamk.gitops.sides import described, is_deployment_file
from adamk.registry import Access, Reference, is_reference


def find_release(
    word: str, overrides: Sequence[str], is_file: bool, repository: str | None, access: Access | None
) -> Release:
    is_file = is_file or is_deployment_file(word)
    if repository is None and (is_file or not is_reference(word)):
        raise InputError(f"Pods pull from a registry. Say where {word} is pushed: --repository HOST/PATH.")
    place = Reference.parse(word if repository is None else repository)
    if is_file:
        source = Source.load(overrides, Path(os.path.expanduser(word)))
        inputs = Inputs.of_deployment(source.deployment, source.checkpoint())
        deployment, digest = inputs.deployment, source.require_current(inputs).digest
    else:
        artifact = described(word, overrides, access, place)
        deployment, digest = artifact.record.deployment, artifact.digest
    if place.digest not in (None, digest):
        raise InputError(f"--repository names {place.digest}, but {word} is {digest}. Give only HOST/PATH.")
    return Release(deployment, place.pinned(digest))
