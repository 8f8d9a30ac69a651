"""What the modes that run a model share: what they are asked to measure, and how they report it."""

import os
import re
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from rich.table import Table

from adamk.artifact.artifact import Artifact
from adamk.bench.peers.rows import Compared
from adamk.cli.terminal.output import print_json, print_note, stderr, stdout
from adamk.cli.terminal.progress import ProgressDisplay
from adamk.errors import InputError
from adamk.graph.sharding import require_one_card
from adamk.registry import obtain
from adamk.runtime.device.host import describe, select_device

MET = {None: "", True: "yes", False: "NO"}
Cells = Mapping[str, str]
"""One line of a table, by column. A cell is empty where the line has no such figure."""


def named_artifact(args: Namespace) -> Artifact | None:
    """None if the arguments are overrides, or ask for the suite."""
    _check_arguments(args)
    if all(map(is_override, args.words)):
        return None
    artifact = obtain(args.words[0])
    require_one_card(artifact.gpu, "adamk bench")
    return artifact


def _check_arguments(args: Namespace) -> None:
    if args.rows and not args.suite:
        raise InputError("--rows picks rows of the suite. Add --suite, or leave it out.")
    if args.ablation:
        if args.suite or not args.words or not all(map(is_override, args.words)):
            raise InputError("--ablation builds its own artifacts. Give it only overrides, such as +model=llama7b.")
        if args.device == "cpu":
            raise InputError("--ablation compares megakernels, which need a GPU. Leave out --device cpu.")
    elif args.suite:
        if args.words or args.context or args.weights not in (None, "random"):
            raise InputError("--suite has its own models, contexts and weights. Give it alone, or leave it out.")
        if args.device == "cpu":
            raise InputError("--suite measures the megakernel, which needs a GPU. Leave out --device cpu.")
    elif not args.words:
        raise InputError("Give an artifact, overrides such as +model=llama7b, or --suite. See `adamk bench --help`.")
    elif len(args.words) > 1 and (odd := [word for word in args.words if not is_override(word)]):
        raise InputError(f"{odd[0]!r} is not an override (KEY=VALUE). Give either one artifact, or only overrides.")


def is_override(word: str) -> bool:
    """A path may hold `=` too, but a key holds no `/`."""
    return bool(re.match(r"[^/=]*=|[+~][\w.]+$", word)) and not os.path.isdir(word)


@contextmanager
def reporting(
    args: Namespace,
    key: str,
    lines: list[Any],
    cells: Callable[[Any], Cells],
    print_all: Callable[[str, Any], None],
    figures: str = "these are the times",
) -> Iterator[tuple[torch.device, ProgressDisplay, Callable[[Any], None]]]:
    """Gives the device, the progress, and a function that shows a finished line and adds it to `lines`.

    However the block ends, the lines then go under the JSON's `key`, or to `print_all` after the card's name.
    """
    device = select_device(args.device)
    on_gpu = device.type == "cuda"
    gpu = describe(device).product if on_gpu else "cpu"
    if not on_gpu:
        print_note(f"The megakernel is not in use: on the CPU, {figures} of PyTorch running the graph.")

    def finished(line: Any) -> None:
        lines.append(line)
        stderr.print(", ".join(f"{name} {cell}" for name, cell in cells(line).items() if cell), soft_wrap=True)

    try:
        with ProgressDisplay() as progress:
            yield device, progress, finished
    finally:
        if args.json:
            print_json({"gpu": gpu, "megakernel": on_gpu, key: [line.to_json() for line in lines]})
        elif lines:
            print_all(gpu, lines)


def peer_cells(row: Compared, own_ms: float, digits: int = 2) -> dict[str, str]:
    if ms := row.peers.get("vllm"):
        return {"vLLM ms": f"{ms:.{digits}f}", "over vLLM": f"{ms / own_ms:.2f}"}
    return {"vLLM ms": "failed" if row.peer_failures else "", "over vLLM": ""}


def print_table(title: str, lines: Sequence[Cells], text_columns: Collection[str]) -> None:
    names = [name for name in lines[0] if any(line[name] for line in lines)]
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for name in names:
        table.add_column(name, justify="left" if name in text_columns else "right", no_wrap=True)
    for line in lines:
        table.add_row(*(line[name] for name in names))
    # In a narrow terminal or a pipe, long lines are better than figures cut short.
    table.width = stdout.measure(table, options=stdout.options.update_width(1000)).maximum
    stdout.print(title, style="bold")
    stdout.print(table, crop=False)
