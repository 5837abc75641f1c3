"""Guard a LangChain agent, or a LangGraph ToolNode."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Unpack

from pydantic import BaseModel

from checkrail import Call, Denied, Guard, Session
from checkrail_integrations._adapter import Adapter, Options
from checkrail_integrations._calls import Answer, Args, ToolCall, Waiting, as_sent, with_defaults
from checkrail_integrations._extras import needs_extra
from checkrail_integrations._turns import judge_final, record_user, usage_fields

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
    from langchain_core.tools import BaseTool
    from langgraph.config import get_config
    from langgraph.prebuilt.tool_node import ToolCallRequest
    from langgraph.runtime import Runtime

    from checkrail_integrations._interrupts import Pause

__all__ = ["GuardMiddleware"]

# How often the model may write its answer again after a `$final` rule has refused it.
_REWRITES = 2


class GuardMiddleware(AgentMiddleware[Any, Any]):
    """For `create_agent(middleware=[...])`, last in the list.

    A ToolNode takes its `wrap_tool_call` and `awrap_tool_call`. Functions among the options are
    given the run's RunnableConfig.
    """

    def __init__(self, guard: Guard, **options: Unpack[Options]) -> None:
        super().__init__()
        self._adapter = Adapter(guard, "langchain", "set a thread_id in its config, ", **options)

    def before_agent(self, state: Any, runtime: Runtime[Any]) -> None:
        # A resumed run doesn't pass this hook again.
        if state["messages"] and isinstance(last := state["messages"][-1], HumanMessage):
            with self._adapter.session(*_whereabouts(get_config()), "The run") as session:
                record_user(session, str(last.text))

    async def abefore_agent(self, state: Any, runtime: Runtime[Any]) -> None:
        await asyncio.to_thread(self.before_agent, state, runtime)

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        def ask(call: Call, request: ModelRequest[Any]) -> ModelResponse[Any]:
            response = handler(request)
            call.succeed(reply=_reply(response))
            return response

        with self._adapter.session(*_whereabouts(get_config()), "The model call") as session:
            refusals = 0
            while True:
                call = self._model_call(session, request)
                response = _as_response(call.run(lambda _: ask(call, request)))  # noqa: B023
                again = _rewrite(session, request, response, refusals)
                if again is None:
                    return response
                request, refusals = again, refusals + 1

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        async def ask(call: Call, request: ModelRequest[Any]) -> ModelResponse[Any]:
            response = await handler(request)
            await call.asucceed(reply=_reply(response))
            return response

        async with self._adapter.asession(*_whereabouts(get_config()), "The model call") as session:
            refusals = 0
            while True:
                call = self._model_call(session, request)
                response = _as_response(await call.arun(lambda _: ask(call, request)))  # noqa: B023
                again = await asyncio.to_thread(_rewrite, session, request, response, refusals)
                if again is None:
                    return response
                request, refusals = again, refusals + 1

    def _model_call(self, session: Session, request: ModelRequest[Any]) -> Call:
        with self._adapter.refusing_faults(session, "The model call"):
            self._meet(request.tools)
        model = request.model
        name = getattr(model, "model_name", None) or getattr(model, "model", None)
        name = name if isinstance(name, str) else type(model).__name__
        return session.call(name, {"model": name}, type="model")

    def _meet(self, tools: list[Any]) -> None:
        for tool in tools:
            if isinstance(tool, BaseTool):
                self._meet_tool(tool)
        self._adapter.check_tools()

    def _meet_tool(self, tool: BaseTool) -> bool:
        # MCP tools carry their server's hints as metadata.
        hints = tool.metadata or {}
        hinted = hints.get("readOnlyHint") is False or hints.get("destructiveHint") is True
        return self._adapter.meet(tool.name, _function(tool, False), hinted_write=hinted)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]
    ) -> Any:
        adapter, pause = self._adapter, Pause(request)
        try:
            with adapter.session(*_whereabouts(pause.config), request.tool_call["name"]) as session:
                edited, asked, answer = self._read_call(session, request, pause, is_async=False)
                return adapter.run_tool(
                    session, asked, lambda edits: handler(_edited(edited, edits)), answer
                )
        except Denied as denial:
            return self._pause_or_tell(request, pause, denial)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        adapter, pause, name = self._adapter, Pause(request), request.tool_call["name"]
        try:
            async with adapter.asession(*_whereabouts(pause.config), name) as session:
                if pause.is_answered:
                    await pause.load()
                edited, asked, answer = await asyncio.to_thread(
                    self._read_call, session, request, pause, is_async=True
                )
                return await adapter.arun_tool(
                    session, asked, lambda edits: handler(_edited(edited, edits)), answer
                )
        except Denied as denial:
            if isinstance(denial, Waiting):
                await pause.load()
            return self._pause_or_tell(request, pause, denial)

    def _read_call(
        self, session: Session, request: ToolCallRequest, pause: Pause, *, is_async: bool
    ) -> tuple[ToolCallRequest, ToolCall, Answer | None]:
        """The request as its approver left it, the call that it makes, and the resume's answer."""
        adapter, answer = self._adapter, None
        asked = as_sent(request.tool_call["name"], request.tool_call["args"])
        with adapter.refusing_faults(session, asked.name):
            self._meet(request.runtime.tools)
            if resume := pause.take_resume():
                for pending in session.pending():
                    if pending.id == resume.request_id:
                        by = adapter.answerer(pause.config, resume.by)
                        edited = _edited(
                            request, resume.edits(pending.args, request.tool_call["args"])
                        )
                        is_edited = edited.tool_call != request.tool_call
                        answer = Answer(pending, resume.approved, by, resume.reason, is_edited)
                        request = edited
            tool, call = request.tool, request.tool_call
            asked = ToolCall(
                call["name"],
                lambda: _validated(tool, call["args"]),
                function=_function(tool, is_async),
                call_id=call["id"],
                reply_id=_reply_id(request),
                write=tool is not None and self._meet_tool(tool),
                read=_read_result,
                rebuild=lambda result: _rebuild_result(request, result),
            )
        return request, asked, answer

    def _pause_or_tell(self, request: ToolCallRequest, pause: Pause, denial: Denied) -> ToolMessage:
        if isinstance(denial, Waiting) and self._adapter.pauses:
            pause.interrupt(denial.request)
        return _message(request, str(denial), status="error")


