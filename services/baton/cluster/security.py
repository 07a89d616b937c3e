"""What may listen where without a key, and where the cluster's secrets come from."""

import hmac
import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

from baton_workers.errors import SetupError

_KEY = re.compile(r"[!-~]{1,1024}")  # What gRPC metadata can carry.
_MAX_TOKEN_BYTES = 16 << 10


@dataclass(frozen=True)
class Secrets:
    """They reach actors only as arguments of method calls. Ray stores a constructor's, and shows runtime_env."""

    cluster_key: str | None = field(default=None, repr=False)
    redis: str | None = field(default=None, repr=False)  # Its URL may hold a password.


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach every address that `host` stands for."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def check_cluster_key(key: str | None) -> None:
    if key is not None and not _KEY.fullmatch(key):
        raise SetupError("--cluster-key must be 1 to 1,024 printable ASCII characters, with no spaces")


def key_from_token(token: str) -> str:
    """Every gateway of a cluster arrives at the same key, and one who learns it still lacks Ray's token."""
    return hmac.digest(token.encode(), b"baton cluster key", "sha256").hex()


def ray_auth_is_off() -> bool:
    return os.environ.get("RAY_AUTH_MODE", "token").lower() != "token"


def find_ray_token(token_file: Path | None, *, look_at_home: bool = False) -> str | None:
    """From the file given, or else from where Ray itself would look."""
    if token_file:
        return _read_token(token_file)
    if ray_auth_is_off():
        return None
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        return token
    if path := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return _read_token(Path(path))
    usual = Path.home() / ".ray" / "auth_token"
    return _read_token(usual) if look_at_home and usual.exists() else None


def require_ray_token(token: str | None, host: str, allowed: bool) -> None:
    if not token and not allowed and not is_loopback(host):
        raise SetupError(
            f"Ray at {host} would run code for anyone who can reach it: turn on its token authentication "
            "(RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN or --token-file), or give --allow-unauthenticated"
        )


def _read_token(path: Path) -> str:
    try:
        with path.open("rb") as file:
            token = file.read(_MAX_TOKEN_BYTES).decode("utf-8-sig", "replace").strip()
    except OSError as error:
        raise SetupError(f"cannot read Ray's token from {path}: {error.strerror}") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise SetupError(f"{path} must hold Ray's token and nothing else")
    return token
