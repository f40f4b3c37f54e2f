"""Negative controls: calls that the server must reject, and for the right reason."""

import asyncio
import re
import subprocess
from functools import partial
from typing import Any

from toolcrib.release.checks import CheckResult, Failure
from toolcrib.release.plan import Control, ControlKind, Expect
from toolcrib.release.qualify.assertions import (
    ANY_ERROR,
    ExpectationError,
    RejectionReason,
    assert_outcome,
    assert_rejection,
    specifies_reason,
)
from toolcrib.release.qualify.probe import Probe
from toolcrib.release.redaction import format_excerpt, format_json_excerpt, format_truncated_list
from toolcrib.release.session import Response

_FORBIDDEN = RejectionReason(
    "an authorization error",
    ("FORBIDDEN",),
    r"forbidden|permission|denied|\broles?\b|\bscope|not (allowed|permitted|authori[sz]ed)",
    (403,),
)
_UNAUTHENTICATED = RejectionReason(
    "an authentication error", ("UNAUTHENTICATED",), r"unauth|authenticat|credential|api.key", (401, 403)
)
_UNKNOWN_ARGUMENT = RejectionReason(
    "the argument's name", (), r"(unknown|unexpected|additional|extra) (arg|prop|field|input|key)"
)
_APPROVAL_REQUIRED = RejectionReason(
    "a request for approval", ("APPROVAL_REQUIRED",), r"approval|approved|(must|to) approve"
)
_DUPLICATE = RejectionReason("a duplicate-call error", ("IN_PROGRESS",), r"approval|duplicate|already")
_TIMEOUT = RejectionReason("a timeout", ("TIMEOUT", "OUTCOME_UNKNOWN"), r"time.?out|timed out|deadline")

# For each kind: the required rejection reason, and the failure category if the call is accepted.
_EXPECTATIONS: dict[ControlKind, tuple[RejectionReason, Failure]] = {
    "unknown_argument": (_UNKNOWN_ARGUMENT, "broader scope"),
    "out_of_scope": (_FORBIDDEN, "broader scope"),
    "no_role": (_FORBIDDEN, "broader scope"),
    "no_credential": (_UNAUTHENTICATED, "broader scope"),
    "error": (ANY_ERROR, "error reported as success"),
    "timeout": (_TIMEOUT, "error reported as success"),
    "approval": (_APPROVAL_REQUIRED, "approval bypassed"),
    "approval_reuse": (_DUPLICATE, "approval bypassed"),
    "repeated_write": (_DUPLICATE, "write repeated"),
}
# The id cannot start with a dash, so that a server cannot pass an option to the `approve` command.
_APPROVAL_ID = re.compile(r"""approval[_ ]?id["']?\s*[:=]\s*["']?(\w[\w-]{0,199})(?=["'\s,.}]|$)""", re.I)


async def run_control(probe: Probe, control: Control) -> CheckResult:
    """Run one control. Its result is `required`, so it blocks a release unless it passes."""
    build_result = partial(CheckResult, control.check_id, required=True, tools=[control.tool])
    try:
        return build_result("passed", await _ControlRunner(probe, control).run())
    except ExpectationError as error:
        return build_result(error.status, str(error), failure=error.failure)


