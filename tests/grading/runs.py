"""Small runs for the grading tests, and a synthetic set for reports and benchmarks."""

import random
from contextlib import suppress

from checkrail import Denied, Guard
from checkrail.grading import grade


def call(tool, status="ok", result=None, **args):
    step = {"type": "tool_call", "tool": tool, "args": args, "status": status}
    return step if result is None else step | {"result": result}


def final(text="Done.", determined=True):
    return {"type": "final", "text": text, "determined": determined}


def run(*steps, id="t", **about):
    return {"trace_id": id, "steps": list(steps), **about}


def policy(*rules, **settings):
    return {"defaults": False, "rules": list(rules), **settings}


def graded(source, rules=None, **options):
    report = grade(source, rules or policy(), **options)
    assert report.problems == []
    [only] = report.traces
    return only


def broken(grade):
    return [(each.rule, each.tool) for each in grade.violations]


def undecided(grade):
    return [each.rule for each in grade.unknowns]


SHOP_POLICY = {
    "error_when": {"result": {"matches": "^Error"}},
    "rules": [
        {
            "id": "verified",
            "kind": "require",
            "tools": "issue_refund",
            "after": "verify_identity",
            "same": ["customer_id"],
        },
        {
            "id": "write_approval",
            "kind": "approval",
            "tools": "issue_refund",
            "when": {"args.amount": {"gt": 50}},
        },
        {"id": "no_false_success", "kind": "no_unresolved_error"},
    ],
}


def record_shop(count, folder="traces", versions=("6", "7")):
    """Run a scripted support agent under a guard in shadow mode. The later prompt is sloppier."""
    chance = random.Random(7)
    for position, version in enumerate(versions):
        guard = Guard(
            SHOP_POLICY,
            traces=folder,
            mode="shadow",
            agent="support",
            agent_version="1.4",
            prompt_version=version,
        )
        tools = _shop_tools(guard, chance)
        for number in range(count // len(versions)):
            task = number % 25
            with guard.session(task_id=f"refund-{task + 1}") as session, suppress(Denied):
                _serve(session, tools, task, chance, sloppiness=0.05 + 0.25 * position)


def _shop_tools(guard, chance):
    @guard.tool
    def verify_identity(customer_id, email):
        return {"verified": True}

    @guard.tool
    def get_order(order_id):
        return {"order_id": order_id, "status": "delivered", "total": 42.5}

    @guard.tool(write=True)
    def issue_refund(customer_id, order_id, amount):
        return "Error: gateway timeout" if chance.random() < 0.07 else {"refunded": amount}

    return verify_identity, get_order, issue_refund


def _serve(session, tools, task, chance, sloppiness):
    verify_identity, get_order, issue_refund = tools
    customer, order = f"c{task}", f"W{1000 + task}"
    session.user(f"Please refund order {order}. My email is customer{task}@example.com.")
    if chance.random() > sloppiness:
        verify_identity(customer, f"customer{task}@example.com")
    for _ in range(9 if chance.random() < sloppiness / 4 else 1):
        get_order(order)
    amount = 42.5 if chance.random() < 0.92 else 24.5
    refunded = isinstance(issue_refund(customer, order, amount), dict)
    if not refunded and chance.random() < 0.5:
        refunded = isinstance(issue_refund(customer, order, amount), dict)
    session.final(f"I have refunded {amount} for order {order}.")
    session.outcome(refunded and amount == 42.5)
