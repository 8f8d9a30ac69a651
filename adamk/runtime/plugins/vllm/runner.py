"""What the plugin adds to vLLM's model runner on a GPU, where a small model's step is bound by the host's work."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor


@cache
def model_state(is_hybrid: bool = False) -> type:
    module, name = ("mamba_hybrid", "MambaHybridModelState") if is_hybrid else ("default", "DefaultModelState")
    stock: Any = getattr(import_module(f"vllm.v1.worker.gpu.model_states.{module}"), name)

    class HostedModelState(stock):  # type: ignore[misc]
        """The one part of a model that runs before every step, even one that is replayed."""

        _made_up = True
        _sampler: GreedyShortcut | None = None

        def custom_sampler(self, sampler: Any) -> tuple[Any, None] | None:
            """With drafts or a watermark, vLLM's own samplers stay."""
            if self.vllm_config.speculative_config or self.vllm_config.watermark_config:
                return None
            self._sampler = GreedyShortcut(sampler, self.max_num_reqs, self.device)
            return self._sampler, None

        def preprocess_state(self, *arguments: Any, **keywords: Any) -> None:
            """It comes first, and only for a batch of real requests."""
            self._made_up = False
            super().preprocess_state(*arguments, **keywords)

        def prepare_attn(
            self, input_batch: Any, cudagraph_mode: Any, block_tables: Any, *arguments: Any, **keywords: Any
        ) -> Any:
            adapter, made_up, self._made_up = self.model.adamk, self._made_up, True
            shape = input_batch.num_tokens_after_padding, input_batch.num_reqs_after_padding
            adapter.expect(shape if cudagraph_mode.name == "FULL" else None, made_up)
            if self._sampler:
                self._sampler.warming_up = made_up
            if not made_up and adapter.replay_reads_only(
                input_batch.seq_lens, input_batch.query_start_loc, *block_tables
            ):
                return {}
            return super().prepare_attn(input_batch, cudagraph_mode, block_tables, *arguments, **keywords)

    return HostedModelState


class GreedyShortcut:
    """Stands for vLLM's sampler. A batch that needs only each row's largest logit takes two launches, not a dozen.

    It reads the very logits that the sampler would, so a grammar's mask or a model's own edit still counts.
    """

    def __init__(self, sampler: Any, most_rows: int, device: torch.device) -> None:
        self.warming_up = True
        """vLLM's made-up batches are greedy too, and are there to compile its sampler's kernels."""
        self._sampler = sampler
        self._output = import_module("vllm.v1.worker.gpu.sample.output").SamplerOutput
        self._greedy: set[int] = set()  # the seats of the requests that need nothing else
        counts = torch.tensor([[1] * most_rows, [0] * most_rows], dtype=torch.int32, device=device)
        self._counts = [tuple(counts[:, :rows]) for rows in range(most_rows + 1)]  # of sampled and of rejected tokens

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def add_request(self, seat: int, parameters: Any) -> None:
        sampler = self._sampler
        sampler.add_request(seat, parameters)
        needs_more = (
            parameters.temperature
            or sampler.needs_logits_processing[seat]
            or sampler.get_logprobs_dims(np.array([seat]))
            or sampler.trace_replay_state
            or sampler.return_sampling_mask
        )
        (self._greedy.discard if needs_more else self._greedy.add)(seat)

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        if self.warming_up:
            _largest(logits), _largest(logits.float())
        if self.warming_up or not self._greedy.issuperset(batch.idx_mapping_np.tolist()) or _awaits_chunks(batch):
            return self._sampler(logits, batch)
        tokens, nans = _largest(logits)
        return self._output(tokens, None, nans, *self._counts[batch.num_reqs])


def _awaits_chunks(batch: Any) -> bool:
    """Whether a prompt has more to come, and so gets no token."""
    return batch.has_prefill and any(batch.num_computed_tokens_np + batch.num_scheduled_tokens < batch.prefill_len_np)


def _largest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """A column of each row's first largest, and 1 for a row with any NaN, which is where that spreads to."""
    values, tokens = logits.max(-1)
    return tokens.unsqueeze(1), values.isnan().view(torch.int8)
