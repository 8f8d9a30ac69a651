"""Arguments that several commands share."""

from __future__ import annotations

import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from adamk.artifact.artifact import Artifact
from adamk.artifact.store import open_local
from adamk.store.places import in_use

if TYPE_CHECKING:
    from adamk.registry import Access


def add_artifact_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "artifact",
        metavar="ARTIFACT",
        help="a folder, a digest in the local store, a registry reference, or a file from `adamk export`",
    )
    add_source_options(parser)


def add_source_options(parser: ArgumentParser) -> None:
    """For `open_named` and `opened_artifact`, which enforce --key."""
    parser.add_argument(
        "--key", type=path, action=Once, metavar="FILE", help="refuse an artifact that this cosign.pub has not signed"
    )
    add_access_options(parser)


def add_access_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--ca-file", type=path, action=Once, metavar="FILE", help="also trust this CA for the registry, in PEM form"
    )
    parser.add_argument("--plain-http", action="store_true", help="reach the registry without TLS")


def registry_access(args: Namespace) -> Access:
    from adamk.registry import Access

    return Access(args.ca_file, args.plain_http)


def open_named(name: str, args: Namespace, new_signatures: bool = False) -> Artifact:
    """`obtain` with the options of `add_source_options`, and with a pull's progress shown."""
    if args.key is None and (artifact := open_local(name)):
        return artifact
    from adamk.cli.terminal.progress import TransferDisplay
    from adamk.registry import obtain

    with TransferDisplay() as progress:
        return obtain(name, registry_access(args), key=args.key, new_signatures=new_signatures, progress=progress)


@contextmanager
def opened_artifact(args: Namespace) -> Iterator[Artifact]:
    """For serving: pruning keeps the artifact meanwhile."""
    artifact = open_named(args.artifact, args)
    with in_use(artifact.digest):
        yield artifact


def add_deployment_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="OVERRIDE", help="such as +model=llama7b, +gpu=l20 or slo.tpot_ms=25"
    )
    parser.add_argument("-f", "--file", type=path, action=Once, help="a deployment file; overrides apply on top")
    parser.add_argument("--dump", type=path, action=Once, metavar="DIR", help="write each pass's output under DIR")


def add_engine_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        action=Once,
        metavar="DIR|random",
        help="a checkpoint folder, or seeded random weights (default: bundled, the build's folder, the model hub)",
    )
    parser.add_argument(
        "--device",
        default="cuda",
        metavar="cuda[:N]|cpu",
        help="cpu runs the artifact's graph with PyTorch, without the megakernel (default: cuda)",
    )


def path(text: str) -> Path:
    """An unset shell variable must not come to mean the current folder, and no shell expands `--out=~/x`."""
    if not text:
        raise ArgumentTypeError("the path is empty")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        return Path(text)


def whole_number(least: int, most: int | None = None) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not re.fullmatch("[0-9]{1,13}", text) or int(text) < least or (most is not None and int(text) > most):
            span = f", {least} or more" if most is None else f" from {least} to {most}"
            raise ArgumentTypeError(f"{text!r} is not a whole number{span}")
        return int(text)

    return convert


def seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


class Once(Action):
    """argparse would drop all but the last without a word."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option} can be given only once")
        setattr(namespace, self.dest, values)
