from types import SimpleNamespace

import pytest

from checkrail.policy.lint import mismatches
from tests.policy.kit import policy_of

TOOLS = {
    "refund": SimpleNamespace(type="tool", write=True, argument_names=["order_id", "amount"]),
    "cancel": SimpleNamespace(type="tool", write=True, argument_names=["order_id"]),
    "search": SimpleNamespace(type="tool", write=False, argument_names=None),
}


def machine(initial, *moves):
    transitions = [{"from": start, "call": "refund", "to": to} for start, to in moves]
    return {"kind": "machine", "tools": "refund", "initial": initial, "transitions": transitions}


@pytest.mark.parametrize(
    ("rule", "warning"),
    [
        (
            {"kind": "forbid", "tools": "refnd"},
            "names 'refnd', which matches no tool; did you mean 'refund'?",
        ),
        (
            {"kind": "forbid", "tools": ["refund", "search"], "when": {"args.amont": 1}},
            "reads args.amont, which refund lacks; did you mean 'amount'?",
        ),
        (
            {"kind": "require", "tools": "refund", "after": "cancel", "same": "amount"},
            "reads prior.amount, which cancel lacks; expected one of order_id",
        ),
        (
            {"kind": "repeat", "tools": "$write", "max": 1, "ignore": ["amount", "orderid"]},
            "ignores args.orderid, which none of its tools has; did you mean 'order_id'?",
        ),
        (
            {"kind": "grounded", "tools": "$write", "paths": ["amount", "oder"], "sources": "user"},
            "reads args.oder, which none of its tools has; did you mean 'order_id'?",
        ),
        (
            machine("opn", ("open", "done")),
            "starts in 'opn', which no transition leaves; did you mean 'open'?",
        ),
        (
            machine("new", ("new", "paid"), ("payed", "done")),
            "leaves the state 'payed', which nothing leads to; did you mean 'paid'?",
        ),
    ],
)
def test_a_likely_typo_gets_one_warning_with_the_nearest_name(rule, warning):
    assert list(mismatches(policy_of(rule), TOOLS)) == [f"rule 'r' {warning}"]


def test_replacing_the_default_approval_warns_of_the_writes_left_out():
    policy = policy_of(
        {"id": "write_approval", "kind": "approval", "tools": "refund"}, defaults=True
    )
    (warning,) = mismatches(policy, TOOLS)
    assert warning.endswith("leaves cancel under no approval rule")
