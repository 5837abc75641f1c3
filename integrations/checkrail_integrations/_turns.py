"""What adapters record of a turn: the user's words, a model's usage, and the final answer."""

import json
from contextlib import suppress
from typing import Any

from pydantic_core import to_jsonable_python

from checkrail import Session
from checkrail_integrations._calls import INSIDE_TOOL


def record_user(session: Session, text: str) -> None:
    if not INSIDE_TOOL.get():
        session.user(text)


def judge_final(session: Session, output: Any) -> None:
    """Raises Denied if a `$final` rule refuses the answer. A structured one is judged as JSON."""
    if not INSIDE_TOOL.get():
        if not isinstance(output, str):
            plain = to_jsonable_python(output, serialize_unknown=True, bytes_mode="base64")
            output = json.dumps(plain, ensure_ascii=False)
        session.final(output, determined=None)


def read_json(value: Any) -> Any:
    """JSON text as its value. Anything else stays as it is."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def usage_fields(
    input_tokens: int, output_tokens: int, cache_read: int | None, cache_write: int | None = None
) -> dict[str, int] | None:
    """None for the zeros that stand in for usage that was not reported: no call is free."""
    if not (input_tokens or output_tokens):
        return None
    cached = {"cache_read_tokens": cache_read, "cache_write_tokens": cache_write}
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
        **{name: count for name, count in cached.items() if count},
    }
