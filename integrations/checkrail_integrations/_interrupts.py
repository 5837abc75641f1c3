"""LangGraph's interrupt and resume, tied to the one request that was shown.

`interrupt()` hands out resume values by position, and a ToolNode's calls share the positions and
race for them. So a value is taken only by the call that the checkpoint says was shown, and a step
pauses for one request at most: after that, an old value could pass for a new answer.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Interrupt

from checkrail import ApprovalRequest, PolicyWarning
from checkrail_integrations._calls import Args, describe

_SCRATCHPAD = "__pregel_scratchpad"
_INTERRUPT = "__interrupt__"
_ANSWER_KEYS = {"approved", "by", "reason", "args", "request_id"}
_LANGCHAINS_YES = {"decisions": [{"type": "approve"}]}
_NEEDS_ID = (
    "this resume value can't be told from an earlier one, so the run stays paused; "
    "resume with Command(resume={interrupt.id: answer})"
)


@dataclass(frozen=True)
class Resume:
    request_id: str
    approved: bool
    by: Any = None
    reason: str | None = None
    args: Mapping[str, Any] | None = None

    def edits(self, shown: Args, sent: Args) -> Args:
        """A value that comes back as it was shown, a credential's token for one, is no change."""
        changed = self.args if self.approved and self.args else {}
        return {
            name: _restored(value, shown.get(name), sent.get(name))
            for name, value in changed.items()
            if name not in shown or shown[name] != value
        }


def _restored(edited: Any, shown: Any, sent: Any) -> Any:
    """An edited map, with the model's own values where it repeats what was shown."""
    if not all(isinstance(each, Mapping) for each in (edited, shown, sent)):
        return sent if edited == shown else edited
    both = shown.keys() & sent.keys()
    return {k: _restored(v, shown[k], sent[k]) if k in both else v for k, v in edited.items()}


def read_resume(request_id: str, value: Any) -> Resume:
    """An answer that holds anything that we don't understand is a no."""
    if not isinstance(value, Mapping):
        return Resume(request_id, value is True)
    if value == _LANGCHAINS_YES:
        return Resume(request_id, True)
    approved = (
        value.get("approved") is True
        and value.keys() <= _ANSWER_KEYS
        and value.get("request_id", request_id) == request_id
        and isinstance(value.get("args"), Mapping | None)
    )
    return Resume(request_id, approved, value.get("by"), value.get("reason"), value.get("args"))


class Pause:
    """One tool call's part in the pausing of its step of the graph."""

    def __init__(self, request: ToolCallRequest) -> None:
        self.config = request.runtime.config
        self._call_id, self._task = request.tool_call["id"], request.runtime.execution_info
        settings = self.config.get("configurable", {})
        saver = settings.get(CONFIG_KEY_CHECKPOINTER)
        self._saver = saver if isinstance(saver, BaseCheckpointSaver) and self._task else None
        self._scratchpad: Any = settings.get(_SCRATCHPAD)
        self._loaded: list[CheckpointTuple | None] = []

    @property
    def is_answered(self) -> bool:
        pad = self._scratchpad
        return bool(self._saver and (pad.resume or pad.get_null_resume(False) is not None))

    async def load(self) -> None:
        """Read the checkpoint ahead, for a checkpointer that is async only."""
        if self._saver and not self._loaded:
            self._loaded.append(await self._saver.aget_tuple(self._checkpoint_config()))

    def take_resume(self) -> Resume | None:
        """Take this call's answer, leaving no position behind for the tool's own interrupts."""
        shown = self._shown() if self.is_answered else []
        if not (shown and self._is_mine(shown[-1])):
            return None
        pad, request_id = self._scratchpad, shown[-1]["request_id"]
        if pad.resume:
            return read_resume(request_id, pad.resume.pop())
        value = pad.get_null_resume(True)
        is_addressed = isinstance(value, Mapping) and value.get("request_id") == request_id
        if shown[-1].get("needs_id") and not is_addressed:
            warnings.warn(_NEEDS_ID, PolicyWarning, stacklevel=2)
            return None
        return None if value is None else read_resume(request_id, value)

    def interrupt(self, request: ApprovalRequest) -> None:
        """Pause the run. Returns if it could not be resumed, or has paused for something else."""
        if not (self._saver and self._task):
            return
        if all(self._is_mine(each) and each["request_id"] == request.id for each in self._shown()):
            # An outer graph keeps its last resume value, and offers it again as if it were new.
            needs_id = self._scratchpad.get_null_resume(False) is not None
            value = describe(request) | {"call_id": self._call_id, "needs_id": needs_id}
            raise GraphInterrupt([Interrupt.from_ns(value, self._task.checkpoint_ns)])

    def _is_mine(self, shown: Any) -> bool:
        is_request = isinstance(shown, dict) and "request_id" in shown
        return is_request and shown.get("call_id") == self._call_id

    def _shown(self) -> list[Any]:
        """The values of the interrupts with which this step last paused."""
        assert self._saver and self._task
        if not self._loaded:
            self._loaded.append(self._saver.get_tuple(self._checkpoint_config()))
        saved = self._loaded[0]
        return [
            each.value
            for task_id, channel, interrupts in (saved.pending_writes if saved else None) or ()
            if (task_id, channel) == (self._task.task_id, _INTERRUPT)
            for each in interrupts
        ]

    def _checkpoint_config(self) -> Any:
        assert self._task
        place = {
            "checkpoint_ns": self._task.checkpoint_ns.rpartition("|")[0],
            "checkpoint_id": self._task.checkpoint_id,
        }
        return {"configurable": self.config["configurable"] | place}
