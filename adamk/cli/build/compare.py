"""`adamk compare`: which card, how many, and with which batch size and weights."""

from __future__ import annotations

import re
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypeVar

from adamk.cli.options import Once, path, whole_number
from adamk.cli.terminal import report
from adamk.cli.terminal.output import print_json, printable, stdout, write_generated
from adamk.errors import DoesNotFitError, InputError
from adamk.spec import GPU_COUNTS, MOST_ROWS
from adamk.view import wording

if TYPE_CHECKING:
    from adamk.compiler.compare import Comparison, Offer, Question

T = TypeVar("T")
_SHOWN = 10


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("overrides", nargs="*", metavar="OVERRIDE", help="the model and its workload, such as slo.requests_per_s=200")
    add("-f", "--file", type=path, action=Once, help="a deployment file; overrides apply on top")
    for flag, kind, metavar, text in (
        ("--gpus", _card, "GPU[=PRICE],...", "the cards, each with your price for one (default: every preset)"),
        ("--counts", _count, "N,...", "cards for each replica (default: 1,2,4,8)"),
        ("--batches", whole_number(1, MOST_ROWS), "N,...", "batch sizes (default: the powers of two)"),
        ("--formats", str.lower, "NAME,...", "values of model.quantization (default: none,fp8,w4a16)"),
    ):
        add(flag, type=_listed(kind), action="extend", metavar=metavar, help=text)
    add(
        "--html", type=path, action=Once, metavar="FILE", help="also write a page that plots latency against throughput"
    )


def execute(args: Namespace) -> None:
    from adamk.cli.terminal.progress import ProgressDisplay
    from adamk.compiler.compare import Question, compare
    from adamk.config import gpu_presets

    prices = dict(args.gpus or dict.fromkeys(gpu_presets()))
    if args.gpus and len(prices) < len(args.gpus):
        raise InputError("--gpus names a card twice. Give each once.")
    question = Question(args.overrides, args.file, prices, args.formats, args.counts, args.batches)
    with ProgressDisplay() as progress:
        comparison = compare(question, progress)
    if args.json:
        print_json({"options": list(map(_described, comparison.offers)), "html": None})
    if not comparison.offers:
        raise DoesNotFitError(
            "Nothing that was tried passes. `adamk plan` with one of the cards says what is in the way."
        )
    if not args.json:
        _print_offers(comparison, question)
    if args.html:
        from adamk.view.comparison import MARK, render_comparison

        write_generated(args.html, render_comparison(comparison), MARK, "--html")
        if args.json:
            print_json({"html": str(args.html.absolute())})
        else:
            report.verbatim("page", [report.short_path(args.html)])


def _described(offer: Offer) -> dict[str, Any]:
    figures = asdict(offer.option) | {"cards": offer.cards, "cost": offer.cost}
    return {"gpu": offer.gpu.name, "format": offer.format, **figures, "overrides": offer.overrides}


def _print_offers(comparison: Comparison, question: Question) -> None:
    """The best of each card and format."""
    best: dict[tuple[str, str], Offer] = {}
    for offer in comparison.offers:
        best.setdefault((offer.overrides[0], offer.format), offer)
    shown = list(best.values())[:_SHOWN]
    report.heading(f"{comparison.deployment.model.name}: {wording.workload(comparison.deployment.slo)}")
    lines = [(*wording.OFFER_COLUMNS, "overrides"), *((*wording.offer(it), shlex.join(it.overrides)) for it in shown)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for *figures, overrides in lines:  # Not a table that wraps, so that the overrides can be copied.
        stdout.print(printable("  ".join([*map(str.rjust, figures, widths), overrides])), soft_wrap=True)
    rest = len(comparison.offers) - len(shown)
    report.field("basis", wording.OFFERS_NOTE + f" --json and --html list {rest} more." * (rest > 0))
    words = [*(["-f", str(question.file)] if question.file else []), *question.kept, *shown[0].overrides]
    report.verbatim("next", [shlex.join(["adamk", "plan", *words])])


def _listed(convert: Callable[[str], T]) -> Callable[[str], list[T]]:
    def read(text: str) -> list[T]:
        if not all(words := [word.strip() for word in text.split(",")]):
            raise ArgumentTypeError(f"{text!r} has an empty entry")
        return list(map(convert, words))

    return read


def _card(text: str) -> tuple[str, float | None]:
    name, priced, price = (part.strip() for part in text.partition("="))
    if (
        not name
        or (name.isdecimal() and len(name) < 4)
        or (priced and not re.fullmatch(r"\$?(\d{1,9}\.?\d*|\.\d+)", price))
    ):
        raise ArgumentTypeError(
            f"{text!r} is not a card, or a card and its price with a decimal point, as in h100=2.99"
        )
    return name, float(price.removeprefix("$")) if priced else None


def _count(text: str) -> int:
    if text not in map(str, GPU_COUNTS):
        raise ArgumentTypeError(f"{text!r} is not 1, 2, 4 or 8")
    return int(text)
