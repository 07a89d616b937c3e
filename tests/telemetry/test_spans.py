"""Spans, as a collector on loopback receives them."""

import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as stubs

from baton.router.order import Order
from baton.telemetry import Telemetry
from baton_protos.v1.inference_pb2 import GenerateRequest, Sampling
from baton_protos.v1.inference_pb2_grpc import InferenceStub
from baton_protos.v1.snapshot_pb2 import Sampler
from baton_workers.checkpoint.locate import DEMO_FOLDER
from baton_workers.errors import SetupError
from tests.support.clusters import in_process

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def spans_of(request):
    return [span for resource in request.resource_spans for scope in resource.scope_spans for span in scope.spans]


def attributes(span):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}


@pytest.fixture
def over_http(monkeypatch):
    received = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.extend(spans_of(messages.ExportTraceServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield received
        server.shutdown()


@pytest.fixture
def over_grpc(monkeypatch):
    received = []

    class Collector(stubs.TraceServiceServicer):
        def Export(self, request, context):
            received.extend(spans_of(request))
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    stubs.add_TraceServiceServicer_to_server(Collector(), server)
    monkeypatch.setenv(
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    )
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    server.start()
    yield received
    server.stop(None)


def test_a_request_continues_its_callers_trace(over_http):
    request = GenerateRequest(request_id="private", prompt="def private(", sampling=Sampling(max_tokens=5, seed=1))
    with in_process(DEMO_FOLDER) as cluster, grpc.insecure_channel(cluster.address) as channel:
        *_, last = InferenceStub(channel).Generate(request, metadata=[("traceparent", f"00-{TRACE}-{PARENT}-01")])

    *stages, whole = over_http
    assert {span.trace_id.hex() for span in over_http} == {TRACE} and whole.parent_span_id.hex() == PARENT
    assert {span.parent_span_id for span in stages} == {whole.span_id}
    assert [(span.name, attributes(span).get("baton.worker")) for span in stages] == [
        ("queue", None),
        ("prefill", "prefill-0"),
        ("hand-off", "decode-1"),
        ("decode", "decode-1"),
    ]
    assert attributes(whole) == {
        "baton.request.id": last.id,
        "baton.status": "OK",
        "gen_ai.usage.input_tokens": last.usage.prompt_tokens,
        "gen_ai.usage.output_tokens": 5,
    }
    assert "private" not in str(over_http)


def lose_a_request(*traceparents):
    async def run():
        telemetry = Telemetry()
        async with telemetry.watching(asyncio.Event().wait, {}):
            for traceparent in traceparents:
                trace = telemetry.trace(Order("id", [1], Sampler(), traceparent=traceparent))
                trace.enter("decode", "lost")
                trace.fail_over("lost")
                trace.end("UNAVAILABLE")
        return await telemetry.text()

    return asyncio.run(run())


def test_a_bad_parent_starts_a_trace_and_an_unsampled_one_sends_nothing(over_grpc):
    assert "baton_failovers_total 2.0" in lose_a_request("00-nonsense", f"00-{TRACE}-{PARENT}-00")
    stage, whole = over_grpc
    assert not whole.parent_span_id and [event.name for event in whole.events] == ["failover"]
    assert stage.status.code == whole.status.code == whole.status.STATUS_CODE_ERROR


def test_settings_that_cannot_be_honoured_are_named(over_http, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "baton.telemetry.spans", None)
    assert "baton_failovers_total 1.0" in lose_a_request("")
    assert "`otel` extra" in caplog.text and not over_http

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")
    with pytest.raises(SetupError, match="http/protobuf or grpc"):
        Telemetry()
