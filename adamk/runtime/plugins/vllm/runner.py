"""What the plugin adds to vLLM's model runner on a GPU, where a small model's step is bound by the host's work."""

from functools import cache
from importlib import import_module
from typing import Any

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
        self._sampled, self._rejected = (
            torch.full((most_rows,), it, dtype=torch.int32, device=device) for it in (1, 0)
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __call__(self, logits: Tensor, batch: Any) -> Any:
        if self.warming_up:
            _largest(logits), _largest(logits.float())
        if self.warming_up or not self._suits(batch):
            return self._sampler(logits, batch)
        tokens, nans = _largest(logits)
        return self._output(tokens, None, nans, self._sampled[: batch.num_reqs], self._rejected[: batch.num_reqs])

    def _suits(self, batch: Any) -> bool:
        sampler, seats = self._sampler, batch.idx_mapping_np
        if (
            batch.has_prefill
            and (batch.num_computed_tokens_np + batch.num_scheduled_tokens < batch.prefill_len_np).any()
        ):
            return False  # A prompt that has more chunks to come gets no token.
        return not (
            sampler.trace_replay_state
            or sampler.return_sampling_mask
            or sampler.sampling_states.temperature.np[seats].any()
            or sampler.needs_logits_processing[seats].any()
            or sampler.get_logprobs_dims(seats)
        )


def _largest(logits: Tensor) -> tuple[Tensor, Tensor]:
    """A column of each row's first largest, and 1 for a row with any NaN, which is where that spreads to."""
    values, tokens = logits.max(-1)
    return tokens[:, None], values.isnan().view(torch.int8)
