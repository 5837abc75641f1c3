"""The span: one line of a trace file, and the unit that every importer produces."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from checkrail.trace.values import CUT

FORMAT_VERSION = 1

SpanType = Literal["agent", "user", "model", "tool", "retrieval", "guardrail", "approval", "final"]
Status = Literal["started", "ok", "error", "unknown", "cancelled", "blocked", "paused"]
Decision = Literal["allow", "deny", "needs_approval"]


def span_type(name: str) -> str:
    """Return the type under which a step is recorded: `policy_check` is a `guardrail`."""
    return "guardrail" if name == "policy_check" else name


class Span(BaseModel):
    """A step of a run. Fields that a line leaves out have these defaults; unknown ones are kept."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    v: int = FORMAT_VERSION
    trace_id: str
    span_id: str
    parent_id: str | None = None
    session_id: str | None = None
    seq: int = Field(description="Order of admitting. The root span has 0, the first step 1.")
    end_seq: int | None = Field(
        default=None,
        description="Order of settling, from the same counter. Equal to seq for a step that takes "
        "no time. On the root span, the highest number given out so far.",
    )
    type: SpanType
    name: str
    start: datetime | None = None
    latency_ms: float | None = None
    write: bool = False
    status: Status = "ok"
    decision: Decision | None = None
    rules: list[str] = Field(default_factory=list, description="Ids of the rules that fired.")
    reason: str | None = Field(default=None, description="Why they fired.")
    passed: list[str] = Field(
        default_factory=list, description="On a write: the rules that judged it and did not fire."
    )
    changes: list[dict[str, str]] = Field(
        default_factory=list, description="Machines that moved: rule, from, to."
    )
    args: dict[str, Any] | None = Field(
        default=None,
        description="A call's arguments, a recorded step's fields, a user turn's text, or a final "
        "answer's text and determined. Null where the record does not have them.",
    )
    args_hash: str | None = None
    result: Any = None
    error: str | None = None
    error_type: str | None = Field(
        default=None, description="module.Class of an exception that is not built in."
    )

    recorded: bool = Field(
        default=False, description="Reported with session.record, and so not judged."
    )
    call_id: str | None = Field(default=None, description="The model's own id for this call.")
    asked_by: str | None = Field(
        default=None, description="The model span that asked for this call."
    )
    replay_of: str | None = Field(
        default=None, description="The finished call that this one repeats."
    )
    reconciles: str | None = Field(
        default=None, description="The write that args.happened settles."
    )
    request_id: str | None = Field(
        default=None, description="The approval request asked, answered or used."
    )
    by: str | None = Field(default=None, description="Who approved, rejected or reconciled.")
    asked: dict[str, Any] | None = Field(
        default=None,
        description="On an approval: the call's arguments as the approver was shown them.",
    )
    dropped: int | None = Field(
        default=None,
        description="On the span that made an unsampled session worth writing: how many earlier "
        "spans were known to be gone by then.",
    )

    provider: str | None = None
    model: str | None = None
    usage: dict[str, int] | None = Field(
        default=None, description="input_tokens, output_tokens, total_tokens, and cache counts."
    )
    usage_estimated: bool = Field(
        default=False, description="The provider gave no full count, so usage is an estimate."
    )
    text: Any = Field(default=None, description="The text of a model's reply.")
    tool_calls: list[dict[str, Any]] = Field(
        default_factory=list, description="The calls that a model asked for: id, name, args."
    )

    actor: str | None = None
    context: dict[str, Any] | None = Field(
        default=None, description="On an agent span: the context of the spans beneath it."
    )
    outcome: bool | None = None
    state: Any = Field(default=None, description="The final state given to session.outcome.")
    task_id: str | None = None
    agent_version: str | None = None
    prompt_version: str | None = None
    policy_digest: str | None = None
    shared_rules: dict[str, str] = Field(
        default_factory=dict, description="Digests, by id, of the rules whose state spans sessions."
    )
    remote_parent_id: str | None = Field(
        default=None, description="On the root: the caller's span, from an incoming traceparent."
    )
    links: list[dict[str, str]] = Field(
        default_factory=list, description="Later callers of the session: trace_id, span_id."
    )
    mode: Literal["enforce", "shadow"] | None = None

    @field_validator("type", mode="before")
    @classmethod
    def _accept_policy_check(cls, value: Any) -> Any:
        return span_type(value) if isinstance(value, str) else value

    @field_validator("reason", "error", "call_id", "task_id", "model", mode="before")
    @classmethod
    def _preview_of_cut_text(cls, value: Any) -> Any:
        note = value.get(CUT) if isinstance(value, dict) else None
        return f"{note.get('preview')}…" if isinstance(note, dict) else value

    @property
    def started_at(self) -> float | None:
        """Seconds since the epoch. A time without a zone is taken as UTC."""
        if self.start is None:
            return None
        return (self.start if self.start.tzinfo else self.start.replace(tzinfo=UTC)).timestamp()

    @property
    def ended_at(self) -> float | None:
        started = self.started_at
        return None if started is None else started + (self.latency_ms or 0) / 1000
