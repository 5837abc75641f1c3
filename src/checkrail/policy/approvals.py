"""The answers that a session has had, each about one tool and args_hash."""

from collections.abc import Collection, Mapping
from typing import Any

from checkrail.policy.steps import State, Step

# The number of user turns so far.
TURN = "turn"
_BLANKET = "approval/blanket"


def answer_key(tool: str, args_hash: str | None) -> str:
    return f"approval/{tool}/{args_hash}"


def grant(
    state: State,
    tool: str,
    args_hash: str | None,
    *,
    id: str,
    by: str | None = None,
    at: float | None = None,
    rules: Collection[str] | None = None,
    policy: str | None = None,
) -> None:
    """Approve one call. A recorded approval names no rules or policy, and so holds under any.

    One without a hash, which only a record can have, covers the next call that needs one.
    """
    key = answer_key(tool, args_hash) if args_hash else _BLANKET
    state.session[key] = {
        "key": key,
        "approved": True,
        "id": id,
        "by": by,
        "at": at,
        "rules": None if rules is None else sorted(rules),
        "policy": policy,
    }


def reject(state: State, tool: str, args_hash: str, *, by: str | None, reason: str | None) -> None:
    """Refuse a call, without asking again, until the next user turn."""
    state.session[answer_key(tool, args_hash)] = {
        "approved": False,
        "by": by,
        "reason": reason,
        "turn": state.session.get(TURN, 0),
    }


def answer_for(
    step: Step, state: State, rules: Collection[str], policy: str
) -> Mapping[str, Any] | None:
    """The approval or rejection that stands for this call, when these rules ask about it."""
    answer: dict[str, Any] | None = state.session.get(answer_key(step.name, step.args_hash))
    if answer and not answer["approved"] and answer["turn"] == state.session.get(TURN, 0):
        return answer
    if answer and answer["approved"]:
        recorded = answer["rules"] is None
        if recorded or (answer["policy"] == policy and set(rules) <= set(answer["rules"])):
            return answer
    blanket: dict[str, Any] | None = state.session.get(_BLANKET)
    return blanket


def drop_blanket_approval(state: State, step_id: str) -> None:
    """A recorded approval that a `require` has used up can't also cover another call."""
    if state.session.get(_BLANKET, {}).get("id") == step_id:
        state.session.pop(_BLANKET, None)
