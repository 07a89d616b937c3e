"""Decides from OpenTelemetry's own variables whether spans are sent. If not, none of it is imported."""

import logging
import os
from typing import TYPE_CHECKING

from baton_workers.errors import SetupError

if TYPE_CHECKING:
    from baton.telemetry.spans import Tracing

log = logging.getLogger(__name__)

_PROTOCOLS = ("http/protobuf", "grpc")


def open_tracing() -> "Tracing | None":
    if not _setting("ENDPOINT") or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    if (protocol := _setting("PROTOCOL") or _PROTOCOLS[0]) not in _PROTOCOLS:
        raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be {' or '.join(_PROTOCOLS)}, not {protocol!r}")
    try:
        from baton.telemetry.spans import Tracing
    except ImportError as error:
        # Not a refusal: platforms set the variable for every program that they run.
        log.warning("no spans go to the OTLP endpoint, since Baton's `otel` extra is not installed: %s", error)
        return None
    return Tracing(protocol)


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")
