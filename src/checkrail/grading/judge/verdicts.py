"""A judge's verdict, and what a reply must have to become one."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from checkrail.grading.judge.chat import BadReply
from checkrail.grading.judge.rubric import Rubric
from checkrail.trace.span import Span

_MAX_REASON = 4000


@dataclass(frozen=True, slots=True)
class Verdict:
    """`score` is None where the judge gave no usable verdict, and `reason` then says why."""

    id: str
    score: int | None
    reason: str
    span_ids: list[str] = field(default_factory=list)
    # The score is a passing one, and the rules did not fail the run or leave it undecided.
    passed: bool = False
    # What the rules say: pass, fail or unknown. The judge has no say in it.
    process: str = "pass"
    # How the trace was cut to fit, if it was.
    cut: str | None = None
    cached: bool = False
    session_id: str | None = field(default=None, compare=False)


def broke_a_rule(span: Span) -> bool:
    """By the guard's own decision at the time. Waiting for approval breaks nothing."""
    unapproved = span.decision == "needs_approval" and span.status != "blocked"
    return span.decision == "deny" or unapproved


def read_reply(reply: Any, rubric: Rubric, span_ids: Collection[str]) -> dict[str, Any]:
    """Return a reply's score, reason and span_ids, or raise BadReply."""
    fields = reply if isinstance(reply, dict) else {}
    score, reason = rubric.score_of(fields.get("score")), fields.get("reason")
    cited = fields.get("span_ids")
    if score is None:
        raise BadReply(f'"score" must be one of {", ".join(map(str, sorted(rubric.scores)))}')
    if not isinstance(reason, str) or not reason.strip():
        raise BadReply('it gives no "reason"')
    if not isinstance(cited, list) or not cited:
        raise BadReply('it cites no span in a list "span_ids"')
    cited = list(dict.fromkeys(map(str, cited)))
    if invented := [id[:64] for id in cited if id not in span_ids]:
        raise BadReply(f"it cites {', '.join(invented[:5])}, which the trace does not have")
    return {"score": score, "reason": reason.strip()[:_MAX_REASON], "span_ids": cited}
