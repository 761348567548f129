"""Who may ask. It is settled from the headers alone, for requests and WebSockets alike."""

from __future__ import annotations

import hmac
import ipaddress
import re
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime.server.client_secrets import ClientSecrets, Grant
from runtime.server.context import CURRENT
from runtime.server.errors import ApiError
from runtime.server.settings import Settings

KEYLESS_PATH = re.compile(r"/|/health|/page/[\w.]+")
_CALLS_PATH = "/v1/realtime"  # all that a client secret opens
KEY_PROTOCOL = "openai-insecure-api-key."  # a browser cannot set a WebSocket's headers, so it offers a subprotocol


def route_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


def grant_of(connection: HTTPConnection) -> Grant:
    grant: Grant = connection.scope["grant"]
    return grant


class AuthMiddleware:
    """Refuses a foreign origin and a wrong API key, or, on a server with no keys, an unknown host name."""

    def __init__(self, app: ASGIApp, settings: Settings, client_secrets: ClientSecrets) -> None:
        self._app, self._origins = app, settings.allowed_origins
        self._hosts = {"localhost", *(host.lower() for host in settings.allowed_hosts)}
        self._keys, self._client_secrets = settings.api_keys, client_secrets

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            host = headers.get("host", "").lower()
            self._check_origin(headers.get("origin"), host)
            if not self._keys:
                self._check_host(host)
            if scope["type"] != "http" or not KEYLESS_PATH.fullmatch(route_path(scope)):
                scope["grant"] = self._grant(headers.get("authorization", ""), scope)
                CURRENT.get().api_key = scope["grant"].key
        await self._app(scope, receive, send)

    def _check_origin(self, origin: str | None, host: str) -> None:
        """CORS only hides the answer: a page's form or WebSocket would still reach the model."""
        if origin not in (None, f"http://{host}", f"https://{host}", *self._origins) and "*" not in self._origins:
            raise ApiError(403, f"pages from {origin} may not use this server; see --allow-origin", "origin_refused")

    def _check_host(self, host: str) -> None:
        """A page that points its own name at this address is of the same origin. It cannot do that with a number."""
        name = re.sub(r":\d+$", "", host).strip("[]")
        if name not in self._hosts:
            try:
                ipaddress.ip_address(name)
            except ValueError:
                raise ApiError(403, f"this server is not called {name!r}; see --allow-host", "host_refused") from None

    def _grant(self, authorization: str, scope: Scope) -> Grant:
        scheme, _, token = authorization.partition(" ")
        offered = [token.strip()] if scheme.lower() == "bearer" else []
        if protocol := next((name for name in scope.get("subprotocols", ()) if name.startswith(KEY_PROTOCOL)), None):
            written = protocol.removeprefix(KEY_PROTOCOL)
            offered += [written, unquote(written)]  # a subprotocol cannot hold `/` or `=`
        for given in offered:
            if any(hmac.compare_digest(given.encode(), key.encode()) for key in self._keys):
                return Grant(given, {})
            if route_path(scope) == _CALLS_PATH and (grant := self._client_secrets.read(given)):
                return grant
        if self._keys:
            raise ApiError(401, "the API key is wrong or missing: send Authorization: Bearer KEY", "invalid_api_key")
        return Grant("", {})
