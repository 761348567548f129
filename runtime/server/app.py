"""The ASGI application."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from runtime import Omni
from runtime.server.middleware.access_log import ID_HEADER, AccessLogMiddleware
from runtime.server.middleware.auth import AuthMiddleware
from runtime.server.middleware.limits import LimitsMiddleware
from runtime.server.pacing import PacedExecutor
from runtime.server.realtime import routes as realtime
from runtime.server.routes import chat, responses, speech, status, transcriptions
from runtime.server.service import Service
from runtime.server.settings import Settings

ROUTERS = (chat.router, responses.router, speech.router, transcriptions.router, realtime.router, status.router)


def create_app(omni: Omni, settings: Settings, *, echo_request_id: bool = True) -> FastAPI:
    """Routes and middleware only raise: `AccessLogMiddleware` answers for them all. The caller closes `omni`."""
    service = Service(omni, settings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        # A thread for each request that wants one, so that a call never waits for another's pictures.
        asyncio.get_running_loop().set_default_executor(PacedExecutor(settings.max_requests, "omni-request"))
        await run_in_threadpool(service.warm_up)  # as uploads are spooled; its first use imports much
        yield

    middleware = [  # outermost first
        Middleware(
            CORSMiddleware,
            settings.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER],
        ),
        Middleware(AccessLogMiddleware, service.metrics, service.stopping, echo_id=echo_request_id),
        Middleware(AuthMiddleware, settings, service.client_secrets),
        Middleware(LimitsMiddleware, settings, service.metrics),
    ]
    app = FastAPI(openapi_url=None, lifespan=lifespan, middleware=middleware, exception_handlers={HTTPException: _pass})
    app.state.service = service
    for router in ROUTERS:
        app.include_router(router)
    return app


async def _pass(_: Request, error: Exception) -> Response:
    raise error