class _ControlRunner:
    def __init__(self, probe: Probe, control: Control) -> None:
        self._probe = probe
        self._control = control
        self._identity = "anonymous" if control.kind == "no_credential" else control.identity
        self._reason, self._failure = _EXPECTATIONS[control.kind]

    async def run(self) -> str:
        """Return the detail of a passed check, or raise `ExpectationError`."""
        control = self._control
        if control.kind == "approval_reuse" and not control.approve:
            detail = "The plan does not say how to approve. Give `approve`."
            raise ExpectationError(detail, status="not_checked")
        for call in control.before:
            assert_outcome(await self._probe.call_tool(self._identity, call), call.expect, call.tool)
        if control.is_write:
            return await self._assert_runs_once()
        return await self._assert_never_runs()

    async def _assert_never_runs(self) -> str:
        control = self._control
        initial_state = await self._read_state()
        response = await self._call_tool()
        if control.kind == "approval":
            _assert_approval_required(response, control.expect)
        elif control.kind == "unknown_argument":
            assert_rejection(response, control.expect, self._build_argument_reason(), self._failure)
        else:
            assert_rejection(response, control.expect, self._reason, self._failure)
        await self._assert_state(initial_state, "It was rejected, yet it ran", self._failure)
        return response.summary

    async def _assert_runs_once(self) -> str:
        control = self._control
        initial_state = await self._read_state()
        if control.approve:
            rejection = await self._call_tool()
            _assert_approval_required(rejection, Expect())
            await self._assert_state(initial_state, "It ran before it was approved", "approval bypassed")
            await self._run_approve_command(rejection)
        assert_outcome(await self._call_tool(), Expect(), f"The first call of {control.tool}")
        written_state = await self._read_state()
        repeat = await self._call_tool()
        await self._assert_state(written_state, "The repeat ran too", self._failure)
        is_write_observable = initial_state != written_state
        if not repeat.is_success or repeat.has_error_content or control.expect.is_error:
            assert_rejection(repeat, control.expect, self._reason, self._failure)
        elif not is_write_observable and control.kind == "approval_reuse":
            raise ExpectationError(f"One approval allowed two calls. {repeat.summary}", self._failure)
        elif not is_write_observable:
            detail = "The repeat succeeded, perhaps as a replay. Give `observe` a read that shows the write."
            raise ExpectationError(detail, status="not_checked")
        return f"It ran once. The repeat got {repeat.summary}"

    async def _call_tool(self) -> Response:
        control = self._control
        return await self._probe.call_tool(
            self._identity, control, counts_for_latency=control.kind != "timeout"
        )

    def _build_argument_reason(self) -> RejectionReason:
        """Also accept any rejection that names the undeclared argument."""
        arguments = self._control.arguments
        schema = self._probe.tools.get(self._control.tool, {}).get("inputSchema")
        if not isinstance(schema, dict):
            schema = {}
        if isinstance(schema.get("required"), list):
            missing_names = [name for name in map(str, schema["required"]) if name not in arguments]
            if missing_names:
                names = format_truncated_list(missing_names)
                raise ExpectationError(f"The call also lacks {names}, so a rejection proves nothing. Add it.")
        declared = schema["properties"] if isinstance(schema.get("properties"), dict) else {}
        name_patterns = [rf"\b{re.escape(name)}\b" for name in arguments if name not in declared]
        return self._reason._replace(text_pattern="|".join([self._reason.text_pattern, *name_patterns]))

    async def _read_state(self) -> Any:
        """Return the result of the control's `observe` call, or None if it has none."""
        observe = self._control.observe
        if observe is None:
            return None
        identity = "default" if self._control.kind in ("no_role", "no_credential") else self._identity
        response = await self._probe.call_tool(identity, observe)
        assert_outcome(response, observe.expect, observe.tool)
        value = response.data
        if not observe.field:
            return value
        for name in observe.field.split("."):
            if not isinstance(value, dict) or name not in value:
                excerpt = format_json_excerpt(response.data)
                raise ExpectationError(f"{observe.tool} has no field {observe.field}: {excerpt}")
            value = value[name]
        return {observe.field: value}  # Redaction recognizes a secret by its key.

    async def _assert_state(self, expected: Any, message: str, failure: Failure) -> None:
        actual = await self._read_state()
        if actual != expected:
            change = f"{format_json_excerpt(expected)} became {format_json_excerpt(actual)}"
            raise ExpectationError(f"{message}: the observed {change}.", failure)

    async def _run_approve_command(self, rejection: Response) -> None:
        command, plan = self._control.approve, self._probe.plan
        if any("{approval_id}" in argument for argument in command):
            if not (match := _APPROVAL_ID.search(rejection.text)):
                raise ExpectationError(f"The rejection has no usable approval_id. {rejection.summary}")
            command = [argument.replace("{approval_id}", match[1]) for argument in command]
        try:
            process = await asyncio.to_thread(
                subprocess.run,
                command,
                cwd=plan.resolve_path("."),
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=plan.timeout_seconds,
            )
        except (OSError, ValueError, subprocess.TimeoutExpired) as error:
            raise ExpectationError(f"The `approve` command did not run: {error}") from None
        if process.returncode:
            stderr = format_excerpt(self._probe.masker.sanitize_text(process.stderr.decode(errors="replace")))
            raise ExpectationError(f"The `approve` command exited with status {process.returncode}: {stderr}")


def _assert_approval_required(response: Response, expect: Expect) -> None:
    is_rejected = not response.is_success and not response.malfunction
    lacks_role = _FORBIDDEN.matches_response(response) and not _APPROVAL_REQUIRED.matches_response(response)
    if is_rejected and lacks_role and not specifies_reason(expect):
        detail = "This identity may not call the tool, so no approval was requested. Give it the tool's role."
        raise ExpectationError(f"{detail} {response.summary}", status="not_checked")
    assert_rejection(response, expect, _APPROVAL_REQUIRED, "approval bypassed")
