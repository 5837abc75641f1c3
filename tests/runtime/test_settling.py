import asyncio
import logging
import resource
import signal
from contextlib import contextmanager

import pytest

from checkrail import AlreadyRan, Denied, Guard, InputError, Policy
from checkrail.rules import Custom
from tests.runtime.kit import guard_with, refusal, spans_of, statuses

NO_RETRY = {"id": "retry", "kind": "no_blind_retry"}
BUDGET = {"id": "spend", "kind": "limit", "tools": "pay", "sum": "args.amount", "max": 100}
ERROR_TEXT = {
    "error_when": {"result": {"matches": "^Error"}},
    "clean_when": {"result": {"contains": "not found"}},
}


def pay_tool(guard, *outcomes, **options):
    outcomes = list(outcomes)

    @guard.tool(write=True, **options)
    def pay(amount):
        outcome = outcomes.pop(0) if outcomes else "paid"
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    return pay


@pytest.mark.parametrize(("happened", "left"), [(True, 40), (False, 100)])
def test_a_write_that_timed_out_is_not_retried_until_it_is_reconciled(happened, left):
    guard = guard_with(NO_RETRY, BUDGET)
    pay = pay_tool(guard, TimeoutError())
    with guard.session("s") as session:
        with pytest.raises(TimeoutError):
            pay(60)
        assert "retry" in refusal(pay, 60).rules
    span_id = spans_of()[0]["span_id"]
    session.reconcile(span_id, happened=happened, by="ops")
    with session:
        assert f"{left} is left" in str(refusal(pay, 101))
        assert (refusal(pay, 60) is None) == (not happened)
        with pytest.raises(InputError, match="not a write whose outcome is unknown"):
            session.reconcile(span_id, happened=False)
    (step,) = spans_of("guardrail")
    assert (step["reconciles"], step["args"], step["by"]) == (
        span_id,
        {"happened": happened},
        "ops",
    )
    assert statuses()[0] == "unknown"


def test_a_write_that_returns_an_error_keeps_its_amount_unless_it_failed_cleanly():
    guard = guard_with(NO_RETRY, BUDGET, settings=ERROR_TEXT)
    outcomes = ["Error: order not found", KeyError(), "Error: gateway timeout"]
    pay = pay_tool(guard, *outcomes, fails_cleanly=LookupError)
    with guard.session():
        pay(60)
        with pytest.raises(KeyError):
            pay(60)
        assert pay(60) == "Error: gateway timeout"
        assert refusal(pay, 60).rules == ["retry", "spend"]
    assert statuses() == ["error", "error", "unknown", "blocked"]


async def test_a_write_cut_off_by_a_timeout_is_unknown():
    guard = guard_with(NO_RETRY)

    @guard.tool(write=True)
    async def pay():
        await asyncio.Event().wait()

    async with guard.session():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pay(), 0.01)
        with pytest.raises(Denied, match="may already have taken effect"):
            await pay()


def test_a_pause_passes_through_and_gives_back_what_the_call_took():
    class Pause(Exception):
        pass

    guard = Guard({"rules": [BUDGET]}, pauses=Pause)
    pay = pay_tool(guard, Pause())
    with guard.session():
        guard.approve(refusal(pay, 100).request.id, by="lead")
        with pytest.raises(Pause):
            pay(100)
        assert pay(100) == "paid"
    assert statuses() == ["blocked", "paused", "ok"]


def test_a_replayed_call_gets_its_earlier_result_but_a_reused_id_runs():
    guard, ran = guard_with(), []

    def pay(session, reply_id, amount=5):
        call = session.call("pay", {"amount": amount}, write=True, call_id="c1", reply_id=reply_id)
        return call.run(lambda args: ran.append(args) or len(ran))

    with guard.session() as session:
        assert [pay(session, reply) for reply in ("r1", "r1", "r2", None, None)] == [1, 1, 2, 3, 4]
        assert pay(session, "r1", amount=6) == 5
    assert spans_of()[1]["replay_of"] == spans_of()[0]["span_id"]


def test_a_replay_whose_result_this_process_lacks_is_told_that_it_already_ran():
    from checkrail.stores.memory import MemoryStore

    store = MemoryStore()

    def pay():
        with guard_with(store=store).session("s") as session:
            return session.call("pay", {}, call_id="c1", reply_id="r1").run(lambda args: "paid")

    assert pay() == "paid"
    with pytest.raises(AlreadyRan, match="already ran"):
        pay()


def test_a_writes_started_line_is_in_the_file_before_its_body_runs():
    guard = guard_with()
    pay = guard.tool(name="pay", write=True)(statuses)
    with guard.session():
        assert pay() == ["started"]


@contextmanager
def room_on_disk():
    """Yields a function that makes every write to a file fail, until the block ends."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_when_the_disk_fills_the_caller_gets_its_result_and_later_writes_are_refused(caplog):
    guard = guard_with(NO_RETRY, BUDGET)

    @guard.tool(write=True)
    def pay(amount):
        if amount == 10:
            fill_the_disk()
        return "paid"

    with guard.session():
        with room_on_disk() as fill_the_disk:
            result, denial = pay(10), refusal(pay, 90)
        assert (result, denial.rule) == ("paid", "trace_unavailable")
        assert pay(90) == "paid"
    assert any(record.levelno == logging.ERROR for record in caplog.records)
    assert statuses() == ["ok", "blocked", "ok"]


def explode(call):
    raise KeyError("tier")


@pytest.mark.parametrize(
    ("predicate", "error"), [(lambda call: None, "NoneType"), (explode, "KeyError")]
)
def test_a_custom_rule_that_fails_refuses_and_is_recorded_as_its_own_error(predicate, error):
    guard = Guard(Policy(defaults=False, rules=[Custom(id="mine", predicate=predicate)]))
    with guard.session():
        assert refusal(pay_tool(guard), 1).rule == "mine"
    assert error in spans_of()[0]["error"]


def test_shadow_mode_records_decisions_asks_nobody_and_counts_what_ran():
    asked = []
    guard = Guard({"rules": [BUDGET]}, mode="shadow", approver=asked.append)
    pay = pay_tool(guard)
    with guard.session():
        assert [pay(amount) for amount in (150, -150, 1)] == ["paid"] * 3
        assert (asked, guard.pending()) == ([], [])
    assert [(span["status"], span["decision"]) for span in spans_of()] == [("ok", "deny")] * 3
    assert pay(1) == "paid"
    assert ["no_session"] in [span["rules"] for span in spans_of()]


def test_a_machines_moves_are_in_the_trace():
    move = {"from": "due", "call": "pay", "to": "paid"}
    guard = guard_with(
        {"id": "m", "kind": "machine", "tools": "pay", "initial": "due", "transitions": [move]}
    )
    pay = pay_tool(guard)
    with guard.session():
        pay(1)
        assert "state 'paid'" in str(refusal(pay, 2))
    assert spans_of()[0]["changes"] == [{"rule": "m", "from": "due", "to": "paid"}]
