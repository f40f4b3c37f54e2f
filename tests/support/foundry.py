"""A fake Microsoft Foundry on loopback: the toolbox management API, and the toolboxes' MCP endpoints.

with serve_foundry(separator="___") as foundry:
    foundry.add_connection("app-v1", server.url, headers={"x-functions-key": "secret"})
    version = foundry.add_version("shop", build_mcp_tool("app", server.url, project_connection_id="app-v1"))
    ...  # Call foundry.endpoint or foundry.build_mcp_url("shop", version), with "Bearer " + TOKEN.

`Quirks` selects the behaviour where Foundry's documentation is contradictory or incomplete. A test may change
`foundry.quirks` at any time. A responder is a function that takes a request handler and writes its response.
"""

import json
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

TOKEN = "loopback-foundry-token"
CONSENT_LINK = "https://consent.example/login?state=1"
_PROJECT_PATH = "/api/projects/shop"
_PROTOCOL_VERSION = "2025-06-18"
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Quirks:
    separator: str = "."
    """The separator between the server's label and the tool's name: "." or "___"."""
    follows_latest: bool = True
    """Whether an unset default is the latest version, rather than the first."""
    page_size: int = 2
    empty_list_count: int = 0
    """The number of empty tool lists that a new version returns."""
    stale_list_count: int = 0
    """The number of times that the default endpoint lists the old version's tools after an update."""
    consent: str | None = None
    """The format of a -32006 error to return for the method `consent_on`: "sentence" or "json"."""
    consent_on: str = "tools/list"
    forwards_meta: bool = True
    """Whether a server's own `_meta`, annotations and output schemas are forwarded."""
    sessions: bool = False
    event_stream: bool = False


@dataclass
class _Toolbox:
    versions: dict = field(default_factory=dict)
    explicit_default: str | None = None
    empty_list_counts: dict = field(default_factory=dict)
    stale_versions: list = field(default_factory=list)


@dataclass(eq=False)
class _Interceptor:
    route: str
    callback: Callable
    applied: bool
    skip_count: int
    replaces_response: bool


class _RpcError(Exception):
    def __init__(self, code, message):
        self.error = {"code": code, "message": message}


def build_mcp_tool(label, url, require_approval="never", **fields):
    return {
        "type": "mcp",
        "server_label": label,
        "server_url": url,
        "require_approval": require_approval,
    } | fields


def build_responder(body=b"", status=200, headers=None):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "Content-Length": str(len(content)), **(headers or {})}

    def send_response(request):
        request.send_response(status)
        for name, value in headers.items():
            request.send_header(name, value)
        request.end_headers()
        request.wfile.write(content)

    return send_response


def close_connection(request):
    """A responder that sends nothing."""


