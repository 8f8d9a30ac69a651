"""`adamk push`, and the same step for `adamk deploy --push`."""

from __future__ import annotations

import re
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import replace
from typing import TYPE_CHECKING

from adamk.artifact.artifact import Artifact
from adamk.cli.options import add_artifact_options, open_named, registry_access
from adamk.cli.terminal import report
from adamk.cli.terminal.output import print_json

if TYPE_CHECKING:
    from adamk.registry import Reference, TransferProgress


def add_arguments(parser: ArgumentParser) -> None:
    add_artifact_options(parser)
    parser.add_argument("reference", metavar="REF", help="HOST/REPOSITORY[:TAG] (default tag: the artifact's version)")
    add_upload_options(parser)


def add_upload_options(parser: ArgumentParser) -> None:
    parser.add_argument("--move-tag", action="store_true", help="push even if the tag names other content")
    parser.add_argument(
        "--chunk-size",
        type=_size,
        metavar="SIZE",
        help="upload in requests of this size, such as 64MiB, which resume within a file (default: one request a file)",
    )


def execute(args: Namespace) -> None:
    from adamk.cli.terminal.progress import TransferDisplay
    from adamk.registry import Reference

    reference = Reference.parse(args.reference)
    artifact = open_named(args.artifact, args, new_signatures=True)
    with TransferDisplay() as progress:
        pushed = push_artifact(artifact, reference, args, progress)
    pinned = str(pushed.pinned(artifact.digest))
    if args.json:
        sizes = {"total_bytes": progress.total_bytes, "transferred_bytes": progress.moved_bytes}
        print_json({"digest": artifact.digest, "reference": pinned, "tag": pushed.tag, **sizes})
        return
    report.heading(f"Pushed {replace(pushed, digest=None) if pushed.tag else pushed}")
    report.verbatim("digest", [artifact.digest])
    report.verbatim("pinned", [pinned])
    print_next_steps(pinned, artifact, args)


def print_next_steps(pinned: str, artifact: Artifact, args: Namespace) -> None:
    access = [*["--ca-file", str(args.ca_file)] * bool(args.ca_file), *["--plain-http"] * args.plain_http]
    has_weights = artifact.bundles_weights or artifact.hub_id
    for purpose, command, rest, for_weights in (
        ("serve it on a host; --key cosign.pub insists on a signature", "serve", [], ["--weights", "DIR"]),
        ("write Kubernetes manifests for it", "render", ["--image", "IMAGE"], ["--weights-claim", "CLAIM"]),
    ):
        words = ["adamk", command, pinned, *rest, *access, *([] if has_weights else for_weights)]
        report.command(purpose, shlex.join(words))


def push_artifact(
    artifact: Artifact, reference: Reference | str, args: Namespace, progress: TransferProgress
) -> Reference:
    """`args` has the options of `add_access_options` and `add_upload_options`."""
    from adamk.registry import push

    access = registry_access(args)
    return push(artifact, reference, access, move_tag=args.move_tag, chunk_bytes=args.chunk_size, progress=progress)


def _size(text: str) -> int:
    found = re.fullmatch(r"([1-9][0-9]{0,8}) ?([kmg])(i?)b?", text.strip().lower())
    if not found:
        raise ArgumentTypeError(f"{text!r} is not a size; give a whole number and a unit, such as 64MiB or 100MB")
    return int(int(found[1]) * (1024 if found[3] else 1000) ** ("kmg".index(found[2]) + 1))
