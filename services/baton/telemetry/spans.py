"""A span for each request, under its caller's, and within it one for each stage. They hold no text of a user's."""

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from baton import __version__
from baton.router.order import Order, Stage, Trace
from baton.telemetry.requests import MeteredTrace, RequestMetrics
from baton_protos.v1.worker_pb2 import Progress


class Tracing:
    """Spans leave in batches from another thread, and are dropped if the collector does not keep up."""

    def __init__(self, protocol: str) -> None:
        ours = Resource.create({"service.name": "baton", "service.version": __version__})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(GrpcExporter() if protocol == "grpc" else HttpExporter()))
        self._tracer = self._provider.get_tracer("baton", __version__)

    def trace(self, order: Order, metrics: RequestMetrics) -> Trace:
        return _SpannedTrace(order, metrics, self._tracer)

    def close(self) -> None:
        self._provider.shutdown()


class _SpannedTrace(MeteredTrace):
    def __init__(self, order: Order, metrics: RequestMetrics, tracer: Tracer) -> None:
        super().__init__(order, metrics)
        caller = TraceContextTextMapPropagator().extract({"traceparent": order.traceparent})
        attributes: dict[str, str | int] = {
            "baton.request.id": order.id,
            "gen_ai.usage.input_tokens": len(order.prompt),
        }
        self._tracer, self._tokens = tracer, 0
        self._request = tracer.start_span("generate", caller, SpanKind.SERVER, attributes)
        self._span: Span = INVALID_SPAN  # Of the current stage.

    def enter(self, stage: Stage, worker: str = "") -> None:
        super().enter(stage, worker)
        self._span.end()
        attributes = {"baton.worker": worker} if worker else None
        self._span = self._tracer.start_span(stage, set_span_in_context(self._request), attributes=attributes)

    def advance(self, progress: Progress) -> None:
        super().advance(progress)
        if progress.token_ids and not self._tokens:
            self._request.add_event("first token", {"baton.cached_tokens": progress.cached_tokens})
        self._tokens += len(progress.token_ids)

    def hand_off(self, size_bytes: int, seconds: float) -> None:
        super().hand_off(size_bytes, seconds)
        self._request.add_event("hand-off", {"baton.bytes": size_bytes, "baton.seconds": seconds})

    def fail_over(self, worker: str) -> None:
        super().fail_over(worker)
        self._span.set_status(StatusCode.ERROR, "the worker was lost")
        self._request.add_event("failover", {"baton.worker": worker})

    def end(self, status: str) -> None:
        super().end(status)
        self._span.end()
        self._request.set_attributes({"baton.status": status, "gen_ai.usage.output_tokens": self._tokens})
        if status not in ("OK", "CANCELLED"):
            self._request.set_status(StatusCode.ERROR, status)
        self._request.end()
