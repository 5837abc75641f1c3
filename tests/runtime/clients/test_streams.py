import asyncio
import gc
import gzip
import json
import threading
from pathlib import Path

import anthropic
import httpx2
import openai
import pytest

from tests.runtime.clients.provider import (
    BODIES,
    TEXT,
    USAGE,
    Body,
    Provider,
    chat_body,
    chat_events,
    create,
    frame,
    question,
    resource,
)
from tests.runtime.kit import guard_with, refusal, spans_of, statuses

ONE_TOKEN = {
    "id": "budget",
    "kind": "limit",
    "tools": "$model",
    "sum": "usage.total_tokens",
    "max": 1,
}
every_api = pytest.mark.parametrize("api", BODIES)


def the_only_ending():
    lines = [line for f in Path("traces").glob("*.jsonl") for line in f.read_text().splitlines()]
    spans = [span for span in map(json.loads, lines) if span["type"] == "model"]
    (span,) = [span for span in spans if span["status"] != "blocked"]
    return span


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@every_api
@pytest.mark.parametrize("how", ["close", "with", "response", "drop", "unread", "break"])
def test_a_stream_left_early_ends_once_and_is_charged_at_once(api, how, no_collector):
    guard, provider = guard_with(ONE_TOKEN), Provider()
    client = guard.wrap(provider.client_for(api))
    with guard.session():
        stream = create(client, api, stream=True)
        assert isinstance(stream, anthropic.Stream | openai.Stream)
        if how == "with":
            with stream as entered:
                next(entered)
            del entered
        elif how == "break":
            for _ in stream:
                break
        elif how != "unread":
            next(stream)
        if how in ("close", "response"):
            (stream if how == "close" else stream.response).close()
            assert provider.streams[0].is_closed
        if how in ("drop", "unread", "break"):
            del stream
        assert refusal(create, client, api).rule == "budget"
    span = the_only_ending()
    assert (span["status"], span["usage_estimated"]) == ("cancelled", True)


@every_api
@pytest.mark.parametrize("how", ["close", "with", "response", "break"])
async def test_an_async_stream_left_early_ends_once(api, how, no_collector):
    guard, provider = guard_with(store="sqlite:///state.db"), Provider()
    client = guard.wrap(provider.client_for(api, is_async=True))
    async with guard.session():
        stream = await create(client, api, stream=True)
        async for _ in stream:
            break
        if how == "with":
            async with stream as entered:
                await anext(entered)
        elif how == "break":
            del stream
        else:
            await (stream.close() if how == "close" else stream.response.aclose())
        assert how == "break" or provider.streams[0].is_closed
    assert the_only_ending()["status"] == "cancelled"


@every_api
def test_a_stream_helper_left_early_keeps_what_was_said(api):
    guard = guard_with()
    client = guard.wrap(Provider().client_for(api))
    with guard.session(), resource(client, api).stream(**question(api)) as stream:
        next(event for event in stream if TEXT[:7] in event.model_dump_json(warnings=False))
    span = the_only_ending()
    assert (span["status"], span["text"], span["usage"]["output_tokens"]) == (
        "cancelled",
        TEXT[:7],
        2,
    )


def test_a_dropped_raw_response_ends_when_it_is_collected():
    guard = guard_with()
    client = guard.wrap(Provider().client())
    with guard.session():
        client.chat.completions.with_raw_response.create(**question("chat"), stream=True)
        gc.collect()
    assert the_only_ending()["status"] == "cancelled"


def test_a_stream_can_be_read_through_its_response_alone_and_in_another_thread():
    guard, lines = guard_with(), []
    with guard.session():
        response = create(guard.wrap(Provider().client()), stream=True).response
        reader = threading.Thread(target=lambda: lines.extend(response.iter_lines()))
        reader.start()
        reader.join()
    assert (lines[-2], the_only_ending()["usage"]) == ("data: [DONE]", USAGE)


