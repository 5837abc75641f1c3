"""A session's own records in the store, beside what its rules keep.

Every function here runs inside a store's atomic step, so it does no I/O and may be run twice.
"""

from dataclasses import dataclass
from typing import Any

from checkrail.policy.engine import Engine
from checkrail.policy.steps import Ending, Holds, State
from checkrail.trace.errors import InputError

HEAD = "head"
# `[root span id, last seq given out, time of last use]`: all that an ordinary call needs.
CLOCK = "clock"
# The ids of the session's entries under OPEN_CALL and REQUEST in the shared table.
OPEN_CALLS = "open"
REQUESTS = "requests"
OPEN_CALL = "open/"
REQUEST = "request/"


class SessionEnded(Exception):
    """The session was closed, has expired, or its state is gone from the store."""


class WrongActor(Exception):
    """The session belongs to someone else."""


@dataclass(frozen=True, slots=True)
class Entry:
    """What entering a session found or made."""

    head: dict[str, Any]
    is_new: bool
    # Set where a changed context needs an `agent` span of its own.
    context_seq: int | None = None
    # The trace of an idle session that this one replaced.
    expired_trace: str | None = None


def require(state: State, root_id: str) -> None:
    clock = state.session.get(CLOCK)
    if clock is None or clock[0] != root_id:
        raise SessionEnded


def tick(state: State, root_id: str, now: float, count: int = 1) -> int:
    """Give out the session's next number."""
    clock = state.session.get(CLOCK)
    if clock is None or clock[0] != root_id:
        raise SessionEnded
    seq: int = clock[1] + count
    state.session[CLOCK] = [root_id, seq, now]
    return seq


def enter(
    state: State, fresh: dict[str, Any], scene: dict[str, Any] | None, now: float, idle_since: float
) -> Entry:
    """Continue the session, or begin it as `fresh`. `scene` is the context given on this entry."""
    expired = expire(state, idle_since)
    head = state.session.get(HEAD)
    if head is None:
        state.session[HEAD] = fresh
        state.session[CLOCK] = [fresh["root"]["span_id"], 0, now]
        return Entry(fresh, is_new=True, expired_trace=expired)
    if fresh["root"]["actor"] not in (None, head["root"]["actor"]):
        raise WrongActor
    if scene is None or scene["digest"] == head["scene"]["digest"]:
        tick(state, head["root"]["span_id"], now, count=0)
        return Entry(head, is_new=False)
    head = state.session[HEAD] = {**head, "scene": scene}
    return Entry(head, is_new=False, context_seq=tick(state, head["root"]["span_id"], now))


def update_root(state: State, root_id: str, now: float, fields: dict[str, Any]) -> dict[str, Any]:
    """Add fields to the root span, and return it as it now stands."""
    last = tick(state, root_id, now, count=0)
    head = state.session.get(HEAD)
    if fields:
        head = state.session[HEAD] = {**head, "root": head["root"] | fields}
    return {**head["root"], "end_seq": last}


def expire(state: State, idle_since: float) -> str | None:
    """Close an idle session and return its trace id. One with an unsettled write never expires."""
    clock = state.session.get(CLOCK)
    if clock is None or clock[2] >= idle_since or state.session.get(OPEN_CALLS):
        return None
    trace_id: str = state.session.get(HEAD)["root"]["trace_id"]
    close(state)
    return trace_id


def close(state: State) -> None:
    for request_id in state.session.get(REQUESTS, ()):
        state.shared.pop(REQUEST + request_id, None)
    for span_id in state.session.get(OPEN_CALLS, ()):
        if not state.shared.get(OPEN_CALL + span_id, {}).get("outlives_session"):
            state.shared.pop(OPEN_CALL + span_id, None)
    state.session.clear()


def list_add(state: State, key: str, item: str) -> None:
    state.session[key] = [*state.session.get(key, ()), item]


def list_remove(state: State, key: str, item: str) -> None:
    items = state.session.get(key, ())
    if item in items:
        state.session[key] = [other for other in items if other != item]


def open_call(state: State, record: dict[str, Any]) -> None:
    """Note a write, or a call that locks others out, so that any process can settle it."""
    state.shared[OPEN_CALL + record["span_id"]] = record
    list_add(state, OPEN_CALLS, record["span_id"])


def settle(
    state: State, engine: Engine, root_id: str, holds: Holds, ending: Ending, opened: str | None
) -> tuple[int | None, list[dict[str, str]]]:
    """Finish a call. Return its end_seq, which a closed session can't give, and what it moved."""
    assert ending.at is not None
    record = state.shared.get(OPEN_CALL + opened) if opened else None
    if opened and record is None:
        holds = {}  # reconciled meanwhile, or dropped with its session
    elif opened and record and ending.status == "unknown":
        state.shared[OPEN_CALL + opened] = {**record, "status": "unknown"}
    elif opened:
        state.shared.pop(OPEN_CALL + opened, None)
        list_remove(state, OPEN_CALLS, opened)
    try:
        end_seq = tick(state, root_id, ending.at)
    except SessionEnded:
        return None, engine.finish(engine.beyond_session(holds), ending, State({}, state.shared))
    return end_seq, engine.finish(holds, ending, state)


def reconcile(
    state: State, engine: Engine, span_id: str, ending: Ending
) -> tuple[dict[str, Any], int | None, list[dict[str, str]]]:
    """Settle an unknown write. Return its record, the seq of this step, and what it moved."""
    record = state.shared.get(OPEN_CALL + span_id)
    if record is None:
        raise InputError(f"span {span_id!r} is not a write whose outcome is unknown")
    if record["status"] != "unknown":
        raise InputError(f"the write {span_id} is still running, so it can't be reconciled yet")
    return record, *settle(state, engine, record["root_id"], record["holds"], ending, span_id)
