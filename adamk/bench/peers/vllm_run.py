"""Times stock vLLM in a process of its own: `python -m adamk.bench.peers.vllm_run JOB.json RESULT.json`."""

import json
import sys
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from time import perf_counter
from typing import Any, Literal

from adamk.bench.peers.steps import (
    Delivery,
    repeated_ms,
    request_shape,
    require_distinct_tokens,
    step_ms,
    timed_steps,
)
from adamk.errors import CheckError
from adamk.measure.clients import Clients
from adamk.measure.senders import vllm_sender
from adamk.spec import Arrival, SloSpec
from adamk.store.writing import write_file

_SAMPLES = 5
CODES = 256
"""The tokens that may stand at each place of an item, as in a semantic id."""


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    """The model's config.json."""
    mixture: bool
    context: int
    sizes: list[int]
    """Each gets a time. They are batches, the lengths of the prompts of first tokens, or the widths of searches."""
    fp8_cache: bool = False
    timed: Literal["step", "first token", "request", "search", "capacity"] = "step"
    lengths: list[tuple[int, int, int]] = field(default_factory=list)
    """For requests and searches: a size, the tokens of its prompt, and those of its output."""
    traffic: dict[str, Any] = field(default_factory=dict)
    """For a capacity: the `slo`'s times and percentile, and the `arrivals`."""

    def lengths_of(self, size: int) -> tuple[int, int]:
        return next((prompt, output) for own, prompt, output in self.lengths if own == size)


@dataclass
class Result:
    """Written once the engine has started and after each size, so that a crash costs no earlier figure."""

    version: str
    outcomes: list[float | str] = field(default_factory=list)
    """In the order of the job's sizes: milliseconds, or for a capacity requests a second, or why there are none."""


def engine_options(job: Job) -> dict[str, Any]:
    """Keywords for `vllm.LLM`. Its defaults compile the model, choose its kernels, and schedule a step ahead."""
    options = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "dtype": job.config["dtype"],
        "enable_prefix_caching": False,  # It would hash every block, for nothing.
        **({"kv_cache_dtype": "fp8"} if job.fp8_cache else {}),
    }
    if job.timed == "search":  # Each beam is a request of its own, which shares its prompt only as a cached prefix.
        options |= {"skip_tokenizer_init": False, "enable_prefix_caching": True, "max_logprobs": 2 * max(job.sizes)}
    if job.timed != "step":  # Fewer sequences than its default would cost it the CUDA graphs of its prefill.
        return options | {"max_model_len": job.context}
    return options | {
        "max_model_len": sum(request_shape(max(job.sizes), job.context)),
        "max_num_seqs": max(job.sizes),
        "compilation_config": {"decode_cudagraph_capture_request_sizes": job.sizes},  # No batch is padded.
    }


def run(job: Job, folder: Path, result_file: Path) -> None:
    import vllm

    from adamk.runtime.http.benchmark_tokenizer import save_stand_in_tokenizer

    options = engine_options(job)
    # Half of the timed steps lie beyond the row's context, which may be the model's longest.
    positions = max(job.config.get("max_position_embeddings", 0), options["max_model_len"])
    (folder / "config.json").write_text(json.dumps(job.config | {"max_position_embeddings": positions}))
    if not options["skip_tokenizer_init"]:
        save_stand_in_tokenizer(job.config.get("text_config", job.config)["vocab_size"], folder)
    engine, result = vllm.LLM(str(folder), **options), Result(vllm.__version__)
    try:
        _write(result, result_file)
        for size in job.sizes:
            try:
                result.outcomes.append(MEASURES[job.timed](engine, job, size))
            except CheckError as error:
                result.outcomes.append(str(error))
            _write(result, result_file)
    finally:
        engine.llm_engine.engine_core.shutdown()


def _median_ms(llm: Any, job: Job, batch: int) -> float:
    (prompt_tokens, tokens), random, samples = request_shape(batch, job.context), Random(0), []
    for sample in range(1 + _SAMPLES):
        prompts = {f"{batch}-{sample}-{row}": random.choices(_vocabulary(llm), k=prompt_tokens) for row in range(batch)}
        deliveries = _decode(llm.llm_engine, prompts, tokens)
        if sample:  # The first warms up, and may compile kernels while the sequences join.
            steps = timed_steps(deliveries, batch, prompt_tokens, job.context)
            if job.mixture:
                require_distinct_tokens(deliveries, steps)
            samples.append(step_ms(deliveries, steps))
    return median(samples)


