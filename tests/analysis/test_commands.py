import json
from pathlib import Path

import pytest

from checkrail import InputError
from checkrail.analysis import graph, verify
from checkrail.grading import Grader, load_runs
from tests.analysis.test_claims import BROKEN, CHECKED, ONCE, machine, policy_of, rule
from tests.support import run_cli


def saved(policy):
    Path("policy.json").write_text(json.dumps(policy))
    return "policy.json"


def test_verify_exits_0_and_says_what_it_covered_and_could_not_model():
    shown = run_cli("verify", saved(policy_of(ONCE, machine(), rule("custom"))))
    assert shown.returncode == 0
    for words in ("in every state", "under machine", "up to 2 at once", "custom rule 'custom'"):
        assert words in shown.stdout


def test_a_broken_claim_exits_1_and_writes_a_trace_that_the_mended_policy_fails():
    policy = policy_of(CHECKED | {"id": "../a\x1b[2J"}, machine())
    shown = run_cli("verify", saved(policy), "--out", "broken")
    assert shown.returncode == 1
    assert '2. refund(order_id="order_id-1"), approved, ends ok' in shown.stdout
    assert "\x1b" not in shown.stdout

    (file,) = Path("broken").iterdir()
    (run,) = load_runs(file)
    assert Grader(policy)(run).process == "pass"
    mended = Grader(policy_of(CHECKED, machine(), rule("require", after="check")))
    assert [violation.rule for violation in mended(run).violations] == ["require"]


@pytest.mark.parametrize(("claim", "rules", "calls"), BROKEN.values(), ids=BROKEN)
def test_grade_reads_each_sequence_and_finds_no_rule_broken(claim, rules, calls):
    policy = policy_of(claim, *rules)
    Path("it.jsonl").write_bytes(verify(policy).claims[0].sequence.as_jsonl())
    grades = list(map(Grader(policy), load_runs("it.jsonl")))
    assert {grade.process for grade in grades} == {"pass"}
    assert sum(grade.tool_calls for grade in grades) == sum(name != "user" for name, _ in calls)


def test_strict_fails_on_a_claim_that_is_only_bounded():
    policy = policy_of({"never": "refund", "more_than": 30}, rule("limit", max=30, window="1d"))
    policy["claims"][0]["window"] = "1d"
    shown = run_cli("verify", saved(policy), "--max-steps", "400", "--strict", "--json")
    report = json.loads(shown.stdout)
    assert (shown.returncode, report["ok"]) == (1, True)
    assert report["claims"][0]["status"] in ("bounded", "undecided")


@pytest.mark.parametrize("command", ["verify", "graph"])
def test_a_bad_policy_exits_2_naming_its_line(command):
    Path("policy.yaml").write_text("claims:\n  - {id: a, nevr: refund}\n")
    shown = run_cli(command, "policy.yaml")
    assert shown.returncode == 2
    assert "policy.yaml:2: claim 'a': nevr: unknown key; did you mean 'never'?" in shown.stderr


def test_a_search_needs_room_for_one_call():
    with pytest.raises(InputError, match="parallel must be a positive integer"):
        verify({}, parallel=0)


def test_graph_draws_each_state_and_transition():
    assert graph(policy_of(ONCE, machine())).splitlines() == [
        "stateDiagram-v2",
        '    state "machine, per args.order_id" as m1',
        "    state m1 {",
        '        state "new" as m1_s1',
        '        state "due" as m1_s2',
        '        state "paid" as m1_s3',
        "        [*] --> m1_s1",
        "        m1_s1 --> m1_s2: look where result.status eq 'delivered'",
        "        m1_s2 --> m1_s3: refund",
        "    }",
    ]


def test_names_in_a_graph_stay_text():
    name = '"\n<b>%%{x}; direction LR'
    moves = [{"from": name, "call": "$write", "to": "end"}]
    lines = graph({"rules": [machine(initial=name, transitions=moves)]}).splitlines()
    assert lines[3].strip() == (
        'state "#34;#92;n#60;b#62;#37;#37;#123;x#125;#59; direction#32;LR" as m1_s1'
    )
