import json
import pickle
from pathlib import Path

import pytest

from checkrail import Policy, PolicyError
from checkrail.policy.documents import MAX_BYTES
from checkrail.rules import Forbid, Limit, Machine, Require, Transition
from tests.policy.kit import Run, policy_of
from tests.support import ROOT

CAP = """\
version: 1
rules:
  - id: cap
    kind: limit
    tools: pay
    max: 3
"""
CAP_DATA = {"version": 1, "rules": [{"id": "cap", "kind": "limit", "tools": "pay", "max": 3}]}


def load(text):
    Path("p.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Policy.load("p.yaml")


def error_of(text):
    with pytest.raises(PolicyError) as caught:
        load(text)
    return str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CAP,
        CAP.replace("\n", "\r\n"),
        f"# A cap\n\n---\n{CAP}\n\n",
        CAP.replace("max: 3", "<<: {max: 3}"),
        json.dumps(CAP_DATA),
        "\ufeff" + json.dumps({"$schema": "policy.schema.json", **CAP_DATA}, indent="\t"),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(text):
    assert load(text).digest == Policy.load(CAP_DATA).digest


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("wehn: {args.n: 1}", "wehn: unknown key; did you mean 'when'?"),
        ("max: 4", "max: duplicate key, first on line 6"),
        ("action: denny", "action: unknown value 'denny'; did you mean 'deny'?"),
        ("window: 1M", "window: expected a length of time such as 30s, 10m, 2h or 1d, not '1M'"),
        ("sum: arg.n", "sum: a path can't start at 'arg' here; did you mean 'args'?"),
        ("when: {amount: 1}", "when > amount: 'amount' is not a path; did you mean 'args.amount'?"),
        ("when: {args.n: {gtt: 1}}", "when > args.n > gtt: unknown operator; did you mean 'gt'?"),
        ("when: {args.n: {gt: lots}}", "when > args.n > gt: expected a number, a date like"),
        ("when: {args.n: {len: many}}", "when > args.n > len > eq: expected a number or a ref"),
        ("when: {args.n: {ne: {reff: args.m}}}", "when > args.n > ne > reff: unknown key; did"),
        ("when: {args.n: {ref: now, minus: 5}}", "when > args.n > eq > minus: expected a length"),
        ("when: {args.n: {has: emial}}", "when > args.n > has: unknown kind of value 'emial'; did"),
        ("when: {args.n: {matches: '(?=a)'}}", "when > args.n > matches: '(?=a)' is not an RE2"),
        ("when: {args.n: {count: 2}}", "when > args.n > count: expected {where: CONDITION, gt: 1}"),
        ("when: {args.a.*.n: {gt: 1}}", "when > args.a.*.n > gt: args.a.*.n is a list; test its"),
        ("when: {item.n: 1}", "when > item.n: a path can't start at 'item' here"),
        ("when: {result.n: 1}", "when > result.n: a path can't start at 'result' here"),
    ],
)
def test_an_error_names_file_line_rule_and_the_nearest_word(line, message):
    assert error_of(f"{CAP}    {line}\n").startswith(f"p.yaml:7: rule 'cap': {message}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CAP.replace("rules", "rule"), "p.yaml:2: rule: unknown key; did you mean 'rules'?"),
        (CAP.replace("limit", "limits"), "p.yaml:4: rule 'cap': kind: unknown kind 'limits'; did"),
        (CAP.replace("pay", "$writes"), "p.yaml:5: rule 'cap': tools: unknown group '$writes'; di"),
        (CAP.replace("pay", "a, b"), "p.yaml:5: rule 'cap': tools: 'a, b' is one name; write a li"),
        (CAP.replace("    max: 3\n", ""), "p.yaml:3: rule 'cap': 'max' is required"),
        (CAP.replace("tools: pay", "sum: args.n"), "p.yaml:3: rule 'cap': the rule reads args.n,"),
        (CAP + "  - {id: cap, kind: forbid}", "p.yaml:7: rule 'cap': id: another rule has this id"),
        (CAP + "claims: [{id: c, nevr: pay}]", "p.yaml:7: claim 'c': nevr: unknown key; did you"),
        (CAP.replace("pay", "*_order"), "p.yaml:5: not valid YAML or JSON"),
        (CAP.replace("pay", "!!python/name:os.system"), "p.yaml:5: rules > item 1 > tools: the t"),
        (CAP.encode("utf-16"), "p.yaml:1: this is not UTF-8 text"),
        ("", "p.yaml: the file is empty"),
        ("- a", "p.yaml:1: expected a policy"),
    ],
)
def test_a_malformed_file_gets_one_message_with_its_place(text, message):
    assert error_of(text).startswith(message)


