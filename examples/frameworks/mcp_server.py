"""An MCP server that asks its client's user before a refund. The client is in the same process."""

import asyncio

from mcp import Client, types
from mcp.server.mcpserver import MCPServer

from checkrail import Guard
from checkrail_integrations.mcp import guard_server

server = MCPServer("shop")


@server.tool(annotations=types.ToolAnnotations(read_only_hint=False))
def refund(order_id: str, amount: float) -> str:
    """Refund an order."""
    return f"Refunded {amount:g} for {order_id}"


# One id serves a server with one client, as over stdio. Give a function to tell several apart.
guard_server(server, Guard(), session_id="desk-1", answered_by="maria")


async def ask_user(context, params):
    print("Asked:", params.message)
    return types.ElicitResult(action="accept", content={"approved": True})


async def main():
    async with Client(server, elicitation_callback=ask_user) as client:
        result = await client.call_tool("refund", {"order_id": "W1", "amount": 80})
        print(result.content[0].text)


asyncio.run(main())
