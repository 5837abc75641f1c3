"""The shop whose state is in format_1.db, and how that file was made.

Every later version must open the file as it is, so it is never made again.
"""

from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

from checkrail import Guard
from tests.runtime.kit import refusal
from tests.stores.kit import die, elsewhere, time_out

FILE = Path(__file__).with_suffix(".db")
KEY = "the key of the format 1 store"
THEN = 1_800_000_000.0
LATER = THEN + 600

RULES = [
    {"id": "write_approval", "kind": "approval", "tools": "$write", "expires": "1h",
     "when": {"args.amount": {"gt": 50}}},
    {"id": "verified", "kind": "require", "tools": "refund", "after": "look", "same": "order",
     "where": {"result.status": "paid"}},
    {"id": "daily", "kind": "limit", "tools": "refund", "sum": "args.amount", "max": 500,
     "window": "1d", "scope": "actor"},
    {"id": "order", "kind": "machine", "tools": "refund", "per": "args.order", "scope": "global",
     "initial": "paid", "transitions": [{"from": "paid", "call": "refund", "to": "refunded"}]},
]  # fmt: skip


def shop(path, now=LATER, endings=None):
    policy = {"groups": {"write": "refund"}, "rules": RULES}
    guard = Guard(policy, store=f"sqlite:///{path}", clock=lambda: now)

    @guard.tool
    def look(order):
        return {"status": "paid"}

    @guard.tool
    def refund(order, amount):
        return (endings or {}).get(order, lambda: "done")()

    return guard, SimpleNamespace(look=look, refund=refund)


def make(path):
    guard, tools = shop(path, THEN, {"unknown": time_out})
    operator = Guard(store=f"sqlite:///{path}", traces=None, clock=lambda: THEN)
    with guard.session("ticket", actor="u1", context={"plan": "gold"}) as session:
        session.user("Refund my orders")
        for order in ["refunded", "unknown", "dead", "asked", "approved", "rejected"]:
            tools.look(order)
        for _ in range(3):
            tools.look("looped")
        tools.refund("refunded", 10.5)
        with suppress(TimeoutError):
            tools.refund("unknown", 20)
        refusal(tools.refund, "asked", 60)
        guard.approve(refusal(tools.refund, "approved", 70).request.id, by="dana")
        rejected = refusal(tools.refund, "rejected", 80).request
        guard.reject(rejected.id, by="lee", reason="too much")
        undelivered = refusal(tools.refund, "rejected", 90).request

    def crash():
        guard, tools = shop(path, THEN + 1, {"dead": die})
        with guard.session("ticket"):
            tools.refund("dead", 30)

    elsewhere(crash, exit_code=-9)
    operator.reject(undelivered.id, by="kim")
    operator.close()
    guard.close()
