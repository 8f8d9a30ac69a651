"""`adamk verify`: whether an artifact is whole, suits this host, gives its model's logits and meets its SLO."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from math import inf

from adamk.cli.host.engines import ENGINES
from adamk.cli.host.verify.findings import show
from adamk.cli.host.verify.logits import verify_logits, verify_variants
from adamk.cli.host.verify.plugin import verify_engine
from adamk.cli.host.verify.quality import check_quality_options, verify_cache_quality, verify_quality
from adamk.cli.host.verify.slo import judge, time_alone, time_traffic
from adamk.cli.options import Once, add_artifact_options, add_engine_options, open_named, path, whole_number
from adamk.cli.terminal.output import print_note
from adamk.errors import DoesNotFitError, InputError


def add_arguments(parser: ArgumentParser) -> None:
    add_artifact_options(parser)
    add_engine_options(parser)
    add = parser.add_argument
    add(
        "--original", type=path, action=Once, metavar="DIR", help="the 16-bit checkpoint that a quantised one came from"
    )
    add("--text", type=path, action=Once, metavar="FILE", help="measure quality on all this text, or these chats")
    add("--max-kl", type=_nats, metavar="NATS", help="fail if quantisation moves the predictions by more")
    add("--min-agreement", type=_share, metavar="SHARE", help="fail if fewer likeliest tokens stay, as in 95%%")
    add("--engine", choices=tuple(ENGINES), help="compare logits, written KV and time with this engine's own steps")
    add(
        "--planned-cache",
        action="store_true",
        help="with --engine: give it only the plan's KV cache, so that its runs can start together",
    )
    add(
        "--seconds",
        type=whole_number(1, 3600),
        default=20,
        metavar="S",
        help="with slo.requests_per_s or --engine, about how long to send requests at each rate (default: 20)",
    )


def _nats(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (nats := float(text)) < inf:
            return nats
    raise ArgumentTypeError(f"expected a number of nats, 0 or more, such as 0.05, not {text!r}")


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (share := float(text[:-1]) / 100 if text.endswith("%") else float(text)) <= 1:
            return share
    raise ArgumentTypeError(f"expected a share such as 0.95 or 95%, not {text!r}")


def execute(args: Namespace) -> None:
    artifact = open_named(args.artifact, args)
    show(args, "digests", f"every file matches {artifact.digest}", {"digest": artifact.digest})
    check_quality_options(args, artifact)
    if args.engine:
        return verify_engine(args, artifact)
    if args.planned_cache:
        raise InputError("--planned-cache is for another engine. Add --engine trtllm or vllm, or leave it out.")

    import torch

    from adamk.runtime import load
    from adamk.runtime.device.host import describe

    engine = load(artifact, args.weights, args.device)
    for note in engine.notes:
        print_note(note)
    device = engine.runner.cache.device
    if device.type == "cuda":
        gpu = describe(device).product
        cards = f"{artifact.gpu.count} x {gpu}, with peer access, suit" if engine.runner.group else f"{gpu} suits"
        show(args, "host", f"{cards} the artifact", {"gpu": gpu, "megakernel": True})
    else:
        show(args, "host", "not checked on the CPU", {"gpu": "cpu", "megakernel": False})
    try:
        verify_logits(args, engine)
        if device.type == "cuda":  # the CPU runs one graph for them all
            verify_variants(args, engine)
        if artifact.whole_graph.formats():
            verify_quality(args, engine)
        if artifact.graph.caches_fp8:
            verify_cache_quality(args, engine)
        goals = time_alone(args, engine)
    except torch.OutOfMemoryError:
        raise DoesNotFitError(
            f"The artifact loads, but {device} has no room for the float32 reference beside it. Free some memory, or "
            "verify a build with a smaller batch.max_context or batch.sizes."
        ) from None
    engine.close()
    del engine  # A server needs the memory that it holds.
    if artifact.slo.requests_per_s or (artifact.slo.goals and device.type == "cuda"):
        goals = time_traffic(args, artifact, goals)
    judge(args, artifact, goals, device)
