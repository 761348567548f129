"""How each request begins and ends: its id, an error object for the client, a line in the log, and a count."""

from __future__ import annotations

import asyncio
import logging
import time

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime.server.context import serving_request
from runtime.server.errors import CLIENT_GONE, RESTARTING, ApiError, as_api_error, server_stopping
from runtime.server.metrics import Metrics
from runtime.server.middleware.limits import ClientGoneError
from runtime.server.reasons import reason_for

ID_HEADER = "x-request-id"
_QUIET_ROUTES = ("/health", "/metrics")

logger = logging.getLogger(__name__)


class AccessLogMiddleware:
    """Opens each request's context, logs and counts it, and answers an exception with an error object.

    No exception passes it, since the layers above would log its message. Once `stopping` is set, a cancelled request is
    one that has outlasted the drain.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics, stopping: asyncio.Event, *, echo_id: bool = True) -> None:
        self._app, self._metrics, self._stopping, self._echo_id = app, metrics, stopping, echo_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        began = time.monotonic()
        with serving_request(Headers(scope=scope).get(ID_HEADER, "")) as context:
            reply = _Reply(scope, receive, send, context.id if self._echo_id else None)
            try:
                await self._app(scope, receive, reply.send)
            except ClientGoneError as error:
                _let_go(error)
                reply.status = CLIENT_GONE
            except asyncio.CancelledError:
                if not self._stopping.is_set():
                    reply.status = CLIENT_GONE  # that is how Ray tells of it
                    raise
                context.cancellation.cancel()  # now, as the client may never take the error
                await reply.fail(server_stopping("the server stopped before the reply was whole"))
            except Exception as error:  # noqa: BLE001 (logged, and the client is told)
                told = as_api_error(error)
                reply.reason = reason_for(error, told)
                _let_go(error)
                await reply.fail(told)
            finally:
                self._record(scope, reply, time.monotonic() - began)

    def _record(self, scope: Scope, reply: _Reply, seconds: float) -> None:
        # The route and not the path, in which a client may have written anything.
        route = getattr(scope.get("route"), "path", "-")
        self._metrics.requests.labels(route, reply.status).inc()
        level = logging.INFO if reply.status < 400 or reply.status == CLIENT_GONE else logging.WARNING
        if route in _QUIET_ROUTES and reply.status == 200:
            level = logging.DEBUG
        fields = {
            "address": (scope.get("client") or "-")[0],
            "route": route,
            "status": reply.status,
            "milliseconds": round(1000 * seconds),
            "code": reply.code,
            "reason": reply.reason,
        }
        line = "{address} {route} {status} {milliseconds} ms {code} {reason}".format_map(fields)
        logger.log(level, "%s", line.rstrip(), extra={"fields": fields})


def _let_go(error: BaseException | None) -> None:
    """An error's frames hold the request's body, and often the error itself, which only the collector could free."""
    while error:
        error.__traceback__ = None
        error = error.__context__


class _Reply:
    """Passes one request's reply on with its id, and ends it with an error in whatever way is still open."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, request_id: str | None) -> None:
        self._scope, self._receive, self._deliver, self._id = scope, receive, send, request_id
        self._streaming_events = self._calling = False
        self.status = 0
        self.code = self.reason = ""

    async def send(self, message: Message) -> None:
        if not self.status:
            self.status = message.get("status", 101)
            headers = list(message.get("headers") or ())
            self._streaming_events = Headers(raw=headers).get("content-type", "").startswith("text/event-stream")
            if self._id:
                message = {**message, "headers": [*headers, (ID_HEADER.encode(), self._id.encode())]}
        self._calling = message["type"] in ("websocket.accept", "websocket.send")
        await self._deliver(message)

    async def fail(self, told: ApiError) -> None:
        """A file that has begun is left unfinished, which the client sees as a broken connection."""
        try:
            if not self.status:
                await told.response()(self._scope, self._receive, self.send)
            elif self._streaming_events:
                ending = b"data: %b\n\ndata: [DONE]\n\n" % to_json(told.body())
                await self._deliver({"type": "http.response.body", "body": ending})
            elif self._calling and told.code == server_stopping().code:
                event = to_json({"type": "error"} | told.body()).decode()
                await self._deliver({"type": "websocket.send", "text": event})
                await self._deliver({"type": "websocket.close", "code": RESTARTING, "reason": str(told)})
        except OSError:
            pass  # the client has gone too
        finally:
            self.status, self.code = told.status, told.code
