"""Reading MCP's hints and results, for each adapter that meets them."""

from typing import Any

from mcp import types


def is_hinted_write(hints: types.ToolAnnotations | None) -> bool:
    return hints is not None and (hints.read_only_hint is False or hints.destructive_hint is True)


def read_result(result: Any) -> Any:
    """What the tool's function returned, as nearly as the protocol keeps it."""
    if not isinstance(result, types.CallToolResult) or result.is_error:
        return result
    structured = result.structured_content
    if structured is None:
        return "\n".join(block.text for block in result.content if block.type == "text")
    is_wrapped = isinstance(structured, dict) and structured.keys() == {"result"}
    return structured["result"] if is_wrapped else structured
