"""What every adapter does alike: find the session, name the writes, and pass answers on."""

import asyncio
import difflib
import re
import warnings
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any, TypedDict, Unpack
from weakref import WeakKeyDictionary

from checkrail import (
    ApprovalRequest,
    Denied,
    Guard,
    InputError,
    PolicyWarning,
    Session,
)
from checkrail_integrations._calls import (
    Answer,
    Args,
    Attempt,
    ToolCall,
    Waiting,
    prepare,
)

# A write is one under all of a guard's adapters, since agents can share tools and each other.
_WRITES: WeakKeyDictionary[Guard, list[str]] = WeakKeyDictionary()
# What an approver is shown for a credential.
_TOKEN = re.compile(r"\[\w+:[0-9a-f]{16}\]")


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
        self._writes = _listed(options.get("writes"))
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
        globs = [*_WRITES[self.guard], *_listed(self.guard.policy.groups.get("write"))]
        return any(fnmatchcase(name, glob) for glob in globs)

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
        with ExitStack() as stack:
            try:
                session = self.guard.current_session or stack.enter_context(
                    self._session_for(source, conversation_id)
                )
            except Exception as error:
                session = stack.enter_context(self._without_session(step, error))
            yield session

    @asynccontextmanager
    async def asession(
        self, source: Any, conversation_id: Any, step: str
    ) -> AsyncIterator[Session]:
        async with AsyncExitStack() as stack:
            try:
                session = self.guard.current_session or await stack.enter_async_context(
                    self._session_for(source, conversation_id)
                )
            except Exception as error:
                alone = await asyncio.to_thread(self._without_session, step, error)
                session = await stack.enter_async_context(alone)
            yield session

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
        elif isinstance(error, Denied):
            if self.guard.mode != "shadow":
                raise error
            rule, reason = error.rule, str(error)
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
        """Around the adapter's own work before a call: if that fails, the call is refused.

        Shadow mode records the fault and carries on after the block.
        """
        try:
            yield
        except Denied:
            if self.guard.mode != "shadow":
                raise
        except Exception as error:
            if self.guard.mode != "shadow":
                raise session.call(name, {}).refuse("adapter_error", _failure(error)) from error
            session.record("guardrail", "adapter_error", step=name, reason=_failure(error))

    def run_tool(
        self,
        session: Session,
        asked: ToolCall,
        body: Callable[[Args], Any],
        answer: Answer | None = None,
    ) -> Any:
        """Return the framework's result, or raise Denied: Waiting, if the run could pause."""

        def attempt(answer: Answer | None) -> Any:
            ready = self._attempt(session, asked, answer)
            return ready.run(body) if ready else body({})

        try:
            return attempt(answer)
        except Waiting as waiting:
            return attempt(_carried_over(answer, waiting))

    async def arun_tool(
        self,
        session: Session,
        asked: ToolCall,
        body: Callable[[Args], Awaitable[Any]],
        answer: Answer | None = None,
    ) -> Any:
        async def attempt(answer: Answer | None) -> Any:
            ready = await asyncio.to_thread(self._attempt, session, asked, answer)
            return await (ready.arun(body) if ready else body({}))

        try:
            return await attempt(answer)
        except Waiting as waiting:
            return await attempt(_carried_over(answer, waiting))

    def _attempt(self, session: Session, asked: ToolCall, answer: Answer | None) -> Attempt | None:
        """None where shadow mode leaves a call that can't be judged to the framework."""
        with self.refusing_faults(session, asked.name):
            if answer and not self.settle(answer) and answer.edited:
                raise session.call(asked.name, {}).refuse(
                    "already_answered", "its request was answered elsewhere, so it can't be changed"
                )
            if answer and answer.edited and _holds_shown_token(asked, answer.request):
                raise session.call(asked.name, {}).refuse(
                    "malformed_arguments", "its approver's change has a token in place of a secret"
                )
            return Attempt(self.guard, session, asked)
        return None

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


def _holds_shown_token(asked: ToolCall, request: ApprovalRequest) -> bool:
    tokens = _TOKEN.findall(repr(request.args))
    return any(token in repr(asked.arguments()) for token in tokens)


def _listed(names: str | Iterable[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _failure(error: Exception) -> str:
    return f"the guard's adapter failed ({type(error).__name__}: {error})"


def _nearest(name: str, known: Iterable[str]) -> str:
    return "".join(
        f"; did you mean {n!r}?" for n in difflib.get_close_matches(name, list(known), 1)
    )


def _warn(message: str) -> None:
    warnings.warn(message, PolicyWarning, stacklevel=3)
