"""`trajectory_rules`: a shorter way to write three common rules."""

from typing import Any, Self

from pydantic import Field, model_validator

from checkrail.policy.errors import PolicyError
from checkrail.policy.fields import Names, Part
from checkrail.policy.rules.base import Rule
from checkrail.policy.rules.forbid import Forbid
from checkrail.policy.rules.limit import Limit
from checkrail.policy.rules.require import RecordedStep, Require
from checkrail.policy.steps import Cause

_FORMS = ("fail_if", "fail_if_same_tool_repeated_more_than", "require_previous_tool")


class FailIf(Part):
    tool_called: Names
    unless_previous_step: RecordedStep | None = None


class TrajectoryRule(Part):
    id: str = Field(min_length=1, max_length=200)
    fail_if: FailIf | None = None
    fail_if_same_tool_repeated_more_than: int | None = Field(default=None, ge=0, strict=True)
    require_previous_tool: Names | None = None
    message: str | None = None
    cause: Cause | None = None

    @model_validator(mode="after")
    def _take_one_form(self) -> Self:
        if sum(getattr(self, form) is not None for form in _FORMS) != 1:
            raise PolicyError(f"expected exactly one of {', '.join(_FORMS)}")
        return self

    def expand(self) -> Rule:
        common: dict[str, Any] = {"id": self.id, "message": self.message, "cause": self.cause}
        if self.fail_if_same_tool_repeated_more_than is not None:
            return Limit(**common, per="tool", max=self.fail_if_same_tool_repeated_more_than)
        if self.fail_if is None:
            common["after"] = self.require_previous_tool
            return Require(**common, tools="$final", when={"args.determined": True})
        tools, step = self.fail_if.tool_called, self.fail_if.unless_previous_step
        if step is None:
            return Forbid(**common, tools=tools)
        asks = step.decision == "approved"
        return Require(
            **common, tools=tools, after=step, once=True, action="ask" if asks else "deny"
        )