@every_api
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("ending", "recorded"),
    [
        ([httpx2.ReadError("reset")], "reset"),
        ([frame({"type": "error", "error": {"message": "overloaded"}})], "overloaded"),
        ([], "ended early"),
    ],
)
async def test_a_stream_that_breaks_is_an_error_and_is_charged(api, is_async, ending, recorded):
    guard = guard_with()
    client = guard.wrap(Provider(alter=lambda f: [*f[:2], *ending]).client_for(api, is_async))
    raised = None
    with guard.session():
        try:
            stream = create(client, api, stream=True)
            [event async for event in await stream] if is_async else list(stream)
        except (openai.APIError, anthropic.APIError) as error:
            raised = error
    span = the_only_ending()
    assert bool(raised) == bool(ending)
    assert (span["status"], span["usage_estimated"]) == ("error", True)
    assert recorded in span["error"]


async def test_a_task_cancelled_while_it_waits_on_a_stream_ends_the_span():
    waiting = asyncio.Event()

    class Stalled(Body):
        async def __aiter__(self):
            waiting.set()
            yield await asyncio.Future()

    guard = guard_with()
    client = guard.wrap(Provider(httpx2.Response(200, stream=Stalled([]))).client_for("chat", True))
    with guard.session():
        task = asyncio.ensure_future(anext(await create(client, stream=True)))
        await waiting.wait()
        task.cancel()
        await asyncio.wait([task])
    assert the_only_ending()["error"] == "CancelledError"


@every_api
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 7, 10**6])
def test_line_ends_comments_and_chunk_borders_change_nothing(api, line_end, size):
    def alter(frames):
        data = b": keep-alive\n\n".join(frames).replace(b"\n", line_end)
        return [data[start : start + size] for start in range(0, len(data), size)]

    guard, plain = guard_with(), Provider(alter=alter).client_for(api)
    with guard.session():
        events = list(create(guard.wrap(plain), api, stream=True))
    assert events == list(create(plain, api, stream=True))
    assert (the_only_ending()["usage"], the_only_ending()["text"]) == (USAGE, TEXT)


def test_a_compressed_stream_is_read():
    data = gzip.compress(b"".join(map(frame, chat_events(chat_body(), True))))
    reply = httpx2.Response(200, headers={"content-encoding": "gzip"}, stream=Body([data]))
    guard = guard_with()
    with guard.session():
        list(create(guard.wrap(Provider(reply).client()), stream=True))
    assert the_only_ending()["usage"] == USAGE


@pytest.mark.parametrize("wanted", [True, False])
def test_a_callers_own_choice_about_stream_usage_stands(wanted):
    guard, provider = guard_with(), Provider()
    options = {"include_usage": wanted}
    with guard.session():
        *_, last = create(guard.wrap(provider.client()), stream=True, stream_options=options)
    assert (bool(last.usage), provider.requests[0]["stream_options"]) == (wanted, options)
    assert the_only_ending().get("usage_estimated", False) is not wanted


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_endpoint_that_rejects_the_usage_option_is_asked_without_it(is_async):
    rejection = httpx2.Response(422, json={"error": {"message": "unknown field stream_options"}})
    guard, provider = guard_with(), Provider(rejection, {})
    with guard.session():
        stream = create(guard.wrap(provider.client_for("chat", is_async)), stream=True)
        [event async for event in await stream] if is_async else list(stream)
    assert ["stream_options" in sent for sent in provider.requests] == [True, False]
    assert (statuses("model"), spans_of("model")[0]["usage_estimated"]) == (["ok"], True)


def test_a_stream_in_bedrocks_framing_is_read_through_the_sdks_decoder():
    provider = Provider()

    def framed(request):
        response = provider(request)
        response.headers["content-type"] = "application/vnd.amazon.eventstream"
        return response

    guard = guard_with()
    http_client = httpx2.Client(transport=httpx2.MockTransport(framed))
    client = guard.wrap(provider.client_for("messages").copy(http_client=http_client))
    with guard.session(), client.messages.stream(**question("messages")) as stream:
        assert stream.get_final_text() == TEXT
    assert (the_only_ending()["status"], the_only_ending()["usage"]) == ("ok", USAGE)


def test_a_secret_split_across_chunks_is_redacted():
    guard = guard_with()
    client = guard.wrap(Provider({"text": "dana.smith@example.com"}).client())
    with guard.session():
        list(create(client, stream=True))
    assert the_only_ending()["text"].startswith("[email:")
