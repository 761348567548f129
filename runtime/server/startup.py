"""The application on a socket of its own."""

from __future__ import annotations

import asyncio
import ctypes
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
import threading

import uvicorn

from runtime import Omni
from runtime.server.app import create_app
from runtime.server.settings import KEY_VARIABLE, Settings
from runtime.server.websocket import MAX_MESSAGE_BYTES, WebSocketProtocol

_KEEP_ALIVE_SECONDS = 75  # longer than balancers keep a connection, so that it is they who close it
_FAREWELL_SECONDS = 1  # after the drain, for clients to take their errors
_EXIT_SECONDS = 4  # after the drain, for the process to end
_SWITCH_SECONDS = 0.00002
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_LARGEST_HEAP_BLOCK = 8 << 20  # a frame of 1080p fits

logger = logging.getLogger(__name__)


def bind(host: str, port: int, settings: Settings, *, unprotected: bool) -> socket.socket:
    """Before the model loads, so that a mistake shows at once. Connections are refused until `serve` is ready."""
    family, kind, protocol, _, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
    if not (ipaddress.ip_address(address[0]).is_loopback or settings.api_keys or unprotected):
        raise ValueError(f"other machines can reach {address[0]}: set {KEY_VARIABLE}, or pass --no-api-key")
    listener = socket.socket(family, kind, protocol)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Closing a connection waits for its unsent bytes, which a client that has stopped reading would never take.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * settings.client_timeout))
    listener.bind(address)
    return listener


class _Server(uvicorn.Server):
    """uvicorn's server, which also logs its address once it is ready, and tells calls when it is stopping."""

    def __init__(self, config: uvicorn.Config, stopping: asyncio.Event) -> None:
        super().__init__(config)
        self._stopping = stopping

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._stopping.set()
        last_resort = threading.Timer((self.config.timeout_graceful_shutdown or 0) + _EXIT_SECONDS, _exit_now)
        last_resort.daemon = True
        last_resort.start()
        await super().shutdown(sockets)
        if cut_off := self.server_state.tasks:
            await asyncio.wait(cut_off, timeout=_FAREWELL_SECONDS)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        favour_streams()
        for listener in sockets or ():
            host, port, *_ = listener.getsockname()
            logger.info("ready at http://%s:%d", f"[{host}]" if ":" in host else host, port)


def favour_streams() -> None:
    """Settings of the whole process, for once the model is loaded."""
    gc.freeze()  # or each full collection would walk all of torch while streams wait
    # After each system call the event loop waits this long for a busy thread's GIL. Python's own 5 ms add up.
    sys.setswitchinterval(_SWITCH_SECONDS)
    # glibc would come to serve blocks of up to 32 MiB from its heap, where clearing or growing one holds the GIL.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    mallopt(_M_TRIM_THRESHOLD, 8 * _LARGEST_HEAP_BLOCK)  # or it would stay at 128 KiB


def _exit_now() -> None:
    """Python would wait for a thread in a call that nothing can interrupt, such as a look-up or one huge picture."""
    logger.warning("exiting without waiting for the last threads")
    os._exit(0)


def _is_not_cancellation(record: logging.LogRecord) -> bool:
    """uvicorn says how many requests outlasted the drain, and would add a traceback for each."""
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


def serve(omni: Omni, settings: Settings, listener: socket.socket) -> None:
    """Returns after SIGTERM, once the requests in progress have ended or the drain is over."""
    logger.info("the model was %s", omni.startup)
    logging.getLogger("uvicorn.error").addFilter(_is_not_cancellation)
    # Each request takes a socket and one or two descriptors, and the usual soft limit is 1,024.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    app = create_app(omni, settings)
    config = uvicorn.Config(
        app,
        http="h11",  # httptools would hold headers of any size, before any key is checked
        ws=WebSocketProtocol,
        loop="asyncio",
        lifespan="on",
        log_config=None,
        log_level="warning",  # below that it logs paths and queries
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_seconds,
        ws_max_size=min(settings.max_body_bytes, MAX_MESSAGE_BYTES),
        ws_per_message_deflate=False,
    )
    server = _Server(config, app.state.service.stopping)
    # Having drained, uvicorn raises the signal again, which would kill the process before the model is closed.
    signal.signal(signal.SIGTERM, server.handle_exit)
    server.run([listener])
