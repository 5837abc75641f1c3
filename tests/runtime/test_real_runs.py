"""Real agent conversations, played through decorated functions and graded from their trace."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from checkrail import Guard
from tests.support import read_spans, run_cli, shared_data

FINDINGS = {"loop": 1, "know_user": 54, "look_first": 4, "may_cancel": 17, "two_changes": 20}


def calls_with_results(messages):
    """Each result pairs with the oldest unanswered call of its id."""
    waiting = []
    for message in messages:
        waiting += message.get("tool_calls") or []
        if message["role"] == "user":
            yield None, message["content"], None
        elif message["role"] == "tool":
            call = next(each for each in waiting if each["id"] == message["tool_call_id"])
            waiting.remove(call)
            function = call["function"]
            yield function["name"], json.loads(function["arguments"]), message["content"]


@pytest.mark.filterwarnings("ignore::checkrail.PolicyWarning")  # it names retail tools too
def test_shadow_mode_and_then_grading_its_redacted_trace_find_the_known_violations():
    source, policy = shared_data("tau-bench/gpt-4o-airline.json"), shared_data("tau-policy.yaml")
    guard = Guard(policy, mode="shadow")
    for run in json.loads(source.read_text()):
        with guard.session() as session:
            for name, args, result in calls_with_results(run["traj"]):
                if name is None:
                    session.user(args)
                else:
                    tool = guard.tool(
                        lambda _result, **args: _result, name=name, injected="_result"
                    )
                    assert tool(result, **args) == result
            session.outcome(run["reward"] == 1)

    calls = [span for span in read_spans("traces") if span["type"] == "tool"]
    assert len(calls) == 1164
    assert Counter(rule for span in calls for rule in span["rules"]) == FINDINGS

    graded = run_cli("grade", "traces", "--policy", policy, "--json")
    traces = json.loads(graded.stdout)["traces"]
    assert Counter(each["rule"] for trace in traces for each in trace["violations"]) == FINDINGS
    assert Counter(trace["process"] for trace in traces) == {"pass": 148, "fail": 52}
    assert graded.returncode == 1

    emails = set(re.findall(r"[\w.]+@[\w.]+\w", source.read_text()))
    written = "".join(file.read_text() for file in Path("traces").iterdir())
    assert len(emails) > 20
    assert [email for email in emails if email in written] == []
