"""What every adapter does alike: find the session, name the writes, and pass answers on."""

import asyncio
import difflib
import json
import warnings
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, TypedDict, Unpack
from weakref import WeakKeyDictionary

from pydantic_core import to_jsonable_python

from checkrail import (
    ApprovalRequest,
    Denied,
    Guard,
    InputError,
    PolicyWarning,
    Session,
)
from checkrail_integrations._calls import (
    INSIDE_TOOL,
    Answer,
    Args,
    Attempt,
    ToolCall,
    Waiting,
    prepare,
)

# A write is one under all of a guard's adapters, since agents can share tools and each other.
_WRITES: WeakKeyDictionary[Guard, list[str]] = WeakKeyDictionary()


class Options(TypedDict, total=False):
    """Every adapter's keywords. Each function is given the framework's own context object."""

    writes: str | Iterable[str]
    session_id: str | Callable[[Any], str | None]
    actor: str | Callable[[Any], str | None]
    context: Mapping[str, Any] | Callable[[Any], Mapping[str, Any] | None]
    answered_by: str | Callable[[Any], str | None]
    pause: bool


class Adapter:
    def __init__(self, guard: Guard, framework: str, id_hint: str, **options: Unpack[Options]):
        if not isinstance(guard, Guard):
            raise TypeError(f"expected a checkrail Guard, not {type(guard).__name__}")
        for name in options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unknown option {name!r}{_nearest(name, Options.__annotations__)}")
        self.guard, self.options = guard, options
        self.pauses = options.get("pause", True)
        self._framework, self._id_hint = framework, id_hint
        writes = options.get("writes") or ()
        self._writes = [writes] if isinstance(writes, str) else list(writes)
        if not all(isinstance(name, str) for name in self._writes):
            raise TypeError("writes takes the names of tools, not the tools")
        known = _WRITES.setdefault(guard, [])
        known += [glob for glob in self._writes if glob not in known]
        self._check_policy: Callable[[], None] | None = guard.defer_tool_check()
        self._met: set[str] = set()

    def meet(self, name: str, function: Any = None, *, hinted_write: bool = False) -> bool:
        """Tell the guard of a tool, and return whether it is a write. No hint can unmake one."""
        decorated = self.guard.tool_of(function)
        names = {name, decorated.name if decorated else name}
        self._met |= names
        write = hinted_write or any(map(self.is_named_write, names))
        self.guard.declare(decorated.name if decorated else name, write=write)
        return write

    def is_named_write(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in _WRITES[self.guard])

    def check_tools(self) -> None:
        """Warn, once the tools have been met, of names that fit none and of a lack of writes."""
        check_policy, self._check_policy = self._check_policy, None
        if check_policy is None:
            return
        check_policy()
        names = self._met | self.guard.tools.keys()
        for glob in self._writes:
            if not any(fnmatchcase(name, glob) for name in names):
                _warn(f"writes names {glob!r}, which matches no tool{_nearest(glob, names)}")
        tools = self.guard.tools.values()
        if not (self.guard.policy.groups.get("write") or any(tool.write for tool in tools)):
            _warn(
                "the guard knows of no write, so no call will need approval as one; name the "
                "tools that have side effects with writes=[...] or in the policy's write group"
            )

    @contextmanager
    def session(self, source: Any, conversation_id: Any, step: str) -> Iterator[Session]:
        """The enclosing session, else the conversation's. Refuses `step` if there is neither."""
        current = self.guard.current_session
        with nullcontext(current) if current else self._named(source, conversation_id, step) as it:
            yield it

    @asynccontextmanager
    async def asession(
        self, source: Any, conversation_id: Any, step: str
    ) -> AsyncIterator[Session]:
        if current := self.guard.current_session:
            yield current
            return
        try:
            named = self._session_for(source, conversation_id)
        except Exception as error:
            named = await asyncio.to_thread(self._without_session, step, error)
        async with named as session:
            yield session

    def _named(self, source: Any, conversation_id: Any, step: str) -> Session:
        try:
            return self._session_for(source, conversation_id)
        except Exception as error:
            return self._without_session(step, error)

    def _session_for(self, source: Any, conversation_id: Any) -> Session:
        id = self._option("session_id", source) if "session_id" in self.options else conversation_id
        if id in (None, ""):
            raise _NoSession
        actor, context = self._option("actor", source), self._option("context", source)
        return self.guard.session(str(id), actor=actor, context=context)

    def _option(self, name: str, source: Any) -> Any:
        given = self.options.get(name)
        value = given(source) if callable(given) else given
        if asyncio.iscoroutine(value):
            value.close()
            raise TypeError(f"{name} takes a plain function, not an async one")
        return value

    def _without_session(self, step: str, error: Exception) -> Session:
        """Refuse the step, in a trace of its own. Shadow mode runs it in one."""
        if isinstance(error, _NoSession):
            rule = "no_session"
            reason = (
                "nothing tells its session from others; run it inside `with guard.session(id)`, "
                f"{self._id_hint}or give the adapter session_id="
            )
        else:
            rule, reason = "adapter_error", _failure(error)
        if self.guard.mode == "shadow":
            _warn(f"{step} is judged in a session of its own: {reason}")
            return self.guard.session()
        with self.guard.session() as alone:
            denial = alone.call(step, {}).refuse(rule, reason)
        raise denial from (error if rule == "adapter_error" else None)

    @contextmanager
    def refusing_faults(self, session: Session, name: str) -> Iterator[None]:
        """Around the adapter's own work before a call: if that fails, the call is refused."""
        try:
            yield
        except Denied:
            raise
        except Exception as error:
            raise session.call(name, {}).refuse("adapter_error", _failure(error)) from error

    def run_tool(
        self,
        session: Session,
        asked: ToolCall,
        body: Callable[[Args], Any],
        answer: Answer | None = None,
    ) -> Any:
        """Return the framework's result, or raise Denied: Waiting, if the run could pause."""
        attempt = partial(self._attempt, session, asked)
        try:
            return attempt(answer).run(body)
        except Waiting as waiting:
            return attempt(_carried_over(answer, waiting)).run(body)

    async def arun_tool(
        self,
        session: Session,
        asked: ToolCall,
        body: Callable[[Args], Awaitable[Any]],
        answer: Answer | None = None,
    ) -> Any:
        async def attempt(answer: Answer | None) -> Any:
            ready = await asyncio.to_thread(self._attempt, session, asked, answer)
            return await ready.arun(body)

        try:
            return await attempt(answer)
        except Waiting as waiting:
            return await attempt(_carried_over(answer, waiting))

    def _attempt(self, session: Session, asked: ToolCall, answer: Answer | None) -> Attempt:
        with self.refusing_faults(session, asked.name):
            if answer and not self.settle(answer) and answer.edited:
                raise session.call(asked.name, {}).refuse(
                    "already_answered", "its request was answered elsewhere, so it can't be changed"
                )
            return Attempt(self.guard, session, asked)

    def settle(self, answer: Answer) -> bool:
        """Give the guard an answer. Return False if its request had been answered already."""
        with suppress(InputError):
            if answer.approved and not answer.edited:
                self.guard.approve(answer.request.id, by=answer.by)
            else:
                reason = "the approver changed it" if answer.edited else answer.reason
                self.guard.reject(answer.request.id, by=answer.by, reason=reason)
            return True
        return False

    def request_for(self, session: Session, asked: ToolCall) -> ApprovalRequest | None:
        """The pending request that this call made, with the arguments that it has now."""
        made = [each for each in session.pending() if asked.call_id in each.call_ids]
        if not made:
            return None
        call = prepare(self.guard, session, asked)
        return next((r for r in made if (r.tool, r.args_hash) == (call.tool, call.args_hash)), None)

    def answerer(self, source: Any, named: Any = None) -> str:
        """Who answered a pause: as the resume says, else as `answered_by` does."""
        if not (isinstance(named, str) and named.strip()):
            named = self._option("answered_by", source)
        return str(named or "").strip() or f"{self._framework} resume"


