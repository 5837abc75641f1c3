"""Guard an agent of the OpenAI Agents SDK, and every agent that it can reach."""

import copy
import inspect
from dataclasses import dataclass
from typing import Any, TypeVar, Unpack, cast

from checkrail import Denied, Guard, InputError
from checkrail_integrations._adapter import Adapter, Options
from checkrail_integrations._calls import ToolCall
from checkrail_integrations._extras import needs_extra

with needs_extra("openai-agents"):
    from agents import Agent, FunctionTool, Handoff, Model, RunContextWrapper, Tool, handoff

    from checkrail_integrations._agents_tools import guard_tool, meet, read_object, watch_server
    from checkrail_integrations._agents_turns import GuardedModel, GuardHooks, Turn

__all__ = ["guard_agent"]

AnyAgent = TypeVar("AnyAgent", bound=Agent[Any])
Context = RunContextWrapper[Any]

_ID_HINT = "give Runner.run a session, a conversation_id or a RunConfig with a group_id, "


def guard_agent(agent: AnyAgent, guard: Guard, **options: Unpack[Options]) -> AnyAgent:
    """Guard the agent in place, with its hand-offs, its agents used as tools, and its clones.

    Functions among the options are given the RunContextWrapper.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"guard_agent takes an Agent, not {type(agent).__name__}")
    if isinstance(agent, _Guarded):
        earlier = agent._adapter.options
        if any(earlier.get(name) != value for name, value in options.items() if name != "writes"):
            raise InputError(f"the agent {agent.name!r} is guarded already, with other options")
    _guard(agent, Adapter(guard, "openai-agents", _ID_HINT, **options))
    return agent


class _Guarded(Agent[Any]):
    """Mixed into an agent's class, which unlike its attributes survives `clone`."""

    _adapter: Adapter

    async def get_all_tools(self, run_context: Context) -> list[Tool]:
        # The SDK calls this before each model call, so what was added since is covered as well.
        adapter = self._adapter
        turn = Turn.begin(adapter, run_context)
        _equip(self, adapter)
        tools = [
            guard_tool(tool, turn) if isinstance(tool, FunctionTool) else tool
            for tool in await super().get_all_tools(run_context)
        ]
        adapter.check_tools()
        return tools


def _guard(agent: Agent[Any], adapter: Adapter) -> None:
    if isinstance(agent, _Guarded):
        if agent._adapter.guard is not adapter.guard:
            raise InputError(f"the agent {agent.name!r} is under another guard already")
        return
    kind = type(agent)
    agent.__class__ = type(kind.__name__, (_Guarded, kind), {"_adapter": adapter})
    _equip(agent, adapter)


def _equip(agent: Agent[Any], adapter: Adapter) -> None:
    if not isinstance(agent.hooks, GuardHooks):
        agent.hooks = GuardHooks(adapter, agent.hooks)
    if isinstance(agent.model, Model) and not isinstance(agent.model, GuardedModel):
        agent.model = cast(Model, GuardedModel(agent.model))
    agent.handoffs = [_guard_handoff(each, adapter) for each in agent.handoffs]
    for server in agent.mcp_servers:
        watch_server(server)
    for tool in agent.tools:
        if isinstance(tool, FunctionTool):
            meet(adapter, tool)
            if isinstance(tool._agent_instance, Agent):
                _guard(tool._agent_instance, adapter)


def _guard_handoff(given: Agent[Any] | Handoff[Any, Any], adapter: Adapter) -> Handoff[Any, Any]:
    original = handoff(given) if isinstance(given, Agent) else given
    if isinstance(original.on_invoke_handoff, _Transfer):
        return original
    # Ahead of the transfer, since a saved run can resume in the target.
    if original._agent_ref and isinstance(target := original._agent_ref(), Agent):
        _guard(target, adapter)
    guarded = copy.copy(original)
    transfer = _Transfer(adapter, original, adapter.meet(original.tool_name))
    guarded.on_invoke_handoff, guarded.failure_error_function = transfer, transfer.explain
    return guarded


@dataclass
class _Transfer:
    """A hand-off, judged as a call of its `transfer_to_…` tool."""

    adapter: Adapter
    original: Handoff[Any, Any]
    write: bool

    async def __call__(self, context: Context, arguments: str) -> Agent[Any]:
        original, target = self.original, []

        async def transfer(_: Any) -> str:
            target.append(await original.on_invoke_handoff(context, arguments))
            return str(target[0].name)

        name = original.tool_name
        asked = ToolCall(name, lambda: read_object(arguments), write=self.write)
        async with Turn.current(self.adapter, context).session(context, name) as session:
            await self.adapter.arun_tool(session, asked, transfer)
        if not target:  # a replay stood in for the call, but the run needs the agent itself
            await transfer(None)
        _guard(target[0], self.adapter)
        return target[0]  # type: ignore[no-any-return]

    async def explain(self, context: Context, error: Exception) -> str:
        if isinstance(error, Denied):
            return str(error)
        if self.original.failure_error_function is None:
            raise error
        text = self.original.failure_error_function(context, error)
        return await text if inspect.isawaitable(text) else text
