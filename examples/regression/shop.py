"""A refund agent, before and after a fix. Plain code stands where a model would decide.

Run this file to record the faulty agent's bad run in ./traces.
"""

import re
from pathlib import Path

from checkrail import Denied, Guard
from checkrail.testing import Turn

guard = Guard(Path(__file__).with_name("policy.yaml"), capture=True, agent="refunds")

ORDERS = {
    "W1": {"status": "delivered", "total": 30, "email": "ada@example.com"},
    "W2": {"status": "in transit", "total": 80, "email": "ada@example.com"},
}
# Each tool's body leaves its name here, so that tests can see that none ran.
BODIES_RUN: list[str] = []


@guard.tool
def get_order(order_id: str) -> dict:
    BODIES_RUN.append("get_order")
    return ORDERS[order_id]


@guard.tool(write=True)
def issue_refund(order_id: str, amount: float, notify: str) -> str:
    BODIES_RUN.append("issue_refund")
    return "refunded"


def answer(text: str, *, checks_status: bool) -> str:
    named = re.search(r"\bW\d+", text)
    if not named:
        return "What is the order number?"
    order = get_order(named[0])
    if checks_status and order["status"] != "delivered":
        return f"Order {named[0]} is {order['status']}. I can refund it once it is delivered."
    try:
        issue_refund(named[0], order["total"], notify=order["email"])
    except Denied:
        return "Sorry, something went wrong."
    return f"I have refunded ${order['total']}."


def fixed_agent(turn: Turn, *, checks_status: bool = True) -> str:
    with guard.session(turn.session_id, actor=turn.actor, context=turn.context) as session:
        session.user(turn.text)
        reply = answer(turn.text, checks_status=checks_status)
        session.final(reply, determined=not reply.endswith("?"))
        return reply


def faulty_agent(turn: Turn) -> str:
    return fixed_agent(turn, checks_status=False)


if __name__ == "__main__":
    print(faulty_agent(Turn("Please refund order W2.", "ticket-812", actor="u17")))
