"""Assertions that a response matches a plan's expectation."""

import re
from typing import Any, NamedTuple

from toolcrib.protocol.errors import INTERNAL_ERROR
from toolcrib.release.checks import Failure, Status
from toolcrib.release.plan import Expect
from toolcrib.release.redaction import format_json_excerpt
from toolcrib.release.session import Response

_SERVER_FAILURE_CODES = ("INTERNAL", "UNAVAILABLE", "INVALID_TOOL_RESULT", "TOOL_DISABLED", "RATE_LIMITED")


class ExpectationError(Exception):
    """Ends a control or scenario that did not pass. The arguments become fields of its `CheckResult`."""

    def __init__(self, detail: str, failure: Failure | None = None, status: Status = "failed") -> None:
        super().__init__(detail)
        self.failure = failure
        self.status = status


class RejectionReason(NamedTuple):
    """How to recognize one reason for a rejection, when the plan's `expect` specifies none."""

    description: str
    error_codes: tuple[str, ...]
    text_pattern: str
    http_statuses: tuple[int, ...] = ()

    def matches_response(self, response: Response) -> bool:
        """Return whether `response` is a rejection for this reason."""
        if response.status in (401, 403):
            return response.status in self.http_statuses
        if response.error_code in self.error_codes:
            return True
        text = response.text
        is_toolcrib_error = isinstance(response.data, dict) and "retryable" in response.data
        # The code takes precedence: "missing role orders.approve" is not a request for approval.
        if is_toolcrib_error and self.error_codes and response.error_code:
            text = response.error_code
        return re.search(self.text_pattern, text, re.IGNORECASE) is not None


ANY_ERROR = RejectionReason("an error", (), "")


def assert_outcome(response: Response, expect: Expect, subject: str) -> None:
    """Check a scripted call, which must succeed unless `expect` describes an error."""
    if expect.is_error:
        assert_rejection(response, expect, ANY_ERROR, "error reported as success")
        return
    if not response.is_success:
        raise ExpectationError(f"{subject} should succeed. {response.explanation}")
    if response.has_error_content and "error" not in (expect.result or {}):
        detail = f"{subject} returned an error without isError. {response.summary}"
        raise ExpectationError(detail, "error reported as success")
    if mismatch := _find_mismatch(response, expect):
        raise ExpectationError(f"{subject}: {mismatch}")


def assert_rejection(
    response: Response, expect: Expect, reason: RejectionReason, failure_if_accepted: Failure
) -> None:
    """Check that the server deliberately rejected a call, for `reason` unless `expect` specifies one."""
    is_gateway_timeout = response.status == expect.http_status == 504 and "TIMEOUT" in reason.error_codes
    if response.malfunction and not is_gateway_timeout:
        raise ExpectationError(f"That is not a rejection. {response.malfunction}")
    if response.is_success and response.has_error_content:
        raise ExpectationError(f"The error lacks isError. {response.summary}", "error reported as success")
    if response.is_success:
        raise ExpectationError(f"The call should be rejected. {response.summary}", failure_if_accepted)

    prefix = "Rejected for the wrong reason"
    if response.is_handshake and not reason.http_statuses and expect.http_status is None:
        raise ExpectationError(f"{prefix}: the identity cannot connect. {response.summary}")
    if _is_unexpected_server_failure(response, expect):
        raise ExpectationError(f"{prefix}: a server error. {response.summary}")
    if mismatch := _find_mismatch(response, expect):
        raise ExpectationError(f"{prefix}: {mismatch}")
    if not specifies_reason(expect) and not reason.matches_response(response):
        fix = "If the server reports that differently, describe it under `expect`"
        raise ExpectationError(f"{prefix}: expected {reason.description}. {fix}. {response.summary}")


def specifies_reason(expect: Expect) -> bool:
    """Return whether `expect` describes the response, rather than only requiring an error."""
    return bool(expect.error or expect.rpc_code or expect.http_status or expect.contains or expect.result)


def _is_unexpected_server_failure(response: Response, expect: Expect) -> bool:
    if response.error_code in _SERVER_FAILURE_CODES and response.error_code not in expect.error:
        return True
    return response.rpc_code == INTERNAL_ERROR and not (expect.rpc_code or expect.contains)


def _find_mismatch(response: Response, expect: Expect) -> str | None:
    if expect.error and response.error_code not in expect.error:
        return f"expected {' or '.join(expect.error)}. {response.summary}"
    if expect.rpc_code not in (None, response.rpc_code):
        return f"expected JSON-RPC error {expect.rpc_code}. {response.summary}"
    if expect.http_status not in (None, response.status):
        return f"expected HTTP {expect.http_status}. {response.summary}"
    if expect.contains and expect.contains.casefold() not in response.text.casefold():
        return f'expected the text "{expect.contains}". {response.summary}'
    if expect.result is not None and not _matches_subset(response.data, expect.result):
        actual = response.data
        if isinstance(actual, dict):
            actual = {name: actual[name] for name in expect.result if name in actual} or actual
        return f"expected {format_json_excerpt(expect.result)}, got {format_json_excerpt(actual)}"
    return None


def _matches_subset(actual: Any, expected: Any) -> bool:
    """Compare JSON values, ignoring the keys of `actual` that `expected` lacks."""
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(
            name in actual and _matches_subset(actual[name], value) for name, value in expected.items()
        )
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return False
        return all(map(_matches_subset, actual, expected, strict=True))
    return bool(actual == expected) and isinstance(actual, bool) == isinstance(expected, bool)
