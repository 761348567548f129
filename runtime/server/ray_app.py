"""The same application on Ray Serve, one replica a GPU: `serve run runtime.server.ray_app:build model=...`."""

from __future__ import annotations

from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.config import BackpressureConfig, RequestRouterConfig
from ray.serve.metrics import Gauge

from runtime.server.config_file import Arguments
from runtime.server.logs import start_logging
from runtime.server.settings import KEY_VARIABLE, Settings

# Requests with the same X-Session-Id go to the same replica, for as long as it lives and has room.
_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


@serve.ingress()
class Replica:
    """One model and its application, in one Ray actor."""

    def __init__(self, model: str, loading: dict[str, Any], settings: Settings) -> None:
        # The process that deploys has no use for torch.
        from runtime import Omni
        from runtime.server.app import create_app
        from runtime.server.startup import favour_streams

        start_logging(settings)
        self._omni = Omni.from_pretrained(model, **loading)
        self._app = create_app(self._omni, settings, echo_request_id=False)  # Ray's proxy does
        self._gauges: dict[str, Gauge] = {}
        favour_streams()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def check_health(self) -> None:
        """Raises if the engine has failed. A scrape of /metrics reaches just one replica, so Ray is given them too."""
        for family in self._app.state.service.metrics.collect():
            for name, labels, value, *_ in family.samples:
                if name not in self._gauges:
                    self._gauges[name] = Gauge(name, family.documentation, tuple(labels))
                self._gauges[name].set(value, dict(labels))


def build(given: dict[str, Any]) -> serve.Application:
    arguments = Arguments.model_validate(given)
    settings = Settings.serving(arguments.model, **arguments.settings)
    # The proxy's address is Ray's to choose, and on a cluster it is not loopback.
    if not (settings.api_keys or arguments.no_api_key):
        raise ValueError(f"set {KEY_VARIABLE}, or pass no_api_key=true")
    deployment = serve.deployment(
        Replica,
        name="omni",
        num_replicas=arguments.replicas,
        ray_actor_options={"num_gpus": arguments.gpus, "num_cpus": arguments.cpus},
        max_ongoing_requests=settings.max_requests,
        max_queued_requests=settings.max_requests,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=1),
        request_router_config=RequestRouterConfig.model_validate({"request_router_class": _ROUTER}),
        health_check_period_s=2,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config={"enable_access_log": False},
    )
    loading = {"device": "cuda" if arguments.gpus else "cpu"} | arguments.loading
    return deployment.bind(arguments.model, loading, settings)
