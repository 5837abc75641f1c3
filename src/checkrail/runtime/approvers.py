"""What an approver's reply, or its failure to give one, means for a call."""

from collections.abc import Collection
from typing import Any

from checkrail.policy.paths import MISSING
from checkrail.runtime.denials import Approval, Denied
from checkrail.runtime.recording import Recording
from checkrail.runtime.refusals import own_denial, record_blocked
from checkrail.runtime.requests import Answer
from checkrail.runtime.tools import SUBJECT
from checkrail.trace.canonical import args_hash
from checkrail.trace.logs import log
from checkrail.trace.values import snapshot


def read_reply(
    call: Recording, request: dict[str, Any], reply: Any, editable: Collection[str]
) -> tuple[Answer, dict[str, Any]]:
    """The answer, and the arguments that it changes."""
    if reply is True:
        reply = Approval()
    if not isinstance(reply, Approval):
        return Answer(False, Approval().by), {}
    # A value that comes back as it was shown, a credential's token for one, is no change.
    shown = request["args"]
    edits = {k: v for k, v in (reply.args or {}).items() if snapshot(v) != shown.get(k, MISSING)}
    if not edits:
        return Answer(True, str(reply.by)), {}
    if any(name == SUBJECT or name not in editable for name in edits):
        raise ValueError(f"it changed {', '.join(edits)}, which this call can't take")
    # Hashed from what the approver saw, so that no other change rides on this approval.
    redactor, edited = call.link.services.redactor, call.step.args | snapshot(edits)
    edited_hash = args_hash(redactor.redact_args(edited, call.tool.redact))
    return Answer(True, str(reply.by), edited_hash=edited_hash), edits


def give_up(
    call: Recording, call_id: str | None, request: dict[str, Any], error: BaseException
) -> Denied:
    """No answer came. That refuses this call, but is no rejection. A pause or cancel is raised."""
    services, span = call.link.services, call.span
    span |= {"decision": "needs_approval", "rules": request["rules"], "request_id": request["id"]}
    if not isinstance(error, Exception) or services.is_pause(error):
        # A call that only waited leaves its request for whoever was going to answer it.
        record_blocked(call, call_id, None if services.wait else request)
        raise error
    call.note_error(error)
    span["decision"] = "deny"
    record_blocked(call, call_id, request)
    log.error("the approver failed", tool=span["name"], error=span["error"])
    reason = f"it needs approval, and the approver failed ({span['error']})"
    return own_denial(call, request["rules"][0], reason)
