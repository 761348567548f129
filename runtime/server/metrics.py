"""Prometheus metrics, from each reply's timings and the engine's stats."""

from __future__ import annotations

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily

from runtime import Omni, Reply, Usage

_SECONDS = (0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2, 5, 10, 30)
_FACTORS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.75, 1, 1.5, 2, 5)


class Metrics:
    """One server's Prometheus collector. Replies are recorded as they end, and the engine is read at each scrape."""

    def __init__(self, omni: Omni) -> None:
        self._omni, self._registry = omni, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.requests = self._counter("http_requests", "Requests that have ended", "route", "status")
        self.requests_in_progress = self._gauge("http_requests_in_progress", "Requests and WebSockets being served")
        self.open_calls = self._gauge("open_calls", "On /v1/realtime")
        self.held_bytes = self._gauge("http_body_bytes", "Of the requests in progress")
        self._first_audio = self._histogram("first_audio_seconds", "From the start of decoding to the first samples")
        self._first_token = self._histogram("first_token_seconds", "From the start of decoding to the first token")
        self._queued = self._histogram("queue_seconds", "Waiting for a slot and pages")
        self._gaps = self._histogram("audio_gap_seconds", "For which a reply's player ran dry", (0, *_SECONDS))
        self._factor = self._histogram("real_time_factor", "A reply's whole time over that of its audio", _FACTORS)
        self._audio = self._counter("audio_seconds", "Of speech made")
        self._tokens = self._counter("tokens", "Of finished requests; cached ones are among the prompt's", "kind")
        self._in_engine = self._gauge("engine_requests", "In the engine", "state")
        self._free_slots = self._gauge("free_slots", "Requests that could start now")
        self._pages = self._gauge("cache_pages", "Held by requests, or cached for later ones", "model", "state")
        self._host_pages = self._gauge("host_cache_pages", "Of pinned memory, in the second tier", "state")
        self._gauge("cache_capacity_tokens", "Of each model's cache").set(omni.memory.cache_tokens)

    def observe(self, reply: Reply) -> None:
        timings = reply.timings
        self.count(reply.usage)
        if timings.admitted is not None:
            self._queued.observe(max(0.0, timings.admitted - timings.prepared))
        if timings.first_token is not None:
            self._first_token.observe(timings.first_token)
        if timings.first_audio is not None and reply.audio is not None and len(reply.audio):
            seconds = len(reply.audio) / reply.sample_rate
            self._first_audio.observe(timings.first_audio)
            self._gaps.observe(timings.gaps)
            self._factor.observe(timings.finished / seconds)
            self._audio.inc(seconds)

    def count(self, usage: Usage) -> None:
        for kind in ("prompt", "cached", "completion"):
            self._tokens.labels(kind).inc(getattr(usage, f"{kind}_tokens"))

    def collect(self) -> Iterable[Metric]:
        """Raises if the engine has failed."""
        stats = self._omni.health()
        self._free_slots.set(stats.free_slots)
        for state, count in {"running": stats.running, "waiting": stats.waiting, "paused": stats.preempted}.items():
            self._in_engine.labels(state).set(count)
        for model in ("thinker", "talker"):
            for state in ("held", "cached"):
                self._pages.labels(model, state).set(getattr(stats, f"{model}_pages_{state}"))
        self._host_pages.labels("cached").set(stats.host_pages_cached)
        self._host_pages.labels("free").set(stats.host_pages - stats.host_pages_cached)
        hits = CounterMetricFamily("omni_cache_hit_tokens", "Prompt tokens found in the prefix cache", labels=["tier"])
        hits.add_metric(["device"], stats.device_hit_tokens)
        hits.add_metric(["host"], stats.host_hit_tokens)
        return [*self._registry.collect(), hits]

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, namespace="omni", registry=self._registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, namespace="omni", registry=self._registry)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
        return Histogram(name, meaning, namespace="omni", registry=self._registry, buckets=buckets)
