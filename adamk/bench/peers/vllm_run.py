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
    first_token_ms,
    request_shape,
    require_distinct_tokens,
    step_ms,
    timed_steps,
)
from adamk.errors import CheckError
from adamk.store.writing import write_file

_SAMPLES = 5


@dataclass(frozen=True)
class Job:
    config: dict[str, Any]
    """The model's config.json."""
    mixture: bool
    context: int
    sizes: list[int]
    """Each gets a time. They are a step's batches, or the lengths of the prompts of first tokens."""
    fp8_cache: bool = False
    timed: Literal["step", "first token"] = "step"


@dataclass
class Result:
    """Written once the engine has started and after each size, so that a crash costs no earlier figure."""

    version: str
    outcomes: list[float | str] = field(default_factory=list)
    """In the order of the job's sizes: milliseconds, or why there are none."""


def engine_options(job: Job) -> dict[str, Any]:
    """Keywords for `vllm.LLM`. Its defaults compile the model, choose its kernels, and schedule a step ahead."""
    options = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "dtype": job.config["dtype"],
        "enable_prefix_caching": False,  # It would hash every block, for nothing.
        **({"kv_cache_dtype": "fp8"} if job.fp8_cache else {}),
    }
    if job.timed == "first token":  # Fewer sequences than its default would cost it the CUDA graphs of its prefill.
        return options | {"max_model_len": job.context}
    return options | {
        "max_model_len": sum(request_shape(max(job.sizes), job.context)),
        "max_num_seqs": max(job.sizes),
        "compilation_config": {"decode_cudagraph_capture_request_sizes": job.sizes},  # No batch is padded.
    }


def run(job: Job, folder: Path, result_file: Path) -> None:
    import vllm

    options = engine_options(job)
    # Half of the timed steps lie beyond the row's context, which may be the model's longest.
    positions = max(job.config.get("max_position_embeddings", 0), options["max_model_len"])
    (folder / "config.json").write_text(json.dumps(job.config | {"max_position_embeddings": positions}))
    engine, result = vllm.LLM(str(folder), **options), Result(vllm.__version__)
    try:
        _write(result, result_file)
        measure = {"step": _median_ms, "first token": _first_token_ms}[job.timed]
        for size in job.sizes:
            try:
                result.outcomes.append(measure(engine.llm_engine, job, size))
            except CheckError as error:
                result.outcomes.append(str(error))
            _write(result, result_file)
    finally:
        engine.llm_engine.engine_core.shutdown()


def _median_ms(engine: Any, job: Job, batch: int) -> float:
    (prompt_tokens, tokens), random, samples = request_shape(batch, job.context), Random(0), []
    for sample in range(1 + _SAMPLES):
        prompts = {
            f"{batch}-{sample}-{row}": random.choices(range(engine.model_config.get_vocab_size()), k=prompt_tokens)
            for row in range(batch)
        }
        deliveries = _decode(engine, prompts, tokens)
        if sample:  # The first warms up, and may compile kernels while the sequences join.
            steps = timed_steps(deliveries, batch, prompt_tokens, job.context)
            if job.mixture:
                require_distinct_tokens(deliveries, steps)
            samples.append(step_ms(deliveries, steps))
    return median(samples)


def _first_token_ms(engine: Any, job: Job, prompt_tokens: int) -> float:
    prompt = Random(0).choices(range(engine.model_config.get_vocab_size()), k=prompt_tokens)
    first = partial(_decode, engine, {str(prompt_tokens): prompt}, 1)
    first()
    return first_token_ms(first)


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
