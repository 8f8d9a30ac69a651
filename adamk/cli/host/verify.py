"""`adamk verify`: whether an artifact is whole, suits this host, gives its model's logits and meets its SLO."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from dataclasses import asdict
from math import inf
from typing import TYPE_CHECKING, Any

from adamk.artifact.artifact import Artifact
from adamk.cli.host.engines import ENGINES
from adamk.cli.options import Once, add_artifact_options, add_engine_options, open_named, path, whole_number
from adamk.cli.terminal import report
from adamk.cli.terminal.output import print_json, print_note
from adamk.errors import CheckError, DoesNotFitError, InputError

if TYPE_CHECKING:
    import torch

    from adamk.runtime import Engine
    from adamk.scheduling.prediction.capacity import Served
    from adamk.verify.engine_check import EngineCheck
    from adamk.verify.logits import Goal, LogitsCheck

_LEVERS = {
    "tpot_ms": ("batch.max_context", "batch.sizes"),
    "ttft_ms": ("slo.prompt_tokens",),
    "request_ms": ("batch.max_context", "batch.sizes", "slo.output_tokens"),
}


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
    _report(args, "digests", f"every file matches {artifact.digest}", {"digest": artifact.digest})
    _check_quality_options(args, artifact)
    if args.engine:
        return _verify_engine(args, artifact)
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
        _report(args, "host", f"{cards} the artifact", {"gpu": gpu, "megakernel": True})
    else:
        _report(args, "host", "not checked on the CPU", {"gpu": "cpu", "megakernel": False})
    try:
        _verify_logits(args, engine)
        if device.type == "cuda":  # the CPU runs one graph for them all
            _verify_variants(args, engine)
        if artifact.whole_graph.formats():
            _verify_quality(args, engine)
        if artifact.graph.caches_fp8:
            _verify_cache_quality(args, engine)
        goals = _time_alone(args, engine)
    except torch.OutOfMemoryError:
        raise DoesNotFitError(
            f"The artifact loads, but {device} has no room for the float32 reference beside it. Free some memory, or "
            "verify a build with a smaller batch.max_context or batch.sizes."
        ) from None
    engine.close()
    del engine  # A server needs the memory that it holds.
    if artifact.slo.requests_per_s or (artifact.slo.goals and device.type == "cuda"):
        goals = _time_traffic(args, artifact, goals)
    _judge(args, artifact, goals, device)


def _report(args: Namespace, label: str, text: str, result: dict[str, Any]) -> None:
    """Each finding is shown as it is made, so that a later failure does not lose it."""
    report.field(label, text)  # on standard error under --json
    if args.json:
        print_json(result)


def _threshold(args: Namespace) -> str | None:
    return "--max-kl" if args.max_kl is not None else "--min-agreement" if args.min_agreement is not None else None


def _check_quality_options(args: Namespace, artifact: Artifact) -> None:
    """Before the weights load, which takes a while."""
    if not (flag := "--original" if args.original else "--text" if args.text else _threshold(args)):
        return
    if not (artifact.graph.formats() or (artifact.graph.caches_fp8 and not args.original)):
        raise InputError(f"{flag} is for measuring what quantisation costs, and {artifact.name} has 16-bit weights.")
    if args.weights == "random" or args.engine:
        raise InputError(f"{flag} does not go with {'--engine' if args.engine else '--weights random'}. Leave one out.")

    from adamk.verify.quality import open_original
    from adamk.verify.samples import read_records

    if args.text:
        read_records(args.text)
    if args.original:
        open_original(artifact, args.original)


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
        name = f"{f'a chain of {case.batch} rows' if case.chained else f'batch {case.batch}'}, context {case.context}"
        found.append({"batch": case.batch, "context": case.context, "chained": case.chained} | _check_json(check))
        text = (
            f"{name}: {check.distance:.3g} of the {check.allowed:.3g} allowed, with rows of up to {case.longest} "
            f"tokens; a repeat {'is bit-identical' if check.repeatable else 'differs'}"
        )
        _report(args, "variant", text, {"variants": found})
        faults += [f"At {name}: {fault}" for fault in check.faults]
    if faults:
        raise CheckError("\n".join([*faults, "Do not serve this artifact."]))


def _check_json(check: LogitsCheck) -> dict[str, Any]:
    from adamk.bench.results import as_json, json_number

    return as_json(check) | {"allowed": json_number(check.allowed), "passed": not check.faults}


def _verify_quality(args: Namespace, engine: Engine) -> None:
    from adamk.bench.results import as_json
    from adamk.runtime.weights.sources import TokenizerSource, find_weights
    from adamk.verify.quality import measure_quality, open_original, original_model
    from adamk.verify.samples import sample_of
    from adamk.verify.upstream import Upstream

    if args.weights == "random":
        return _report(args, "quality", "its cost is not measured on random weights", {"quantization": None})
    artifact = engine.artifact
    found = find_weights(artifact, args.weights)
    folder, stored = open_original(artifact, args.original) if args.original else (found.folder, found.tensors)
    if not (original := original_model(artifact, folder, stored, engine.runner.cache.device)):
        text = "its cost is not measured, as the checkpoint came quantised; --original DIR gives the 16-bit one"
        if flag := _threshold(args):
            raise InputError(f"{flag} cannot be checked: {text}.")
        return _report(args, "quality", text, {"quantization": None})
    tokenizer = TokenizerSource(artifact, found).at_hand()
    sample = sample_of(tokenizer, engine.graph.vocabulary, artifact.max_context, args.text)
    _require_text(args, sample.label)
    quality = measure_quality(original, Upstream.of(engine), sample)
    _report(args, "quality", quality.describe("the 16-bit weights"), {"quantization": as_json(quality)})
    if faults := quality.faults(args.max_kl, args.min_agreement):
        raise CheckError(" ".join([*faults, "Use more bits, or a checkpoint that was calibrated on such text."]))


def _verify_cache_quality(args: Namespace, engine: Engine) -> None:
    from adamk.bench.results import as_json
    from adamk.runtime.weights.sources import TokenizerSource, find_weights
    from adamk.verify.quality import measure_cache_quality
    from adamk.verify.samples import long_texts
    from adamk.verify.upstream import Upstream

    if args.weights == "random":
        return _report(args, "cache", "its cost is not measured on random weights", {"cache_quantization": None})
    artifact, found, faults = engine.artifact, [], []
    tokenizer = TokenizerSource(artifact, find_weights(artifact, args.weights)).at_hand()
    sample = long_texts(tokenizer, engine.graph.vocabulary, artifact.max_context, args.text)
    _require_text(args, sample.label)
    for context, quality in measure_cache_quality(Upstream.of(engine), sample).items():
        found.append({"context": context} | as_json(quality))
        text = f"at {context:,} tokens: {quality.describe('an exact cache')}"
        _report(args, "cache", text, {"cache_quantization": found})
        faults += [f"At {context:,} tokens: {fault}" for fault in quality.faults(args.max_kl, args.min_agreement)]
    if faults:
        raise CheckError(" ".join([*faults, "Leave model.cache_quantization out."]))


def _require_text(args: Namespace, label: str) -> None:
    from adamk.verify.samples import RANDOM_TOKENS

    if label == RANDOM_TOKENS and (flag := _threshold(args)):
        raise InputError(f"{flag} means nothing on random tokens. Give --text FILE, and weights with their tokenizer.")


def _time_alone(args: Namespace, engine: Engine) -> list[Goal]:
    from adamk.verify.logits import Goal, time_token

    time, allowed = time_token(engine), engine.artifact.slo.tpot_ms
    measured = f"{time.percentile_ms:.3f} ms at p{time.percentile:g}, batch {time.batch} and context {time.context}"
    text = f"measured {measured} (median {time.median_ms:.3f} ms over {time.steps} steps)"
    _report(args, "a token", text, {"time": asdict(time)})
    goals = [] if allowed is None else [Goal("tpot_ms", allowed, time.percentile_ms)]
    return goals + _time_requests(args, engine)


def _time_traffic(args: Namespace, artifact: Artifact, alone: list[Goal]) -> list[Goal]:
    """Without a rate, the times `alone` count too: they are for the longest context, and for a beam search."""
    from adamk.bench.kernel import release_memory
    from adamk.bench.results import as_json
    from adamk.bench.served.holding import highest_rate, measure_traffic, served
    from adamk.verify.logits import Goal

    slo, capacity, searches = artifact.slo, artifact.plan.capacity, artifact.record.deployment.beam.width
    if searches and slo.requests_per_s:
        _report(args, "traffic", "not measured for beam searches at a rate", {"traffic": None})
        return alone
    release_memory()
    print_note("Starting a server, to send it the SLO's traffic.")
    with served(artifact, args.weights, args.device) as server:
        traffic = measure_traffic(server, artifact, args.seconds)
        load = f"{traffic.requests_per_s:.3g} a second" if traffic.requests_per_s else "a full batch"
        text = (
            f"measured {traffic.ttft_ms:.1f} ms to the first token and {traffic.tpot_ms:.3f} ms a token at "
            f"p{slo.percentile:g}, over {traffic.requests} requests at {load}; {traffic.refused} were refused"
        )
        _report(args, "traffic", text, {"traffic": as_json(traffic)})
        if capacity:
            print_note(f"Looking for the highest rate that holds the SLO, for about {args.seconds} s at each.")
            rate = highest_rate(server, artifact, args.seconds)
            text = (
                f"measured {rate.measured or 0:g} requests a second over {rate.requests} requests, for which "
                f"{rate.predicted or 0:g} are predicted; the plan counts on {capacity.requests_per_s:g}"
            )
            _report(args, "capacity", text, {"capacity": as_json(rate)})
            if rate.measured and slo.ttft_ms:  # Without that time, no request is refused for being late.
                _time_overload(args, artifact, server, rate.measured)
    least = {} if slo.requests_per_s else {goal.key: goal.measured_ms for goal in alone}
    times = {key: 0 if searches and key == "request_ms" else getattr(traffic, key) for key in slo.goals}
    return [Goal(key, allowed, max(times[key], least.get(key, 0))) for key, allowed in slo.goals.items()]


def _time_overload(args: Namespace, artifact: Artifact, server: Served, per_s: float) -> None:
    from adamk.bench.results import as_json
    from adamk.bench.served.overload import MULTIPLES, overloaded
    from adamk.scheduling.prediction.traffic import arrivals_of

    slo, found = artifact.slo, []
    for times in MULTIPLES:
        run = overloaded(server, arrivals_of(slo, artifact.max_context), slo, times * per_s, args.seconds)
        found.append(as_json(run))
        text = (
            f"at {times} times that, {run.admitted} of {run.requests} requests were admitted, with "
            f"{run.ttft_ms:.1f} ms to the first token and {run.tpot_ms:.3f} ms a token at p{slo.percentile:g}; "
            f"{run.goodput:.3g} a second met the SLO"
        )
        _report(args, "overload", text, {"overload": found})


def _judge(args: Namespace, artifact: Artifact, goals: list[Goal], device: torch.device) -> None:
    from adamk.bench.results import as_json
    from adamk.verify.logits import slo_verdict

    verdict = slo_verdict(goals, device)
    judged = ", ".join(f"{'meets' if goal.met else 'misses'} slo.{goal.key}={goal.allowed_ms:g}" for goal in goals)
    text = {"no-slo": "none is set", "not-judged": "not judged on the CPU"}.get(verdict, judged)
    _report(args, "SLO", text, {"verdict": verdict, "goals": [as_json(goal) for goal in goals]})
    if verdict == "misses":
        percentile, missed = artifact.slo.percentile, [goal for goal in goals if not goal.met]
        lines = [f"{g.measured_ms:.3f} ms at p{percentile:g} misses slo.{g.key}={g.allowed_ms:g}." for g in missed]
        remedies = ", ".join(dict.fromkeys(key for goal in missed for key in _LEVERS[goal.key]))
        advice = f"An SLO above what was measured would pass. To be faster, use a faster card or lower {remedies}."
        raise DoesNotFitError(" ".join([*lines, advice]))


def _time_requests(args: Namespace, engine: Engine) -> list[Goal]:
    from adamk.verify.latency import time_requests
    from adamk.verify.logits import Goal

    slo, goals = engine.artifact.slo, []
    if slo.ttft_ms is None and slo.request_ms is None:
        return []
    time = time_requests(engine)
    beams = f" in each of {time.beam_width} beams" if time.beam_width else ""
    for label, key, allowed, latency, tokens in (
        ("prefill", "ttft_ms", slo.ttft_ms, time.first_token, ""),
        ("request", "request_ms", slo.request_ms, time.whole, f" and {time.output_tokens} new ones{beams}"),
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


def _verify_engine(args: Namespace, artifact: Artifact) -> None:
    if args.weights == "random":
        raise InputError("The engine loads its own weights, so it needs a checkpoint. Give --weights DIR.")
    ENGINES[args.engine].require_installed()

    from adamk.runtime.device.host import check_card, describe, select_device
    from adamk.runtime.weights.sources import find_weights
    from adamk.verify.engine_check import EngineCheck

    device = select_device(args.device)
    if device.type == "cuda":
        check_card(artifact, card := describe(device))
        _report(args, "host", f"{card.product} suits the artifact", {"gpu": card.product, "megakernel": True})
    else:
        print_note("The megakernel is not in use: on the CPU, the plugin runs the artifact's graph with PyTorch.")
        _report(args, "host", "not checked on the CPU", {"gpu": "cpu", "megakernel": False})
    model = find_weights(artifact, args.weights).folder.path
    print_note("The engine starts three times: to compare steps, and to time them with the plugin and without.")
    with EngineCheck(args.engine, artifact, model, device, args.planned_cache) as check:
        agreements = check.compare()
        for each in agreements:
            text = (
                f"batch {each.batch}: logits {each.logits:.3g}, keys {each.keys:.3g} and values {each.values:.3g} "
                f"from the engine's, of the {each.allowed:.2g} allowed, over {each.steps} steps with up to "
                f"{each.longest} tokens"
            )
            _report(args, "paths", text, {"engine": args.engine, "paths": [asdict(it) for it in agreements]})
        _time_engine(args, artifact, check)


def _time_engine(args: Namespace, artifact: Artifact, check: EngineCheck) -> None:
    from adamk.bench.results import as_json
    from adamk.bench.served.holding import Traffic
    from adamk.verify.engine_run import first_prompt_tokens, timed_shape

    def beside(plugin_ms: float, engine_ms: float) -> str:
        return f"{plugin_ms:.3f} ms with the plugin and {engine_ms:.3f} ms without"

    plugin, alone = check.time(args.seconds)
    prompt, tokens = timed_shape(artifact)
    times = [
        {"batch": size, "engine_ms": ms, "plugin_ms": plugin.token_ms[size]} for size, ms in alone.token_ms.items()
    ]
    for size, ms in alone.token_ms.items():
        text = f"batch {size}: measured {beside(plugin.token_ms[size], ms)}, over {tokens} tokens after {prompt}"
        _report(args, "a token", text, {"times": times})
    prompt = first_prompt_tokens(artifact)
    first = {"prompt_tokens": prompt, "engine_ms": alone.first_token_ms, "plugin_ms": plugin.first_token_ms}
    text = f"measured {beside(plugin.first_token_ms, alone.first_token_ms)}, to the first token after {prompt}"
    _report(args, "prefill", text, {"first_token": first})
    assert plugin.share
    _report(args, "share", f"adamk ran {plugin.share}, warm-up and prompts included", {"share": asdict(plugin.share)})
    if plugin.stream_share and (per_s := plugin.requests_per_s):
        ours, theirs = (Traffic.of(run.outcomes, per_s, percentile=50) for run in (plugin, alone))
        text = (
            f"of {ours.requests} requests at {per_s:.3g} a second, adamk ran {plugin.stream_share}; at the median, a "
            f"token took {beside(ours.tpot_ms, theirs.tpot_ms)}, and the first {beside(ours.ttft_ms, theirs.ttft_ms)}"
        )
        stream = {"share": asdict(plugin.stream_share), "plugin": as_json(ours), "engine": as_json(theirs)}
        _report(args, "stream", text, {"stream": stream})