@pytest.mark.parametrize("key", ["when", "tools"])
def test_a_key_left_empty_is_an_error_and_not_a_default(key):
    assert f"p.yaml:4: rule 'a': {key}: has no value" in error_of(
        f"rules:\n  - id: a\n    kind: forbid\n    {key}:\n"
    )


def test_a_missing_file_is_a_policy_error():
    with pytest.raises(PolicyError, match=r"none\.yaml: can't be read"):
        Policy.load("none.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (MAX_BYTES + 1), "larger than the limit of 1,000,000 bytes"),
        ("a: " + "[" * 100_000, "nested more than 40 levels deep"),
        ("a: &a [*a]", "nested more than 40 levels deep"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(35)),
            "over 200,000 values",
        ),
    ],
    ids=["size", "nesting", "cycle", "aliases"],
)
def test_a_file_past_a_limit_is_refused(text, message):
    assert message in error_of(text)


def test_a_condition_built_in_python_cannot_nest_without_end():
    when = {}
    when["not"] = when
    with pytest.raises(PolicyError):
        Forbid(id="a", tools="pay", when=when)


def test_three_rules_hold_by_default_and_an_id_replaces_one():
    def kinds(**policy):
        return {rule.id: rule.kind for rule in Policy.load(policy).active_rules}

    assert list(kinds(**CAP_DATA)) == ["cap", "write_approval", "no_loop", "no_blind_retry"]
    assert kinds(rules=[{"id": "no_loop", "kind": "limit", "max": 9}])["no_loop"] == "limit"
    assert kinds(defaults=False) == {}


def test_rules_built_in_python_are_those_of_a_file():
    moves = [{"from": "a", "call": "pay", "to": "b"}]
    built = [
        Limit(id="r", tools="pay", max=3, window="1h"),
        Require(id="r1", tools="pay", after="get"),
        Machine(
            id="r2",
            tools="pay",
            initial="a",
            transitions=[Transition(from_="a", call="pay", to="b")],
        ),
    ]
    written = policy_of(
        {"kind": "limit", "tools": "pay", "max": 3, "window": 3600},
        {"kind": "require", "tools": "pay", "after": "get"},
        {"kind": "machine", "tools": "pay", "initial": "a", "transitions": moves},
    )
    assert Policy(rules=built, defaults=False).digest == written.digest
    with pytest.raises(PolicyError, match="rule 'r': maximum: unknown key; did you mean 'max'"):
        Limit(id="r", maximum=3)


def test_the_shorter_form_is_three_rules_and_no_defaults():
    policy = load("""
trajectory_rules:
  - id: ok_first
    fail_if: {tool_called: pay, unless_previous_step: {type: policy_check, decision: approved}}
  - {id: spin, fail_if_same_tool_repeated_more_than: 2}
  - {id: sourced, require_previous_tool: search}
""")
    run = Run(policy)
    assert len(policy.active_rules) == 3
    assert run.judge("pay").decision == "needs_approval"
    run.record("guardrail", "risk", decision="approved")
    run.call("pay")
    assert run.judge("pay").ids("ask") == ["ok_first"]
    assert run.final().ids("deny") == ["sourced"] and run.final(False).decision == "allow"
    run.call("search", q=1)
    run.call("search", q=2)
    assert run.judge("search", q=3).ids("deny") == ["spin"] and run.final().decision == "allow"


@pytest.mark.parametrize("name", ["airline", "retail", "coding-agent"])
def test_a_policy_that_has_been_used_survives_pickling(name):
    policy = Policy.load(ROOT / "examples" / "policies" / f"{name}.yaml")
    tools = {name for rule in policy.rules for _, name in rule.named_tools()}
    verdicts = [Run(policy).judge(tool) for tool in tools]
    copy = pickle.loads(pickle.dumps(policy))
    assert [Run(copy).judge(tool) for tool in tools] == verdicts
    assert copy.digest == policy.digest


def test_a_changed_copy_of_a_policy_enforces_the_change():
    original = Policy.load({"defaults": False})
    assert original.active_rules == []
    stricter = Policy.load({"rules": [{"id": "never", "kind": "forbid"}]})
    changed = original.model_copy(update={"rules": stricter.rules})
    assert [rule.id for rule in changed.active_rules] == ["never"]
    assert changed.digest != original.digest
