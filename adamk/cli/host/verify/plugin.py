"""`adamk verify --engine`: the plugin's logits and times beside its engine's own."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

from adamk.artifact.artifact import Artifact
from adamk.cli.host.engines import ENGINES
from adamk.cli.host.verify.findings import show
from adamk.cli.terminal.output import print_note
from adamk.errors import InputError

if TYPE_CHECKING:
    from adamk.verify.engine_check import EngineCheck


def verify_engine(args: Namespace, artifact: Artifact) -> None:
    if args.weights == "random":
        raise InputError("The engine loads its own weights, so it needs a checkpoint. Give --weights DIR.")
    ENGINES[args.engine].require_installed()

    from adamk.runtime.device.host import check_card, describe, select_device
    from adamk.runtime.weights.sources import find_weights
    from adamk.verify.engine_check import EngineCheck

    device = select_device(args.device)
    if device.type == "cuda":
        check_card(artifact, card := describe(device))
        show(args, "host", f"{card.product} suits the artifact", {"gpu": card.product, "megakernel": True})
    else:
        print_note("The megakernel is not in use: on the CPU, the plugin runs the artifact's graph with PyTorch.")
        show(args, "host", "not checked on the CPU", {"gpu": "cpu", "megakernel": False})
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
            show(args, "paths", text, {"engine": args.engine, "paths": [asdict(it) for it in agreements]})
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
        show(args, "a token", text, {"times": times})
    prompt = first_prompt_tokens(artifact)
    first = {"prompt_tokens": prompt, "engine_ms": alone.first_token_ms, "plugin_ms": plugin.first_token_ms}
    text = f"measured {beside(plugin.first_token_ms, alone.first_token_ms)}, to the first token after {prompt}"
    show(args, "prefill", text, {"first_token": first})
    assert plugin.share
    show(args, "share", f"adamk ran {plugin.share}, warm-up and prompts included", {"share": asdict(plugin.share)})
    if plugin.stream_share and (per_s := plugin.requests_per_s):
        ours, theirs = (Traffic.of(run.outcomes, per_s, percentile=50) for run in (plugin, alone))
        text = (
            f"of {ours.requests} requests at {per_s:.3g} a second, adamk ran {plugin.stream_share}; at the median, a "
            f"token took {beside(ours.tpot_ms, theirs.tpot_ms)}, and the first {beside(ours.ttft_ms, theirs.ttft_ms)}"
        )
        stream = {"share": asdict(plugin.stream_share), "plugin": as_json(ours), "engine": as_json(theirs)}
        show(args, "stream", text, {"stream": stream})
