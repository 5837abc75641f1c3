"""How a refusal reaches the caller."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    """A call that waits for an answer. `args` is a copy, with real values but no credentials."""

    id: str
    tool: str
    args: dict[str, Any]
    args_hash: str
    rules: Sequence[str]
    reason: str
    session_id: str
    actor: str | None
    asked_at: float
    expires_at: float
    # The model's ids of the latest calls that asked, by which a framework's resume finds it.
    call_ids: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class Approval:
    """An approver's yes. `args` replaces some arguments, and the call is then judged anew."""

    by: str = "approver"
    args: dict[str, Any] | None = None


class Denied(Exception):
    """A call was refused and did not run. Its text is written for the model."""

    def __init__(
        self, message: str, rule: str = "", span_id: str | None = None, rules: Sequence[str] = ()
    ) -> None:
        super().__init__(message)
        self.rule = rule
        self.span_id = span_id
        self.rules = list(rules) or [rule]


class ApprovalRequired(Denied):
    """The call can run once `request` is approved, when it is made again."""

    request: ApprovalRequest


class AlreadyRan(Denied):
    """A framework repeated a finished call. `result` is the earlier one, if `has_result`."""

    has_result: bool = False
    result: Any = None
