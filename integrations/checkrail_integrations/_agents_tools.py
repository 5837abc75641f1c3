"""The OpenAI Agents SDK's function tools, MCP tools among them, under a guard."""

import asyncio
import copy
import json
from contextvars import ContextVar
from functools import partial
from inspect import Parameter
from typing import Any

from agents import (
    FunctionTool,
    RunContextWrapper,
    ToolGuardrailFunctionOutput,
    ToolOutputGuardrail,
    ToolOutputGuardrailData,
)
from agents.function_schema import function_schema
from agents.tool import (
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval

from checkrail import ApprovalRequired, Denied, Session
from checkrail_integrations._adapter import Adapter
from checkrail_integrations._agents_turns import Turn
from checkrail_integrations._calls import Answer, Args, ToolCall, prepare, with_defaults
from checkrail_integrations._mcp_results import is_hinted_write, read_result

Context = RunContextWrapper[Any]

# What the running tool's MCP server answered. The SDK drops the mark of an error result.
_MCP_RESULTS: ContextVar[list[Any]] = ContextVar("checkrail_mcp_results")


class _Refusal(str):
    """A denial's text, in the place of a tool's output."""


def meet(adapter: Adapter, tool: FunctionTool) -> bool:
    hinted = is_hinted_write(tool.mcp_annotations)
    return adapter.meet(tool.name, getattr(tool, "__wrapped__", None), hinted_write=hinted)


def guard_tool(tool: FunctionTool, turn: Turn) -> FunctionTool:
    """A guarded copy: the tool itself may also serve agents that are not guarded."""
    invoker, guarded = _Invoker(tool, turn), copy.copy(tool)
    guarded.on_invoke_tool = invoker.invoke
    if invoker.can_pause:
        guarded.needs_approval = invoker.needs_approval
    if tool.output_json_schema is not None:
        guarded.tool_output_guardrails = [_PAST_SCHEMA, *(tool.tool_output_guardrails or ())]
    return guarded


def _pass_refusal(data: ToolOutputGuardrailData) -> ToolGuardrailFunctionOutput:
    if isinstance(data.output, _Refusal):
        return ToolGuardrailFunctionOutput.reject_content(str(data.output))
    return ToolGuardrailFunctionOutput.allow()


# Only a guardrail's text is let past a tool's output schema.
_PAST_SCHEMA: ToolOutputGuardrail[Any] = ToolOutputGuardrail(_pass_refusal, name="checkrail")


class _Invoker:
    def __init__(self, tool: FunctionTool, turn: Turn) -> None:
        self._tool, self._turn, self._adapter = tool, turn, turn.adapter
        self._function = getattr(tool, "__wrapped__", None)
        self._write = meet(turn.adapter, tool)
        guard = turn.adapter.guard
        name = (guard.tool_of(self._function) or tool).name
        self.can_pause = turn.adapter.pauses and guard.can_pause(name, write=self._write)

    def _asked(self, arguments: str, call_id: str) -> ToolCall:
        # Without a reply id: the SDK repeats a call only to continue an agent used as a tool.
        validated = partial(self._validated, arguments)
        return ToolCall(self._tool.name, validated, self._function, call_id, write=self._write)

    def _validated(self, arguments: str) -> Args:
        given = read_object(arguments)
        if self._function is None:
            return with_defaults(given, self._tool.params_json_schema)
        schema = function_schema(
            self._function,
            name_override=self._tool.name,
            use_docstring_info=False,
            strict_json_schema=False,
        )
        named = dict(schema.params_pydantic_model(**given))
        for name, parameter in schema.signature.parameters.items():
            if parameter.kind is Parameter.VAR_KEYWORD:
                named |= named.pop(name, None) or {}
        return named

    async def needs_approval(self, context: Context, params: Args, call_id: str) -> bool:
        arguments = json.dumps(params)
        asked = self._asked(arguments, call_id)
        try:
            async with self._turn.session(context, asked.name) as session:
                await asyncio.to_thread(self._ask_ahead, session, asked)
        except ApprovalRequired:
            return True
        except Exception:  # the call meets the same fault, and is refused for it
            pass
        own = await evaluate_function_tool_approval(self._tool, context, arguments, call_id)
        return own.outcome == "require_approval"

    def _ask_ahead(self, session: Session, asked: ToolCall) -> None:
        asked.arguments()  # malformed ones are for the call itself to record
        prepare(self._adapter.guard, session, asked).ask_ahead()

    async def invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        asked = self._asked(arguments, context.tool_call_id)
        failures: list[Exception] = []
        mcp_results: list[Any] = []
        has_run = False

        async def note_failure(context: Context, error: Exception) -> Any:
            if isinstance(error, Denied):
                raise error
            failures.append(error)
            return await maybe_invoke_function_tool_failure_error_function(
                function_tool=self._tool, context=context, error=error
            )

        def read(output: Any) -> Any:
            if failures:
                raise failures[0]
            return read_result(mcp_results[-1]) if mcp_results and not self._function else output

        async def body(edits: Args) -> Any:
            sent = json.dumps(read_object(arguments) | edits, default=str) if edits else arguments
            nonlocal has_run
            has_run = True
            _MCP_RESULTS.set(mcp_results)
            return await watched.on_invoke_tool(context, sent)

        asked.read = read
        watched = set_function_tool_failure_error_function(copy.copy(self._tool), note_failure)
        try:
            async with self._turn.session(context, asked.name) as session:
                answer = await asyncio.to_thread(self._answer, session, context, asked)
                return await self._adapter.arun_tool(session, asked, body, answer)
        except Denied as denial:
            # A saved run takes no subclass of str, and the guardrail makes a plain one of it.
            return str(denial) if self._tool.output_json_schema is None else _Refusal(denial)
        except Exception as error:
            # A replay raises a recorded error in place of the tool, and so of its error handler.
            text = None if has_run else await note_failure(context, error)
            if text is None:
                raise
            return text

    def _answer(
        self, session: Session, context: ToolContext[Any], asked: ToolCall
    ) -> Answer | None:
        adapter = self._adapter
        with adapter.refusing_faults(session, asked.name):
            approved = self.can_pause and context.is_tool_approved(
                context.qualified_tool_name, context.tool_call_id
            )
            request = adapter.request_for(session, asked) if approved else None
            if request:
                return Answer(request, True, adapter.answerer(context))
        return None


def read_object(arguments: str | None) -> Args:
    value = json.loads(arguments or "{}")
    if not isinstance(value, dict):
        raise ValueError("not a JSON object")
    return value


def watch_server(server: Any) -> None:
    """Have an MCP server's results noted for the guarded call that they answer."""
    call_tool = server.call_tool
    if getattr(call_tool, "func", None) is not _call_and_note:
        server.call_tool = partial(_call_and_note, call_tool)


async def _call_and_note(call_tool: Any, *args: Any, **kwargs: Any) -> Any:
    result = await call_tool(*args, **kwargs)
    _MCP_RESULTS.get([]).append(result)
    return result
