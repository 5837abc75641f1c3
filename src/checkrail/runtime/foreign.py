"""Frameworks' own types, known by name so that none of them has to be imported."""

from functools import lru_cache
from typing import Annotated, Any, get_args, get_origin

_CONTEXTS = {
    ("agents", "RunContextWrapper"),
    ("fastmcp", "Context"),
    ("google", "ReadonlyContext"),
    ("langchain_core", "BaseCallbackManager"),
    ("langchain_core", "BaseRunManager"),
    ("langchain_core", "InjectedToolCallId"),
    ("langchain_core", "RunnableConfig"),
    ("langgraph", "InjectedState"),
    ("langgraph", "InjectedStore"),
    ("langgraph", "Runtime"),
    ("langgraph", "ToolRuntime"),
    ("mcp", "Context"),
    ("pydantic_ai", "RunContext"),
}
_PAUSES = {
    ("langgraph", "GraphInterrupt"),
    ("pydantic_ai", "ApprovalRequired"),
    ("pydantic_ai", "CallDeferred"),
}


def _lineage(kind: type) -> set[tuple[str, str]]:
    return {(str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__}


@lru_cache(maxsize=1024)
def _is_context_type(kind: Any) -> bool:
    return not _lineage(kind).isdisjoint(_CONTEXTS)


def is_context(value: object) -> bool:
    kind: Any = type(value)
    return _is_context_type(kind)


def marks_context(hint: Any) -> bool:
    """Whether a parameter's annotation says that a framework fills it in."""
    origin = get_origin(hint)
    if origin is Annotated:
        inner, *marks = get_args(hint)
        kinds = (mark if isinstance(mark, type) else type(mark) for mark in marks)
        return marks_context(inner) or any(map(_is_context_type, kinds))
    if type(None) in get_args(hint) and len(get_args(hint)) == 2:
        return any(map(marks_context, get_args(hint)))
    kind = origin or hint
    return isinstance(kind, type) and _is_context_type(kind)


def is_pause(error: BaseException) -> bool:
    """Whether a framework raised this to stop a run that it will resume."""
    return not _lineage(type(error)).isdisjoint(_PAUSES)
