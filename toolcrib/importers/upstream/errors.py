"""Translates an upstream server's failures to `ToolError`, and records whether a write may have run."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from toolcrib.context import CallContext
from toolcrib.definitions.model import Tool
from toolcrib.errors import CODES, ToolError
from toolcrib.http.messages import BackendError, build_backend_error
from toolcrib.middleware.results import screen_upstream_message
from toolcrib.protocol.client import RequestFailedError
from toolcrib.protocol.errors import (
    INVALID_PARAMS,
    URL_ELICITATION_REQUIRED,
    McpClientError,
    RpcError,
    find_consent_links,
    is_consent_error,
)
from toolcrib.protocol.transport import Exchange, JsonObject

# The official SDKs report invalid arguments as an error result with this text.
_INVALID_ARGUMENTS_TEXT = re.compile(
    r"(MCP error -32602: )?(Input validation error:|Invalid arguments for tool )"
    r"|Error executing tool \S+: \d+ validation errors? for \w+Arguments\n"
)
# The TypeScript SDK also sends INVALID_PARAMS when a tool has run and its result is invalid.
_INVALID_RESULT_TEXT = re.compile(
    r"output (validation|schema)|structured content|tools/call result", re.IGNORECASE
)
_MAX_CONSENT_URL_LENGTH = 4096
_TOOLCRIB_ERROR_FIELDS = {"error", "message", "retryable", "hint", "correlation_id"}
_ERROR_CODE = re.compile(r"[A-Z][A-Z0-9_]{0,63}")
_NO_EFFECT_CODES = CODES.keys() - {
    "OUTCOME_UNKNOWN",
    "TIMEOUT",
    "UNAVAILABLE",
    "INVALID_TOOL_RESULT",
    "RESULT_TOO_LARGE",
    "INTERNAL",
}


class ListingError(Exception):
    """The server rejected the handshake or the listing with `rpc_error`, so no call was sent."""

    def __init__(self, rpc_error: RpcError) -> None:
        self.rpc_error = rpc_error


@contextmanager
def translate_listing_errors(server_name: str) -> Iterator[None]:
    """Convert the client's exceptions to `ListingError`, or to `BackendError` if HTTP failed."""
    try:
        yield
    except RequestFailedError as error:
        raise ListingError(_extract_rpc_error(error.exchange)) from None
    except McpClientError:
        cause = "did not return a complete list of its tools"
        raise build_backend_error(server_name, "UNAVAILABLE", "outage", cause) from None


def _extract_rpc_error(exchange: Exchange) -> RpcError:
    """Return the JSON-RPC error of a failed exchange, or raise `BackendError` if it failed in HTTP."""
    # Any other status is more informative than the JSON-RPC error that comes with it.
    if exchange.http_error and not (exchange.rpc_error and exchange.status in (400, 404)):
        raise _translate_http_error(exchange.http_error) from None
    assert exchange.rpc_error
    return exchange.rpc_error


def _translate_http_error(error: BackendError) -> BackendError:
    """These statuses concern the MCP endpoint, but their usual error codes would blame the arguments."""
    if error.status not in (400, 404, 409, 412, 422):
        return error
    cause = f"did not accept an MCP request (HTTP {error.status})"
    options = {"hint": CODES["INTERNAL"][1], "retryable": False, "no_effect": True}
    return build_backend_error(error.backend, "UNAVAILABLE", "bad_argument", cause, **options)


async def translate_listing_error(error: RpcError, tool: Tool, context: CallContext) -> ToolError:
    """Return the error for a call that a `ListingError` prevented."""
    if consent_error := _build_consent_error(error):
        return consent_error
    server_text = await screen_upstream_message(tool, error.message, context)
    return ToolError(
        "UNAVAILABLE", f"The upstream server did not list its tools. {server_text}", no_effect=True
    )


async def translate_request_error(exchange: Exchange, tool: Tool, context: CallContext) -> ToolError:
    """Return the error for a `tools/call` without a result, or raise `BackendError` if HTTP failed."""
    error = _extract_rpc_error(exchange)
    is_write_recorded = not exchange.http_error  # `HttpClient` has already recorded an HTTP rejection.
    tool_error = _build_consent_error(error)
    if tool_error is None:
        server_text = await screen_upstream_message(tool, error.message, context)
        if error.code == INVALID_PARAMS and not _INVALID_RESULT_TEXT.search(error.message):
            tool_error = _build_argument_error(server_text)
        else:
            tool_error = ToolError(
                "UPSTREAM_ERROR",
                f"The upstream server failed. {server_text}",
                no_effect=not is_write_recorded,
            )
    return _record_effect(tool_error, tool, context) if is_write_recorded else tool_error


