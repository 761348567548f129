"""The routes that tell about the server."""

from __future__ import annotations

import time

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from runtime.server.json_sse import Json, json_response
from runtime.server.service import service_of

_STARTED = int(time.time())

router = APIRouter()


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    service_of(request).omni.health()
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(generate_latest(service_of(request).metrics), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_model(request)]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request) -> Response:
    """Here as in every request, any name means the one model that is served."""
    return json_response(_model(request))


def _model(request: Request) -> Json:
    service = service_of(request)
    name, voices = service.settings.model_name, service.omni.voices
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "qwen3-omni-runtime", "voices": voices}
