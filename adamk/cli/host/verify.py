"""`adamk verify`: whether an artifact is whole, suits this host, gives its model's logits and meets its SLO."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from adamk.cli.host.verify_engine import add_engine_check_option, verify_engine
from adamk.cli.host.verify_quality import add_quality_options, check_quality_options, verify_quality
from adamk.cli.options import add_artifact_argument, add_engine_options, add_source_options, open_named
from adamk.cli.terminal.output import print_json, print_note
from adamk.errors import CheckError, DoesNotFitError

if TYPE_CHECKING:
    from adamk.runtime import Engine
    from adamk.verify.logits import Goal, LogitsCheck

_LEVERS = {
    "tpot_ms": ("batch.max_context", "batch.sizes"),
    "ttft_ms": ("slo.prompt_tokens",),
    "request_ms": ("batch.max_context", "batch.sizes", "slo.output_tokens"),
}


def add_arguments(parser: ArgumentParser) -> None:
    add_artifact_argument(parser)
    add_source_options(parser)
    add_engine_options(parser)
    add_quality_options(parser)
    add_engine_check_option(parser)


def execute(args: Namespace) -> None:
    artifact = open_named(args.artifact, args)
    _report(args, "digests", f"every file matches {artifact.digest}", {"digest": artifact.digest})
    check_quality_options(args, artifact)
    if args.engine:
        return verify_engine(args, artifact, partial(_report, args))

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
        _report(args, "host", f"{cards} the artifact", {"gpu": gpu, "megakernel": True})
    else:
        _report(args, "host", "not checked on the CPU", {"gpu": "cpu", "megakernel": False})
    try:
        _verify_logits(args, engine)
        if device.type == "cuda":  # the CPU runs one graph for them all
            _verify_variants(args, engine)
        if artifact.whole_graph.formats():
            verify_quality(args, engine, partial(_report, args))
        _verify_time(args, engine)
    except torch.OutOfMemoryError:
        raise DoesNotFitError(
            f"The artifact loads, but {device} has no room for the float32 reference beside it. Free some memory, or "
            "verify a build with a smaller batch.max_context or batch.sizes."
        ) from None


def _verify_logits(args: Namespace, engine: Engine) -> None:
    from adamk.verify.logits import check_logits

    check, weights = check_logits(engine), " on the dequantised weights" * bool(engine.graph.formats())
    text = (
        f"{check.distance:.3g} from float32 transformers{weights} over {check.steps} steps; transformers in "
        f"{engine.graph.dtype} is {check.transformers_distance:.3g} from it, which allows {check.allowed:.3g}; "
        f"a repeat {'is bit-identical' if check.repeatable else 'differs'}"
    )
    _report(args, "logits", text, {"logits": _check_json(check)})
    if check.faults:
        raise CheckError(" ".join([*check.faults, "Do not serve this artifact."]))


def _verify_variants(args: Namespace, engine: Engine) -> None:
    from adamk.verify.variants import check_variants

    found, faults = [], []
    for case, check in check_variants(engine):
        name = f"batch {case.batch}, context {case.context}"
        found.append({"batch": case.batch, "context": case.context} | _check_json(check))
        text = (
            f"{name}: {check.distance:.3g} of the {check.allowed:.3g} allowed, with rows of up to {case.longest} "
            f"tokens; a repeat {'is bit-identical' if check.repeatable else 'differs'}"
        )
        _report(args, "variant", text, {"variants": found})
        faults += [f"At {name}: {fault}" for fault in check.faults]
    if faults:
        raise CheckError("\n".join([*faults, "Do not serve this artifact."]))


def _check_json(check: LogitsCheck) -> dict[str, Any]:
    from adamk.bench.row import json_number

    distances = {name: json_number(getattr(check, name)) for name in ("distance", "transformers_distance", "allowed")}
    return asdict(check) | distances | {"passed": not check.faults}


def _verify_time(args: Namespace, engine: Engine) -> None:
    from adamk.verify.logits import slo_verdict

    goals = _time_token(args, engine) + _time_requests(args, engine)
    verdict = slo_verdict(goals, engine.runner.cache.device)
    text = {
        "no-slo": "none is set",
        "not-judged": "not judged on the CPU",
    }.get(verdict) or ", ".join(f"{'meets' if g.met else 'misses'} slo.{g.key}={g.allowed_ms:g}" for g in goals)
    _report(args, "SLO", text, {"verdict": verdict, "goals": [asdict(goal) for goal in goals]})
    if verdict == "misses":
        percentile, missed = engine.artifact.slo.percentile, [goal for goal in goals if not goal.met]
        lines = [f"{g.measured_ms:.3f} ms at p{percentile:g} misses slo.{g.key}={g.allowed_ms:g}." for g in missed]
        remedies = ", ".join(dict.fromkeys(key for goal in missed for key in _LEVERS[goal.key]))
        raise DoesNotFitError(
            " ".join(
                [
                    *lines,
                    f"An SLO above what was measured would pass. To be faster, use a faster card or lower {remedies}.",
                ]
            )
        )


def _time_token(args: Namespace, engine: Engine) -> list[Goal]:
    from adamk.verify.logits import Goal, time_token

    time, allowed = time_token(engine), engine.artifact.slo.tpot_ms
    measured = f"{time.percentile_ms:.3f} ms at p{time.percentile:g}, batch {time.batch} and context {time.context}"
    text = f"measured {measured} (median {time.median_ms:.3f} ms over {time.steps} steps)"
    _report(args, "a token", text, {"time": asdict(time)})
    return [] if allowed is None else [Goal("tpot_ms", allowed, time.percentile_ms)]


def _time_requests(args: Namespace, engine: Engine) -> list[Goal]:
    from adamk.verify.latency import time_requests
    from adamk.verify.logits import Goal

    slo, goals = engine.artifact.slo, []
    if slo.ttft_ms is None and slo.request_ms is None:
        return []
    time = time_requests(engine)
    for label, key, allowed, latency, tokens in (
        ("prefill", "ttft_ms", slo.ttft_ms, time.first_token, ""),
        ("request", "request_ms", slo.request_ms, time.whole, f" and {time.output_tokens} new ones"),
    ):
        if latency is None:
            continue
        text = (
            f"measured {latency.percentile_ms:.1f} ms at p{time.percentile:g}, for {time.prompt_tokens} prompt "
            f"tokens{tokens} (median {latency.median_ms:.1f} ms over {time.requests} requests)"
        )
        _report(args, label, text, {"requests": asdict(time)})
        goals += [] if allowed is None else [Goal(key, allowed, latency.percentile_ms)]
    return goals


def _report(args: Namespace, label: str, text: str, result: dict[str, Any]) -> None:
    """Each finding is shown as it is made, so that a later failure does not lose it."""
    from adamk.cli.terminal import report

    report.field(label, text)  # on standard error under --json
    if args.json:
        print_json(result)
