from contextlib import suppress

import pytest

from checkrail import Denied, InputError
from checkrail.testing import (
    assert_before,
    assert_has_span,
    assert_max_count,
    assert_no_tool,
    assert_trajectory,
)

POLICY = {"defaults": False, "rules": [{"id": "no_wipe", "kind": "forbid", "tools": "wipe"}]}


@pytest.fixture
def run(memory_guard):
    guard = memory_guard(POLICY, traces="traces")

    def run(*calls):
        with guard.session() as session:
            session.record("policy_check", "limits", decision="approved")
            for call in calls:
                name, _, who = call.partition(" ")
                with suppress(Denied, ZeroDivisionError):
                    session.call(name, {"who": who}).run(lambda args: 1 / len(args["who"]))
        return guard.traces[-1]

    return run


def test_before_needs_an_earlier_success_about_the_same_thing(run):
    assert_before(run("verify a", "refund a"), "verify", "refund", same="who")
    assert_before(run("refund a"), {"type": "policy_check", "decision": "approved"}, "refund")
    for calls in (["refund a", "verify a"], ["verify b", "refund a"], ["verify", "refund"]):
        trace = run(*calls)
        with pytest.raises(AssertionError, match="verify must come before refund") as failure:
            assert_before(trace, "verify", "refund", same="who")
        [refund] = [span for span in trace.spans if span.name == "refund"]
        assert f"> {refund.seq} tool refund(" in str(failure.value)
        assert refund.span_id in str(failure.value)


def test_a_refused_attempt_counts_unless_told_otherwise(run):
    trace = run("wipe a")
    with pytest.raises(AssertionError, match=r"w\* must not be called"):
        assert_no_tool(trace, "w*")
    assert_no_tool(trace, "wipe", attempts=False)
    assert_no_tool(trace, "wipe", when={"args.who": "b"})


def test_max_count_in_all_and_per_argument(run):
    trace = run("look a", "look b", "look a")
    assert_max_count(trace, "look", 3)
    assert_max_count(trace, "look", 2, per="args.who")
    with pytest.raises(AssertionError, match="more than 2"):
        assert_max_count(trace, "look", 2)


def test_has_span_by_name_or_type(run):
    trace = run("look a")
    for wanted in ("look", "tool", "limits", "guardrail", "policy_check"):
        assert_has_span(trace, wanted)
    assert_has_span(trace, type="policy_check")
    for wanted in ({"name": "approval"}, {"name": "look", "type": "model"}):
        with pytest.raises(AssertionError, match=r'(?s)there is none.*look\(who="a"\)'):
            assert_has_span(trace, **wanted)
    with pytest.raises(AssertionError):
        assert_has_span(trace, "look", status="error")
    with pytest.raises(InputError, match="did you mean 'approval'"):
        assert_has_span(trace, type="aproval")


def test_trajectory_in_each_mode(run):
    trace = run("verify a", "look a", "refund a")
    assert_trajectory(trace, ["verify", "look", {"tool": "refund", "args": {"who": "a"}}])
    assert_trajectory(trace, ["verify", "refund"], match="subsequence")
    assert_trajectory(trace, ["refund", "verify"], match="unordered")
    for calls, match in ((["verify", "refund"], "exact"), (["refund", "verify"], "subsequence")):
        with pytest.raises(AssertionError, match="must match the reference"):
            assert_trajectory(trace, calls, match=match)
    with pytest.raises(AssertionError):
        assert_trajectory(trace, [])


def test_a_path_is_checked_trace_by_trace_and_nothing_is_no_pass(run):
    run("look a")
    run("refund a")
    with pytest.raises(AssertionError, match="fails in 1 of 2 traces"):
        assert_no_tool("traces", "refund")
    with pytest.raises(AssertionError, match="no trace to check"):
        assert_no_tool([], "refund")


def test_what_redaction_hides_is_not_a_pass(run):
    with pytest.raises(AssertionError, match="can't be decided"):
        assert_no_tool(run("mail a@b.org"), "mail", when={"args.who": {"matches": "evil"}})


def test_a_failure_shows_an_imported_run_redacted():
    steps = [{"type": "tool_call", "tool": "mail", "args": {"to": "ada@example.com"}}]
    with pytest.raises(AssertionError, match=r'mail\(to="\[email:'):
        assert_no_tool({"trace_id": "t", "steps": steps}, "mail")


def test_the_fixtures_guard_runs_on_the_fake_clock_and_writes_nothing(
    memory_guard, fake_clock, tmp_path
):
    rule = {"id": "slow", "kind": "limit", "max": 1, "window": "1h"}
    guard = memory_guard({"rules": [rule]})
    ping = guard.tool(lambda: "pong", name="ping")
    with guard.session():
        ping()
        with pytest.raises(Denied):
            ping()
        fake_clock.advance("61m")
        ping()
    assert [span.status for span in guard.trace.spans[1:]] == ["ok", "blocked", "ok"]
    assert list(tmp_path.iterdir()) == []
