"""Send a guarded session to OpenTelemetry, beneath the request that it serves.

Spans go to OTEL_EXPORTER_OTLP_ENDPOINT if that is set, and else to the console.
"""

import os

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from checkrail import Denied, Guard
from checkrail_integrations.otel import OpenTelemetrySink

has_collector = "OTEL_EXPORTER_OTLP_ENDPOINT" in os.environ
provider = TracerProvider()
provider.add_span_processor(
    BatchSpanProcessor(OTLPSpanExporter() if has_collector else ConsoleSpanExporter())
)
guard = Guard(agent="support", sinks=[OpenTelemetrySink(provider)])


@guard.tool
def get_order(order_id: str) -> dict[str, str]:
    return {"status": "delivered", "email": "mia@example.com"}


@guard.tool(write=True)
def issue_refund(order_id: str, amount: float) -> str:
    return "refunded"


with provider.get_tracer("shop").start_as_current_span("POST /chat"), guard.session("ticket-812"):
    get_order("W1")
    try:
        issue_refund("W1", 80)
    except Denied as denial:
        print(denial)

provider.shutdown()