async def translate_error_result(
    result: JsonObject, tool: Tool, context: CallContext, *, is_toolcrib_write: bool
) -> ToolError:
    """Return the error for a result with `isError`.

    `is_toolcrib_write` means that the upstream tool reports OUTCOME_UNKNOWN for every possible side effect.
    """
    content = result.get("content")
    blocks = [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []
    text = "\n".join(str(block["text"]) for block in blocks if "text" in block)
    if not text and result.get("structuredContent"):
        text = json.dumps(result["structuredContent"], ensure_ascii=False)
    if body := _parse_toolcrib_error(text):
        error = await _translate_toolcrib_error(body, tool, context, is_toolcrib_write)
        return _record_effect(error, tool, context)
    server_text = await screen_upstream_message(tool, text, context) if text else ""
    if _INVALID_ARGUMENTS_TEXT.match(text):
        return _record_effect(_build_argument_error(server_text), tool, context)
    return ToolError("UPSTREAM_ERROR", f"The upstream tool failed. {server_text}".rstrip())


def _record_effect(error: ToolError, tool: Tool, context: CallContext) -> ToolError:
    if error.no_effect and tool.effect != "read":
        context.effects.record_rejected_write()
    return error


def _build_argument_error(server_text: str) -> ToolError:
    return ToolError(
        "INVALID_ARGUMENT", f"The upstream server rejected the arguments. {server_text}", no_effect=True
    )


def _build_consent_error(error: RpcError) -> ToolError | None:
    if error.code != URL_ELICITATION_REQUIRED and not is_consent_error(error.code, error.message):
        return None
    text = f"{error.message} {json.dumps(error.data)}"
    links = [link for link in find_consent_links(text) if link.startswith("https://")]
    if not links and "consent" not in text.lower():
        return None  # Other servers may use the code for something else.
    details = {"consent_url": links[0]} if links and len(links[0]) <= _MAX_CONSENT_URL_LENGTH else {}
    hint = "Ask the user to open details.consent_url, then call again." if details else None
    message = "The upstream server needs the user's consent."
    return ToolError("CONSENT_REQUIRED", message, hint=hint, details=details, no_effect=True)


def _parse_toolcrib_error(text: str) -> dict[str, Any] | None:
    try:
        body = json.loads(text)
    except ValueError, RecursionError:
        return None
    if not isinstance(body, dict) or not body.keys() >= _TOOLCRIB_ERROR_FIELDS:
        return None
    return body if _ERROR_CODE.fullmatch(str(body["error"])) else None


async def _translate_toolcrib_error(
    body: dict[str, Any], tool: Tool, context: CallContext, is_toolcrib_write: bool
) -> ToolError:
    code, details, retry_after = str(body["error"]), body.get("details"), body.get("retry_after_seconds")
    was_executed = code != "DUPLICATE_CALL" and isinstance(details, dict) and details.get("executed") is True
    if was_executed and tool.effect == "write":
        context.effects.record_return()
    text_fields = {
        name: body[name] for name in ("message", "hint", "details", "correlation_id") if name in body
    }
    server_text = await screen_upstream_message(tool, json.dumps(text_fields, ensure_ascii=False), context)
    is_rejection = code in _NO_EFFECT_CODES or (is_toolcrib_write and code != "OUTCOME_UNKNOWN")
    if not isinstance(retry_after, int | float) or not 0 <= retry_after < 1e9:
        retry_after = None
    error = ToolError(
        # Our credential was rejected, which our caller cannot correct by signing in.
        "FORBIDDEN" if code == "UNAUTHENTICATED" else code,
        f"The upstream tool failed. {server_text}",
        retryable=body["retryable"] is True,
        retry_after_seconds=retry_after,
        no_effect=is_rejection and not was_executed,
    )
    error.retry_in_call = False  # The upstream server has already retried.
    return error
