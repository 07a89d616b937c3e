"""How a gateway presents its model, and whom it serves."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from baton_workers.errors import SetupError

TOOL_PARSERS = ("auto", "qwen", "hermes")
REASONING_PARSERS = ("auto", "off")

_KEY = re.compile(r"[!-~]{1,1024}")  # What both an HTTP header and gRPC metadata can carry.


@dataclass(frozen=True)
class GatewayConfig:
    """docs/cli.md describes each field, under the name of its flag. Raises SetupError."""

    served_model_names: tuple[str, ...] = ()  # Without any, the model goes by the name that it was loaded by.
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tool_parser: str = "auto"
    reasoning_parser: str = "auto"
    max_streams: int = 8192

    def __post_init__(self) -> None:
        admin_keys = () if self.admin_key is None else (self.admin_key,)
        for flag, keys in (("--api-key", self.api_keys), ("--admin-key", admin_keys)):
            if not all(map(_KEY.fullmatch, keys)):
                raise SetupError(f"{flag} must be 1 to 1,024 printable ASCII characters, with no spaces")
        if self.admin_key in self.api_keys:
            raise SetupError("--admin-key must differ from every --api-key")
        if not all(self.served_model_names):
            raise SetupError("--served-model-name is empty")
        if self.tool_parser not in TOOL_PARSERS:
            raise SetupError(f"--tool-parser must be one of {', '.join(TOOL_PARSERS)}")
        if self.reasoning_parser not in REASONING_PARSERS:
            raise SetupError(f"--reasoning-parser must be one of {', '.join(REASONING_PARSERS)}")
        if self.max_streams < 1:
            raise SetupError("--max-streams must be at least 1")
        self.tls_context()  # So that a bad file is found before any model loads.

    def tls_context(self) -> ssl.SSLContext | None:
        if not self.tls_cert and not self.tls_key:
            return None
        if not self.tls_cert or not self.tls_key:
            raise SetupError("--tls-cert and --tls-key go together")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")  # With none, OpenSSL would prompt.
        except OSError as error:
            raise SetupError(
                f"--tls-cert {self.tls_cert} and --tls-key {self.tls_key} must be a PEM certificate chain and its "
                f"unencrypted key: {error.strerror}"
            ) from None
        return context
