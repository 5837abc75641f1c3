"""The OpenAI Agents SDK's turns: whose they are, their model calls, and the final answer."""

import asyncio
import inspect
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, aclosing
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import wrapt
from agents import AgentHooks, ItemHelpers, ModelResponse, RunConfig, RunContextWrapper, Usage

from checkrail import Call, InputError, Session
from checkrail_integrations._adapter import Adapter
from checkrail_integrations._calls import Answer, Args
from checkrail_integrations._turns import judge_final, read_json, record_user, usage_fields

Context = RunContextWrapper[Any]

_TURN: "ContextVar[Turn]" = ContextVar("checkrail_turn")


@dataclass
class Turn:
    """One model call of a run, and the tool calls that it asks for."""

    adapter: Adapter
    context: Context
    conversation_id: str | None = None
    run_config: RunConfig | None = None
    model_name: str = "model"
    model_call: Call | None = None

    @classmethod
    def begin(cls, adapter: Adapter, context: Context) -> "Turn":
        run = _runner_arguments()
        config, memory = run.get("run_config"), run.get("session")
        held = getattr(run.get("server_conversation_tracker"), "conversation_id", None)
        id = held or getattr(memory, "session_id", None) or getattr(config, "group_id", None)
        _TURN.set(turn := cls(adapter, context, id, config))
        return turn

    @classmethod
    def current(cls, adapter: Adapter, context: Context) -> "Turn":
        # A run's contexts are several objects with one Usage. Another is an earlier run's.
        turn = _TURN.get(None)
        return turn if turn and turn.context.usage is context.usage else cls(adapter, context)

    def session(self, context: Context, step: str) -> AbstractAsyncContextManager[Session]:
        group_id = getattr(getattr(context, "run_config", None), "group_id", None)
        return self.adapter.asession(context, self.conversation_id or group_id, step)

    async def admit_model_call(self) -> Call:
        if self.model_call is None:
            async with self.session(self.context, "The model call") as session:
                call = session.call(self.model_name, {"model": self.model_name}, type="model")
                await call.abegin()
            self.model_call = call
        return self.model_call


def _runner_arguments() -> Args:
    """What the SDK's functions above us were given.

    It shows an agent's hooks neither the RunConfig nor the conversation's id. Should these names
    change, no id is found, and the run is refused with a request for `session_id=`.
    """
    found: Args = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("agents.run"):
            for name in ("run_config", "session", "server_conversation_tracker"):
                found[name] = found.get(name) or frame.f_locals.get(name)
    return found


class GuardHooks(AgentHooks[Any]):
    """Passes every event on to the agent's own hooks."""

    def __init__(self, adapter: Adapter, own: AgentHooks[Any] | None) -> None:
        self._adapter, self._own = adapter, own or AgentHooks()
        for event in ("on_start", "on_handoff", "on_tool_start", "on_tool_end"):
            setattr(self, event, getattr(self._own, event))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._own, name)

    async def on_llm_start(
        self, context: Context, agent: Any, system_prompt: str | None, input_items: list[Any]
    ) -> None:
        await self._own.on_llm_start(context, agent, system_prompt, input_items)
        turn = Turn.current(self._adapter, context)
        async with turn.session(context, "The model call") as session:
            with self._adapter.refusing_faults(session, "The model call"):
                await asyncio.to_thread(self._catch_up, session, context, input_items)
        model = (turn.run_config and turn.run_config.model) or agent.model or "default"
        name = model if isinstance(model, str) else getattr(model, "model", None)
        turn.model_name = name if isinstance(name, str) else model.__class__.__name__
        call = await turn.admit_model_call()
        if call.stand_in() and not isinstance(model, GuardedModel):
            refusal = InputError(
                "recorded replies can stand in only for an agent's own Model object"
            )
            await call.afail(refusal)
            raise refusal

    def _catch_up(self, session: Session, context: Context, items: list[Any]) -> None:
        """Record what reached the run past its tools: rejections, and the user's message."""
        adapter = self._adapter
        made = {
            each["call_id"]: _qualified_name(each)
            for each in items
            if each.get("type") == "function_call"
        }
        for request in session.pending() if made else ():
            for id in made.keys() & request.call_ids:
                if context.is_tool_approved(made[id], id) is False:
                    reason = context.get_rejection_message(made[id], id)
                    adapter.settle(Answer(request, False, adapter.answerer(context), reason))
        # After a hand-off or a resume, the model has been called already.
        if context.usage.requests == 0 and items and items[-1].get("role") == "user":
            said = items[-1]["content"]
            if not isinstance(said, str):
                said = "\n".join(part["text"] for part in said if "text" in part)
            record_user(session, said)

    async def on_llm_end(self, context: Context, agent: Any, response: ModelResponse) -> None:
        turn = Turn.current(self._adapter, context)
        if turn.model_call:
            await turn.model_call.asucceed(reply=_reply(turn, response.output, response.usage))
        await self._own.on_llm_end(context, agent, response)

    async def on_end(self, context: Any, agent: Any, output: Any) -> None:
        async with Turn.current(self._adapter, context).session(context, "The answer") as session:
            await asyncio.to_thread(judge_final, session, output)
        await self._own.on_end(context, agent, output)


def _qualified_name(call: Args) -> str:
    return ".".join(filter(None, [call.get("namespace"), call["name"]]))


def _reply(turn: Turn, output: list[Any], usage: Usage) -> Args:
    return {
        "model": turn.model_name,
        "text": "".join(ItemHelpers.extract_text(item) or "" for item in output),
        "tool_calls": [
            {"id": item.call_id, "name": item.name, "args": read_json(item.arguments or "{}")}
            for item in output
            if item.type == "function_call"
        ],
        "usage": usage_fields(
            usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens
        ),
    }


def _serving(model: Any, call: Call) -> Any:
    """The model or, in a replay, one that gives the recorded reply."""
    stand_in = call.stand_in()
    if stand_in is None:
        return model
    from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

    reply = stand_in()
    said = [assistant_message(reply["text"])] if reply.get("text") else []
    calls = [function_call(c["name"], c["args"], call_id=c["id"]) for c in reply["tool_calls"]]
    counts = reply.get("usage") or {}
    usage = Usage(
        requests=1,
        input_tokens=counts.get("input_tokens", 0),
        output_tokens=counts.get("output_tokens", 0),
        total_tokens=counts.get("total_tokens", 0),
    )
    return ScriptedModel([ModelStep(output=[*said, *calls], usage=usage)])


class GuardedModel(wrapt.BaseObjectProxy):  # type: ignore[type-arg]
    """Does what hooks can't: sees a model call fail, and lets a guarded client join it."""

    async def get_response(self, *args: Any, **kwargs: Any) -> Any:
        turn = _TURN.get()
        call = await turn.admit_model_call()
        try:
            with call.inside():
                response = await _serving(self.__wrapped__, call).get_response(*args, **kwargs)
        except BaseException as error:
            turn.model_call = None  # a retry is a call of its own
            await call.afail(error)
            raise
        await call.asucceed(reply=_reply(turn, response.output, response.usage))
        return response

    async def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        turn = _TURN.get()
        call = await turn.admit_model_call()
        is_complete = False
        try:
            stream = _serving(self.__wrapped__, call).stream_response(*args, **kwargs)
            async with aclosing(stream) as events:
                while True:
                    with call.inside():
                        event = await anext(events, None)
                    if event is None:
                        return
                    is_complete |= event.type == "response.completed"
                    yield event
        except BaseException as error:
            if not is_complete:
                turn.model_call = None
                await call.afail(error)
            raise
