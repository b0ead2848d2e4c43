"""Prometheus metrics. Label values never come from client input."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

LATENCY_BUCKETS_S = (0.02, 0.05, 0.1, 0.2, 0.32, 0.5, 1, 2, 5)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("dondo_requests", "Completed requests.", ["route", "status"], registry=registry)
        self.audio_seconds = Counter("dondo_audio_seconds", "Audio transcribed.", ["model", "kind"], registry=registry)
        self.restarts = Counter("dondo_worker_restarts", "Worker process restarts.", ["model"], registry=registry)
        self.model_up = Gauge("dondo_model_up", "Whether a model is ready.", ["model"], registry=registry)
        self.streams = Gauge("dondo_streams", "Open streams.", ["model"], registry=registry)
        self.capacity = Gauge("dondo_stream_capacity", "Maximum concurrent streams.", ["model"], registry=registry)
        self.chunk_latency = Histogram(
            "dondo_chunk_delay_seconds",
            "Latency from receiving a complete chunk to its hypothesis.",
            ["model"],
            buckets=LATENCY_BUCKETS_S,
            registry=registry,
        )
