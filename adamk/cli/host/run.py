"""`adamk run`: continue one prompt greedily."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING

from adamk.cli.options import add_artifact_options, add_engine_options, open_named, whole_number
from adamk.cli.terminal.output import print_json, print_note
from adamk.errors import InputError

if TYPE_CHECKING:
    from adamk.runtime import Piece


def add_arguments(parser: ArgumentParser) -> None:
    add_artifact_options(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", type=_text, metavar="TEXT", help="the text to continue")
    prompt.add_argument("--token-ids", type=_token_ids, metavar="1,2,3", help="the prompt as ids; needs no tokenizer")
    parser.add_argument(
        "--max-tokens", type=whole_number(1), default=128, metavar="N", help="new tokens at most (default: 128)"
    )
    parser.add_argument("--ignore-eos", action="store_true", help="go on past end tokens")
    parser.add_argument(
        "--chat", action="store_true", help="put the prompt into the chat template, as a user's message"
    )
    add_engine_options(parser)


def execute(args: Namespace) -> None:
    if args.chat and args.token_ids:
        raise InputError("--chat needs --prompt: a chat template applies to text, not to --token-ids.")
    artifact = open_named(args.artifact, args)

    from adamk.runtime import load
    from adamk.runtime.prompts import checked_prompt

    if args.token_ids:
        checked_prompt(args.token_ids, artifact)  # Before the weights take their time.
    engine = load(artifact, args.weights, args.device, cuda_graphs=False)
    for note in engine.notes:
        print_note(note)
    prompt = args.token_ids or args.prompt
    if args.json:
        completion = engine.generate(prompt, args.max_tokens, ignore_eos=args.ignore_eos, chat=args.chat)
        print_json(asdict(completion))
        count, reason = len(completion.token_ids), completion.finish_reason
    else:
        pieces = _print(engine.stream(prompt, args.max_tokens, ignore_eos=args.ignore_eos, chat=args.chat))
        count, reason = len(pieces), pieces[-1].finish_reason or "length"
    if reason == "length" and count < args.max_tokens:
        print_note(
            f"Stopped after {count:,} new tokens, as the context of {artifact.max_context:,} is full. "
            "For more, build with a larger batch.max_context."
        )


def _print(stream: Iterable["Piece"]) -> list["Piece"]:
    """Prints the text as it comes or, without a tokenizer, the ids in the form that --token-ids takes."""
    pieces: list[Piece] = []
    try:
        for piece in stream:
            shown = f"{',' if pieces else ''}{piece.token_id}" if piece.text is None else piece.text
            print(shown, end="", flush=True)
            pieces.append(piece)
    finally:
        if pieces:
            print()
    return pieces


def _text(text: str) -> str:
    if not text:
        raise ArgumentTypeError("the prompt is empty")
    return text


def _token_ids(text: str) -> list[int]:
    # Also as Python and JSON print a list.
    words = re.split(r"\s*,\s*|\s+", text.strip().removeprefix("[").removesuffix("]").strip().removesuffix(","))
    if words == [""]:
        raise ArgumentTypeError("the prompt is empty")
    for word in words:
        if not re.fullmatch(r"-?[0-9]{1,18}", word):
            raise ArgumentTypeError(f"{word!r} is not a token id; give whole numbers such as 1,2,3")
    return [int(word) for word in words]
