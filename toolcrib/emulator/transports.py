"""The extension's two MCP transports: Streamable HTTP and legacy SSE."""

import asyncio
import functools
import itertools
import secrets
from dataclasses import dataclass, field
from urllib.parse import quote

from toolcrib.emulator.extension import (
    Extension,
    Session,
    Transport,
    create_streamable_session,
    parse_initialize_params,
)
from toolcrib.emulator.http import (
    EVENT_STREAM_HEADERS,
    MESSAGE_EVENT_FORMAT,
    NO_CACHE_HEADERS,
    HttpError,
    RawHeaders,
    Request,
    build_rpc_error,
)
from toolcrib.protocol.errors import RpcError
from toolcrib.protocol.jsonrpc import encode

MAX_STREAMS = 100
MAX_PENDING = 100
PING_SECONDS = 25.0

_RECONNECT_HINT = "Please connect to the /sse endpoint to initiate your session."
_INSTANCE_ID = secrets.token_hex(8)


def _generate_session_id() -> str:
    """Return `client|instance`, the extension's format outside Azure."""
    return f"{secrets.token_hex(8)}|{_INSTANCE_ID}"


def _is_session_id(text: str) -> bool:
    client, _, instance = text.partition("|")
    return bool(client and instance)


async def handle_streamable_request(extension: Extension, request: Request) -> None:
    """Serve the Streamable HTTP transport, which keeps no state between requests."""
    if request.method != "POST":
        raise HttpError(405)
    if not _accepts_json_and_sse(request.headers.get("Accept", "")):
        raise build_rpc_error(
            406, "Not Acceptable: Client must accept both application/json and text/event-stream"
        )
    session = create_streamable_session(request.headers)
    session_id = session.transport.session_id
    if session_id and not _is_session_id(session_id):
        raise build_rpc_error(400, "Invalid client state.")

    message = await request.read_message()
    headers: RawHeaders = EVENT_STREAM_HEADERS
    if message.method == "initialize":
        try:
            parse_initialize_params(message.params)
        except RpcError as error:
            raise build_rpc_error(400, error.message, code=error.code) from None
        if not session_id:
            headers = (*headers, (b"mcp-session-id", _generate_session_id().encode()))

    if response := await extension.handle_message(message, session):
        await request.respond(200, MESSAGE_EVENT_FORMAT % response, headers)
    else:
        await request.respond(202, headers=NO_CACHE_HEADERS)


@functools.lru_cache(maxsize=32)
def _accepts_json_and_sse(accept: str) -> bool:
    types = {item.partition(";")[0].strip().lower() for item in accept.split(",")}
    accepts_json = types & {"application/json", "application/*", "*/*"}
    accepts_sse = types & {"text/event-stream", "text/*", "*/*"}
    return bool(accepts_json and accepts_sse)


@dataclass
class _Stream:
    session: Session
    # None ends the stream.
    responses: asyncio.Queue[bytes | None] = field(default_factory=asyncio.Queue)
    running_count: int = 0


class SseTransport:
    """The legacy SSE transport: a GET opens a stream, which carries the responses to POSTed messages."""

    def __init__(self, extension: Extension) -> None:
        self._extension = extension
        self._streams: dict[str, _Stream] = {}
        self._is_closing = False

    async def open_stream(self, request: Request) -> None:
        if request.method != "GET":
            raise HttpError(405)
        self._reject_if_closing()
        if len(self._streams) >= MAX_STREAMS:
            raise build_rpc_error(
                429, f"{MAX_STREAMS} SSE streams are open. Close one, or use Streamable HTTP."
            )
        session_id = _generate_session_id()
        session = Session(Transport(name="http-sse", properties={"headers": request.headers}))
        stream = self._streams[session_id] = _Stream(session)
        disconnect_task = asyncio.create_task(_end_on_disconnect(request, stream))
        try:
            await request.send(
                {"type": "http.response.start", "status": 200, "headers": EVENT_STREAM_HEADERS}
            )
            await _send_event(
                request, f"event: endpoint\ndata: {self._build_endpoint(request, session_id)}\n\n".encode()
            )
            await _relay_responses(request, stream)
            await request.send({"type": "http.response.body"})
        finally:
            del self._streams[session_id]
            disconnect_task.cancel()

    async def post_message(self, request: Request) -> None:
        if request.method != "POST":
            raise HttpError(405)
        stream = self._get_stream(request.get_query_parameter("azmcpcs"))
        message = await request.read_message()
        self._reject_if_closing()
        if stream.running_count + stream.responses.qsize() >= MAX_PENDING:
            raise build_rpc_error(429, f"This stream already has {MAX_PENDING} pending responses.")
        stream.running_count += 1
        try:
            await request.respond(202, b"Accepted")
            if response := await self._extension.handle_message(message, stream.session):
                stream.responses.put_nowait(response)
        finally:
            stream.running_count -= 1
            self._end_if_drained(stream)

    def close(self) -> None:
        """Accept no more messages, and end each stream after the responses to its running calls."""
        self._is_closing = True
        for stream in self._streams.values():
            self._end_if_drained(stream)

    def _end_if_drained(self, stream: _Stream) -> None:
        if self._is_closing and not stream.running_count:
            stream.responses.put_nowait(None)

    def _reject_if_closing(self) -> None:
        if self._is_closing:
            raise build_rpc_error(503, "The server is shutting down. The request did not run.")

    def _get_stream(self, session_id: str | None) -> _Stream:
        if not session_id:
            reason = "Missing service context."
        elif not _is_session_id(session_id):
            reason = "Invalid client state."
        elif session_id not in self._streams:
            client, _, instance = session_id.partition("|")
            reason = f"No active session for client '{client}' and instance '{instance}'."
        else:
            return self._streams[session_id]
        raise HttpError(400, encode(f"{reason} {_RECONNECT_HINT}"))

    def _build_endpoint(self, request: Request, session_id: str) -> str:
        endpoint = f"message?azmcpcs={session_id}"
        if key := request.get_query_parameter("code") or request.headers.get("x-functions-key"):
            endpoint += f"&code={quote(key, safe='')}"
        if self._extension.config.use_absolute_endpoint_uri:
            return f"http://{request.headers['Host']}/runtime/webhooks/mcp/{endpoint}"
        return endpoint


async def _relay_responses(request: Request, stream: _Stream) -> None:
    ping_ids = itertools.count(1)
    while True:
        try:
            async with asyncio.timeout(PING_SECONDS):
                message = await stream.responses.get()
        except TimeoutError:
            message = encode({"method": "ping", "id": next(ping_ids), "jsonrpc": "2.0"})
        if message is None:
            return
        await _send_event(request, MESSAGE_EVENT_FORMAT % message)


async def _send_event(request: Request, event: bytes) -> None:
    await request.send({"type": "http.response.body", "body": event, "more_body": True})


async def _end_on_disconnect(request: Request, stream: _Stream) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    stream.responses.put_nowait(None)
