import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased

from checkrail import Denied, Guard
from checkrail_integrations.otel import OpenTelemetrySink
from tests.support import ROOT, read_spans


@pytest.fixture
def collector():
    state = SimpleNamespace(bodies=[], reached=threading.Event(), awake=threading.Event())
    state.awake.set()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            state.reached.set()
            state.awake.wait()
            state.bodies.append(body)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        yield state
        state.awake.set()
        server.shutdown()


def provider_for(collector, **options):
    provider = TracerProvider(shutdown_on_exit=False, **options)
    exporter = OTLPSpanExporter(f"{collector.url}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=10))
    return provider


def received(collector):
    return [
        span
        for body in collector.bodies
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def attributes(span):
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes
    }


def shop(*sinks):
    guard = Guard(agent="support", agent_version="1.4", sinks=sinks)

    @guard.tool
    def lookup(email):
        return guard.current_session.traceparent

    @guard.tool(redact=["address"])
    def ship(address, password=""):
        lookup("mia@example.com")
        raise ValueError(f"no such place: {address}")

    @guard.tool(write=True)
    def refund(amount):
        return "done"

    return guard, lookup, ship, refund


def test_spans_arrive_with_the_right_parents_and_attributes_and_no_secret(collector):
    provider = provider_for(collector)
    guard, _, ship, refund = shop(OpenTelemetrySink(provider))
    with (
        provider.get_tracer("host").start_as_current_span("request"),
        guard.session("t1") as session,
    ):
        reply = session.call("create", {"model": "m"}, type="model")
        reply.begin()
        reply.succeed(None, {"provider": "openai", "model": "m-1", "usage": {"input_tokens": 7}})
        with suppress(ValueError):
            ship("12 Elm Street", "hunter2")
        with suppress(Denied):
            refund(80)
    provider.shutdown()
    spans = {span.name: span for span in received(collector)}
    names = {span.span_id: name for name, span in spans.items()}
    assert {name: names.get(span.parent_span_id) for name, span in spans.items()} == {
        "request": None,
        "invoke_agent support": "request",
        "chat m": "invoke_agent support",
        "execute_tool ship": "invoke_agent support",
        "execute_tool lookup": "execute_tool ship",
        "execute_tool refund": "invoke_agent support",
    }
    assert len({span.trace_id for span in spans.values()}) == 1
    for name, expected in {
        "invoke_agent support": {"gen_ai.agent.version": "1.4", "gen_ai.conversation.id": "t1"},
        "chat m": {"gen_ai.provider.name": "openai", "gen_ai.usage.input_tokens": 7},
        "execute_tool ship": {"gen_ai.tool.name": "ship", "error.type": "ValueError"},
        "execute_tool refund": {
            "checkrail.status": "blocked",
            "gen_ai.tool.call.arguments": '{"amount":80}',
        },
    }.items():
        assert {key: attributes(spans[name])[key] for key in expected} == expected
    assert spans["execute_tool ship"].status.code == 2
    for secret in (b"Elm", b"hunter2", b"mia@"):
        assert secret not in b"".join(collector.bodies)


def test_a_session_entered_twice_keeps_one_root_links_the_caller_and_carries_every_line(collector):
    provider = provider_for(collector)
    guard, lookup, _, _ = shop(OpenTelemetrySink(provider))
    with guard.session("t1", traceparent=f"00-{'a' * 32}-{'b' * 16}-01"):
        header = lookup("x")
    with guard.session("t1", traceparent=f"00-{'c' * 32}-{'d' * 16}-01") as session:
        session.outcome(True)
    provider.shutdown()
    spans = received(collector)
    by_id = {span.span_id.hex(): span for span in spans}
    (root,) = (span for span in spans if span.name == "invoke_agent support")
    assert len(by_id) == len(spans)
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == ("a" * 32, "b" * 16)
    assert by_id[header.split("-")[2]].name == "execute_tool lookup"
    assert [link.span_id.hex() for span in spans for link in span.links] == ["d" * 16]
    lines = (json.loads(attributes(span)["checkrail.span"]) for span in spans)
    written = [
        {k: v for k, v in span.items() if k not in ("line", "mac")} for span in read_spans("traces")
    ]
    assert {line["span_id"]: line for line in lines} == {span["span_id"]: span for span in written}


def test_calls_finish_while_the_collector_hangs(collector):
    collector.awake.clear()
    provider = provider_for(collector)
    guard, lookup, _, _ = shop(OpenTelemetrySink(provider))
    for number in range(20):
        with guard.session():
            assert lookup(number)
        assert collector.reached.wait(10)
    assert collector.bodies == []
    collector.awake.set()
    provider.shutdown()
    assert len(received(collector)) == 40


def test_without_content_no_argument_is_sent(collector):
    provider = provider_for(collector)
    guard, lookup, _, _ = shop(OpenTelemetrySink(provider, content=False))
    with guard.session():
        lookup("plain words")
    provider.shutdown()
    assert len(received(collector)) == 2
    assert b"plain words" not in b"".join(collector.bodies)


def test_decisions_are_counted_by_rule_though_the_hosts_sampler_drops_the_spans(collector):
    provider, reader = (
        provider_for(collector, sampler=ParentBased(ALWAYS_OFF)),
        InMemoryMetricReader(),
    )
    guard, lookup, _, _ = shop(OpenTelemetrySink(provider, MeterProvider([reader])))
    with guard.session():
        for _ in range(5):
            with suppress(Denied):
                lookup("x")
    provider.shutdown()
    (metric,) = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    counts = {
        (
            point.attributes["checkrail.decision"],
            point.attributes.get("checkrail.rule"),
        ): point.value
        for point in metric.data.data_points
    }
    assert counts == {("allow", None): 3, ("deny", "no_loop"): 2}
    assert received(collector) == []


def test_without_a_provider_the_sink_does_nothing_and_logs_nothing(caplog):
    guard, lookup, _, _ = shop(OpenTelemetrySink())
    with guard.session():
        assert lookup("x")
    assert caplog.text == ""


def test_the_example_exports_its_session(collector):
    example = ROOT / "examples" / "frameworks" / "otel_export.py"
    environment = os.environ | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
    subprocess.run([sys.executable, example], check=True, env=environment, timeout=120)
    assert {"POST /chat", "invoke_agent support", "execute_tool issue_refund"} < {
        span.name for span in received(collector)
    }
