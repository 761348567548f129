"""Who may ask. It is settled from the headers alone, for requests and WebSockets alike."""

from __future__ import annotations

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from runtime.server.errors import ApiError
from runtime.server.settings import Settings

KEYLESS_PATHS = {"/health", "/", "/page.js"}
KEY_PROTOCOL = "openai-insecure-api-key."  # a browser cannot set a WebSocket's headers, so it offers a subprotocol


def route_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))


class AuthMiddleware:
    """Refuses a foreign origin and a wrong API key, or, on a server with no keys, an unknown host name."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._origins = app, settings.allowed_origins
        self._hosts = {"localhost", *(host.lower() for host in settings.allowed_hosts)}
        self._keys = [key.encode() for key in settings.api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            host = headers.get("host", "").lower()
            self._check_origin(headers.get("origin"), host)
            if not self._keys:
                self._check_host(host)
            elif scope["type"] != "http" or route_path(scope) not in KEYLESS_PATHS:
                self._check_key(headers.get("authorization", ""), scope.get("subprotocols", []))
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

    def _check_key(self, authorization: str, protocols: list[str]) -> None:
        scheme, _, token = authorization.partition(" ")
        offered = [token.strip()] if scheme.lower() == "bearer" else []
        offered += [name.removeprefix(KEY_PROTOCOL) for name in protocols if name.startswith(KEY_PROTOCOL)][:1]
        if not any(hmac.compare_digest(given.encode(), key) for given in offered for key in self._keys):
            raise ApiError(401, "the API key is wrong or missing: send Authorization: Bearer KEY", "invalid_api_key")