class _NoSession(Exception):
    pass


def _carried_over(answer: Answer | None, waiting: Waiting) -> Answer:
    """A changed call has its approver's yes, but only for the rules that were asked about."""
    if not (answer and answer.edited and set(waiting.rules) <= set(answer.request.rules)):
        raise waiting
    return Answer(waiting.request, True, answer.by)


def record_user(session: Session, text: str) -> None:
    if not INSIDE_TOOL.get():
        session.user(text)


def judge_final(session: Session, output: Any) -> None:
    """Raises Denied if a `$final` rule refuses the answer. A structured one is judged as JSON."""
    if not INSIDE_TOOL.get():
        if not isinstance(output, str):
            plain = to_jsonable_python(output, serialize_unknown=True, bytes_mode="base64")
            output = json.dumps(plain, ensure_ascii=False)
        session.final(output, determined=None)


def read_json(value: Any) -> Any:
    """JSON text as its value. Anything else stays as it is."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def usage_fields(
    input_tokens: int, output_tokens: int, cache_read: int | None, cache_write: int | None = None
) -> dict[str, int]:
    cached = {"cache_read_tokens": cache_read, "cache_write_tokens": cache_write}
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        **{name: count for name, count in cached.items() if count},
    }


def _failure(error: Exception) -> str:
    return f"the guard's adapter failed ({type(error).__name__}: {error})"


def _nearest(name: str, known: Iterable[str]) -> str:
    return "".join(
        f"; did you mean {n!r}?" for n in difflib.get_close_matches(name, list(known), 1)
    )


def _warn(message: str) -> None:
    warnings.warn(message, PolicyWarning, stacklevel=3)
