"""Listing and answering approval requests, from outside the call that made them."""

from checkrail.policy.steps import State
from checkrail.runtime import ledger, requests
from checkrail.runtime.denials import ApprovalRequest
from checkrail.runtime.link import sweep
from checkrail.runtime.requests import Answer
from checkrail.runtime.services import Services
from checkrail.trace.errors import InputError


def pending(services: Services) -> list[ApprovalRequest]:
    sweep(services, services.clock())
    records = services.store.shared_values(ledger.REQUEST)
    return sorted(map(requests.as_request, records), key=lambda request: request.asked_at)


def answer(
    services: Services, request_id: str, *, approved: bool, by: str, reason: str | None = None
) -> None:
    if not isinstance(by, str) or not by.strip():
        raise InputError("by must name who answered, for the audit trail")
    store, now = services.store, services.clock()
    given = Answer(approved, by, reason and services.redactor.redact(str(reason)))
    record = store.transact("", now, lambda state: requests.find(state, str(request_id)))

    def settle(state: State) -> int:
        # Found again, since someone else may have answered in between.
        return requests.answer(state, requests.find(state, record["id"]), given, now)

    seq = store.transact(record["session_id"], now, settle)
    services.emit_step(now, requests.answer_span(record, given, seq))
    services.tracer.flush()
