"""How a gateway presents its model, and whom it serves."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class GatewayConfig:
    """docs/cli.md describes each field, under the name of its flag."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    admin_key: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tool_parser: str = "auto"
    max_streams: int = 8192
