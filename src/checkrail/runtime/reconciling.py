"""Settling a write whose outcome was unknown."""

from typing import Any

from checkrail.policy.paths import HIDDEN
from checkrail.policy.steps import Ending
from checkrail.runtime import ledger
from checkrail.runtime.ids import new_trace_id
from checkrail.runtime.services import Services
from checkrail.trace.errors import InputError
from checkrail.trace.values import snapshot


def reconcile(
    services: Services, span_id: str, *, happened: bool, by: str | None = None, result: Any = None
) -> None:
    if not isinstance(happened, bool):
        raise InputError(f"happened must be True or False, not {happened!r}")
    store, now = services.store, services.clock()
    services.retry_unsettled()
    found = store.transact("", now, lambda state: state.shared.get(ledger.OPEN_CALL + span_id))
    given = HIDDEN if result is None else snapshot(result)
    ending = Ending("ok" if happened else "error", given, now, reconciled=True)
    record, seq, changes = store.transact(
        found["session_id"] if found else "",
        now,
        lambda state: ledger.reconcile(state, services.engine, span_id, ending),
    )
    span = {
        "session_id": record["shown_session_id"],
        "type": "guardrail",
        "name": "reconcile",
        "reconciles": span_id,
        "args": {"happened": happened},
        "by": by,
        "changes": changes,
    }
    if result is not None:
        span["result"] = services.shown(result)
    if seq is None:  # its session has closed, and so has its trace
        place = {"trace_id": new_trace_id(), "parent_id": None, "seq": 0, "end_seq": 0}
    else:
        place = {
            "trace_id": record["trace_id"],
            "parent_id": record["parent_id"],
            "seq": seq,
            "end_seq": seq,
        }
    services.emit_step(now, place | span)
    services.tracer.flush()
