"""What a model span records of a reply."""

from typing import Any


def reply_fields(reply: Any) -> dict[str, Any]:
    """The `usage` of any model function's result, with real values."""
    usage = reply.get("usage") if isinstance(reply, dict) else getattr(reply, "usage", None)
    return {"usage": usage} if isinstance(usage, dict) else {}
