"""One server on the official Python SDK, served in each transport mode at /MODE/mcp."""

import asyncio
import socket
from contextlib import AsyncExitStack

import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel, field_validator
from starlette.responses import JSONResponse

MODES = {
    "stateful": {},
    "stateless": {"stateless_http": True},
    "json": {"json_response": True},
    "2026": {},
}


class Order(BaseModel):
    id: int
    note: str | None = None

    @field_validator("id")
    @classmethod
    def reject_thirteen(cls, value):
        if value == 13:
            raise ValueError("unlucky")
        return value


def build_server():
    server = MCPServer("shop", log_level="CRITICAL")
    orders = []

    @server.tool()
    async def get_order(id: int, context: Context) -> Order:
        """Return one order."""
        await context.report_progress(1, 2)
        return Order(id=id)

    @server.tool()
    async def place(order: Order) -> int:
        """Place an order, and count them."""
        orders.append(order)
        if order.note == "crash":
            raise ToolError("The printer is on fire.")
        return len(orders)

    @server.tool(name="photos.get")
    async def photo():
        """Return a caption and a picture."""
        return ["A parcel.", Image(data=b"\x89PNG", format="png")]

    @server.tool()
    async def numbers() -> list[int]:
        """Return many numbers."""
        return list(range(50))

    return server


async def main():
    servers = {mode: build_server() for mode in MODES}
    apps = {
        mode: servers[mode].streamable_http_app(streamable_http_path=f"/{mode}/mcp", **options)
        for mode, options in MODES.items()
    }

    async def route_request(scope, receive, send):
        mode = scope["path"].split("/")[1]
        app = apps[mode]
        if mode == "2026" and dict(scope["headers"]).get(b"mcp-protocol-version") != b"2026-07-28":
            error = {"code": -32022, "message": "Unsupported", "data": {"supported": ["2026-07-28"]}}
            app = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)
        await app(scope, receive, send)

    listener = socket.socket(proto=socket.IPPROTO_TCP)  # Or asyncio leaves Nagle's algorithm on.
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    async with AsyncExitStack() as stack:
        for server in servers.values():
            await stack.enter_async_context(server.session_manager.run())
        print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
        config = uvicorn.Config(route_request, lifespan="off", log_level="error", timeout_graceful_shutdown=1)
        await uvicorn.Server(config).serve([listener])


if __name__ == "__main__":
    asyncio.run(main())
