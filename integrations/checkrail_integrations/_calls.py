"""A framework's tool call in checkrail's terms, and the two ways in which it gets guarded.

A decorated tool guards itself, on the arguments that reach it, so it is only given its ids.
Any other tool is admitted here, around the framework's own way of running it.
"""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from checkrail import ApprovalRequest, ApprovalRequired, Call, Denied, Guard, Session

Args = dict[str, Any]

# An agent that a tool runs has no user of its own, and its answer is that tool's result.
INSIDE_TOOL: ContextVar[bool] = ContextVar("checkrail_inside_tool", default=False)


class Waiting(Denied):
    """This very call waits for approval, unlike one that its body made, so its run can pause."""

    def __init__(self, denial: ApprovalRequired) -> None:
        super().__init__(str(denial), denial.rule, denial.span_id, denial.rules)
        self.request = denial.request


def _same(value: Any) -> Any:
    return value


@dataclass
class ToolCall:
    name: str
    # Gives the arguments as the body will get them: validated, and with their defaults.
    arguments: Callable[[], Args]
    function: Any = None
    call_id: str | None = None
    reply_id: str | None = None
    write: bool = False
    # From the framework's result to what rules read, raising for a failure; and back, for a replay.
    read: Callable[[Any], Any] = _same
    rebuild: Callable[[Any], Any] = _same


@dataclass(frozen=True)
class Answer:
    """What a framework's resume said of a request."""

    request: ApprovalRequest
    approved: bool
    by: str
    reason: str | None = None
    # The call that is now being made is the request's as the approver changed it.
    edited: bool = False


def as_sent(name: str, args: Args | None) -> ToolCall:
    """A call of a tool that is unknown, or that the adapter could not read in shadow mode."""
    return ToolCall(name, lambda: args or {})


def prepare(guard: Guard, session: Session, asked: ToolCall) -> Call:
    """The call as the guard will judge it. Raises Denied if its arguments can't be read."""
    tool = guard.tool_of(asked.function) or asked.name
    try:
        arguments = asked.arguments()
    except ValueError as error:
        call = session.call(tool, {}, write=asked.write, call_id=asked.call_id)
        raise call.refuse("malformed_arguments", _problems(error)) from None
    return session.call(
        tool,
        arguments,
        receiver=getattr(asked.function, "__self__", None),
        write=asked.write,
        call_id=asked.call_id,
        reply_id=asked.reply_id,
    )


def _problems(error: ValueError) -> str:
    """Names what is wrong without quoting a value, which could be one to redact."""
    if not hasattr(error, "errors"):
        return "its arguments are not a JSON object"
    found = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
    return f"its arguments are not valid ({'; '.join(found)})"


class Attempt:
    """One try at a call. `body` is given the arguments that an approver changed."""

    def __init__(self, guard: Guard, session: Session, asked: ToolCall) -> None:
        self._session, self._asked = session, asked
        self._decorated = guard.tool_of(asked.function)
        self._call = None if self._decorated else prepare(guard, session, asked)
        self._results: list[Any] = []

    def run(self, body: Callable[[Args], Any]) -> Any:
        call = self._call
        with self._watched():
            if call is None:
                self._results.append(body({}))
            else:
                self._keep_replayed(call.run(lambda _: self._read(body(call.edits or {}))))
        return self._results[0]

    async def arun(self, body: Callable[[Args], Awaitable[Any]]) -> Any:
        call = self._call

        async def read_body(_: Args) -> Any:
            return self._read(await body((call and call.edits) or {}))

        with self._watched():
            if call is None:
                self._results.append(await body({}))
            else:
                self._keep_replayed(await call.arun(read_body))
        return self._results[0]

    def _read(self, result: Any) -> Any:
        self._results.append(result)
        return self._asked.read(result)

    def _keep_replayed(self, result: Any) -> None:
        if not self._results:
            self._results.append(self._asked.rebuild(result))

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Raise the call's denial, even where the framework has hidden it or made text of it."""
        token = INSIDE_TOOL.set(True)
        try:
            with self._announced():
                yield
        except Exception as error:
            self._raise_denial()
            if not self._results:  # else it is a failure that the framework has dealt with
                raise _denial_behind(error) or error  # noqa: B904
        finally:
            INSIDE_TOOL.reset(token)
        self._raise_denial()

    @contextmanager
    def _announced(self) -> Iterator[None]:
        if self._decorated is None:
            yield
            return
        asked = self._asked
        with self._session.expect(
            self._decorated.name, write=asked.write, call_id=asked.call_id, reply_id=asked.reply_id
        ) as expected:
            try:
                yield
            finally:
                self._call = expected.call

    def _raise_denial(self) -> None:
        denial = self._call and self._call.denial
        if isinstance(denial, ApprovalRequired):
            raise Waiting(denial) from None
        if denial and not getattr(denial, "has_result", False):
            raise denial from None


def _denial_behind(error: Exception) -> Denied | None:
    """The refusal of a call that the body made, which a framework has wrapped in its own error."""
    return error.__cause__ if isinstance(error.__cause__, Denied) else None


def with_defaults(args: Mapping[str, Any], schema: Mapping[str, Any]) -> Args:
    """Add a JSON Schema's defaults, so that leaving an argument out doesn't evade a rule."""
    defaults = {
        name: described["default"]
        for name, described in schema.get("properties", {}).items()
        if isinstance(described, Mapping) and "default" in described
    }
    return defaults | dict(args)


def describe(request: ApprovalRequest) -> Args:
    """A request as a framework's pause shows it."""
    return {
        "request_id": request.id,
        "tool": request.tool,
        "args": request.args,
        "rules": list(request.rules),
        "reason": request.reason,
    }
