"""The `Fetch` for strangers' requests: public addresses, and only the folders and networks that were allowed."""

from __future__ import annotations

import asyncio
import socket
import time
from contextlib import closing, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

import aiohttp
from aiohttp.abc import AbstractResolver

from runtime import Cancellation, InputError, RequestCancelledError, fetch_within
from runtime.server.settings import Settings

_MAX_REDIRECTS = 5
_HEADERS = {"User-Agent": "qwen3-omni-runtime", "Accept-Encoding": "identity"}
_GLOBAL_IPV6, _NAT64 = ip_network("2000::/3"), ip_network("64:ff9b::/96")
# Clouds keep services for their machines at these, and Python calls them global.
_CLOUD_NETWORKS = ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32")


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv4Address):
        return address.is_global and not address.is_multicast and not any(address in net for net in _CLOUD_NETWORKS)
    inside = IPv4Address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
    return is_public(inside) if inside else address.is_global and address in _GLOBAL_IPV6


class Fetcher:
    """For one request, whose URLs share one allowance of time. It blocks, so it is never called on an event loop."""

    def __init__(
        self, settings: Settings, resolver: AbstractResolver | None = None, cancellation: Cancellation | None = None
    ) -> None:
        self._settings, self._resolver = settings, resolver
        self._cancellation = cancellation or Cancellation()
        self._seconds_left = settings.fetch_timeout
        self._refused = False

    def __call__(self, location: str, limit: int) -> bytes:
        if not location.lower().startswith(("http://", "https://")):
            refusal = "is not a data URI, an http(s) URL, or a file in a folder given to --allow-media-folder"
            return fetch_within(*self._settings.media_folders, refusal=refusal)(location, limit)
        if not self._settings.media_urls:
            raise InputError("this server does not fetch URLs: send the file itself")
        began, self._refused = time.monotonic(), False
        try:
            return self._run(location, limit)
        except asyncio.CancelledError:
            raise RequestCancelledError from None
        except InputError:
            raise
        except TimeoutError:
            raise InputError(f"was not fetched in the {self._settings.fetch_timeout:g} s that URLs may take") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if self._refused:
                raise InputError("is at an address that is not public; see --allow-media-network") from None
            raise InputError(f"cannot be fetched ({type(error).__name__})") from None
        finally:
            self._seconds_left -= time.monotonic() - began

    def _run(self, url: str, limit: int) -> bytes:
        """Not `asyncio.run`, which at its end would wait for a name server that does not answer."""
        with closing(asyncio.new_event_loop()) as loop:
            download = loop.create_task(asyncio.wait_for(self._download(url, limit), self._seconds_left))

            def cancel() -> None:
                with suppress(RuntimeError):  # the loop has just been closed
                    loop.call_soon_threadsafe(download.cancel)

            with self._cancellation.calling(cancel):
                return b"".join(loop.run_until_complete(download))

    async def _download(self, url: str, limit: int) -> list[bytes]:
        connector = aiohttp.TCPConnector(resolver=self._resolver, socket_factory=self._socket_for)
        async with (
            aiohttp.ClientSession(connector=connector, headers=_HEADERS, auto_decompress=False) as session,
            session.get(url, max_redirects=_MAX_REDIRECTS + 1) as response,
        ):
            if response.status != 200:
                raise InputError(f"cannot be fetched: its server answered {response.status}")
            pieces: list[bytes] = []  # joined without the GIL, which a bytearray's copy would hold
            size = 0
            while max(size, response.content_length or 0) <= limit:
                if not (piece := await response.content.readany()):
                    return pieces
                pieces.append(piece)
                size += len(piece)
        raise InputError(f"is larger than the {limit:,} bytes left of the request's limit")

    def _socket_for(self, target: aiohttp.AddrInfoType) -> socket.socket:
        """Every connection starts here, with the very address that it is for, whatever name or redirect led to it."""
        family, kind, protocol, _, (host, *_) = target
        address = ip_address(host)
        if not (is_public(address) or any(address in ip_network(net) for net in self._settings.media_networks)):
            self._refused = True
            raise PermissionError
        return socket.socket(family, kind, protocol)
