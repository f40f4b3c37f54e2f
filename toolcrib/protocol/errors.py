"""JSON-RPC errors and their codes, and the MCP client's exceptions.

These are separate from `jsonrpc`, so that a function app can catch them without importing msgspec.
"""

import re
from typing import Any

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
SERVER_ERROR = -32000
URL_ELICITATION_REQUIRED = -32042
FOUNDRY_CONSENT_REQUIRED = -32006
FOUNDRY_UPSTREAM_FAILED = -32007
"""Foundry's toolbox documentation also gives this code for missing consent."""

_MAX_SCANNED_CHARACTERS = 100_000
_URL = re.compile(r"https?://[\w%/:@!$&()*+,;=?#~.-]+", re.ASCII)


class RpcError(Exception):
    """A JSON-RPC error: a server raises it to send it, and a client parses it from a response."""

    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.data = data


class McpClientError(Exception):
    """An MCP server gave no usable response. `code` is its JSON-RPC error code, if it sent one.

    `message` never contains the URL, which may hold a key, but it may quote the server.
    """

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


def is_consent_error(code: int | None, message: str) -> bool:
    """Return whether a JSON-RPC error is Foundry's request for the user's consent."""
    if code == FOUNDRY_UPSTREAM_FAILED:
        return "consent" in message.lower()
    return code == FOUNDRY_CONSENT_REQUIRED


def find_consent_links(message: str) -> list[str]:
    """Return the distinct URLs in `message`, which is a sentence or JSON that may escape `&` and `/`."""
    unescaped = message[:_MAX_SCANNED_CHARACTERS].replace("\\u0026", "&").replace("\\/", "/")
    return list(dict.fromkeys(url.rstrip(".,;)") for url in _URL.findall(unescaped)))
