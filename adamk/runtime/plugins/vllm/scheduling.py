"""What the plugin adds to vLLM's scheduler, which may run in another process than the model."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from adamk.runtime.plugins.reporting import NOT_FINITE, log


def extend_scheduler(check_architecture: Callable[[str], None]) -> None:
    """Can be called again. vLLM's sampler counts each request's NaN logits, and its scheduler only records them."""
    from vllm.v1.core.sched.scheduler import Scheduler

    os.environ["VLLM_COMPUTE_NANS_IN_LOGITS"] = "1"
    if hasattr(Scheduler, "adamk"):
        return
    start, update = Scheduler.__init__, Scheduler.update_from_output

    @wraps(start)
    def start_checked(scheduler: Any, *arguments: Any, **keywords: Any) -> None:
        start(scheduler, *arguments, **keywords)
        check_architecture(scheduler.vllm_config.model_config.architecture)

    @wraps(update)
    def update_without_failed(scheduler: Any, scheduled: Any, output: Any) -> Any:
        failed = [request for request, count in (output.num_nans_in_logits or {}).items() if count]
        if not failed:
            return update(scheduler, scheduled, output)
        return _failing(scheduler, failed, lambda: update(scheduler, scheduled, output))

    Scheduler.__init__, Scheduler.update_from_output, Scheduler.adamk = start_checked, update_without_failed, True


def _failing(scheduler: Any, ids: list[str], update: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    """The requests end first, as one does that is aborted during its step, so that `update` drops their tokens."""
    from vllm.outputs import RequestError
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
    from vllm.v1.request import RequestStatus

    requests = scheduler.finish_requests(ids, RequestStatus.FINISHED_ERROR)
    by_client = update()
    for request in requests:
        log.error("Request %s has failed. %s", request.request_id, NOT_FINITE)
        ending = EngineCoreOutput(
            request.request_id,
            [],
            finish_reason=FinishReason.ERROR,
            events=request.take_events(),
            trace_headers=request.trace_headers,
            error=RequestError("non_finite_logits", NOT_FINITE),
        )
        outputs = by_client.setdefault(request.client_index, EngineCoreOutputs())
        outputs.outputs = [*outputs.outputs, ending]
    return by_client
