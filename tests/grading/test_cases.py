from itertools import combinations, permutations
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkrail import Guard, InputError
from checkrail.grading import Grader, grade, load_runs
from tests.grading.runs import broken, call, final, graded, policy, run, undecided


def matched(made, **case):
    return graded(run(*(call(c) if isinstance(c, str) else c for c in made)), cases=case)


@pytest.mark.parametrize(
    ("calls", "modes"),
    [
        ("abc", {"exact", "subsequence", "unordered", "constraints"}),
        ("axbc", {"subsequence", "unordered", "constraints"}),
        ("cab", {"unordered", "constraints"}),
        ("ab", {"constraints"}),
    ],
)
def test_each_way_to_match_is_looser_than_the_last(calls, modes):
    every = ("exact", "subsequence", "unordered", "constraints")
    assert {mode for mode in every if matched(calls, calls=list("abc"), match=mode).passed} == modes


def test_order_is_free_by_default():
    assert matched("ba", calls=["a", "b"]).matched


def test_a_failure_says_which_step_is_missing_or_out_of_place():
    assert matched("ac", calls=list("abc")).mismatch == "reference step 2, b(), is missing"
    [late] = matched("bcda", calls=list("abcd"), match="subsequence").violations
    assert (late.span_id, late.reason) == (
        "s4",
        "reference step 1, a(), is out of place: it belongs before b",
    )
    [extra] = matched("axb", calls=list("ab"), match="exact").violations
    assert (extra.span_id, extra.reason) == ("s2", "this call of x is not in the reference")
    near = matched(
        [call("a", id=1, amount=5)], calls=[{"tool": "a", "args": {"id": 1, "amount": 6}}]
    )
    assert near.mismatch.endswith("the nearest call differs in amount")


@pytest.mark.parametrize(
    ("wanted", "options", "fits"),
    [
        ({"id": 1}, {}, True),
        ({"id": 2}, {}, False),
        ({"id": True}, {}, False),
        ({"to": {"city": "Oslo"}}, {}, True),
        ({"id": 1}, {"match_args": "exact"}, False),
        ({"id": 1.0}, {"match_args": "exact", "ignore": ["to", "note"]}, True),
        (
            {"id": 1, "to": {"city": "Oslo", "zip": 0}},
            {"match_args": "exact", "ignore": ["note", "to.zip"]},
            True,
        ),
        ({"id": 2}, {"match_args": "ignore"}, True),
    ],
)
def test_arguments_match_exactly_as_a_subset_or_not_at_all(wanted, options, fits):
    made = [call("a", id=1, note="hi", to={"city": "Oslo", "zip": 150})]
    assert matched(made, calls=[{"tool": "a", "args": wanted}], **options).matched is fits
    assert matched(made, calls=[{"tool": "a", "args": wanted, **options}]).matched is fits


def test_a_loose_step_does_not_take_the_call_that_a_strict_one_needs():
    assert matched(
        [call("a", id=1), call("a", id=2)], calls=["a", {"tool": "a", "args": {"id": 1}}]
    ).matched


ARGS = st.dictionaries(st.sampled_from("xy"), st.integers(0, 1))


@settings(max_examples=150)
@given(st.lists(ARGS, max_size=4), st.lists(ARGS, max_size=5))
def test_matching_agrees_with_trying_every_assignment(wanted, made):
    [trace] = load_runs(run(*(call("a", **args) for args in made)))
    for mode, choices in (("unordered", permutations), ("subsequence", combinations)):
        exists = any(
            all(one.items() <= other.items() for one, other in zip(wanted, chosen, strict=True))
            for chosen in choices(made, len(wanted))
        )
        case = {"match": mode, "calls": [{"tool": "a", "args": args} for args in wanted]}
        assert Grader(policy(), cases=case)(trace).matched is exists


