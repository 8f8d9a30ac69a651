"""Calls its methods in the order of `_executor_loop_overlap` (_torch/pyexecutor/py_executor.py, 00043967)."""

from dataclasses import dataclass, field
from types import SimpleNamespace


@dataclass(eq=False)
class LlmRequest:
    py_request_id: int
    pending: list
    """What the next step takes: the prompt, and then the newest token, which the host has not seen yet."""
    max_tokens: int
    py_return_context_logits: bool = False
    steps: int = 0
    tokens: list = field(default_factory=list)
    sent: list = field(default_factory=list)
    error: str | None = None

    @property
    def context_chunk_size(self):
        return len(self.pending)


class PyExecutor:
    def __init__(self, model_engine, max_batch_size):
        self.model_engine, self.max_batch_size, self.active_requests = model_engine, max_batch_size, []

    def run(self, requests):
        """One request joins at each step, so prompts and decoding share batches."""
        waiting, previous = list(requests), None
        while waiting or self.active_requests:
            if waiting and len(self.active_requests) < self.max_batch_size:
                self.active_requests.append(waiting.pop(0))
            batch = SimpleNamespace(
                context_requests=[each for each in self.active_requests if not each.steps],
                generation_requests=[each for each in self.active_requests if 0 < each.steps < each.max_tokens],
            )
            rows = {each.py_request_id: each.pending for each in batch.context_requests + batch.generation_requests}
            outputs = self._forward_step(rows) if rows else None
            if previous:
                self._update_requests(previous)
            state = self._sample_async(batch, outputs) if rows else None
            if previous:
                self._handle_responses()
            previous = state

    def _forward_step(self, scheduled_requests):
        return {"logits": self.model_engine.step(scheduled_requests)}

    def _sample_async(self, scheduled_batch, batch_outputs):
        requests, logits = (
            scheduled_batch.context_requests + scheduled_batch.generation_requests,
            batch_outputs["logits"],
        )
        # There, a request that has ended breaks the sampling of a batch that it is in.
        assert all(request in self.active_requests for request in requests)
        # There, an assertion on the device ends the CUDA context (_torch/pyexecutor/sampler/sampler_strategy.py,
        # 090208f2).
        assert not logits.isnan().any(), "The sampler has been given a NaN."
        for request, token in zip(requests, tokens := logits.argmax(-1).tolist(), strict=True):
            request.pending, request.steps = [token], request.steps + 1
        return SimpleNamespace(requests=requests, tokens=tokens)

    def _update_requests(self, sample_state, resource_manager=None):
        for request, token in zip(sample_state.requests, sample_state.tokens, strict=True):
            request.tokens.append(token)

    def _handle_responses(self, emit_first_iter=True):
        for request in list(self.active_requests):
            request.sent = list(request.tokens)
            if len(request.tokens) == request.max_tokens:
                self._terminate_request(request)

    def _handle_errors(self, error_msg=None, *, requests=None, charge_budget=True):
        """There, errors that are charged to a budget shut the engine down once it is spent."""
        assert not charge_budget
        for request in requests:
            request.error = error_msg
            self._terminate_request(request)

    def _terminate_request(self, request):
        self.active_requests.remove(request)
        self.model_engine.finish(request.py_request_id)
