"""An MCP server whose every response a test can script."""

import json
from contextlib import contextmanager

from tests.support.backend import Backend, respond
from toolcrib import Suite
from toolcrib.protocol.contract import Contract
from toolcrib.testing import Client


def build_text_block(text):
    return {"type": "text", "text": text}


def build_tool(name, **fields):
    schema = {"type": "object", "properties": {"id": {"type": "integer"}}}
    return {"name": name, "description": f"Do {name}.", "inputSchema": schema, **fields}


def respond_with(status=200, headers=None, **outcome):
    return lambda request: respond(
        {"jsonrpc": "2.0", "id": request.json()["id"], **outcome}, status, headers
    )(request)


def respond_with_result(*blocks, **fields):
    return respond_with(result={"content": list(blocks), **fields})


def respond_with_error(code, message="No.", status=200):
    return respond_with(status, error={"code": code, "message": message})


class ScriptedUpstream:
    """Lists one tool per page. `handlers` holds, by method, a queue of handlers that replace the default."""

    def __init__(self, backend, directory):
        self.backend, self.directory = backend, directory
        self.tools = [build_tool("get"), build_tool("put")]
        self.handlers = {}
        backend.on("*", self._handle_request)

    def enqueue_handlers(self, *handlers, method="tools/call"):
        self.handlers[method] = list(handlers)

    def get_requests(self, method="tools/call"):
        return [request for request in self.backend.requests if request.json()["method"] == method]

    def build_suite(self, plain_tools=None, **options):
        path = self.directory / "contract.json"
        if plain_tools:
            contract_text = json.dumps({"tools": plain_tools})
        else:
            contract_text = Contract.from_listing({"tools": self.tools}).to_json()
        path.write_text(contract_text, encoding="utf-8")
        if any(tool["name"] == "get" for tool in plain_tools or self.tools):
            options.setdefault("overrides", {"get": {"effect": "read", "retries": 0}})
        return Suite.from_mcp(
            options.pop("name", "up"), **{"url": self.backend.url, "contract": path} | options
        )

    def build_client(self, plain_tools=None, **options):
        return Client(self.build_suite(plain_tools, **options))

    def _handle_request(self, request):
        message = request.json()
        if handlers := self.handlers.get(message["method"]):
            handler = handlers.pop(0)
        elif message["method"] == "initialize":
            headers = {"Mcp-Session-Id": f"session-{len(self.backend.requests)}"}
            handler = respond_with(headers=headers, result={"protocolVersion": "2025-03-26"})
        elif message["method"] == "tools/list":
            page = int(message["params"].get("cursor", 0))
            fields = {"nextCursor": str(page + 1)} if page + 1 < len(self.tools) else {}
            handler = respond_with(result={"tools": self.tools[page : page + 1], **fields})
        elif message["method"] == "tools/call":
            handler = respond_with_result(build_text_block("Done."))
        else:
            handler = respond_with_error(-32601) if "id" in message else respond(status=202)
        handler(request)


@contextmanager
def serve_upstream(directory):
    with Backend() as backend:
        yield ScriptedUpstream(backend, directory)
