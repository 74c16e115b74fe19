"""`mcp_server.py [PORT]`: an MCP server, on stdio or HTTP, that notes each start and each call in served.txt."""

import os
import sys

from mcp.types import ToolAnnotations

address = {"host": "127.0.0.1", "port": int(sys.argv[1])} if sys.argv[1:] else {}
try:
    from mcp.server.mcpserver import Context, MCPServer

    server = MCPServer("shop")
except ImportError:
    from mcp.server.fastmcp import Context, FastMCP

    server, address = FastMCP("shop", **address), {}


def note(what):
    with open("served.txt", "a") as file:
        file.write(f"{what}\n")


@server.tool(annotations=ToolAnnotations(readOnlyHint=True))
def stock(item: str) -> str:
    note("stock")
    return f"{item}: {os.urandom(4).hex()}"


@server.tool()
def order(item: str) -> str:
    note("order")
    return f"ordered a {item}, {os.urandom(4).hex()}"


@server.tool()
async def restock(item: str, context: Context) -> str:
    note("restock")
    await context.notify_resource_updated(f"shop://{item}")
    return "restocked"


@server.tool()
async def chat(context: Context) -> str:
    await context.info("Hello")
    return "said"


note("start")
server.run("streamable-http", **address) if sys.argv[1:] else server.run()
