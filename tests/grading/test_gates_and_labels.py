import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from checkrail import InputError, Policy
from checkrail.grading import grade
from tests.grading.runs import call, policy, run
from tests.support import run_cli

RULES = policy({"id": "no", "kind": "forbid", "tools": "drop"}, groups={"write": "pay"})
# One call in ten is forbidden, and it is not in the run that has a write.
RUNS = [
    run(call("drop"), id="a", outcome=True),
    run(*(call("pay", n=n) for n in range(9)), id="b", outcome=False),
]


@pytest.mark.parametrize(
    ("gate", "code"),
    [
        ("forbidden_transition_rate<=0.1", 0),
        ("forbidden_transition_rate < 10%", 1),
        ("high_risk: forbidden_transition_rate == 0", 0),
        ({"metric": "clean_rate", "min": "51%"}, 1),
        ({"metric": "clean_rate", "min": 1, "high_risk": True}, 0),
        ("pass^1>=0.5", 0),
        ("pass^2>=0", 1),
        ("recovery_success_rate>=0", 1),
    ],
)
def test_gates_decide_the_exit_code_and_one_without_data_fails(gate, code):
    assert grade(RUNS, RULES, gates=[gate]).exit_code == code
    assert grade(RUNS, RULES | {"gates": [gate]}).exit_code == code


def test_a_gate_is_not_met_by_what_the_record_hides():
    rules = policy({"id": "big", "kind": "forbid", "tools": "pay", "when": {"args.n": {"gt": 5}}})
    report = grade(
        run({"type": "tool_call", "tool": "pay"}), rules, gates="forbidden_transition_rate<=0"
    )
    assert report.exit_code == 1 and "1 more undecided" in report.summary["gates"][0]["reason"]


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ("loop_rat<=0.1", "did you mean 'loop_rate'"),
        ("loop_rate<=5", "0.95 or 95%"),
        ("loop_rate", "expected a gate such as"),
        ("{metric: loop_rate}", "needs one of min"),
        ("{metric: loop_rate, maxx: 1}", "did you mean 'max'"),
    ],
)
def test_a_bad_gate_is_named_with_its_line(gate, message):
    Path("policy.yaml").write_text(f"version: 1\ngates:\n  - {gate}\n")
    with pytest.raises(InputError, match=f"policy.yaml:3: .*{message}"):
        Policy.load("policy.yaml")


def test_gates_leave_the_policys_digest_alone():
    assert Policy.load(RULES).digest == Policy.load(RULES | {"gates": ["loop_rate<=0"]}).digest


def test_junit_fails_the_runs_or_with_gates_the_gates():
    def failed(**options):
        grade([*RUNS, {"what": 1}], RULES, junit="out/junit.xml", **options)
        root = ElementTree.parse("out/junit.xml").getroot()
        assert root.get("errors") == "1" and len(root.findall(".//error")) == 1
        return [case.get("name") for case in root.findall(".//testcase[failure]")]

    assert failed() == ["a"]
    assert failed(gates=["loop_rate<=0", "clean_rate>=1"]) == ["clean_rate >= 1"]


def test_the_command_exits_2_for_an_unreadable_record_whatever_the_gates_say():
    Path("runs.jsonl").write_text("\n".join(map(json.dumps, RUNS)))
    assert run_cli("grade", "runs.jsonl", "--gate", "loop_rate<=0").returncode == 0
    Path("runs.jsonl").write_text("\n".join([*map(json.dumps, RUNS), "{"]))
    done = run_cli("grade", "runs.jsonl", "--gate", "loop_rate<=0", "--json")
    summary = json.loads(done.stdout)["summary"]
    assert (done.returncode, summary["traces"], summary["unreadable"]) == (2, 2, 1)
    assert "error: runs.jsonl:3: not JSON" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "trace_id,outcome\na,false\nb,true\n",
        '\ufeffMay\r\n\r\nNote;Trace ID;Outcome\r\n"x;\r\ny";a;FAIL\r\n;;\r\n; b ;Pass\r\n',
        "id\treward\ra\t0,5\rb\t1.0\r",
        '{"trace_id": "a", "outcome": false}\n\n{"id": "b", "success": 1}\n',
    ],
)
def test_labels_replace_the_recorded_outcome_however_they_were_saved(text):
    Path("labels").write_text(text, newline="")
    assert [each.outcome for each in grade(RUNS, labels="labels").traces] == [False, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,outcome\na,maybe\n", "labels:2: expected an outcome"),
        ("id,outcome\na,1\na,0\n", "labels:3: an earlier line"),
        ("name,grade\na,1\n", "labels: no row names the columns"),
        (
            '{"id": "a", "outcome": true}\n{"id": "b"}\n',
            "labels:2: expected a trace_id and an outcome",
        ),
    ],
)
def test_bad_labels_are_named_with_their_line(text, message):
    Path("labels").write_text(text)
    with pytest.raises(InputError, match=message):
        grade(RUNS, labels="labels")


def test_grading_makes_no_key(monkeypatch, tmp_path):
    monkeypatch.delenv("CHECKRAIL_KEY")
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    assert grade(RUNS, RULES).exit_code == 1
    assert list(tmp_path.iterdir()) == []
