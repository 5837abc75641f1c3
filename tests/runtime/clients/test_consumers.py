"""Frameworks and the SDKs' own helpers, given a wrapped client."""

import agents
import httpx2
import openai
import pydantic_ai
import pytest
from langchain_openai import ChatOpenAI
from openai.lib.responses_tool_runner import (
    RegisteredFunction,
    ResponsesToolRunner,
    ToolRunnerError,
)
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from checkrail import Denied
from tests.runtime.clients.provider import HELLO, TEXT, USAGE, Provider
from tests.runtime.kit import guard_with, spans_of, statuses

BUDGET = {"id": "budget", "kind": "limit", "tools": "$model", "sum": "usage.total_tokens"}


async def openai_agents(client):
    retry = agents.ModelRetrySettings(max_retries=1)  # with which it copies the client
    agent = agents.Agent(
        name="support",
        model=agents.OpenAIResponsesModel("m", client),
        model_settings=agents.ModelSettings(retry=retry),
    )
    return (await agents.Runner.run(agent, "hello")).final_output


async def openai_agents_streamed(client):
    agent = agents.Agent(name="support", model=agents.OpenAIChatCompletionsModel("m", client))
    run = agents.Runner.run_streamed(agent, "hello")
    async for _ in run.stream_events():
        pass
    return run.final_output


async def pydantic_ai_streamed(client):
    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
    async with pydantic_ai.Agent(model).run_stream("hello") as run:
        return await run.get_output()


async def langchain_streamed(client):
    clients = {"root_async_client": client, "async_client": client.chat.completions}
    model = ChatOpenAI(model="m", api_key="test", **clients)
    return "".join([chunk.content async for chunk in model.astream("hello")])


@pytest.mark.parametrize(
    "ask", [openai_agents, openai_agents_streamed, pydantic_ai_streamed, langchain_streamed]
)
async def test_a_framework_takes_a_wrapped_client_and_passes_its_denial_on(ask):
    guard = guard_with(BUDGET | {"max": 120})
    client = guard.wrap(Provider({"calls": []}).client(openai.AsyncOpenAI))
    async with guard.session():
        assert await ask(client) == TEXT
        with pytest.raises(Denied, match="budget"):
            await ask(client)
    assert [span.get("usage") for span in spans_of("model")] == [USAGE, None]


def test_a_langchain_message_is_read_as_a_model_functions_result():
    guard, client = guard_with(), Provider().client()
    model = ChatOpenAI(
        model="m", api_key="test", root_client=client, client=client.chat.completions
    )
    with guard.session():
        guard.tool(lambda: model.invoke("hello"), name="ask", type="model")()
    (span,) = spans_of("model")
    assert (span["text"], span["usage"]["total_tokens"]) == (TEXT, 120)
    assert span["tool_calls"][0]["args"] == {"order_id": "W1"}


@pytest.mark.parametrize(
    "ask",
    [
        lambda client: client.completions.create(model="m", prompt="hello"),
        lambda client: client.responses.compact(model="m", input="hello"),
        lambda client: client.decisions.create(model="m", input="hello", questions=[]),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openais_other_model_endpoints_are_metered(ask):
    guard = guard_with()
    reply = httpx2.Response(200, json={"usage": {"input_tokens": 7, "output_tokens": 2}})
    with guard.session():
        ask(guard.wrap(Provider(reply).client()))
    assert [span["usage"]["total_tokens"] for span in spans_of("model")] == [9]


@pytest.mark.parametrize("stream", [False, True])
def test_openais_tool_runner_is_recorded_and_budgeted_turn_by_turn(stream):
    guard = guard_with(BUDGET | {"max": 240})
    get_order = guard.tool(lambda order_id: "delivered", name="get_order")
    tool = {"type": "function", "name": "get_order", "parameters": {}, "strict": False}
    runner = ResponsesToolRunner(functions=[RegisteredFunction(tool, lambda a: get_order(**a))])
    client = guard.wrap(Provider({}, {"calls": [], "id": "reply_2"}).client())
    with guard.session():
        runner.run(client, {"model": "m", "input": "hello"}, max_steps=3, stream=stream)
        with pytest.raises(ToolRunnerError) as stopped:
            runner.run(client, {"model": "m", "input": "hello"}, max_steps=3, stream=stream)
    assert stopped.value.__context__.rule == "budget"
    assert (statuses("model"), statuses()) == (["ok", "ok", "blocked"], ["ok"])


def test_anthropics_threads_are_recorded():
    guard = guard_with()
    client = guard.wrap(Provider({"calls": []}).client_for("messages"))
    with guard.session():
        client.beta.messages.thread(model="m", max_tokens=50, messages=HELLO).send()
    assert [span["usage"] for span in spans_of("model")] == [USAGE]
