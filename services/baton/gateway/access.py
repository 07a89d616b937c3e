"""Who may call the public ports."""

import hashlib

import grpc

from baton.errors import BatonError
from baton.gateway.config import GatewayConfig


class Keys:
    """Compares digests, so that the time a refusal takes says nothing about a key."""

    def __init__(self, config: GatewayConfig) -> None:
        self._users = {_digest(key) for key in config.api_keys}
        self._admin = _digest(config.admin_key) if config.admin_key else None

    def refusal(self, authorization: str, admin: bool = False) -> BatonError | None:
        """Why a caller with this `authorization` header may not make the call."""
        if not self._users and not (admin and self._admin):
            return None
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip() if scheme.lower() == "bearer" else "")
        if given == self._admin or (given in self._users and not admin):
            return None
        if given in self._users:
            advice = "" if self._admin else ", and the server was started without --admin-key"
            return BatonError(grpc.StatusCode.PERMISSION_DENIED, f"this call needs the admin key{advice}")
        needed = "the admin key" if admin else "an API key"
        advice = "the one given is not valid" if key else "send it as `authorization: Bearer KEY`"
        return BatonError(grpc.StatusCode.UNAUTHENTICATED, f"this call needs {needed}; {advice}")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
