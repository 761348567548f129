"""How each request ended: an error object for the client, a line in the log, and a count."""

from __future__ import annotations

import logging
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime.server.errors import as_api_error
from runtime.server.metrics import Metrics
from runtime.server.middleware.limits import ClientGoneError

CLIENT_GONE = 499  # nginx's status for it
_QUIET_ROUTES = ("/health", "/metrics")

logger = logging.getLogger(__name__)


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("runtime").setLevel(logging.INFO)


class AccessLogMiddleware:
    """Logs and counts each request, and answers an exception with an error object.

    No exception passes it, since the layers above would log its message.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        began, status = time.monotonic(), 0

        async def noting(message: Message) -> None:
            nonlocal status
            status = status or message.get("status", 101)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except ClientGoneError:
            status = CLIENT_GONE
        except Exception as error:  # noqa: BLE001 (logged, and the client is told)
            refusal = as_api_error(error)
            if not status:  # or else the reply is left unfinished, which the client sees as a broken connection
                await refusal.response()(scope, receive, send)
            status = refusal.status
        # The route and not the path, in which a client may have written anything.
        route = getattr(scope.get("route"), "path", "-")
        self._metrics.requests.labels(route, status).inc()
        level = logging.DEBUG if route in _QUIET_ROUTES and status == 200 else logging.INFO
        address = (scope.get("client") or "-")[0]
        return logger.log(level, "%s %s %d %.0f ms", address, route, status, 1000 * (time.monotonic() - began))
