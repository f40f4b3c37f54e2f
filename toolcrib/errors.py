"""The error that a client sees, and the error that an author sees."""

import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

_CODE = re.compile(r"[A-Z][A-Z0-9_]*")


class ErrorCode(StrEnum):
    """The built-in error codes. Each equals its name as a string, and a misspelt one fails at once."""

    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    FORBIDDEN = "FORBIDDEN"
    CONSENT_REQUIRED = "CONSENT_REQUIRED"
    NOT_FOUND = "NOT_FOUND"
    PRECONDITION_FAILED = "PRECONDITION_FAILED"
    APPROVAL_REQUIRED = "APPROVAL_REQUIRED"
    APPROVAL_DENIED = "APPROVAL_DENIED"
    IDEMPOTENCY_KEY_REQUIRED = "IDEMPOTENCY_KEY_REQUIRED"
    IDEMPOTENCY_CONFLICT = "IDEMPOTENCY_CONFLICT"
    DUPLICATE_CALL = "DUPLICATE_CALL"
    IN_PROGRESS = "IN_PROGRESS"
    OUTCOME_UNKNOWN = "OUTCOME_UNKNOWN"
    RATE_LIMITED = "RATE_LIMITED"
    TIMEOUT = "TIMEOUT"
    UNAVAILABLE = "UNAVAILABLE"
    TOOL_DISABLED = "TOOL_DISABLED"
    INVALID_TOOL_RESULT = "INVALID_TOOL_RESULT"
    RESULT_TOO_LARGE = "RESULT_TOO_LARGE"
    UPSTREAM_ERROR = "UPSTREAM_ERROR"
    INTERNAL = "INTERNAL"


# For each built-in code: whether the same call may succeed later, and the hint when the raiser gives none.
CODES: dict[str, tuple[bool, str]] = {
    ErrorCode.INVALID_ARGUMENT: (False, "Correct the arguments and call again."),
    ErrorCode.UNAUTHENTICATED: (False, "Sign in, then call again."),
    ErrorCode.FORBIDDEN: (False, "Do not retry. Tell the user that they lack access."),
    ErrorCode.CONSENT_REQUIRED: (False, "Ask the user to give consent, then call again."),
    ErrorCode.NOT_FOUND: (False, "Check the identifier, or search for it."),
    ErrorCode.PRECONDITION_FAILED: (False, "Do not retry until the condition in the message is met."),
    ErrorCode.APPROVAL_REQUIRED: (
        True,
        "Once a person has approved, repeat the call with the same arguments.",
    ),
    ErrorCode.APPROVAL_DENIED: (False, "Do not retry. Tell the user that the request was denied."),
    ErrorCode.IDEMPOTENCY_KEY_REQUIRED: (False, "The application must send an Idempotency-Key header."),
    ErrorCode.IDEMPOTENCY_CONFLICT: (
        False,
        "The application must use a new Idempotency-Key for a new action.",
    ),
    ErrorCode.DUPLICATE_CALL: (False, "Do not retry. Check the current state with a read tool."),
    ErrorCode.IN_PROGRESS: (True, "Wait, then repeat the call to learn the outcome."),
    ErrorCode.OUTCOME_UNKNOWN: (
        False,
        "Do not retry or work around it. Tell the user that a person must check.",
    ),
    ErrorCode.RATE_LIMITED: (True, "Wait before calling again."),
    ErrorCode.TIMEOUT: (True, "Try again, or ask for less."),
    ErrorCode.UNAVAILABLE: (True, "Try again later."),
    ErrorCode.TOOL_DISABLED: (False, "Do not retry. Tell the user that this tool is switched off."),
    ErrorCode.INVALID_TOOL_RESULT: (False, "Do not retry. Report the correlation_id to the server's owner."),
    ErrorCode.RESULT_TOO_LARGE: (False, "Narrow the request: add a filter or ask for a smaller page."),
    ErrorCode.UPSTREAM_ERROR: (False, "Read the message before calling again."),
    ErrorCode.INTERNAL: (False, "Do not retry. Report the correlation_id to the server's owner."),
}
_CUSTOM_CODE_DEFAULTS = (False, "Read the message before calling again.")


class ToolError(Exception):
    """A failure that the model should read. Everything given here is sent to the client.

    Args:
        code: An `ErrorCode`, or a code of your own in capitals.
        message: What went wrong.
        hint: What the model should do next. The default depends on `code`.
        retryable: Whether the same call may succeed later. The default depends on `code`.
        retry_after_seconds: How long to wait before a retry.
        details: JSON data for the client.
        no_effect: In a write, promises that nothing was changed, so that the call may be made again.
    """

    retry_in_call = True
    """Whether the retry stage may repeat the function after this transient failure."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        hint: str | None = None,
        retryable: bool | None = None,
        retry_after_seconds: float | None = None,
        details: Mapping[str, Any] | None = None,
        no_effect: bool = False,
    ) -> None:
        if not _CODE.fullmatch(code):
            raise ValueError(f"An error code is written like NOT_FOUND, and comes first; got {code!r}.")
        code = str(code)
        super().__init__(code, message)
        default_retryable, default_hint = CODES.get(code, _CUSTOM_CODE_DEFAULTS)
        self.code = code
        self.message = message
        self.hint = hint or default_hint
        self.retryable = default_retryable if retryable is None else retryable
        self.retry_after_seconds = retry_after_seconds
        self.details = dict(details or {})
        self.no_effect = no_effect

    @property
    def is_transient(self) -> bool:
        return self.retryable and self.code in ("RATE_LIMITED", "TIMEOUT", "UNAVAILABLE")

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    def to_json_data(self, correlation_id: str) -> dict[str, Any]:
        """Return the error as schemas/error.schema.json describes it."""
        body: dict[str, Any] = {
            "error": self.code,
            "message": self.message,
            "retryable": self.retryable,
            "hint": self.hint,
            "correlation_id": correlation_id,
        }
        if self.retry_after_seconds is not None:
            body["retry_after_seconds"] = self.retry_after_seconds
        if self.details:
            body["details"] = self.details
        return body


def describe_parse_error(error: Exception) -> str:
    """The cause of a parser's failure. A RecursionError's own text describes the stack, not the input."""
    if isinstance(error, RecursionError):
        return "the nesting is deeper than the parser's recursion limit"
    return str(error)


class DefinitionError(ValueError):
    """A tool, resource or prompt cannot be served as written. The message names it and the fix."""
