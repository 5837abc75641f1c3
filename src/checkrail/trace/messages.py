"""Read OpenAI chat, Responses and Anthropic replies and messages, given as plain JSON values.

A `reply` here is a whole response body, one message or output item, or a list of items or blocks.
Nothing raises on a shape that it does not know: it finds no text, calls or usage there.
"""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from checkrail.trace.canonical import parse_json

Api = Literal["chat", "responses", "messages"]

_TEXT_TYPES = ("text", "input_text", "output_text")


class ToolCall(NamedTuple):
    """`args` is a dict or, where the model wrote anything but a JSON object, what it wrote."""

    id: str | None
    name: str
    args: Any
    api: Api
    # A custom tool takes free text, which stands here as the argument `input`.
    is_custom: bool = False


def read_reply(reply: Any) -> dict[str, Any]:
    """What a model span records: text and tool_calls, and the others where they are given."""
    calls = [{"id": call.id, "name": call.name, "args": call.args} for call in tool_calls(reply)]
    fields = {"text": text_of(reply), "tool_calls": calls}
    known = {
        "model": _text(_get(reply, "model")),
        "response_id": _text(_get(reply, "id")),
        "usage": read_usage(_get(reply, "usage")),
    }
    return fields | {name: value for name, value in known.items() if value}


def text_of(reply: Any) -> str:
    """What was said or refused, without reasoning or tool calls. Of several choices, the first."""
    pieces = []
    for part in _parts(reply):
        if isinstance(part, str):
            pieces.append(part)
        elif part.get("type") in _TEXT_TYPES or "type" not in part:
            pieces.append(_text(part.get("text")) or _text(part.get("refusal")))
        elif part["type"] == "refusal":
            pieces.append(_text(part.get("refusal")))
    return "".join(pieces)


def tool_calls(reply: Any) -> list[ToolCall]:
    """The calls that the application is to run, in order. Those the provider runs are left out."""
    calls: list[ToolCall] = []
    for part in _parts(reply):
        if isinstance(part, str):
            continue
        kind = part.get("type")
        if kind == "tool_use":
            calls.append(_call(part.get("id"), part, "input", "messages"))
        elif kind == "function_call":
            calls.append(_call(part.get("call_id"), part, "arguments", "responses"))
        elif kind == "custom_tool_call":
            calls.append(_custom_call(part.get("call_id"), part, "responses"))
        else:
            calls += map(_chat_call, _listed(part.get("tool_calls")))
            if isinstance(part.get("function_call"), dict):  # the older form, which has no id
                calls.append(_call(None, part["function_call"], "arguments", "chat"))
    return calls


def tool_name(definition: Any) -> str | None:
    """The name in a tool's definition as a request gives it. Some hosted tools have none."""
    if isinstance(definition, str):
        return definition
    holder = _get(definition, "function") or _get(definition, "custom") or definition
    return _text(_get(holder, "name")) or None


def read_arguments(written: Any) -> Any:
    """A call's arguments as a dict, or else as they were written. Models write none as ""."""
    if written is None or (isinstance(written, str) and not written.strip()):
        return {}
    if not isinstance(written, str):
        return written
    try:
        parsed = parse_json(written)
    except ValueError:
        return written
    return parsed if isinstance(parsed, dict) else written


def read_usage(usage: Any) -> dict[str, int] | None:
    """Token counts under one set of names, or None if there are none.

    `input_tokens` includes those read from and written to a cache, which Anthropic counts apart.
    """
    taken = _count(usage, "input_tokens", "prompt_tokens")
    given = _count(usage, "output_tokens", "completion_tokens")
    total = _count(usage, "total_tokens")
    if taken is None and given is None:
        return None if total is None else {"total_tokens": total}
    details = _get(usage, "input_tokens_details") or _get(usage, "prompt_tokens_details")
    read_apart = _count(usage, "cache_read_input_tokens") or 0
    written_apart = _count(usage, "cache_creation_input_tokens") or 0
    taken, given = taken or 0, given or 0
    if _count(usage, "prompt_tokens") is None:  # gateways give both forms, with these included
        taken += read_apart + written_apart
    for step in _listed(_get(usage, "iterations")):
        if _get(step, "type") == "compaction":  # Anthropic leaves these out of its counts too
            apart = read_usage(step) or {}
            taken += apart.get("input_tokens", 0)
            given += apart.get("output_tokens", 0)
    cached = {
        "cache_read_tokens": read_apart
        or _count(details, "cached_tokens")
        or _count(usage, "cache_read_tokens"),
        "cache_write_tokens": written_apart
        or _count(details, "cache_write_tokens")
        or _count(usage, "cache_write_tokens"),
    }
    # Some endpoints count reasoning only in the total.
    total = max(total or 0, taken + given)
    counts = {"input_tokens": taken, "output_tokens": given, "total_tokens": total}
    return counts | {name: count for name, count in cached.items() if count}


def _parts(reply: Any) -> Iterator[str | dict[str, Any]]:
    """Every message, item and content block, each message after its content."""
    if isinstance(reply, str):
        yield reply
    elif isinstance(reply, list):
        for item in reply:
            yield from _parts(item)
    elif isinstance(reply, dict):
        if "choices" in reply:
            for choice in _listed(reply["choices"])[:1]:
                yield from _parts(_get(choice, "message") or choice)
        elif isinstance(reply.get("output"), list) and "call_id" not in reply:
            yield from _parts(reply["output"])
        else:
            if reply.get("type") in (None, "message", "ai"):  # the last is LangChain's
                yield from _parts(reply.get("content"))
            yield reply


def _chat_call(entry: Any) -> ToolCall:
    if isinstance(_get(entry, "custom"), dict):
        return _custom_call(entry.get("id"), entry["custom"], "chat")
    holder = _get(entry, "function") or entry
    field = "arguments" if _get(holder, "args") is None else "args"  # as LangChain has it
    return _call(_get(entry, "id"), holder, field, "chat")


def _call(id: Any, holder: Any, field: str, api: Api) -> ToolCall:
    args = read_arguments(_get(holder, field))
    return ToolCall(None if id is None else str(id), _text(_get(holder, "name")), args, api)


def _custom_call(id: Any, holder: dict[str, Any], api: Api) -> ToolCall:
    call = _call(id, holder, "", api)
    return call._replace(args={"input": holder.get("input")}, is_custom=True)


def _count(usage: Any, *names: str) -> int | None:
    counts = (_get(usage, name) for name in names)
    return next((int(n) for n in counts if type(n) in (int, float) and n >= 0 and n % 1 == 0), None)


def _get(holder: Any, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""
