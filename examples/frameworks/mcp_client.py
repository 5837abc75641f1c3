"""A guarded client of an MCP server that someone else runs. Here it is in the same process."""

import asyncio

from mcp import Client
from mcp.server.mcpserver import MCPServer

from checkrail import Guard
from checkrail_integrations.mcp import guard_client

theirs = MCPServer("shop")


@theirs.tool()
def refund(order_id: str, amount: float) -> str:
    """Refund an order."""
    return f"Refunded {amount:g} for {order_id}"


async def main():
    guard = Guard()
    order = {"order_id": "W1", "amount": 80}
    async with guard_client(Client(theirs), guard, writes=["refund"]) as client, guard.session():
        print((await client.call_tool("refund", order)).content[0].text)
        guard.approve(guard.pending()[0].id, by="maria")
        print((await client.call_tool("refund", order)).content[0].text)


asyncio.run(main())
