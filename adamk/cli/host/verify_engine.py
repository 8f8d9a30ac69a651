"""`adamk verify --engine`: steps through another engine's own layers and through the plugin, side by side."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from adamk.cli.host.engine_commands import ENGINES
from adamk.cli.terminal.output import print_note
from adamk.errors import InputError, UnavailableError

if TYPE_CHECKING:
    from adamk.artifact.artifact import Artifact


def add_engine_check_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--engine", choices=tuple(ENGINES), help="compare logits, written KV and time with this engine's own steps"
    )


def verify_engine(args: Namespace, artifact: Artifact, report: Callable[[str, str, dict[str, Any]], None]) -> None:
    if args.weights == "random":
        raise InputError("The engine loads its own weights, so it needs a checkpoint. Give --weights DIR.")
    if find_spec((engine := ENGINES[args.engine]).package) is None:
        raise UnavailableError(engine.missing)

    from adamk.runtime.device.host import check_card, describe, select_device
    from adamk.runtime.plugins.counters import Share
    from adamk.runtime.weights.sources import find_weights
    from adamk.verify.engine_check import EngineCheck
    from adamk.verify.engine_run import timed_shape

    device = select_device(args.device)
    if device.type == "cuda":
        check_card(artifact, card := describe(device))
        report("host", f"{card.product} suits the artifact", {"gpu": card.product, "megakernel": True})
    else:
        print_note("The megakernel is not in use: on the CPU, the plugin runs the artifact's graph with PyTorch.")
        report("host", "not checked on the CPU", {"gpu": "cpu", "megakernel": False})
    check = EngineCheck(args.engine, artifact, find_weights(artifact, args.weights).folder.path, device)
    print_note("The engine starts three times: to compare steps, and to time them with the plugin and without.")

    agreements = check.compare()
    for each in agreements:
        text = (
            f"batch {each.batch}: logits {each.logits:.3g}, keys {each.keys:.3g} and values {each.values:.3g} from the "
            f"engine's, of the {each.allowed:.2g} allowed, over {each.steps} steps with up to {each.longest} tokens"
        )
        report("paths", text, {"engine": args.engine, "paths": [asdict(agreement) for agreement in agreements]})

    times, found = check.time()
    prompt, tokens = timed_shape(artifact)
    for time in times:
        text = (
            f"batch {time.batch}: measured {time.plugin_ms:.3f} ms with the plugin and {time.engine_ms:.3f} ms "
            f"without, over {tokens} tokens after {prompt}"
        )
        report("a token", text, {"times": [asdict(each) for each in times]})
    share = Share(found["kernel_steps"], found["engine_steps"])
    report("share", f"adamk ran {share}, warm-up and prompts included", {"share": asdict(share)})
