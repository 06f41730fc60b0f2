"""Prometheus metrics. They are public, so no label has the name of an adapter, a glossary or an account."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fairseq.server.service import TranslationService

MEDIA_TYPE = "text/plain; version=0.0.4"
_DURATION_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, service: TranslationService) -> None:
        self._service, self._registry = service, CollectorRegistry()
        self._requests = Counter(
            "fairseq_requests",
            "Finished requests; 499 is a disconnection",
            ["route", "status"],
            registry=self._registry,
        )
        self._durations = Histogram(
            "fairseq_request_duration_seconds",
            "The duration of successful requests",
            ["route"],
            buckets=_DURATION_BUCKETS,
            registry=self._registry,
        )
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def record_request(self, route: str, status: int, seconds: float) -> None:
        """`route` is a path template, and never the client's text."""
        self._requests.labels(route, status).inc()
        if status < 400:
            self._durations.labels(route).observe(seconds)

    def format_text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        service, cache = self._service, self._service.adapters.get_statistics()
        for name, description, value in (
            ("queue_length", "Unfinished requests, which --max-queue-length limits", service.queue_length),
            ("waiting_sentences", "Sentences that wait to join a batch", service.scheduler.queue_length),
            ("running_sentences", "Sentences in a batch", service.scheduler.running_count),
            ("cached_adapters", "Adapters in the cache", cache.cached_count),
            ("adapter_cache_bytes", "The size of the adapters in the cache", cache.cached_bytes),
        ):
            yield GaugeMetricFamily(f"fairseq_{name}", description, value)
        for name, description, value in (
            ("texts", "Translated texts", service.text_count),
            ("characters", "Translated source characters", service.character_counts.total()),
            ("adapter_loads", "Adapter files that were loaded", cache.load_count),
            ("adapter_load_failures", "Adapter files that could not be loaded", cache.failure_count),
            ("adapter_evictions", "Adapters that were evicted from the cache", cache.eviction_count),
        ):
            yield CounterMetricFamily(f"fairseq_{name}", description, value)
