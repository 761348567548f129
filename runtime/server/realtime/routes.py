"""The WebSocket, its client secrets, and the page."""

from __future__ import annotations

import asyncio
import time
from importlib.resources import files
from typing import Literal

from fastapi import APIRouter, Request, Response, WebSocket
from pydantic import Field

from runtime import BusyError
from runtime.server.errors import ApiError, server_stopping
from runtime.server.json_sse import Fields, Json, json_response, read_body
from runtime.server.middleware.auth import grant_of
from runtime.server.realtime.connection import Connection
from runtime.server.realtime.session import Session
from runtime.server.service import Service, service_of

_PROTOCOL = "realtime"  # browsers offer it beside their key, and need one of the two accepted
_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'"
_PAGE_FILES = {file.name: file for file in files(__package__).joinpath("page").iterdir()}

router = APIRouter()


class _Expiry(Fields):
    """For how long a client secret opens calls."""

    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(default=600, ge=10, le=7200)


class SecretRequest(Fields):
    """The body of a request for a client secret."""

    expires_after: _Expiry = _Expiry()
    session: Json = Field({})


def _check_room(service: Service) -> None:
    if service.stopping.is_set():
        raise server_stopping()
    if service.calls >= service.settings.max_calls:
        raise BusyError(f"the server has its limit of {service.calls:,} calls; try again later")


@router.websocket("/v1/realtime")
async def realtime(websocket: WebSocket) -> None:
    service = service_of(websocket)
    _check_room(service)
    intent = {"type": "transcription"} if websocket.query_params.get("intent") == "transcription" else {}
    session = Session.opening(service).changed(intent | grant_of(websocket).session)
    service.calls += 1
    try:
        call = await asyncio.to_thread(service.omni.live, **service.input_options() | session.settings(service))
        protocol = _PROTOCOL if _PROTOCOL in websocket.scope.get("subprotocols", ()) else None
        await Connection(websocket, service, session, call).run(protocol)
    finally:
        service.calls -= 1


@router.get("/v1/realtime")
async def why_refused(request: Request) -> Response:
    """A browser is never told why its WebSocket was refused, so it asks here."""
    service = service_of(request)
    _check_room(service)
    service.omni.health()
    raise ApiError(426, "this route takes a WebSocket", "upgrade_required")


@router.post("/v1/realtime/client_secrets")
async def create_client_secret(request: Request) -> Response:
    service, asked = service_of(request), await read_body(request, SecretRequest.model_validate)
    session = Session.opening(service).changed(asked.session)
    # A session that no call would take is refused now, to the one who wrote it.
    await asyncio.to_thread(lambda: service.omni.live(**session.settings(service)).close())
    expires_at = int(time.time()) + asked.expires_after.seconds
    secret = service.client_secrets.make(grant_of(request)._replace(session=asked.session), expires_at)
    return json_response({"value": secret, "expires_at": expires_at, "session": session.as_json()})


@router.get("/")
async def page() -> Response:
    html = files(__package__).joinpath("page.html").read_bytes()
    return Response(html, media_type="text/html", headers={"content-security-policy": _POLICY})


@router.get("/page/{name}")
async def page_file(name: str) -> Response:
    if name not in _PAGE_FILES:
        raise ApiError(404, "the page has no such file", "not_found")
    return Response(
        _PAGE_FILES[name].read_bytes(), media_type="text/css" if name.endswith(".css") else "text/javascript"
    )
