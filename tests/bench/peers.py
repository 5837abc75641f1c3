"""What a guarded call is compared with. Nothing here sends anything anywhere."""

import itertools

from edictum import Decision, Edictum, EdictumDenied, OperationLimits, precondition
from edictum.audit import FileAuditSink
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult


class _Discard(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


def otel_runner():
    """One SDK span with three attributes. The provider is not global, so edictum has none."""
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(_Discard()))
    tracer = provider.get_tracer("bench")

    def run(calls):
        for order in range(calls):
            attributes = {"customer_id": "c1", "order": order, "amount": 19.5}
            with tracer.start_as_current_span("quote", attributes=attributes):
                pass
        provider.force_flush()

    return run


def edictum_runner(audit_file, loop):
    """The same four rules and a file sink. Its API is async only."""
    verified = []

    @precondition("delete_user")
    def forbidden(call):
        return Decision.fail("forbidden")

    @precondition("quote")
    def order(call):
        return Decision.pass_() if verified else Decision.fail("order")

    @precondition("quote")
    def cap(call):
        return Decision.fail("cap") if call.args["amount"] > 500 else Decision.pass_()

    guard = Edictum(
        rules=[forbidden, order, cap],
        limits=OperationLimits(10**9, 10**9, {"quote": 10**9}),
        audit_sink=FileAuditSink(audit_file),
    )
    numbers = itertools.count()

    async def quote(order, amount):
        args = {"customer_id": "c1", "order": order, "amount": amount}
        return await guard.run("quote", args, lambda **args: "ok", session_id="bench")

    async def is_refused(call):
        try:
            await call
        except EdictumDenied:
            return True
        return False

    async def see_it_block():
        assert await is_refused(quote(-1, 5))
        await guard.run("verify", {}, lambda: verified.append(True), session_id="bench")
        assert await is_refused(quote(-1, 501))
        assert await is_refused(guard.run("delete_user", {}, lambda: None, session_id="bench"))

    async def run(calls):
        for number in itertools.islice(numbers, calls):
            await quote(number, 19.5)

    loop.run_until_complete(see_it_block())
    return lambda calls: loop.run_until_complete(run(calls))
