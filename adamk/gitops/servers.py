"""What the cluster must know of each server that a pod can run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Server:
    engine_type: str
    """Tells the endpoint picker of the Gateway API's inference extension under which names to read the metrics."""
    metric_prefix: str
    metrics_path: str = "/metrics"
    drain_option: str | None = None
    """Followed by seconds, it makes `adamk serve` wait that long for open requests."""
    arguments: tuple[str, ...] = ()
    key_guards_all: bool = False
    """Whether a client without the API key gets nothing from the model."""
    refusals: str | None = None
    """The counter of failed requests, if the server refuses some where others would queue them."""


SERVERS = {
    None: Server(
        "vllm", "adamk:", drain_option="--drain-seconds=", key_guards_all=True, refusals="request_failure_total"
    ),
    # vLLM asks for its key only under /v1 and a few other prefixes, and /invocations generates without one.
    "vllm": Server("vllm", "vllm:", drain_option="--engine-arg=--shutdown-timeout=", arguments=("--engine=vllm",)),
    "trtllm": Server(
        "trtllm-serve",
        "trtllm_",
        "/prometheus/metrics",
        arguments=(
            "--engine=trtllm",
            "--engine-arg=--set=return_perf_metrics=true",
            "--engine-arg=--set=enable_iter_perf_stats=true",
        ),
    ),
}
"""By `--engine`."""