class _RequestHandler(BaseHTTPRequestHandler):
    """Uses HTTP/1.0, so each request has its own connection and handler."""

    disable_nagle_algorithm = True

    def dispatch_request(self):
        path, _, query = self.path.partition("?")
        self.route = f"{self.command} {path.removeprefix(_PROJECT_PATH)}"
        self.query = dict(parse_qsl(query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with suppress(ConnectionError):  # Some tests kill the client.
            self.server.serve_request(self)

    do_GET = do_POST = do_PATCH = do_DELETE = dispatch_request  # noqa: N815

    def log_message(self, *_):
        pass


class FakeFoundry(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, quirks):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.endpoint = self.url + _PROJECT_PATH
        self.quirks = quirks
        self.requests = []
        self._lock = threading.Lock()
        self._connections = {}
        self._toolboxes = {}
        self._interceptors = []

    def add_connection(self, name, target, auth_type="CustomKeys", headers=None):
        self._connections[name] = {"target": target, "type": auth_type, "headers": headers or {}}

    def add_version(self, name, *tools, **fields):
        toolbox = self._toolboxes.setdefault(name, _Toolbox())
        version = str(len(toolbox.versions) + 1)
        identity = {
            "id": f"{name}:{version}",
            "name": name,
            "version": version,
            "created_at": int(time.time()),
        }
        toolbox.versions[version] = {"metadata": {}, "tools": list(tools), **fields, **identity}
        toolbox.empty_list_counts[version] = self.quirks.empty_list_count
        return version

    def get_versions(self, name):
        """Return the definitions by version. Edit them to simulate a change that the API does not offer."""
        return self._toolboxes[name].versions

    def get_default(self, name):
        toolbox = self._toolboxes[name]
        return toolbox.explicit_default or list(toolbox.versions)[-1 if self.quirks.follows_latest else 0]

    def set_default(self, name, version):
        toolbox = self._toolboxes[name]
        if version != self.get_default(name):
            toolbox.stale_versions = [self.get_default(name)] * self.quirks.stale_list_count
        toolbox.explicit_default = version

    def build_mcp_url(self, name, version=None):
        version_path = f"/versions/{version}" if version else ""
        return f"{self.endpoint}/toolboxes/{name}{version_path}/mcp?api-version=v1"

    def intercept_route(self, route, responder, *, applied=False, skip_count=0):
        """Use `responder` for one request to `route`, such as "PATCH /toolboxes/shop".

        The first `skip_count` requests are served normally. With `applied`, the request takes effect first.
        """
        self._interceptors.append(_Interceptor(route, responder, applied, skip_count, replaces_response=True))

    def add_hook(self, route, hook, *, applied=False):
        """Call `hook` before responding to one request to `route`; with `applied`, after it takes effect."""
        self._interceptors.append(_Interceptor(route, hook, applied, skip_count=0, replaces_response=False))

    def list_writes(self):
        return [
            request
            for request in self.requests
            if request.command != "GET" and not request.route.endswith("/mcp")
        ]

    def serve_request(self, request):
        with self._lock:
            self.requests.append(request)
            interceptor = self._pop_interceptor(request.route)
        responder = None
        if interceptor is None or interceptor.applied:
            responder = self._apply_request(request)
        if interceptor and interceptor.replaces_response:
            responder = interceptor.callback
        elif interceptor:
            interceptor.callback()
        responder = responder or self._apply_request(request)
        responder(request)

    def _pop_interceptor(self, route):
        interceptor = next((candidate for candidate in self._interceptors if candidate.route == route), None)
        if interceptor is None:
            return None
        if interceptor.skip_count:
            interceptor.skip_count -= 1
            return None
        self._interceptors.remove(interceptor)
        return interceptor

    def _apply_request(self, request):
        """Execute the request, and return its responder."""
        if request.query.get("api-version") != "v1":
            return _build_error_responder(400, "BadRequest", "Missing required query parameter: api-version")
        if request.headers.get("Authorization", "").removeprefix("Bearer ") != TOKEN:
            return _build_error_responder(401, "Unauthorized", "The access token is missing or invalid.")
        try:
            return self._route_request(request)
        except KeyError as error:
            return _build_error_responder(404, "not_found", f"{error} was not found.")

    def _route_request(self, request):
        match request.command, *map(unquote, request.route.split("/")[1:]):
            case "GET", "connections", name:
                return build_responder(self._describe_connection(name))
            case "GET", "toolboxes", name:
                return build_responder(self._describe_toolbox(name))
            case "PATCH", "toolboxes", name:
                definition = self.get_versions(name)[json.loads(request.body)["default_version"]]
                self.set_default(name, definition["version"])
                return build_responder(self._describe_toolbox(name))
            case "POST", "toolboxes", name, "versions":
                body = json.loads(request.body)
                version = self.add_version(name, *body.pop("tools"), **body)
                return build_responder(self.get_versions(name)[version])
            case "GET", "toolboxes", name, "versions":
                return build_responder(
                    self._build_page(list(self.get_versions(name).values()), request.query)
                )
            case "GET", "toolboxes", name, "versions", version:
                return build_responder(self.get_versions(name)[version])
            case "POST", "toolboxes", name, "mcp":
                return self._handle_mcp_request(request, name, None)
            case "POST", "toolboxes", name, "versions", version, "mcp":
                return self._handle_mcp_request(request, name, version)
            case *_, "mcp":
                return build_responder(status=405)
        raise KeyError(request.route)

    def _describe_connection(self, name):
        connection = self._connections[name]
        fields = {"name": name, "id": f"/connections/{name}", "type": "RemoteTool", "isDefault": False}
        return {**fields, "target": connection["target"], "credentials": {"type": connection["type"]}}

    def _describe_toolbox(self, name):
        latest = list(self.get_versions(name).values())[-1]
        fields = {
            "id": name,
            "name": name,
            "updated_at": latest["created_at"],
            "versions": {"latest": latest},
        }
        return {**fields, "default_version": self.get_default(name)}

    def _build_page(self, items, query):
        if query.get("order") != "asc":
            items = items[::-1]
        if "after" in query:
            items = items[[item["id"] for item in items].index(query["after"]) + 1 :]
        page = items[: min(int(query.get("limit", 20)), self.quirks.page_size)]
        cursor = {"last_id": page[-1]["id"]} if page else {}
        return {"data": page, "has_more": len(items) > len(page), **cursor}

    def _handle_mcp_request(self, request, name, version):
        toolbox = self._toolboxes[name]
        message = json.loads(request.body)
        method = message.get("method")
        if version is None and toolbox.stale_versions:
            version = toolbox.stale_versions.pop() if method == "tools/list" else toolbox.stale_versions[-1]
        definition = toolbox.versions[version or self.get_default(name)]
        if "id" not in message:
            return build_responder(status=202)
        if method in ("ping", "prompts/list"):
            return _build_error_responder(500, "InternalServerError", "An error occurred.")
        if self.quirks.sessions and method != "initialize" and "Mcp-Session-Id" not in request.headers:
            return _build_error_responder(400, "BadRequest", "Initialize first.")
        response = {"jsonrpc": "2.0", "id": message["id"]}
        try:
            response["result"] = self._call_method(toolbox, definition, method, message.get("params") or {})
        except _RpcError as error:
            response["error"] = error.error
        headers = {"Mcp-Session-Id": "session-1"} if self.quirks.sessions else {}
        if self.quirks.event_stream:
            headers["Content-Type"] = "text/event-stream"
            return build_responder(f"data: {json.dumps(response)}\n\n".encode(), headers=headers)
        return build_responder(response, headers=headers)

    def _call_method(self, toolbox, definition, method, params):
        servers = [tool for tool in definition["tools"] if tool["type"] == "mcp"]
        if self.quirks.consent and method == self.quirks.consent_on:
            raise _RpcError(-32006, _format_consent_error(self.quirks.consent, servers[0]["server_label"]))
        match method:
            case "initialize":
                info = {"name": "Foundry Toolbox", "version": "1"}
                return {
                    "protocolVersion": _PROTOCOL_VERSION,
                    "capabilities": {"tools": {}},
                    "serverInfo": info,
                }
            case "tools/list" if toolbox.empty_list_counts[definition["version"]]:
                toolbox.empty_list_counts[definition["version"]] -= 1
                return {"tools": []}
            case "tools/list":
                return {"tools": [tool for server in servers for tool in self._list_tools(server)]}
            case "tools/call":
                label, _, tool_name = params["name"].partition(self.quirks.separator)
                for server in servers:
                    if label == server["server_label"] and tool_name in server.get(
                        "allowed_tools", [tool_name]
                    ):
                        send_request = self._open_upstream_session(server)
                        return send_request(
                            "tools/call", {"name": tool_name, "arguments": params.get("arguments", {})}
                        )
                raise _RpcError(-32602, f"Unknown tool: {params['name']}")
        raise _RpcError(-32601, f"Method not found: {method}")

    def _list_tools(self, server):
        try:
            send_request = self._open_upstream_session(server)
            pages = [send_request("tools/list", {})]
            while cursor := pages[-1].get("nextCursor"):
                pages.append(send_request("tools/list", {"cursor": cursor}))
        except _RpcError as error:
            if "HTTP_401" in error.error["message"]:
                return
            raise
        for tool in (tool for page in pages for tool in page["tools"]):
            name = tool["name"]
            if name not in server.get("allowed_tools", [name]):
                continue
            if not self.quirks.forwards_meta:
                tool = {key: tool[key] for key in ("description", "inputSchema") if key in tool}
            configuration = {key: server.get(key) for key in ("type", "server_label", "server_url")}
            configuration["require_approval"] = _resolve_approval(
                server.get("require_approval", "always"), name
            )
            meta = {**tool.get("_meta", {}), "tool_configuration": configuration}
            yield {**tool, "name": server["server_label"] + self.quirks.separator + name, "_meta": meta}

    def _open_upstream_session(self, server):
        """Return a function that sends one request. A connection's target overrides `server_url`."""
        url = server.get("server_url")
        headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        headers |= server.get("headers", {})
        if connection_id := server.get("project_connection_id"):
            connection = self._connections[connection_id.rpartition("/")[2]]
            url = connection["target"]
            headers |= connection["headers"]
        assert url.startswith(("http://127.0.0.1:", "http://localhost:")), "Tests stay on loopback."
        client_info = {"name": "foundry", "version": "1"}
        handshake = {"protocolVersion": _PROTOCOL_VERSION, "capabilities": {}, "clientInfo": client_info}
        _post_message(url, headers, {"id": 1, "method": "initialize", "params": handshake})
        _post_message(url, headers, {"method": "notifications/initialized"})
        return lambda method, params: _post_message(
            url, headers, {"id": 2, "method": method, "params": params}
        )


def _post_message(url, headers, message):
    request = urllib.request.Request(url, json.dumps({"jsonrpc": "2.0", **message}).encode(), headers)
    try:
        with _opener.open(request, timeout=100) as response:
            text = response.read().decode()
    except urllib.error.HTTPError as error:
        error.close()
        raise _RpcError(-32007, f"The tool source failed: HTTP_{error.code}") from None
    except OSError:
        raise _RpcError(-32007, "The tool source failed: it cannot be reached.") from None
    if session_id := response.headers.get("Mcp-Session-Id"):
        headers["Mcp-Session-Id"] = session_id
    if "id" not in message:
        return None
    events = [line.removeprefix("data:") for line in text.split("\n") if line.startswith("data:")]
    body = json.loads(events[-1] if events else text)
    if "error" in body:
        raise _RpcError(body["error"]["code"], body["error"]["message"])
    return body["result"]


def _resolve_approval(policy, tool_name):
    if isinstance(policy, str):
        return policy
    exempt_names = policy.get("never", [])
    if isinstance(exempt_names, dict):
        exempt_names = exempt_names.get("tool_names", [])
    return "never" if tool_name in exempt_names else "always"


def _format_consent_error(error_format, label):
    if error_format == "sentence":
        return f"User consent is required. Please visit: {CONSENT_LINK}"
    error = {"name": label, "type": "mcp", "error": {"code": "CONSENT_REQUIRED", "message": CONSENT_LINK}}
    details = json.dumps({"errors": [error]})
    return f"tools/list failed for 1 tool source(s), succeeded for 0 tool source(s) {details}"


def _build_error_responder(status, code, message):
    return build_responder({"error": {"code": code, "message": message}}, status)


@contextmanager
def serve_foundry(**quirks):
    with FakeFoundry(Quirks(**quirks)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
