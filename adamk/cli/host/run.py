"""`adamk run`: continue one prompt, greedily or by beam search."""

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING

from adamk.cli.options import Once, add_artifact_options, add_engine_options, open_named, whole_number
from adamk.cli.terminal.output import print_json, print_note, printable
from adamk.errors import InputError
from adamk.spec import WIDEST_BEAM

if TYPE_CHECKING:
    from adamk.runtime import Engine, Piece

_MAX_TOKENS = 128


def add_arguments(parser: ArgumentParser) -> None:
    add_artifact_options(parser)
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", type=_text, metavar="TEXT", help="the text to continue")
    prompt.add_argument("--token-ids", type=_token_ids, metavar="1,2,3", help="the prompt as ids; needs no tokenizer")
    parser.add_argument(
        "--max-tokens",
        type=whole_number(1),
        metavar="N",
        help=f"new tokens at most (default: {_MAX_TOKENS}; in a beam search 16, or the longest choice)",
    )
    parser.add_argument("--ignore-eos", action="store_true", help="go on past end tokens")
    parser.add_argument(
        "--chat", action="store_true", help="put the prompt into the chat template, as a user's message"
    )
    add = parser.add_argument
    add("--beam-width", type=whole_number(1, WIDEST_BEAM), metavar="N", help="print the N likeliest outputs, ranked")
    add("--choice-list", action=Once, metavar="NAME|FILE", help="search this catalogue of the artifact's, or this file")
    add("--length-penalty", type=float, metavar="X", help="divide a score by its length to this power (default: 0)")
    add_engine_options(parser)


def execute(args: Namespace) -> None:
    if args.chat and args.token_ids:
        raise InputError("--chat needs --prompt: a chat template applies to text, not to --token-ids.")
    for flag, value in (("--choice-list", args.choice_list), ("--length-penalty", args.length_penalty)):
        if value is not None and not args.beam_width:
            raise InputError(f"{flag} is for beam search. Add --beam-width N, where N is how many outputs to give.")
    artifact = open_named(args.artifact, args)

    from adamk.runtime import load
    from adamk.runtime.prompts import checked_prompt

    if args.token_ids:
        checked_prompt(args.token_ids, artifact)  # Before the weights take their time.
    engine = load(artifact, args.weights, args.device, cuda_graphs=False)
    for note in engine.notes:
        print_note(note)
    if args.beam_width:
        return _search(engine, args)
    prompt, max_tokens = args.token_ids or args.prompt, args.max_tokens or _MAX_TOKENS
    if args.json:
        completion = engine.generate(prompt, max_tokens, ignore_eos=args.ignore_eos, chat=args.chat)
        print_json(asdict(completion))
        count, reason = len(completion.token_ids), completion.finish_reason
    else:
        pieces = _print(engine.stream(prompt, max_tokens, ignore_eos=args.ignore_eos, chat=args.chat))
        count, reason = len(pieces), pieces[-1].finish_reason or "length"
    if reason == "length" and count < max_tokens:
        print_note(
            f"Stopped after {count:,} new tokens, as the context of {artifact.max_context:,} is full. "
            "For more, build with a larger batch.max_context."
        )


def _search(engine: "Engine", args: Namespace) -> None:
    """A line for each output: its score, its text in JSON's quotes or else its token ids, and any ids of the item."""
    tree = None
    if args.choice_list is not None:
        from adamk.cli.terminal.progress import ProgressDisplay

        with ProgressDisplay() as progress:
            progress.begin("catalogue")
            tree = engine.choice_tree(args.choice_list, chat=args.chat, on_progress=progress.advance)
    items = engine.beam_search(
        args.token_ids or args.prompt,
        args.beam_width,
        choices=tree,
        max_tokens=args.max_tokens,
        length_penalty=args.length_penalty or 0,
        ignore_eos=args.ignore_eos,
        chat=args.chat,
    )
    if args.json:
        ranked = [{key: value for key, value in asdict(item).items() if key != "steps"} for item in items]
        return print_json({"ranked": ranked, "steps": items[0].steps})
    for item in items:
        shown = ",".join(map(str, item.token_ids)) if item.text is None else json.dumps(item.text, ensure_ascii=False)
        print(f"{item.score:.4f}", *map(printable, (shown, *item.item_ids)), sep="\t")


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
