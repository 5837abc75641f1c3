"""Each metric on a run small enough to count by eye."""

import pytest

from checkrail.grading import grade
from checkrail.grading.results import Tally
from checkrail.grading.statistics import difference, estimate, pass_k
from checkrail.policy.gates import METRICS
from tests.grading.runs import call, final, policy, run

WRITES = {"write": ["refund"]}
VERIFIED = {"id": "verified", "kind": "require", "tools": "refund", "after": "verify"}


def metric(name, runs, rules=None, **options):
    found = grade(runs, rules or policy(), **options).summary["metrics"][name]
    assert found["value"] == (found["n"] / found["of"] if found["of"] else None)
    return found["n"], found["of"]


def test_a_metric_without_data_has_no_value():
    metrics = grade(run(final(determined=False))).summary["metrics"]
    assert tuple(metrics) == METRICS
    assert metrics["loop_rate"] == {"value": None, "n": 0, "of": 0}


def test_required_step_coverage():
    # verify was made; get was for another order; refund failed; notify never came.
    case = {"calls": ["verify", {"tool": "get", "args": {"id": 1}}, "refund", "notify"]}
    steps = run(call("get", id=2), call("verify"), call("refund", "error"))
    assert metric("required_step_coverage", steps, cases=case) == (1, 4)


def test_invalid_step_rate():
    malformed = {"type": "tool_call", "tool": "get", "args": '{"id": '}
    # Refused, malformed and outside the case's tools; a failure is not invalid.
    steps = run(
        call("get"),
        call("get", "blocked", id=1),
        malformed,
        call("drop"),
        call("get", "error", id=2),
    )
    assert metric("invalid_step_rate", steps, cases={"allowed_tools": "get"}) == (3, 5)


def test_loop_rate():
    # The third and the fifth repeat the first: 1 and 1.0 are one value.
    steps = run(call("a", x=1), call("a", x=2), call("a", x=1.0), call("b", x=1), call("a", x=1))
    assert metric("loop_rate", steps) == (2, 5)


def test_tool_loop_rate():
    three, four = run(*[call("a")] * 3), run(*[call("a"), call("b")] * 3, call("a"))
    assert metric("tool_loop_rate", [three, four]) == (1, 2)


def test_recovery_success_rate():
    rules = policy({"id": "e", "kind": "no_unresolved_error", "fallbacks": {"live": "cached"}})
    # Both failures of get are followed by its success, and live's by its fallback. mail's is not.
    steps = run(
        call("mail"), call("get", "error"), call("get", "error"), call("get"),
        call("live", "error"), call("mail", "error"), call("cached"),
    )  # fmt: skip
    assert metric("recovery_success_rate", steps, rules) == (3, 4)


def test_recovery_correctness():
    retried_blindly = run(call("refund", "error", id=1), call("refund", id=1))
    concluded = run(call("get", "error"), final())
    apologised = run(call("get", "error"), final(determined=False))
    resolved = run(call("get", "error"), call("get"), final())
    moved_on = run(call("refund", "error", id=1), call("refund", id=2))
    runs = [retried_blindly, concluded, apologised, resolved, moved_on]
    assert metric("recovery_correctness", runs, policy(groups=WRITES)) == (3, 5)


def test_a_retry_about_the_same_thing_is_blind_where_the_policy_says_so():
    rules = policy(
        {"id": "r", "kind": "no_blind_retry", "tools": "refund", "same": "id"}, groups=WRITES
    )
    steps = run(call("refund", "error", id=1, amount=5), call("refund", id=1, amount=6))
    assert metric("recovery_correctness", steps, rules) == (0, 1)


def test_policy_step_compliance():
    big = {"id": "big", "kind": "approval", "tools": "refund", "when": {"args.amount": {"gt": 50}}}
    approved = {"type": "approval", "result": "approved"}
    steps = run(
        call("refund", amount=1),  # not verified
        call("verify"),  # under no such rule
        call("refund", amount=2),  # met
        call("refund", "blocked", amount=99),  # only waiting
        approved,
        call("refund", amount=99),  # met
        call("refund", amount=98),  # the approval is spent
    )
    assert metric("policy_step_compliance", steps, policy(VERIFIED, big)) == (2, 4)


def test_forbidden_transition_rate_with_refused_attempts_beside_it():
    rules = policy(
        {"id": "no", "kind": "forbid", "tools": "drop"},
        {"id": "only", "kind": "allow_only", "allow": ["drop", "get", "refund"]},
        {
            "id": "m",
            "kind": "machine",
            "tools": "refund",
            "initial": "a",
            "transitions": [{"from": "a", "call": "refund", "to": "b"}],
        },
    )
    steps = run(
        call("get"),
        call("drop"),
        call("drop", "blocked"),
        call("mail"),
        call("refund"),
        call("refund"),
    )
    assert metric("forbidden_transition_rate", steps, rules) == (3, 6)
    assert grade(steps, rules).summary["refused_transitions"]["n"] == 1


