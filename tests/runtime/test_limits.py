import asyncio
import sys

import pytest

from checkrail import Denied, Guard
from tests.runtime.kit import guard_with, race, refusal, spans_of, statuses

THREE_CALLS = {"id": "cap", "kind": "limit", "max": 3}
BUDGET = {"id": "spend", "kind": "limit", "tools": "refund", "sum": "args.amount", "max": 500}


def test_sixteen_threads_against_a_limit_of_three_run_three_bodies():
    guard, ran = guard_with(THREE_CALLS), []
    work = guard.tool(name="work")(lambda n: ran.append(n))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(10):
            ran.clear()
            with guard.session() as session:
                race(session, 16, work)
            assert len(ran) == 3
    finally:
        sys.setswitchinterval(interval)


async def test_fifty_tasks_against_a_limit_of_three_run_three_bodies():
    guard, ran = guard_with(THREE_CALLS), []

    @guard.tool
    async def work(n):
        await asyncio.sleep(0)
        ran.append(n)

    async with guard.session():
        results = await asyncio.gather(*map(work, range(50)), return_exceptions=True)
    assert len(ran) == 3
    assert sum(isinstance(result, Denied) for result in results) == 47


def test_invalid_amounts_are_refused_and_leave_the_budget_whole():
    guard = guard_with(BUDGET)
    refund = guard.tool(name="refund")(lambda amount: amount)
    with guard.session():
        for amount in (-1000, float("nan"), None, True, float("inf"), "ten", 1400):
            assert refusal(refund, amount).rule == "spend"
        assert refund(500) == 500
        assert refusal(refund, 0.01)


def test_an_amount_over_the_cap_is_refused_by_position_by_keyword_and_as_the_default():
    guard = guard_with(BUDGET)

    @guard.tool
    def refund(order, amount=900):
        raise AssertionError("ran")

    with guard.session():
        denials = [
            refusal(refund, "o", 900),
            refusal(refund, amount=900.0, order="o"),
            refusal(refund, "o"),
        ]
    assert [denial.rule for denial in denials] == ["spend"] * 3
    assert len({span["args_hash"] for span in spans_of()}) == 1


async def test_cancelled_calls_still_count_and_every_span_ends():
    guard, started = guard_with(THREE_CALLS), []

    @guard.tool
    async def work(n):
        started.append(n)
        await asyncio.Event().wait()

    async with guard.session():
        for n in range(6):
            task = asyncio.create_task(work(n))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
    assert started == [0, 1, 2]
    assert statuses() == ["cancelled"] * 3 + ["blocked"] * 3


def test_a_policy_that_only_adds_a_cap_still_needs_approval_for_writes():
    guard = Guard({"rules": [BUDGET]})
    refund = guard.tool(name="refund", write=True)(lambda amount: amount)
    with guard.session():
        assert refusal(refund, 5).rule == "write_approval"


def test_the_fourth_identical_call_is_refused_citing_the_earlier_spans():
    guard = Guard()
    look = guard.tool(name="look")(lambda key: key)
    with guard.session() as session:
        *allowed, denial = [refusal(look, key) for key in "ABABABA"]
        session.user("try again")
        assert look("A") == "A"
    assert allowed == [None] * 6
    spans = spans_of()
    assert (denial.rule, denial.span_id) == ("no_loop", spans[6]["span_id"])
    assert all(span["span_id"] in str(denial) for span in spans[0:6:2])


def test_polling_runs_on_while_its_result_changes():
    guard = guard_with({"id": "loop", "kind": "repeat", "max": 3, "reset_on": ["new_result"]})
    progress = iter([*range(10), 9, 9, 9])
    poll = guard.tool(name="poll")(lambda: next(progress))
    with guard.session():
        assert [poll() for _ in range(12)][-4:] == [8, 9, 9, 9]
        assert refusal(poll).rule == "loop"


@pytest.mark.parametrize("fault", ["raises", "is running", "verifies another"])
def test_only_a_finished_verification_of_this_customer_unlocks_a_refund(fault):
    rule = {"id": "verified", "kind": "require", "tools": "refund", "after": "verify"}
    guard, seen = guard_with(rule | {"same": ["customer"]}), []
    refund = guard.tool(name="refund")(lambda customer: "done")
    hand_off = guard.tool(name="hand_off")(lambda: "transferred")

    @guard.tool
    def verify(customer, fault=None):
        if fault == "raises":
            raise TimeoutError
        if fault == "is running":
            seen.append(refusal(refund, customer))

    with guard.session():
        if fault == "raises":
            with pytest.raises(TimeoutError):
                verify("c1", fault)
        else:
            verify("c2" if fault == "verifies another" else "c1", fault)
        seen.append(refusal(refund, "c1"))
        assert seen[0].rule == "verified"
        assert hand_off() == "transferred"
        verify("c1")
        assert refund("c1") == "done"
