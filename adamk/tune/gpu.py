"""The card at hand: it checks a kernel on seeded random weights, and times it."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isclose
from typing import Any

import torch
from torch import Tensor

from adamk.errors import CheckError, DoesNotFitError
from adamk.graph import Graph
from adamk.measure.reference import MAX_ERROR, distance, float32_logits, same_bits
from adamk.measure.timing import brief_ms, read_bytes_per_ms
from adamk.measure.workload import KernelStep, Workload, random_workload, scale_embedding
from adamk.runtime.device import host
from adamk.runtime.device.megakernel import Megakernel
from adamk.runtime.kv_cache import PagedCache
from adamk.runtime.weights.given import random_weights
from adamk.runtime.weights.lossless import Copies, packed_copies
from adamk.spec import Deployment, GpuSpec
from adamk.tune.lab import Trial, compile_trial
from adamk.tune.prefill import TimedPass, time_passes

MEASUREMENT_MS = 50


def check_is_target(gpu: GpuSpec, card: host.Card) -> None:
    """Stricter than running an artifact: an H200 runs an H100's kernels, but not in an H100's time."""
    same_chip = (gpu.compute_capability, gpu.sms) == (card.compute_capability, card.sms)
    # Either figure may have been overridden. Two cards with one chip differ in both.
    same_memory = isclose(gpu.memory_bytes, card.memory_bytes, rel_tol=0.05) or isclose(
        gpu.bandwidth_gb_s, card.bandwidth_gb_s, rel_tol=0.05
    )
    if not (same_chip and same_memory and gpu.smem_bytes <= card.smem_bytes):
        wanted, found = (
            f"{each.product} ({each.arch}, {each.sms} SMs, {each.memory_bytes / 2**30:.0f} GiB at "
            f"{each.bandwidth_gb_s:,.0f} GB/s, {each.smem_bytes:,} bytes of shared memory)"
            for each in (gpu, card)
        )
        raise CheckError(
            f"The deployment is for {wanted}, and this GPU is {found}. {host.fewer_sms_cause(card)}"
            "Tune on the target card, or leave out `gpu` to tune for this one."
        )


@dataclass(frozen=True)
class _Input:
    workload: Workload
    expected: Tensor | None
    """None for a mixture, whose kernels may each settle a near-tie in their own way."""


class LocalCard:
    """Holds one model and one input at a time, so trials that share them should come together."""

    def __init__(
        self,
        device: torch.device,
        compiler: Callable[[Trial], Any] = compile_trial,
        kernel_type: type[Megakernel] = Megakernel,
    ) -> None:
        self.compiler = compiler
        self._device, self._kernel_type = device, kernel_type
        self._graph: Graph | None = None
        self._weights: dict[str, Tensor] = {}
        self._copies: Copies = {}
        self._inputs: dict[tuple[int, ...], _Input] = {}

    def read_gb_s(self) -> float:
        return read_bytes_per_ms(self._device) / 1e6

    def time_prefill(self, deployment: Deployment, context: int) -> list[TimedPass]:
        self._graph, self._weights, self._copies, self._inputs = None, {}, {}, {}
        gc.collect()
        torch.cuda.empty_cache()
        return time_passes(deployment, context, self._device)

    def measure(self, trial: Trial, kernel: Any, length: int) -> float:
        try:
            return self._measure(trial, kernel, length)
        except CheckError:
            self._graph = None  # a wrong kernel may have written anywhere, and must not fail the next one
            raise
        except torch.OutOfMemoryError:
            raise DoesNotFitError(
                f"{self._device} has no room for the model, its KV cache and the float32 reference at batch "
                f"{trial.schedule.batch} and context {length}. Stop what else uses it, or tune a smaller workload."
            ) from None

    def _measure(self, trial: Trial, kernel: Any, length: int) -> float:
        given = self._input(trial, length)
        (info, cubin), cache = kernel, given.workload.cache
        self._copies = {**self._copies, **packed_copies([info], self._weights, self._copies)}
        bound = self._kernel_type(info, cubin, trial.graph, self._weights, cache.keys, cache.values, None, self._copies)
        step = KernelStep(bound, given.workload)
        first = step.logits()
        expected = given.expected
        if expected is None:
            expected = float32_logits(self._weights, replace(given.workload, choices=step.expert_choices()))
        if not (error := distance(first, expected)) < MAX_ERROR:
            raise CheckError(f"Its logits are {error:.3g} from float32, and must be below {MAX_ERROR}.")
        step_ms = brief_ms(step.launch, self._device, MEASUREMENT_MS)
        if not same_bits(first, step.logits()):
            raise CheckError("The same input gave different logits.")
        return step_ms

    def _input(self, trial: Trial, length: int) -> _Input:
        graph, batch, page_tokens = trial.graph, trial.schedule.batch, trial.target.page_tokens
        if graph != self._graph:
            self._graph, self._weights, self._copies, self._inputs = None, {}, {}, {}
            torch.cuda.empty_cache()
            self._weights = random_weights(graph, self._device)
            scale_embedding(graph, self._weights)
            self._graph = graph
        if (key := (batch, length, page_tokens)) not in self._inputs:
            self._inputs.clear()
            cache = PagedCache(graph, batch * -(-length // page_tokens), page_tokens, self._device, seats=batch)
            workload = random_workload(graph, cache, batch, length, length)
            self._inputs[key] = _Input(workload, None if graph.route else float32_logits(self._weights, workload))
        return self._inputs[key]
