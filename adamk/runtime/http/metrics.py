"""Prometheus metrics, under the names that vLLM and TensorRT-LLM use where they have one."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from adamk.artifact.artifact import Artifact
from adamk.runtime.serving.api import Statistics
from adamk.version import __version__

PREFIX = "adamk:"
_MODEL = "model_name"
_ROUTED_BY = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
"""Gateways and autoscalers look for these under vLLM's prefix, and a gateway takes a pod without them for full."""
_STEPS = (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 7, 8, 9)
_FINE_MS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, *_STEPS, 10, 12.5, 15, 17.5, 20, 25, 30, 40, 50, 75, 100)
_COARSE_MS = (150, 200, 300, 500, 750, 1e3, 2e3, 5e3, 1e4, 3e4, 6e4, 3e5)


class Metrics(Collector):
    def __init__(self, artifact: Artifact, model: str, is_ready: Callable[[], bool]) -> None:
        self.statistics: Callable[[], Statistics] = Statistics
        """The engine's, once it is there."""
        self.gpu_bytes: Callable[[], int] | None = None
        # Only the event loop adds to these two, and a Counter would take a lock for every token.
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self._artifact, self._model, self._is_ready = artifact, model, is_ready
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

        slo = artifact.slo
        self.first_token = self._histogram("time_to_first_token", "From arrival to the first token.", slo.ttft_ms)
        self.between_tokens = self._histogram("inter_token_latency", "From one token to the next.", slo.tpot_ms)
        self.per_token = self._histogram(
            "request_time_per_output_token", "A request's mean, without its first token.", slo.tpot_ms
        )
        self.whole = self._histogram("e2e_request_latency", "From arrival to the last token.", slo.request_ms)
        self.queued = self._histogram("request_queue_time", "From submission to the start of prefill.", slo.ttft_ms)
        self._successes = self._counter("request_success", "Sequences that ended with an answer.", "finished_reason")
        self._failures = self._counter("request_failure", "Requests that were refused or cut off.", "status")
        # A series that appears only with its first event hides that event from rate().
        for reason in ("stop", "length"):
            self._successes.labels(model, reason)
        for status in (400, 401, 404, 408, 413, 429, 499, 500, 503):
            self._failures.labels(model, status)

    def succeeded(self, finish_reason: str) -> None:
        self._successes.labels(self._model, finish_reason).inc()

    def failed(self, status: int) -> None:
        self._failures.labels(self._model, status).inc()

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        now, artifact = self.statistics(), self._artifact
        identity = {"digest": artifact.digest, "kernel_digest": artifact.kernel_digest, "adamk_version": __version__}
        info = GaugeMetricFamily(f"{PREFIX}artifact_info", "What is being served.", labels=[_MODEL, *identity])
        info.add_metric([self._model, *identity.values()], 1)
        yield info
        gauges = [
            ("ready", "1 while requests are taken.", self._is_ready()),
            ("num_requests_running", "Sequences in prefill or decode.", now.running),
            ("num_requests_waiting", "Sequences in the queue.", now.waiting),
            ("batch_limit", "The most sequences that decode at once.", now.batch_limit),
            ("kv_cache_usage_perc", "The share of pages in use, from 0 to 1.", now.pages_used / (now.pages or 1)),
            ("kv_cache_pages", "Pages in the pool.", now.pages),
            ("kv_cache_pages_used", "Pages that open requests hold.", now.pages_used),
            ("kv_cache_pages_cached", "Free pages that still hold a prefix.", now.pages_cached),
            *([("gpu_memory_bytes", "What PyTorch has reserved.", self.gpu_bytes())] if self.gpu_bytes else []),
        ]
        counters = [
            ("prompt_tokens", "Prompt tokens, as in usage.", self.prompt_tokens),
            ("generation_tokens", "New tokens, as in usage.", self.generation_tokens),
            ("prompt_tokens_cached", "Prompt tokens whose pages were reused.", now.cached_prompt_tokens),
            ("non_finite_logits", "Sequences failed by logits that were not finite.", now.non_finite),
            ("num_preemptions", "Sequences paused because the KV cache was full.", now.preemptions),
            ("spec_decode_num_drafts", "Drafts that were verified.", now.drafts),
            ("spec_decode_num_draft_tokens", "Their tokens.", now.draft_tokens),
            ("spec_decode_num_accepted_tokens", "Those that were kept.", sum(now.accepted_tokens)),
        ]
        for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, meaning, value in values:
                family = kind(PREFIX + name, meaning, labels=[_MODEL])
                family.add_metric([self._model], value)
                yield family
        for name, meaning, value in gauges:
            if name in _ROUTED_BY:
                yield self._as_vllm(name, meaning, value)
        cache = {"block_size": str(artifact.page_tokens), "num_gpu_blocks": str(now.pages)}
        yield self._as_vllm("cache_config_info", "The tokens of a page, and the pages in the pool.", 1, **cache)
        steps = CounterMetricFamily(f"{PREFIX}decode_steps", "By the variant's batch size.", labels=[_MODEL, "batch"])
        for batch in sorted({kernel.batch for kernel in artifact.engine_kernels}):
            steps.add_metric([self._model, str(batch)], now.steps.get(batch, 0))
        yield steps
        name = f"{PREFIX}spec_decode_num_accepted_tokens_per_pos"
        accepted = CounterMetricFamily(name, "By their place in the draft.", labels=[_MODEL, "position"])
        for position, count in enumerate(now.accepted_tokens):
            accepted.add_metric([self._model, str(position)], count)
        yield accepted

    def _as_vllm(self, name: str, meaning: str, value: float, **labels: str) -> Metric:
        family = GaugeMetricFamily(f"vllm:{name}", meaning, labels=[_MODEL, *labels])
        family.add_metric([self._model, *labels.values()], value)
        return family

    def _histogram(self, name: str, meaning: str, slo_ms: float | None) -> Histogram:
        # Rounded, so that 4.1 ms is le="0.0041".
        edges = sorted({round(ms / 1e3, 12) for ms in (*_FINE_MS, *_COARSE_MS, slo_ms) if ms})
        histogram = Histogram(f"{PREFIX}{name}_seconds", meaning, [_MODEL], registry=self._registry, buckets=edges)
        return histogram.labels(self._model)

    def _counter(self, name: str, meaning: str, label: str) -> Counter:
        return Counter(PREFIX + name, meaning, [_MODEL, label], registry=self._registry)
