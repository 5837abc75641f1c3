"""Guard a Pydantic AI agent."""

import asyncio
import copy
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self, Unpack

from checkrail import Call, Denied, Guard, Session
from checkrail_integrations._adapter import Adapter, Options
from checkrail_integrations._calls import (
    Answer,
    Args,
    ToolCall,
    Waiting,
    as_sent,
    describe,
    with_defaults,
)
from checkrail_integrations._extras import needs_extra
from checkrail_integrations._turns import judge_final, read_json, record_user, usage_fields

with needs_extra("pydantic-ai"):
    from pydantic_ai import (
        AgentRunResult,
        ApprovalRequired,
        DeferredToolRequests,
        ModelResponse,
        ModelRetry,
        RunContext,
        TextPart,
        ToolCallPart,
        ToolDefinition,
        ToolFailed,
        ToolReturn,
        ToolReturnPart,
    )
    from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
    from pydantic_ai.models import Model, ModelRequestContext
    from pydantic_ai.models.wrapper import WrapperModel
    from pydantic_ai.toolsets import AbstractToolset, ToolsetTool, WrapperToolset

__all__ = ["GuardCapability"]

Context = RunContext[Any]


class GuardCapability(AbstractCapability[Any]):
    """For `Agent(capabilities=[...])`. Functions among the options are given the RunContext."""

    def __init__(self, guard: Guard, **options: Unpack[Options]) -> None:
        super().__init__()
        self._adapter = Adapter(guard, "pydantic-ai", "give it a conversation_id, ", **options)
        # An output type given to one run is hidden from us, so only the caller can vouch for it.
        self._always_pauses = options.get("pause", False)
        # Each run has a copy of its own.
        self._edited: set[str] = set()
        self._model_call: Call | None = None
        self._has_begun = self._is_answer_judged = False

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        # Nearest the tool, so that no other wrapper changes or repeats a call once it is judged.
        return CapabilityOrdering(position="innermost")

    async def for_run(self, ctx: Context) -> Self:
        mine = copy.copy(self)
        mine._edited = set()
        return mine

    def _session(self, ctx: Context, step: str) -> AbstractAsyncContextManager[Session]:
        return self._adapter.asession(ctx, ctx.conversation_id, step)

    async def wrap_model_request(
        self, ctx: Context, *, request_context: ModelRequestContext, handler: Any
    ) -> ModelResponse:
        name = request_context.model.model_name

        async def ask(_: Args) -> Any:
            response = await handler(request_context)
            await call.asucceed(reply=_reply(response))
            return response

        async with self._session(ctx, "The model call") as session:
            with self._adapter.refusing_faults(session, "The model call"):
                await asyncio.to_thread(self._catch_up, ctx, session, request_context)
            call = self._model_call = session.call(name, {"model": name}, type="model")
            try:
                return _as_response(await call.arun(ask))
            finally:
                self._model_call = None

    def get_wrapper_model(self, model: Model) -> Model | None:
        return _StreamingModel(model, self._model_call) if self._model_call else None

    def _catch_up(self, ctx: Context, session: Session, request: ModelRequestContext) -> None:
        """Record what reached the run past its tools: rejections, and the user's prompt."""
        adapter = self._adapter
        unsent = takewhile(lambda message: message.kind == "request", reversed(request.messages))
        denied = {
            part.tool_call_id: part
            for message in unsent
            for part in message.parts
            if isinstance(part, ToolReturnPart) and part.outcome == "denied"
        }
        for pending in session.pending() if denied else ():
            for part in (denied[id] for id in pending.call_ids if id in denied):
                by = adapter.answerer(ctx, part.answered_by)
                adapter.settle(Answer(pending, False, by, str(part.content)))
        if not self._has_begun and ctx.prompt is not None:
            pieces = [ctx.prompt] if isinstance(ctx.prompt, str) else ctx.prompt
            record_user(session, "\n".join(each for each in pieces if isinstance(each, str)))
        self._has_begun = True

    async def before_tool_execute(
        self, ctx: Context, *, call: ToolCallPart, tool_def: ToolDefinition, args: Args
    ) -> Args:
        # An approver's `override_args` replaces the call's arguments, but not those in the reply.
        _, as_made = _origin(ctx)
        if ctx.tool_call_approved and as_made and as_made.args_as_dict() != call.args_as_dict():
            self._edited.add(call.tool_call_id)
        return args

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _GuardedToolset(toolset, self._adapter, self._edited, self._always_pauses)

    async def after_output_process(self, ctx: Context, *, output_context: Any, output: Any) -> Any:
        if not ctx.partial_output:
            try:
                await self._judge_answer(ctx, output)
            except Denied as denial:
                if ctx.retry >= ctx.max_retries:
                    raise
                raise ModelRetry(str(denial)) from None
        return output

    async def after_run(self, ctx: Context, *, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        # Some answers, streamed text among them, pass the output hooks by.
        is_answer = result.output is not None and not isinstance(
            result.output, DeferredToolRequests
        )
        if is_answer and not self._is_answer_judged:
            await self._judge_answer(ctx, result.output)
        return result

    async def _judge_answer(self, ctx: Context, output: Any) -> None:
        async with self._session(ctx, "The answer") as session:
            await asyncio.to_thread(judge_final, session, output)
        self._is_answer_judged = True


class _StreamingModel(WrapperModel):
    """A stream is opened outside the model hook, where a guarded client would not find its call."""

    def __init__(self, model: Model, call: Call) -> None:
        super().__init__(model)
        self._call = call

    @asynccontextmanager
    async def request_stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            with self._call.inside():
                events = await stack.enter_async_context(super().request_stream(*args, **kwargs))
            yield events


@dataclass
class _GuardedToolset(WrapperToolset[Any]):
    """Beneath the tool hooks, which could change a call once judged, or make text of its error."""

    adapter: Adapter
    edited: set[str]
    always_pauses: bool

    async def get_tools(self, ctx: Context) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        for name, tool in tools.items():
            self._meet(name, tool)
        self.adapter.check_tools()
        return tools

    def _meet(self, name: str, tool: ToolsetTool[Any]) -> bool:
        hints = tool.tool_def.annotations
        hinted = hints is not None and (hints.read_only is False or hints.destructive is True)
        return self.adapter.meet(name, _function(tool), hinted_write=hinted)

    async def call_tool(
        self, name: str, tool_args: Args, ctx: Context, tool: ToolsetTool[Any]
    ) -> Any:
        adapter = self.adapter

        async def body(edits: Args) -> Any:
            return await self.wrapped.call_tool(name, tool_args | edits, ctx, tool)

        try:
            async with adapter.asession(ctx, ctx.conversation_id, name) as session:
                asked, answer = as_sent(name, tool_args), None
                with adapter.refusing_faults(session, name):
                    asked = self._read_call(name, tool_args, ctx, tool)
                    if ctx.tool_call_approved and adapter.pauses:
                        answer = await asyncio.to_thread(self._answer, ctx, session, asked)
                return await adapter.arun_tool(session, asked, body, answer)
        except Denied as denial:
            can_pause = self.always_pauses or (adapter.pauses and _can_pause(ctx))
            if isinstance(denial, Waiting) and can_pause:
                raise ApprovalRequired(describe(denial.request)) from None
            raise ToolFailed(str(denial)) from None

    def _read_call(self, name: str, args: Args, ctx: Context, tool: ToolsetTool[Any]) -> ToolCall:
        function, (reply, _) = _function(tool), _origin(ctx)
        return ToolCall(
            name,
            # A function's arguments are validated by now; an MCP tool's are as they came.
            lambda: args if function else with_defaults(args, tool.tool_def.parameters_json_schema),
            function=function,
            call_id=ctx.tool_call_id,
            reply_id=f"{reply.run_id}/{reply.timestamp.isoformat()}" if reply else None,
            write=self._meet(name, tool),
            read=lambda got: got.return_value if isinstance(got, ToolReturn) else got,
        )

    def _answer(self, ctx: Context, session: Session, asked: ToolCall) -> Answer | None:
        request = self.adapter.request_for(session, asked)
        is_edited = request is None and asked.call_id in self.edited
        if is_edited:
            made = [each for each in session.pending() if asked.call_id in each.call_ids]
            request = made[-1] if made else None
        if request is None:
            return None
        # `answered_by` has no public name until the tool has returned.
        by = self.adapter.answerer(ctx, getattr(ctx, "_answered_by", None))
        return Answer(request, True, by, edited=is_edited)


def _function(tool: Any) -> Any:
    """The Python function behind a tool, through any toolsets that combine or rename it."""
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    return getattr(schema, "function", None)


def _origin(ctx: Context) -> tuple[ModelResponse | None, ToolCallPart | None]:
    """The reply that made the current tool call, and the call as it stands there."""
    reply = next((each for each in reversed(ctx.messages) if isinstance(each, ModelResponse)), None)
    for made in reply.tool_calls if reply else ():
        if made.tool_call_id == ctx.tool_call_id:
            return reply, made
    return None, None


def _can_pause(ctx: Context) -> bool:
    """Whether the agent has a way to deal with a deferred call. Without one, its run would fail."""
    kinds: list[Any] = [ctx.agent.output_type if ctx.agent else None]
    for kind in kinds:
        kinds += kind if isinstance(kind, list | tuple) else getattr(kind, "__args__", ())
    unhandled = AbstractCapability.handle_deferred_tool_calls
    return any(kind is DeferredToolRequests for kind in kinds) or any(
        type(each).handle_deferred_tool_calls is not unhandled for each in ctx.capabilities.values()
    )


def _reply(response: ModelResponse) -> Args:
    usage = response.usage
    return {
        "provider": response.provider_name,
        "model": response.model_name,
        "text": response.text or "",
        "tool_calls": [
            {"id": call.tool_call_id, "name": call.tool_name, "args": read_json(call.args or {})}
            for call in response.tool_calls
        ],
        "usage": usage_fields(
            usage.input_tokens,
            usage.output_tokens,
            usage.cache_read_tokens,
            usage.cache_write_tokens,
        ),
    }


def _as_response(result: Any) -> ModelResponse:
    """A replay stands a recorded reply in for the model's."""
    if isinstance(result, ModelResponse):
        return result
    said = [TextPart(result["text"])] if result.get("text") else []
    calls = [ToolCallPart(each["name"], each["args"], each["id"]) for each in result["tool_calls"]]
    return ModelResponse([*said, *calls])