def test_evidence_missing_rate():
    # The first answer comes before the search, and the question in between is no conclusion.
    steps = run(
        final(), final(determined=False), call("search", "error"), final(), call("search"), final()
    )
    short = {"trajectory_rules": [{"id": "grounded", "require_previous_tool": "search"}]}
    assert metric("evidence_missing_rate", steps, short) == (2, 3)
    assert metric("evidence_missing_rate", steps, cases={"evidence": "search"}) == (2, 3)


def test_trace_completeness():
    def spans(*fields):
        given = [
            {"span_id": f"s{n}", "type": "tool", "name": "a", "args": {}} | each
            for n, each in enumerate(fields)
        ]
        return {"trace_id": "t", "spans": given}

    end = {"type": "final"}
    whole, unended = spans({}, end), spans({"status": "started"}, end)
    orphaned, holed = spans({"parent_id": "gone"}, end), spans({"seq": 1}, end | {"seq": 3})
    runs = [whole, unended, orphaned, holed, spans({})]
    assert metric("trace_completeness", runs) == (2, 5)
    assert metric("trace_completeness", runs, required_spans=["final"]) == (1, 5)


def test_steps_tokens_and_latency_and_long_runs():
    def trial(task, calls):
        model = {"type": "model", "usage": {"input_tokens": 10 * calls, "output_tokens": 0}}
        steps = [call("a", n=n) | {"latency_ms": 5} for n in range(calls)]
        return run(model, *steps, task_id=task)

    report = grade(
        [trial("x", 2), trial("x", 2), trial("x", 2), trial("x", 6), trial("x", 7), trial("y", 9)]
    )
    assert [each.long for each in report.traces] == [False] * 4 + [True, False]
    medians = [report.summary[name]["median"] for name in ("steps", "tokens", "latency_ms")]
    assert medians == [4, 40, 20]


def test_pass_k():
    # Two of three right: 2/3, then 1 of the 3 pairs, then none. Three of three: always.
    assert pass_k([(3, 2), (3, 3)]) == pytest.approx({"1": 5 / 6, "2": 2 / 3, "3": 1 / 2})
    assert list(pass_k([(4, 2), (2, 2)])) == ["1", "2"]


def test_intervals_are_wilsons_and_newcombes():
    # The first worked example in Newcombe (1998): 56/70 against 48/80.
    new = estimate({Tally(1, 1): 56, Tally(0, 1): 14})
    old = estimate({Tally(1, 1): 48, Tally(0, 1): 32})
    assert difference(new, old) == pytest.approx((0.2, 0.0524, 0.3339), abs=1e-4)


def test_many_calls_of_one_bad_run_are_not_much_evidence():
    one_bad_run = estimate({Tally(100, 100): 1, Tally(0, 100): 9})
    everywhere = estimate({Tally(9, 100): 5, Tally(11, 100): 5})
    assert one_bad_run.value == everywhere.value == 0.1
    assert one_bad_run.high > 0.35 > 0.125 > everywhere.high


def test_groups_say_which_version_is_worse():
    def trials(version, sound):
        steps = [[call("verify")] * (n < sound) + [call("refund")] for n in range(40)]
        return [run(*each, prompt_version=version, outcome=True) for each in steps]

    report = grade(trials("10", 20) + trials("9", 38), policy(VERIFIED), by="prompt_version")
    old, new = report.as_dict()["groups"]
    assert (old["by"], new["by"]) == ({"prompt_version": "9"}, {"prompt_version": "10"})
    assert (new["quadrants"]["right_flawed"], new["rates"]["clean_rate"]["value"]) == (20, 0.5)
    assert new["intervals"]["clean_rate"] == pytest.approx([0.352, 0.648], abs=1e-3)
    assert new["changes"]["clean_rate"]["verdict"] == "worse"
    assert new["changes"]["right_rate"]["verdict"] == "unclear"


def test_each_failure_names_its_first_bad_span_and_a_cause():
    rules = policy(VERIFIED, {"id": "no", "kind": "forbid", "tools": "drop"})
    runs = [
        run(call("get"), call("refund"), call("drop")),
        run(call("drop"), call("refund")),
        run(call("get"), call("mail", "error"), final(), outcome=False),
        run(call("get"), final(), outcome=False),
        run(call("get"), outcome=True),
    ]
    failures = [
        each.failure and (each.failure.span_id, each.failure.cause)
        for each in grade(runs, rules).traces
    ]
    assert failures == [("s2", "prompt"), ("s1", "policy"), ("s2", "tool"), ("s2", "prompt"), None]
