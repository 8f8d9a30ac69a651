"""`adamk bench`. Each mode has a module with `execute(args)`, which is imported only when it is chosen."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from importlib import import_module

from adamk.cli.options import add_engine_options, seconds, whole_number

GIGABYTES = 4.0


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="ARTIFACT | OVERRIDE",
        help="a folder or a digest; or overrides such as +model=llama7b, built for this card with random weights",
    )
    add("--context", type=whole_number(1), metavar="N", help="tokens in view, the decoded one included (default: 512)")
    add("--suite", action="store_true", help="measure the published table")
    add(
        "--rows",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        metavar="NAME,...",
        help="with --suite: only these rows, such as llama7b,qwen3-8b-batch8 or '*w4a16*'",
    )
    add("--ablation", action="store_true", help="compare the searched schedule with a fixed one, and with parts off")
    add("--no-baseline", action="store_true", help="skip PyTorch, which takes minutes to compile")
    add("--peer", choices=["vllm"], help="also time this engine, which must be installed beside adamk")
    add("--paper", action="store_true", help="time requests of 64 tokens in and 12 out, in W4A16 at batch 1 to 16")
    add("--beam", action="store_true", help="time beam searches of a catalogue; --context is then the prompt's length")
    add("--items", type=whole_number(1), metavar="N", help="with --beam: the catalogue's items (default: a million)")
    add("--first-token", action="store_true", help="time lone prompts of 512 to 30,000 tokens, or of --context")
    add("--capacity", action="store_true", help="find the highest rate of requests that holds the SLO, without HTTP")
    add("--requests", type=whole_number(20), metavar="N", help="with --capacity: at each rate (default: 400 or more)")
    add("--plugins", action="store_true", help="time a step over TensorRT-LLM's and vLLM's KV layouts, without them")
    add("--serve", action="store_true", help="start `adamk serve`, and measure it over HTTP")
    add("--streams", type=whole_number(1), metavar="N", help="with --serve: requests at once (default: a full batch)")
    add("--seconds", type=seconds, metavar="S", help="with --serve: how long to repeat each load (default: 6; CPU: 1)")
    add_engine_options(parser)

    add = parser.add_argument_group("registry").add_argument
    add("--registry", action="store_true", help="push and pull through docker-registry on loopback, beside oras")
    add("--gigabytes", type=_gigabytes, metavar="N", help=f"the artifact's size (default: {GIGABYTES:g})")
    add("--tls", action="store_true", help="with --registry: over HTTPS")


def execute(args: Namespace) -> None:
    # A mode's own option chooses it too, so that the mode can say which flag is missing.
    asked = {
        "capacity": args.capacity or args.requests,
        "first_token": args.first_token,
        "beam": args.beam or args.items,
        "plugins": args.plugins,
        "paper": args.paper,
        "registry": args.registry or args.gigabytes or args.tls,
        "served": args.serve or args.streams or args.seconds is not None,
    }
    import_module(f"adamk.cli.measure.{next(filter(asked.get, asked), 'kernel')}").execute(args)


def given(args: Namespace, *options: str) -> list[str]:
    return [name for name in options if getattr(args, name) is not False and getattr(args, name) not in (None, [])]


def _gigabytes(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)?", text) or not 0 < float(text) <= 32:
        raise ArgumentTypeError(f"{text!r} is not a number above 0 and up to 32")
    return float(text)