def _whereabouts(config: Mapping[str, Any]) -> tuple[Mapping[str, Any], Any]:
    return config, config.get("configurable", {}).get("thread_id")


def _function(tool: BaseTool | None, is_async: bool) -> Any:
    """The function that will run. A tool can have two, of which only one may be decorated."""
    sync, coroutine = getattr(tool, "func", None), getattr(tool, "coroutine", None)
    return (coroutine or sync) if is_async else (sync or coroutine)


def _validated(tool: BaseTool | None, args: Args) -> Args:
    if tool is None:
        return args
    shown: Any = tool.tool_call_schema
    if isinstance(shown, dict):
        return with_defaults(args, shown)
    if not issubclass(shown, BaseModel):  # a pydantic 1 model
        return dict(shown.parse_obj(args))
    if tool.args_schema is None and hasattr(tool, "func"):
        return args  # a one-string Tool, whose schema does not name its argument
    # The schema that the model sees lacks the injected fields, but also the class's validators.
    whole: Any = tool.get_input_schema()
    has_no_injected = whole.model_fields.keys() == shown.model_fields.keys()
    return dict((whole if has_no_injected else shown).model_validate(args))


def _edited(request: ToolCallRequest, edits: Args) -> ToolCallRequest:
    call = request.tool_call
    return request.override(tool_call={**call, "args": call["args"] | edits}) if edits else request


def _reply_id(request: ToolCallRequest) -> str | None:
    state = request.state
    if not isinstance(state, list):
        state = (
            state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", [])
        )
    reply = next((each for each in reversed(state or []) if isinstance(each, AIMessage)), None)
    if reply and reply.id and any(c["id"] == request.tool_call["id"] for c in reply.tool_calls):
        return reply.id
    # A step of the graph keeps its task id when it is resumed.
    task = request.runtime.execution_info
    return task.task_id if task else None


def _read_result(result: Any) -> Any:
    if not isinstance(result, ToolMessage) or result.status == "error":
        return result
    return result.content if result.artifact is None else (result.content, result.artifact)


def _rebuild_result(request: ToolCallRequest, result: Any) -> Any:
    if getattr(result, "is_error", False):
        return _message(request, str(result), status="error")
    if isinstance(result, tuple):
        return _message(request, result[0], artifact=result[1])
    return _message(request, result) if isinstance(result, str | list | dict) else result


def _message(request: ToolCallRequest, content: Any, **fields: Any) -> ToolMessage:
    call = request.tool_call
    return ToolMessage(content, tool_call_id=call["id"], name=call["name"], **fields)


def _said(response: ModelResponse[Any]) -> AIMessage:
    return next(each for each in response.result if isinstance(each, AIMessage))


def _reply(response: ModelResponse[Any]) -> Args:
    message = _said(response)
    calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls]
    reply: Args = {
        "provider": message.response_metadata.get("model_provider"),
        "model": message.response_metadata.get("model_name"),
        "text": str(message.text),
        "tool_calls": [{"id": c["id"], "name": c["name"], "args": c["args"]} for c in calls],
    }
    if usage := message.usage_metadata:
        cached = usage.get("input_token_details", {})
        reply["usage"] = usage_fields(
            usage["input_tokens"],
            usage["output_tokens"],
            cached.get("cache_read"),
            cached.get("cache_creation"),
        )
    return reply


def _as_response(result: Any) -> ModelResponse[Any]:
    """A replay stands a recorded reply in for the model's."""
    if not isinstance(result, dict):
        return result  # type: ignore[no-any-return]
    return ModelResponse([AIMessage(result.get("text") or "", tool_calls=result["tool_calls"])])


def _rewrite(
    session: Session, request: ModelRequest[Any], response: ModelResponse[Any], refusals: int
) -> ModelRequest[Any] | None:
    """If this is a final answer and a rule refuses it, the request that asks for another."""
    message, structured = _said(response), response.structured_response
    if structured is None and (message.tool_calls or message.invalid_tool_calls):
        return None
    try:
        judge_final(session, str(message.text) if structured is None else structured)
    except Denied as denial:
        if refusals == _REWRITES:
            raise
        refused: list[Any] = [*response.result, HumanMessage(str(denial))]
        return request.override(messages=[*request.messages, *refused])
    return None
