"""The server side of JSON-RPC: parses requests and encodes responses. Params and results stay raw bytes."""

import re
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import UNSET, Raw, UnsetType

from toolcrib.protocol.errors import INVALID_REQUEST, PARSE_ERROR, SERVER_ERROR, RpcError

MAX_DEPTH = 64
NULL = Raw(b"null")

encode = msgspec.json.Encoder().encode


class Message(msgspec.Struct, gc=False):
    """A request, a notification (no `id`) or a client's response (no `method`)."""

    jsonrpc: Literal["2.0"]
    id: int | str | UnsetType = UNSET
    method: str | None = None
    params: Raw = NULL
    result: Raw = Raw()
    error: Raw = Raw()


_decode: Callable[[bytes], Message | None] = msgspec.json.Decoder(Message | None).decode
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_ERROR_MESSAGE = f"The body is nested more than {MAX_DEPTH} levels deep."


def parse_message(body: bytes) -> Message:
    """Parse a request body that holds one JSON-RPC message. Raises RpcError."""
    try:
        message = _decode_message(body)
    except msgspec.ValidationError as error:
        raise RpcError(INVALID_REQUEST, f"The body is not one JSON-RPC 2.0 message: {error}.") from None
    except ValueError as error:
        raise RpcError(PARSE_ERROR, f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise RpcError(PARSE_ERROR, _DEPTH_ERROR_MESSAGE) from None
    if message is None:
        raise RpcError(SERVER_ERROR, "Bad Request: The POST body did not contain a valid JSON-RPC message.")
    if body.count(b"[") + body.count(b"{") > MAX_DEPTH and _is_too_deep(body):
        raise RpcError(PARSE_ERROR, _DEPTH_ERROR_MESSAGE)
    if message.method is None and not (message.result or message.error):
        raise RpcError(INVALID_REQUEST, "The message has no method, result or error.")
    return message


def encode_result(request_id: object, result: bytes) -> bytes:
    """Return a success response. `result` is already encoded as JSON."""
    return b'{"result":%b,"id":%b,"jsonrpc":"2.0"}' % (result, encode(request_id))


def encode_error(request_id: object, code: int, message: str) -> bytes:
    return encode({"error": {"code": code, "message": message}, "id": request_id, "jsonrpc": "2.0"})


def _decode_message(body: bytes) -> Message | None:
    try:
        message = _decode(body)
    except msgspec.DecodeError:
        # The extension parses an unpaired surrogate as valid JSON, and then rejects the params.
        message = _decode(_SURROGATE_ESCAPE.sub(rb"\\u00", body))
        if message is not None:
            message.params = Raw(b"false")
    return message


def _is_too_deep(body: bytes) -> bool:
    """Keep only the brackets outside strings, then remove the innermost pairs `MAX_DEPTH` times."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = b"".join(unescaped.translate(_BRACES_TO_BRACKETS, _NON_STRUCTURAL_BYTES).split(b'"')[::2])
    for _ in range(MAX_DEPTH):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)