def test_a_redacted_argument_matches_with_the_key_and_is_unknown_without(monkeypatch):
    guard = Guard(policy())
    with guard.session() as session:
        session.call("mail", {"to": "ann@example.com"}).run(lambda args: "sent")
    case = {"calls": [{"tool": "mail", "args": {"to": "ann@example.com"}}]}
    assert graded("traces", cases=case).process == "pass"
    monkeypatch.setenv("CHECKRAIL_KEY", "the key of some other deployment")
    assert undecided(graded("traces", cases=case)) == ["case:calls"]


def test_tools_outside_the_case_fail_the_process():
    found = matched(["get_order", "drop"], allowed_tools="get_*")
    assert broken(found) == [("case:tools", "drop")]


@pytest.mark.parametrize(
    ("case", "outcome"),
    [
        ({"answer": "refunded  $80"}, True),
        ({"answer": [80, "W2"]}, False),
        ({"answer": {"matches": r"\$\d+"}}, True),
        ({"state": {"order": {"status": "refunded"}}}, True),
        ({"answer": "80", "state": {"order": {"status": "open"}}}, False),
    ],
)
def test_the_expected_answer_and_state_decide_the_outcome(case, outcome):
    steps = run(
        final("Hello"),
        final("Refunded $80 for W1"),
        state={"order": {"id": 1, "status": "refunded"}},
    )
    found = graded(steps, cases=case)
    assert (found.outcome, found.process, found.passed) == (outcome, "pass", outcome)


def test_an_expected_state_that_was_not_recorded_leaves_the_outcome_unknown():
    assert graded(run(final()), cases={"state": {"a": 1}}).outcome is None


def test_each_run_finds_its_tasks_case_and_unused_cases_are_named():
    Path("cases.yaml").write_text(
        "cases:\n- {task: 1, calls: a}\n- {task: tow, calls: b}\n- {calls: c}\n"
    )
    report = grade(
        [run(call("a"), task_id=1), run(call("a"), task_id="two")], policy(), cases="cases.yaml"
    )
    assert [each.matched for each in report.traces] == [True, False]
    assert report.warnings == ["1 of 3 cases fit no run, such as tow"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cases:\n- task: a\n  cals: [x]\n", r"cases.yaml:3: .*did you mean 'calls'"),
        ("cases:\n- task: a\n  match: unorderd\n", r"cases.yaml:3: .*did you mean 'unordered'"),
        ("- task: a\n- task: a\n", r"cases.yaml:2: .*another case"),
        ("- task: a\n  calls:\n  - {tol: x}\n", r"cases.yaml:3: .*did you mean 'tool'"),
        ("", r"cases.yaml.*"),
    ],
)
def test_a_bad_case_file_is_named_with_its_line(text, message):
    Path("cases.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        grade(run(), cases="cases.yaml")


def judge_giving(score, seen):
    def judge(trace, **options):
        seen.append((trace, options))
        return SimpleNamespace(score=score, reason="because", span_ids=["s1"])

    return judge


@pytest.mark.parametrize(("score", "process"), [(2, "pass"), (0, "fail"), (None, "unknown")])
def test_a_judge_decides_the_match_from_a_redacted_run(score, process):
    seen = []
    case = {"match": "judge", "calls": [{"tool": "mail", "args": {"to": "ann@example.com"}}]}
    found = graded(
        run(call("mail", to="ann@example.com")), cases=case, judge=judge_giving(score, seen)
    )
    assert (found.process, found.judge.score) == (process, score)
    assert seen[0][1]["reference"]["calls"][0]["tool"] == "mail"
    assert "ann@" not in repr(seen)


def test_otherwise_a_judge_neither_fails_nor_saves_a_run():
    rules = policy({"id": "no", "kind": "forbid", "tools": "drop"})
    assert graded(run(call("get")), rules, judge=judge_giving(0, [])).process == "pass"
    assert graded(run(call("drop")), rules, judge=judge_giving(2, [])).process == "fail"
    with pytest.raises(InputError, match="needs a judge"):
        grade(run(), match="judge")
