"""Guard the tools of an MCP server, or a client's calls to servers that others run."""

import asyncio
import json
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, Unpack

from checkrail import ApprovalRequest, Denied, Guard, InputError, Session
from checkrail_integrations._adapter import Adapter, Options
from checkrail_integrations._calls import Answer, Args, ToolCall, Waiting, as_sent, with_defaults
from checkrail_integrations._extras import needs_extra

with needs_extra("mcp"):
    from mcp import Client, ClientSession, MCPError, types
    from mcp.server.mcpserver import Context, MCPServer
    from mcp.types.version import MODERN_PROTOCOL_VERSIONS

    from checkrail_integrations._mcp_results import is_hinted_write, read_result

__all__ = ["guard_client", "guard_server"]

Server = TypeVar("Server", bound=MCPServer[Any])
AnyClient = TypeVar("AnyClient", bound=Client | ClientSession)

_QUESTION = "checkrail_approval_"
_FORM = {
    "type": "object",
    "properties": {"approved": {"type": "boolean", "title": "Approve", "default": False}},
    "required": ["approved"],
}
_MAX_LIST_PAGES = 1000


def guard_server(server: Server, guard: Guard, **options: Unpack[Options]) -> Server:
    """Guard every tool of the server, in place. Functions among the options get the Context."""
    if not isinstance(server, MCPServer):
        raise TypeError(f"guard_server takes an MCPServer, not {type(server).__name__}")
    _install(server, _GuardedServer(server, Adapter(guard, "mcp", "", **options)))
    return server


def guard_client(client: AnyClient, guard: Guard, **options: Unpack[Options]) -> AnyClient:
    """Guard the client's `call_tool`, in place. Functions among the options get the client."""
    if not isinstance(client, Client | ClientSession):
        raise TypeError(
            f"guard_client takes a Client or ClientSession, not {type(client).__name__}"
        )
    _install(client, _GuardedClient(client, Adapter(guard, "mcp", "", **options)))
    return client


def _install(owner: Any, call_tool: "_GuardedServer | _GuardedClient") -> None:
    if isinstance(owner.call_tool, _GuardedServer | _GuardedClient):
        raise InputError(f"this {type(owner).__name__} is guarded already")
    owner.call_tool = call_tool


class _GuardedServer:
    """Stands in for `call_tool`, which both requests and direct calls go through."""

    def __init__(self, server: MCPServer[Any], adapter: Adapter) -> None:
        self._call_tool, self._adapter, self._server = server.call_tool, adapter, server
        # Only the manager gives a tool's function and its validator.
        self._tools = server._tool_manager

    async def __call__(
        self, name: str, arguments: Args, context: Context[Any, Any] | None = None
    ) -> Any:
        adapter = self._adapter
        context = context or Context(mcp_server=self._server)
        try:
            async with adapter.asession(context, None, name) as session:
                asked, answer, inner = as_sent(name, arguments), None, context
                with adapter.refusing_faults(session, name):
                    asked = self._read_call(name, arguments)
                    answer, inner = await self._read_answer(session, context)

                async def body(edits: Args) -> Any:
                    return await self._call_tool(name, arguments | edits, inner)

                try:
                    return await adapter.arun_tool(session, asked, body, answer)
                except Waiting as waiting:
                    if not (adapter.pauses and _can_elicit(context)):
                        raise
                    if context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                        return _input_required(waiting.request)
                    reply = await _elicit(context, waiting)
                    with adapter.refusing_faults(session, name):
                        answer = self._answer(context, waiting.request, reply)
                return await adapter.arun_tool(session, asked, body, answer)
        except Denied as denial:
            return _text_result(str(denial), is_error=True)

    def _read_call(self, name: str, arguments: Args) -> ToolCall:
        adapter, tool = self._adapter, self._tools.get_tool(name)
        writes = {
            each.name: adapter.meet(
                each.name, each.fn, hinted_write=is_hinted_write(each.annotations)
            )
            for each in self._tools.list_tools()
        }
        adapter.check_tools()
        if tool is None:
            return as_sent(name, arguments)
        return ToolCall(
            name,
            partial(tool.fn_metadata.validate_arguments, arguments),
            function=tool.fn,
            write=writes[name],
            read=read_result,
            rebuild=partial(_rebuild_result, convert=tool.fn_metadata.convert_result),
        )

    async def _read_answer(
        self, session: Session, context: Context[Any, Any]
    ) -> tuple[Answer | None, Context[Any, Any]]:
        """The answer that a resent call carries, and the context without it, for the tool."""
        replies = context.input_responses or {}
        if not any(key.startswith(_QUESTION) for key in replies):
            return None, context
        inner = context._nested_invocation()
        if self._adapter.pauses:
            for request in await asyncio.to_thread(session.pending):
                if reply := replies.get(_QUESTION + request.id):
                    return self._answer(context, request, reply), inner
        return None, inner

    def _answer(self, context: Context[Any, Any], request: ApprovalRequest, reply: Any) -> Answer:
        accepted = isinstance(reply, types.ElicitResult) and reply.action == "accept"
        approved = accepted and (reply.content or {}).get("approved") is True
        return Answer(request, approved, self._adapter.answerer(context))


