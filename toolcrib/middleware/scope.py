"""Resolve a call's scope values before anything is looked up, approved or cached under them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace
from pydantic import ValidationError

from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, Middleware, Scope
from toolcrib.definitions.model import Definition, Tool
from toolcrib.errors import ToolError
from toolcrib.middleware.deadline import await_with_deadline
from toolcrib.middleware.invocation import run_provider
from toolcrib.middleware.runtime import Runtime
from toolcrib.schema.canonical import SECRET_MASK, canonicalize, compute_digest


def build_scope_resolution(tool: Definition, runtime: Runtime) -> Middleware | None:
    if not isinstance(tool, Tool) or not tool.scope:
        return None

    async def add_scope(context: CallContext, call_next: CallNext) -> Result:
        return await call_next(replace(context, scope=await resolve_scope(tool, runtime, context)))

    return add_scope


async def resolve_scope(tool: Tool, runtime: Runtime, context: CallContext) -> Scope | None:
    """Run the scope providers of `tool`. The call keeps their values, so its function gets the same ones."""
    if not tool.scope:
        return None
    values = {}
    for name, dependency in tool.scope.items():
        resolving = run_provider(dependency.provider, tool, runtime, context)
        values[name] = await await_with_deadline(resolving, tool, context)
    return Scope(
        canonicalize(values, mask_secrets=True, keep_generated=True),
        compute_digest(canonicalize(values, keep_generated=True)),
    )


async def restore_scope(
    tool: Tool,
    runtime: Runtime,
    context: CallContext,
    values: Mapping[str, Any] | None,
    expected_digest: str | None,
) -> CallContext:
    """Return `context` with the scope values that deferred work was stored with. Raises ToolError."""
    for name, value in (values or {}).items():
        dependency = tool.scope.get(name)
        # A secret or an untyped value cannot be rebuilt from JSON, so its provider runs again.
        if dependency is None or dependency.hint is Any or SECRET_MASK in json.dumps(value):
            continue
        assert dependency.adapter is not None
        with suppress(ValidationError):
            restored = dependency.adapter.validate_python(value, strict=False)
            context.provided_values[dependency.provider.function] = restored
    scope = await resolve_scope(tool, runtime, context)
    if (scope.digest if scope else None) != expected_digest:
        raise ToolError(
            "PRECONDITION_FAILED",
            f"The scope values of {tool.name} are not those of the original call.",
            hint="Call it again.",
        )
    return replace(context, scope=scope)
