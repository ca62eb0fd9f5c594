"""The server's Prometheus metrics. No label value comes from a client, so cardinality is bounded."""

import functools

import prometheus_client as prometheus

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self.request_seconds = prometheus.Histogram(
            "torchnmt_request_seconds",
            "Request latency.",
            ["path", "status"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.get_request_histogram = functools.cache(self.request_seconds.labels)  # `labels` is slow.
        self.source_characters = prometheus.Counter(
            "torchnmt_characters", "Source characters translated.", ["source", "target"], registry=registry
        )
        self.requests_in_flight = prometheus.Gauge(
            "torchnmt_requests_under_way",
            "Requests waiting or being translated.",
            ["lane"],
            registry=registry,
        )
        self.batch_size = prometheus.Histogram(
            "torchnmt_batch_sentences",
            "Sentences in a batch.",
            buckets=[2**exponent for exponent in range(9)],
            registry=registry,
        )
