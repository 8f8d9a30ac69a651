"""The figures in docs/speculation.md. Each subcommand builds its artifacts, and prints a table.

python scripts/measure_speculation.py acceptance    # trained weights; any machine that reaches the model hub
python scripts/measure_speculation.py rounds        # random weights; a GPU
python scripts/measure_speculation.py rounds --drafts plain "DFlash, 15 tokens" --keep 5 --packing none
"""

import argparse
import json
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

import adamk
from adamk.artifact.artifact import Artifact
from adamk.bench.kernel import release_memory
from adamk.bench.prepare import processes
from adamk.config import load_deployment
from adamk.measure.local import build_in_cache, local_deployment
from adamk.runtime.serving import open_service
from adamk.runtime.serving.api import Event, Request, Sampling
from adamk.runtime.serving.rounds import Round

_CONTEXT, _PROMPT_TOKENS, _NEW_TOKENS, _REPEATS = 1024, 256, 512, 2
_SMALL, _LARGER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
_CODE = """def mean_gap(times):
    gaps = []
    for earlier, later in zip(times, times[1:]):
        gaps.append(later - earlier)
    if not gaps:
        raise ValueError("need at least two times")
    return sum(gaps) / len(gaps)
"""
_NOTICE = (
    "The harbour library will be closed from 3 March to 17 March while its roof is repaired. Books that are due in "
    "that time can be returned to the town hall on Mill Street, and no fines will be charged. The reading group will "
    "meet in the school gym on Tuesday evenings until the library opens again."
)
_PROMPTS = {
    "editing code": f"Rename the variable gaps to intervals in this function, and print the function.\n\n{_CODE}",
    "answering from a text": f"{_NOTICE}\n\nWhere can books be returned, and where will the reading group meet?",
    "explaining": "Explain why the sky is blue.",
    "a story": "Write a short story about a lighthouse keeper who finds a letter.",
}
_ROUNDS = {
    "plain": (),
    "lookup, 15 tokens": ("speculation.draft=lookup", "speculation.tokens=15"),
    "lookup": ("speculation.draft=lookup",),
    "qwen3-0.6b, 3 tokens": ("speculation.draft=qwen3-0.6b", "speculation.tokens=3"),
    "qwen3-0.6b": ("speculation.draft=qwen3-0.6b",),
    "EAGLE-3, 3 tokens": ("speculation.draft={heads}/eagle3", "speculation.tokens=3"),
    "EAGLE-3": ("speculation.draft={heads}/eagle3",),
    "DFlash, 15 tokens": ("speculation.draft={heads}/dflash", "speculation.tokens=15"),
    "DFlash": ("speculation.draft={heads}/dflash",),
}
_WITH_MTP = {"MTP, 3 tokens": ("speculation.draft=mtp", "speculation.tokens=3")}
"""Only for a model that has such a head."""
_HEADS = {
    "eagle3": {
        "architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1,
        "draft_vocab_size": 32000,
    },
    "dflash": {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 5, "block_size": 16, "mask_token_id": 0},
}  # fmt: skip
"""How their config.json differs from the model's. For qwen3-8b, that gives the sizes of the published heads."""


def build(device: torch.device, overrides: Sequence[str]) -> str:
    return str(build_in_cache(local_deployment(overrides, _CONTEXT, device)).path)


def acceptance(device: torch.device) -> None:
    """Greedy answers of up to 100 tokens. The share of distinct runs of four tokens shows that none is a loop."""
    print("draft, prompt: tokens, tokens a step, distinct runs")
    # This pair is too close in speed for the engine to draft unasked.
    for draft, *fixed in (("lookup",), (_SMALL, "speculation.tokens=3")):
        engine = adamk.load(
            build(device, [f"model.source={_LARGER}", f"speculation.draft={draft}", *fixed]), device=str(device)
        )
        for name, prompt in _PROMPTS.items():
            tokens = (answer := engine.generate(prompt, 100, chat=True)).token_ids
            runs = [tuple(tokens[at : at + 4]) for at in range(len(tokens) - 3)]
            figures = f"{len(tokens)}, {(len(tokens) - 1) / answer.steps:.2f}, {len(set(runs)) / len(runs):.0%}"
            print(f"{draft}, {name}: {figures}", flush=True)


def force_acceptance(count: int) -> None:
    """Takes the first drafted tokens for right. The output then means nothing, but a round does all of its work."""
    accept = Round.accept

    def forced(round_: Round, chosen: Tensor, forked: bool) -> tuple[Tensor, Tensor]:
        right = min(count, len(chosen) - 1)  # There is one sequence.
        round_.inputs.tokens[1 : 1 + right] = chosen[:right]
        return accept(round_, chosen, forked)

    Round.accept = forced  # type: ignore[method-assign, assignment]


def rounds(device: torch.device, model: str, packing: str, names: Sequence[str]) -> None:
    """With random weights, only the times mean anything: what is accepted says nothing of a trained model."""
    architecture = load_deployment([f"+model={model}", "+gpu=h100"]).model.architecture or {}
    with processes(len(names)) as pool, TemporaryDirectory() as heads:
        for kind, settings in _HEADS.items():
            Path(heads, kind).mkdir()
            Path(heads, kind, "config.json").write_text(json.dumps({**architecture, **settings}))
        common = f"+model={model}", f"model.packing={packing}"
        overrides = ([*common, *(word.format(heads=heads) for word in (_ROUNDS | _WITH_MTP)[name])] for name in names)
        paths = list(pool.map(partial(build, device), overrides))
    print("draft, sampling: ms a step, tokens a step, ms a token")
    for name, path in zip(names, paths, strict=True):
        _time_requests(name, path, device)
        release_memory()


def _time_requests(name: str, artifact: str | Artifact, device: torch.device) -> None:
    service, arrivals = open_service(artifact, "random", device), list[tuple[float, Event]]()
    service.start(lambda events: arrivals.extend((time.perf_counter(), event) for event in events))
    for label, sampling in (("greedy", Sampling()), ("sampled", Sampling(temperature=1, seed=0))):
        for repeat in range(_REPEATS):  # The last counts.
            arrivals.clear()
            prompt = Random(repeat).choices(range(service.artifact.graph.vocabulary), k=_PROMPT_TOKENS)
            service.submit([Request(f"{label}{repeat}", prompt, _NEW_TOKENS, sampling, ignore_eos=True)])
            while not (arrivals and arrivals[-1][1].finish_reason):
                time.sleep(0.05)
        ms, steps = (arrivals[-1][0] - arrivals[0][0]) * 1e3, sum(not event.same_step for _, event in arrivals[1:])
        tokens = len(arrivals) - 1
        print(f"{name}, {label}: {ms / steps:.3f}, {tokens / steps:.2f}, {ms / tokens:.3f}", flush=True)
    service.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("acceptance", "rounds"))
    parser.add_argument("--model", default="qwen3-8b", help="a preset of the Qwen3 or Qwen3.5 family, for rounds")
    parser.add_argument("--packing", default="auto", choices=("auto", "none"), help="model.packing, for rounds")
    parser.add_argument("--drafts", nargs="+", choices=_ROUNDS | _WITH_MTP, default=list(_ROUNDS))
    parser.add_argument("--keep", type=int, help="for rounds: forces so many drafted tokens to be kept in each")
    args = parser.parse_args()
    if args.keep:
        print(f"{args.keep} drafted tokens are kept by force, so the times for a token are derived from that.")
        force_acceptance(args.keep)
    here = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    acceptance(here) if args.what == "acceptance" else rounds(here, args.model, args.packing, args.drafts)