def _can_elicit(context: Context[Any, Any]) -> bool:
    capabilities = context.client_capabilities if context.protocol_version else None
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def _question(request: ApprovalRequest) -> str:
    # As ASCII JSON, no argument can pass for a line of the question.
    return f"Approve {request.tool} with {json.dumps(request.args, default=str)}?"


def _input_required(request: ApprovalRequest) -> types.InputRequiredResult:
    form = types.ElicitRequestFormParams(message=_question(request), requested_schema=_FORM)
    return types.InputRequiredResult(
        input_requests={_QUESTION + request.id: types.ElicitRequest(params=form)}
    )


async def _elicit(context: Context[Any, Any], waiting: Waiting) -> Any:
    """Ask in mid-call, as protocols before 2026-07-28 do. Unanswered, the call stays waiting."""
    try:
        return await context.session.elicit_form(
            _question(waiting.request), _FORM, related_request_id=context.request_context.request_id
        )
    except MCPError:
        raise waiting from None


class _GuardedClient:
    def __init__(self, client: Client | ClientSession, adapter: Adapter) -> None:
        self._client, self._adapter = client, adapter
        self._call_tool: Any = client.call_tool
        self._listed: dict[str, types.Tool] = {}

    async def __call__(
        self, name: str, arguments: Args | None = None, *more: Any, **keywords: Any
    ) -> Any:
        adapter = self._adapter

        async def body(edits: Args) -> Any:
            sent = (arguments or {}) | edits if edits else arguments
            return await self._call_tool(name, sent, *more, **keywords)

        try:
            async with adapter.asession(self._client, None, name) as session:
                with adapter.refusing_faults(session, name):
                    if name not in self._listed:
                        await self._list_tools()
                tool = self._listed.get(name)
                schema = tool.input_schema if tool else {}
                asked = ToolCall(
                    name,
                    lambda: with_defaults(arguments or {}, schema),
                    write=self._meet(tool) if tool else adapter.is_named_write(name),
                    read=read_result,
                    rebuild=partial(_rebuild_result, convert=_text_result),
                )
                return await adapter.arun_tool(session, asked, body)
        except Denied as denial:
            return _text_result(str(denial), is_error=True)

    def _meet(self, tool: types.Tool) -> bool:
        return self._adapter.meet(tool.name, hinted_write=is_hinted_write(tool.annotations))

    async def _list_tools(self) -> None:
        client = self._client
        session = client.session if isinstance(client, Client) else client
        cursor = None
        for _ in range(_MAX_LIST_PAGES):
            page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
            for tool in page.tools:
                self._meet(tool)
                self._listed[tool.name] = tool
            if not (cursor := page.next_cursor):
                return self._adapter.check_tools()
        raise InputError(f"the server's list of tools has over {_MAX_LIST_PAGES} pages")


def _rebuild_result(recorded: Any, convert: Callable[[Any], Any]) -> Any:
    is_error = getattr(recorded, "is_error", False)
    return _text_result(str(recorded), is_error=True) if is_error else convert(recorded)


def _text_result(value: Any, is_error: bool = False) -> types.CallToolResult:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)
