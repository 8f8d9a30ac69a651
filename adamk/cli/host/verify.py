"""`adamk verify`: whether an artifact is whole, suits this host, gives its model's logits and meets its SLO."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from adamk.cli.host.engines import add_engine_check_option, verify_engine
from adamk.cli.options import Once, add_artifact_argument, add_engine_options, add_source_options, open_named, path
from adamk.cli.terminal.output import print_json, print_note
from adamk.errors import CheckError, DoesNotFitError, InputError

if TYPE_CHECKING:
    from adamk.artifact.artifact import Artifact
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
    from adamk.bench.results import json_number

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


def add_quality_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--original", type=path, action=Once, metavar="DIR", help="the 16-bit checkpoint that a quantised one came from"
    )
    parser.add_argument(
        "--text", type=path, action=Once, metavar="FILE", help="measure the cost of quantisation on this text"
    )


def check_quality_options(args: Namespace, artifact: Artifact) -> None:
    """Before the weights load, which takes a while."""
    if not (flag := "--original" if args.original else "--text" if args.text else None):
        return
    if not artifact.graph.formats():
        raise InputError(f"{flag} is for measuring what quantisation costs, and {artifact.name} has 16-bit weights.")
    if args.weights == "random" or args.engine:
        raise InputError(f"{flag} does not go with {'--engine' if args.engine else '--weights random'}. Leave one out.")

    from adamk.verify.quality import read_text

    if args.text:
        read_text(args.text)
    if args.original:
        from adamk.verify.quality import open_original

        open_original(artifact, args.original)


def verify_quality(args: Namespace, engine: Engine, report: Callable[[str, str, dict[str, Any]], None]) -> None:
    from adamk.bench.results import json_number
    from adamk.runtime.weights.sources import TokenizerSource, find_weights
    from adamk.verify.quality import measure_quality, open_original, original_model, sample_of
    from adamk.verify.upstream import Upstream

    if args.weights == "random":
        return report("quality", "its cost is not measured on random weights", {"quantization": None})
    artifact = engine.artifact
    found = find_weights(artifact, args.weights)
    folder, stored = open_original(artifact, args.original) if args.original else (found.folder, found.tensors)
    if not (original := original_model(artifact, folder, stored, engine.runner.cache.device)):
        text = "its cost is not measured, as the checkpoint came quantised; --original DIR gives the 16-bit one"
        return report("quality", text, {"quantization": None})
    tokenizer = TokenizerSource(artifact, found).at_hand()
    sample = sample_of(tokenizer, engine.graph.vocabulary, artifact.max_context, args.text)
    quality = measure_quality(original, Upstream.of(engine), sample)
    text = (
        f"KL divergence {quality.kl_divergence:.3g} from the 16-bit weights, top-1 agreement "
        f"{quality.top1_agreement:.1%}, perplexity {quality.perplexity:.4g} against {quality.original_perplexity:.4g}, "
        f"over {quality.tokens:,} predictions on {quality.text}"
    )
    figures = {key: json_number(each) if isinstance(each, float) else each for key, each in asdict(quality).items()}
    report("quality", text, {"quantization": figures})
