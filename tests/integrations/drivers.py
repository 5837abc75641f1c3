"""Each real framework behind one small interface, with only its model scripted.

A script is a list of replies: text, or a list of `(tool, arguments)`.
"""

import asyncio
import itertools
from dataclasses import dataclass, field

import agents
import pydantic_ai as pai
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain.agents.middleware import ToolErrorMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool as langchain_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command
from mcp import Client, types
from mcp.server.mcpserver import MCPServer
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_core import to_json

from checkrail_integrations.langchain import GuardMiddleware
from checkrail_integrations.mcp import guard_client, guard_server
from checkrail_integrations.openai_agents import guard_agent
from checkrail_integrations.pydantic_ai import GuardCapability

TOKENS = {"input_tokens": 70, "output_tokens": 30}


@dataclass
class Script:
    replies: list = field(default_factory=list)
    ids: itertools.count = field(default_factory=itertools.count)

    def next(self):
        """Text, or a list of `(call id, tool, arguments)`."""
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        return reply if isinstance(reply, str) else [(f"c{next(self.ids)}", *c) for c in reply]


class Driver:
    """After a step: `told` is the tool results so far, and `paused` or `answer` is set."""

    is_async = True

    def __init__(self, guard, tools, conversation="chat", **options):
        self.guard, self.conversation, self.script = guard, conversation, Script()
        self.told, self.paused, self.answer = [], [], None
        self.build(tools, options)

    def say(self, text, *replies):
        self.script.replies += replies
        self.start(text)
        return self

    def take_over(self, other, *replies):
        """Adopt what another driver's framework saved of its paused run."""
        self.script.replies += replies
        saved = ("paused", "history", "result")
        vars(self).update({name: vars(other)[name] for name in saved if name in vars(other)})
        if hasattr(self, "graph"):
            self.graph.checkpointer = other.graph.checkpointer
        return self


class ChatModel(BaseChatModel):
    script: Script
    _llm_type = "scripted"

    def bind_tools(self, tools, **settings):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **settings):
        reply = self.script.next()
        usage = TOKENS | {"total_tokens": sum(TOKENS.values())}
        if isinstance(reply, str):
            message = AIMessage(reply, usage_metadata=usage)
        else:
            calls = [{"id": id, "name": name, "args": args} for id, name, args in reply]
            message = AIMessage("", tool_calls=calls, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=message)])


class LangChain(Driver):
    is_async = False

    def build(self, tools, options):
        self.graph = create_agent(
            ChatModel(script=self.script),
            [langchain_tool(each) if hasattr(each, "__name__") else each for each in tools],
            middleware=[
                ToolErrorMiddleware(lambda error, request: f"failed: {error}"),
                GuardMiddleware(self.guard, **options),
            ],
            checkpointer=InMemorySaver() if self.conversation else None,
        )

    def step(self, given):
        config = {"configurable": {"thread_id": self.conversation} if self.conversation else {}}
        if self.is_async:
            state = asyncio.run(self.graph.ainvoke(given, config))
        else:
            state = self.graph.invoke(given, config)
        self.told = [m.text for m in state["messages"] if isinstance(m, ToolMessage)]
        self.paused = state.get("__interrupt__", [])
        self.answer = None if self.paused else state["messages"][-1].text

    def start(self, text):
        self.step({"messages": [("user", text)]})

    def resume(self, approved, by=None):
        self.step(
            Command(resume={each.id: {"approved": approved, "by": by} for each in self.paused})
        )


class LangChainAsync(LangChain):
    is_async = True


class LangGraph(LangChain):
    def build(self, tools, options):
        model, middleware = ChatModel(script=self.script), GuardMiddleware(self.guard, **options)
        node = ToolNode(
            tools,
            wrap_tool_call=middleware.wrap_tool_call,
            awrap_tool_call=middleware.awrap_tool_call,
            handle_tool_errors=True,
        )
        graph = StateGraph(MessagesState)
        graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
        graph.add_node("tools", node)
        graph.add_edge(START, "model").add_edge("tools", "model")
        graph.add_conditional_edges("model", tools_condition)
        self.graph = graph.compile(checkpointer=InMemorySaver() if self.conversation else None)


class LangGraphAsync(LangGraph):
    is_async = True


class ErrorsAsText(AbstractCapability):
    async def on_tool_execute_error(self, ctx, *, error, **call):
        return f"failed: {error}"


def function_model(script):
    def reply(messages, info):
        said, usage = script.next(), pai.RequestUsage(**TOKENS)
        if isinstance(said, str):
            return pai.ModelResponse([pai.TextPart(said)], usage=usage)
        return pai.ModelResponse([pai.ToolCallPart(n, a, id) for id, n, a in said], usage=usage)

    async def stream(messages, info):
        said = script.next()
        if isinstance(said, str):
            yield said
            return
        for index, (id, name, args) in enumerate(said):
            yield {index: DeltaToolCall(name, to_json(args).decode(), tool_call_id=id)}

    return FunctionModel(reply, stream_function=stream)