def _first_token_ms(llm: Any, job: Job, prompt_tokens: int) -> float:
    prompt = Random(0).choices(_vocabulary(llm), k=prompt_tokens)
    first = partial(_decode, llm.llm_engine, {str(prompt_tokens): prompt}, 1)
    first()
    return repeated_ms(first)


def _request_ms(llm: Any, job: Job, batch: int) -> float:
    (prompt_tokens, tokens), vocabulary = job.lengths_of(batch), _vocabulary(llm)
    prompts = {f"{batch}-{row}": Random(row).choices(vocabulary, k=prompt_tokens) for row in range(batch)}
    requests = partial(_decode, llm.llm_engine, prompts, tokens)
    if (made := sum(len(new) for each in requests() for new in each.tokens.values())) != batch * tokens:
        raise CheckError(f"It gave {made} tokens, and not {batch * tokens}.")
    return repeated_ms(requests)


def _search_ms(llm: Any, job: Job, width: int) -> float:
    """vLLM has no catalogues. It gets free text, or one list of tokens where that leaves it fewer candidates."""
    from vllm.inputs import TokensPrompt
    from vllm.sampling_params import BeamSearchParams

    (prompt_tokens, tokens), random = job.lengths_of(width), Random(width)
    vocabulary = _vocabulary(llm)
    allowed = list(vocabulary[:CODES]) if 2 * width > CODES else None
    beam = BeamSearchParams(width, tokens, ignore_eos=True, length_penalty=0, allowed_token_ids=allowed)

    def search() -> None:
        """Of a new prompt, which it must prefill."""
        (found,) = llm.beam_search([TokensPrompt(prompt_token_ids=random.choices(vocabulary, k=prompt_tokens))], beam)
        if [len(each.tokens) for each in found.sequences] != [prompt_tokens + tokens] * width:
            raise CheckError(f"It did not give {width} outputs of {tokens} tokens.")

    search()
    return repeated_ms(search)


def _requests_per_s(llm: Any, job: Job, batch: int) -> float:
    """vLLM's own batch limit is far above adamk's. So it gets more clients for as long as it could use them."""
    slo, arrivals = SloSpec(**job.traffic["slo"]), [Arrival(*each) for each in job.traffic["arrivals"]]
    best, limit = 0.0, llm.llm_engine.vllm_config.scheduler_config.max_num_seqs
    with vllm_sender(llm) as send:
        clients = Clients(send, len(_vocabulary(llm)), batch)
        while True:
            per_s, outcomes = clients.capacity(arrivals, slo)
            at_once = per_s * sum(it.last - it.arrival for it in outcomes) / len(arrivals) / 1e3
            if per_s <= best or at_once < clients.batch or clients.batch >= limit:
                return max(per_s, best)
            best, clients.batch = per_s, 2 * clients.batch


MEASURES = {
    "step": _median_ms,
    "first token": _first_token_ms,
    "request": _request_ms,
    "search": _search_ms,
    "capacity": _requests_per_s,
}


def _vocabulary(llm: Any) -> range:
    return range(llm.llm_engine.model_config.get_vocab_size())


def _decode(engine: Any, prompts: dict[str, list[int]], tokens: int) -> list[Delivery]:
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    greedy = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA
    )
    for name, prompt in prompts.items():
        engine.add_request(name, tokens_input(prompt), greedy)
    deliveries = []
    while engine.has_unfinished_requests():
        if outputs := engine.step():
            deliveries.append(Delivery(perf_counter(), {it.request_id: it.outputs[0].token_ids for it in outputs}))
    return deliveries


def _write(result: Result, file: Path) -> None:
    write_file(file, json.dumps(asdict(result)).encode())


def main(job_file: str, result_file: str) -> None:
    job = Path(job_file)
    run(Job(**json.loads(job.read_text())), job.parent, Path(result_file))


if __name__ == "__main__":
    main(*sys.argv[1:])
