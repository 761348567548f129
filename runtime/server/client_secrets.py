"""Short-lived secrets that open calls, so that a browser never holds an API key.

A secret carries its own expiry and session, signed with the key that asked for it. So the server stores nothing, every
replica takes it, and it dies with its key.
"""

from __future__ import annotations

import base64
import hashlib
import hmac
import json
import time
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from runtime.server.errors import ApiError, invalid

_PREFIX = "ek_"
_MAX_CHARACTERS = 7000  # it travels in a header, and a line of one may have 8 KiB


class Grant(NamedTuple):
    """What a request's credentials stand for."""

    key: str  # empty on a server with no keys
    session: dict[str, Any]  # that a call starts with


class ClientSecrets:
    """Makes and reads the secrets of a server's API keys."""

    def __init__(self, keys: Sequence[str]) -> None:
        # Stretched, so that a secret is of no use in guessing a weak key.
        self._signers = {
            key: hashlib.scrypt(key.encode(), salt=b"client secrets", n=1 << 14, r=8, p=1) for key in keys or [""]
        }

    def make(self, grant: Grant, expires_at: int) -> str:
        body = _to_text(zlib.compress(json.dumps([expires_at, grant.session]).encode()))
        secret = f"{_PREFIX}{body}.{self._signature(grant.key, body)}"
        if len(secret) > _MAX_CHARACTERS:
            raise invalid("session", "is too large for a client secret; send the rest with session.update")
        return secret

    def read(self, secret: str) -> Grant | None:
        """None unless it is one of ours. One that has expired is refused by name."""
        body, _, signature = secret.removeprefix(_PREFIX).partition(".")
        for key in self._signers:
            if hmac.compare_digest(signature.encode(), self._signature(key, body).encode()):
                expires_at, session = json.loads(zlib.decompress(base64.urlsafe_b64decode(f"{body}==")))
                if time.time() >= expires_at:
                    raise ApiError(401, "the client secret has expired", "client_secret_expired")
                return Grant(key, session)
        return None

    def _signature(self, key: str, body: str) -> str:
        return _to_text(hmac.digest(self._signers[key], body.encode(), "sha256"))


def _to_text(data: bytes) -> str:
    """A subprotocol may not hold `=` or `/`."""
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
