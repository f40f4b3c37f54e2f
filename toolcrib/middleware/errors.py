"""Turn every failure into a structured error that is safe to send."""

import logging
from contextlib import suppress
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from toolcrib.content import Result, build_text_block
from toolcrib.context import CallContext, CallNext, Middleware, current_context
from toolcrib.definitions.model import Definition
from toolcrib.errors import ToolError
from toolcrib.middleware.results import strip_hidden_characters
from toolcrib.screening import redact_data
from toolcrib.screening.redaction import MARKER_START
from toolcrib.storage.store import StoreError

log = logging.getLogger("toolcrib")

_MIN_SECRET_LENGTH = 4
"""A shorter value would be found inside ordinary words."""


def build_error_handler(definition: Definition) -> Middleware:
    """The stages inside this one raise their failures. Those outside it always get a `Result`."""

    async def handle_errors(context: CallContext, call_next: CallNext) -> Result:
        token = current_context.set(context)
        try:
            return await call_next(context)
        except Exception as error:
            return _build_failure(definition, error, context)
        finally:
            current_context.reset(token)

    return handle_errors


def to_client_error(definition: Definition, error: BaseException, context: CallContext) -> ToolError:
    """Return what the client may know of `error`, and log the rest."""
    if isinstance(error, ToolError):
        return _screen_error(definition, error, context)
    log.error("%s failed. correlation_id=%s", definition, context.correlation_id, exc_info=error)
    if isinstance(error, StoreError):
        return ToolError("UNAVAILABLE", "The server cannot reach its store.")
    return ToolError("INTERNAL", f"The {definition.kind} failed unexpectedly.")


def build_executed_error(error: ToolError) -> ToolError:
    """Restate `error` for a write that took effect before it."""
    return ToolError(
        error.code,
        f"The action took effect. {error.message}",
        hint="Do not repeat it. Check the current state with a read tool.",
        retryable=False,
        details={"executed": True},
    )


def _build_failure(definition: Definition, error: Exception, context: CallContext) -> Result:
    try:
        client_error = to_client_error(definition, error, context)
        text = to_json(client_error.to_json_data(context.correlation_id), inf_nan_mode="strings")
    except ValueError as serialization_error:  # An author's error holds something that JSON cannot represent.
        return _build_failure(definition, serialization_error, context)
    return Result([build_text_block(text.decode())], error=client_error)


def _screen_error(definition: Definition, error: ToolError, context: CallContext) -> ToolError:
    fields = [str(error.message), str(error.hint), error.details]
    with suppress(ValueError):  # An error that JSON cannot represent is never sent.
        fields[2] = to_jsonable_python(error.details, inf_nan_mode="strings")
        if definition.untrusted:
            fields = strip_hidden_characters(fields)
        for secret in definition.parameters.list_secrets(context.raw_arguments):
            if len(secret) >= _MIN_SECRET_LENGTH:
                fields = _replace_text(fields, secret, f"{MARKER_START}secret)")
    error.message, error.hint, error.details = redact_data(fields)
    error.args = (error.code, error.message)
    return error


def _replace_text(data: Any, old: str, new: str) -> Any:
    if isinstance(data, dict):
        return {name: _replace_text(item, old, new) for name, item in data.items()}
    if isinstance(data, list):
        return [_replace_text(item, old, new) for item in data]
    return data.replace(old, new) if isinstance(data, str) else data