class PydanticAI(Driver):
    is_async = False

    def build(self, tools, options):
        self.history = []
        self.agent = pai.Agent(
            function_model(self.script),
            tools=tools,
            output_type=[str, pai.DeferredToolRequests],
            capabilities=[GuardCapability(self.guard, **options), ErrorsAsText()],
        )

    def run(self, text, **given):
        result = self.agent.run_sync(text, **given)
        return result.output, result.all_messages()

    def start(self, text, **given):
        given |= {"message_history": self.history, "conversation_id": self.conversation}
        output, self.history = self.run(text, **given)
        parts = [part for message in self.history for part in message.parts]
        self.told = [
            str(p.content) for p in parts if p.part_kind in ("tool-return", "retry-prompt")
        ]
        is_answer = isinstance(output, str)
        self.answer, self.paused = (output, []) if is_answer else (None, output.approvals)

    def resume(self, approved, by=None):
        ids = [call.tool_call_id for call in self.paused]
        results = pai.DeferredToolResults(
            approvals=dict.fromkeys(ids, approved), answered_by=dict.fromkeys(ids, by) if by else {}
        )
        self.start(None, deferred_tool_results=results)


class PydanticAIStreamed(PydanticAI):
    is_async = True

    def run(self, text, **given):
        async def stream():
            async with self.agent.run_stream(text, **given) as result:
                return await result.get_output(), result.all_messages()

        return asyncio.run(stream())


def scripted_model(script):
    def respond(call):
        said = script.next()
        output = (
            [assistant_message(said)]
            if isinstance(said, str)
            else [function_call(name, args, call_id=id) for id, name, args in said]
        )
        usage = agents.Usage(requests=1, **TOKENS, total_tokens=sum(TOKENS.values()))
        return ModelStep(output=output, usage=usage)

    return ScriptedModel([ModelStep.respond(respond)] * 30)


class OpenAIAgents(Driver):
    is_async = False

    def build(self, tools, options):
        self.by, self.history = None, []
        tools = [
            t if isinstance(t, agents.FunctionTool) else agents.function_tool(t) for t in tools
        ]
        self.agent = agents.Agent(name="support", model=scripted_model(self.script), tools=tools)
        guard_agent(self.agent, self.guard, answered_by=lambda context: self.by, **options)

    def run(self, given, config):
        return agents.Runner.run_sync(self.agent, given, run_config=config)

    def step(self, given):
        self.result = self.run(given, agents.RunConfig(group_id=self.conversation))
        self.history = self.result.to_input_list()
        self.told = [str(item["output"]) for item in self.history if "output" in item]
        self.paused, self.answer = self.result.interruptions, self.result.final_output

    def start(self, text):
        self.step([*self.history, {"role": "user", "content": text}])

    def resume(self, approved, by=None):
        # Through JSON, as a run that waits for a person would be kept.
        saved = self.result.to_state().to_json()
        state, self.by = asyncio.run(agents.RunState.from_json(self.agent, saved)), by
        for item in state.get_interruptions():
            (state.approve if approved else state.reject)(item)
        self.step(state)


class OpenAIAgentsStreamed(OpenAIAgents):
    is_async = True

    def run(self, given, config):
        async def stream():
            result = agents.Runner.run_streamed(self.agent, given, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

        return asyncio.run(stream())


def mcp_server(tools):
    server = MCPServer("shop", log_level="CRITICAL")
    for each in tools:
        server.add_tool(each)
    return server


async def never_asked(context, params):
    raise AssertionError("the driver answers by sending the call again")


class McpServer(Driver):
    """The script's calls go straight to a client. It pauses on a result that asks for input."""

    def build(self, tools, options):
        self.by, self.server = None, mcp_server(tools)
        options = {"session_id": self.conversation, "answered_by": lambda _: self.by} | options
        guard_server(self.server, self.guard, **options)

    def connect(self):
        return Client(self.server, elicitation_callback=never_asked)

    async def call(self, client, name, args, responses=None):
        result = await client.session.call_tool(
            name, args, input_responses=responses, allow_input_required=True
        )
        if isinstance(result, types.InputRequiredResult):
            self.paused.append((name, args, result))
        else:
            self.told.append(result.content[0].text)

    async def go_on(self, calls):
        self.paused, self.answer = [], None
        async with self.connect() as client:
            while True:
                await asyncio.gather(*(self.call(client, *each) for each in calls))
                if self.paused:
                    return
                if isinstance(reply := self.script.next(), str):
                    self.answer = reply
                    return
                calls = [(name, args) for _, name, args in reply]

    def start(self, text):
        asyncio.run(self.go_on([]))

    def resume(self, approved, by=None):
        self.by, reply = by, types.ElicitResult(action="accept", content={"approved": approved})
        calls = [(n, args, dict.fromkeys(r.input_requests, reply)) for n, args, r in self.paused]
        asyncio.run(self.go_on(calls))


class McpClient(McpServer):
    """A client has no pause: its host answers the guard, and makes the call again."""

    def build(self, tools, options):
        self.server, self.options = mcp_server(tools), {"session_id": self.conversation} | options

    def connect(self):
        return guard_client(Client(self.server), self.guard, **self.options)

    async def call(self, client, name, args):
        text = (await client.call_tool(name, args)).content[0].text
        if "waiting for approval" in text and self.options.get("pause", True):
            self.paused.append((name, args))
        else:
            self.told.append(text)

    def resume(self, approved, by=None):
        for request in self.guard.pending():
            (self.guard.approve if approved else self.guard.reject)(request.id, by=by or "host")
        asyncio.run(self.go_on(self.paused))


WITH_MODELS = [
    LangChain,
    LangChainAsync,
    PydanticAI,
    PydanticAIStreamed,
    OpenAIAgents,
    OpenAIAgentsStreamed,
]
DRIVERS = [*WITH_MODELS, LangGraph, LangGraphAsync, McpServer, McpClient]
