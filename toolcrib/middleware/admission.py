"""Decide whether a call may proceed: authentication, roles, the kill switch and the rate limit."""

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Awaitable, Mapping
from typing import Any

from msgspec.structs import replace

from toolcrib.caller import Caller
from toolcrib.concurrency import to_seconds
from toolcrib.config.settings import BASE_ROLE
from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, Middleware
from toolcrib.definitions.model import Definition, Tool
from toolcrib.errors import ToolError
from toolcrib.middleware.runtime import Runtime
from toolcrib.storage.switches import REFRESH_SECONDS


def build_authentication(runtime: Runtime) -> Middleware:
    """Identity comes from a verified token or the host's key check, never from a principal header."""
    settings = runtime.settings
    dev_roles: frozenset[str] = frozenset()
    if settings.dev:
        dev_roles = frozenset(role for definition in runtime.definitions for role in definition.roles)
    key_holder = Caller(kind="key", roles=settings.key_roles | dev_roles)

    async def reject(context: CallContext, call_next: CallNext) -> Result:
        raise ToolError(
            "UNAUTHENTICATED",
            "This server checks neither a key nor a token, so it refuses every call.",
            hint="Its owner must set TOOLCRIB_AUTH=entra, or webhookAuthorizationLevel to System.",
        )

    async def authenticate_token(context: CallContext, call_next: CallNext) -> Result:
        scheme, _, token = (context.get_header("authorization") or "").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise ToolError("UNAUTHENTICATED", "The call has no bearer token.")
        caller = await runtime.verifier.verify_access_token(token)
        if dev_roles:
            caller = dataclasses.replace(caller, roles=caller.roles | dev_roles)
        context.record.caller = caller
        return await call_next(replace(context, caller=caller, token=token))

    def authenticate_key(context: CallContext, call_next: CallNext) -> Awaitable[Result]:
        caller = context.record.caller = runtime.identify(context) if runtime.identify else key_holder
        return call_next(replace(context, caller=caller))

    if settings.is_open:
        return reject
    return authenticate_token if settings.entra else authenticate_key


def build_authorization(definition: Definition, runtime: Runtime) -> Middleware | None:
    """Reject a caller who lacks a declared role or, under Entra, has no role at all."""
    required_roles = frozenset(definition.roles)

    def require_declared_roles(context: CallContext, call_next: CallNext) -> Awaitable[Result]:
        if missing := sorted(required_roles - context.caller.roles):
            remedy = "add it to TOOLCRIB_KEY_ROLES" if context.caller.kind == "key" else "assign it in Entra"
            raise ToolError(
                "FORBIDDEN",
                f"{definition.name} needs the role {' and '.join(missing)}.",
                hint=f"Do not retry. Tell the user that an administrator can {remedy}.",
                details={"missing_roles": missing},
            )
        return call_next(context)

    def require_any_role(context: CallContext, call_next: CallNext) -> Awaitable[Result]:
        if not context.caller.roles:
            raise ToolError(
                "FORBIDDEN",
                f"{definition.name} needs a role of this app, such as {BASE_ROLE}, and the token has none.",
                hint=(
                    f"Do not retry. Tell the user that an administrator can assign {BASE_ROLE} in Entra, "
                    "which takes effect with the next token. To admit the whole tenant, the app's owner can "
                    "declare open_to_tenant=True on a definition, or set TOOLCRIB_OPEN_TO_TENANT=true."
                ),
                details={"missing_roles": [BASE_ROLE]},
            )
        return call_next(context)

    if required_roles:
        return require_declared_roles
    if _requires_any_role(definition, runtime):
        return require_any_role
    return None


def is_authorized(caller: Caller, definition: Definition, runtime: Runtime) -> bool:
    """Return whether the authorization stage of `definition` admits `caller`."""
    if caller.roles:
        return caller.roles.issuperset(definition.roles)
    return not definition.roles and not _requires_any_role(definition, runtime)


def _requires_any_role(definition: Definition, runtime: Runtime) -> bool:
    """Entra issues a token with no role to every user, guest and application of the tenant."""
    settings = runtime.settings
    if settings.entra is None or settings.dev or settings.open_to_tenant:
        return False
    return not _is_open_to_tenant(definition, runtime)


def _is_open_to_tenant(definition: Definition, runtime: Runtime) -> bool:
    """A built-in tool is open when a tool that depends on it is. A later `register` may add that tool."""
    if definition.open_to_tenant:
        return True
    if not (isinstance(definition, Tool) and definition.is_builtin):
        return False
    tools = runtime.tools.values()
    if not definition.is_searchable:  # Tool search, which filters its results by caller.
        return any(tool.open_to_tenant for tool in tools)
    # get_task, which returns only the caller's own tasks.
    return any(tool.open_to_tenant and tool.background for tool in tools)


def build_kill_switch(tool: Definition, runtime: Runtime) -> Middleware | None:
    if not isinstance(tool, Tool):
        return None
    switches = runtime.switches

    def check_kill_switch(context: CallContext, call_next: CallNext) -> Awaitable[Result]:
        is_fresh = 0 <= runtime.clock() - switches.read_at < REFRESH_SECONDS
        if not is_fresh or switches.is_unreachable:
            return refresh_and_check(context, call_next, is_fresh)
        if switches.disabled:
            reject_if_disabled(tool, switches.disabled)
        return call_next(context)

    async def refresh_and_check(context: CallContext, call_next: CallNext, is_fresh: bool) -> Result:
        if not is_fresh:
            await switches.refresh()
        disabled_tools = switches.disabled
        # In an outage a read proceeds on the last known state. Any other tool needs the store's response.
        if switches.is_unreachable and tool.effect != "read":
            disabled_tools = await switches.read_disabled()
        reject_if_disabled(tool, disabled_tools)
        return await call_next(context)

    return check_kill_switch


def reject_if_disabled(tool: Tool, disabled_tools: Mapping[str, dict[str, Any]]) -> None:
    if entry := disabled_tools.get(tool.name.lower()):
        reason = f" Their reason: {entry['reason']}" if entry["reason"] else ""
        raise ToolError("TOOL_DISABLED", f"An operator has disabled {tool.name}.{reason}", no_effect=True)


def build_rate_limit(tool: Definition, runtime: Runtime) -> Middleware | None:
    if not isinstance(tool, Tool) or tool.rate_limit is None:
        return None
    max_calls, period_seconds = tool.rate_limit.calls, to_seconds(tool.rate_limit.per)
    interval_seconds = period_seconds / max_calls
    # A token bucket as one number: when each caller's bucket will be full again. Oldest call first.
    full_at: OrderedDict[str, float] = OrderedDict()

    def limit_rate(context: CallContext, call_next: CallNext) -> Awaitable[Result]:
        now = runtime.clock()
        while full_at and next(iter(full_at.values())) <= now:
            full_at.popitem(last=False)
        caller_id = context.caller.id
        refill_seconds = max(full_at.get(caller_id, now) - now, 0) + interval_seconds
        wait_seconds = refill_seconds - period_seconds
        # The margin absorbs rounding, and is too small to admit one more call.
        if wait_seconds > min(interval_seconds / 2, 0.001):
            raise ToolError(
                "RATE_LIMITED",
                f"{tool.name} allows each caller {max_calls} calls in {period_seconds:g} seconds.",
                retry_after_seconds=math.ceil(wait_seconds),
            )
        full_at[caller_id] = now + refill_seconds
        full_at.move_to_end(caller_id)
        return call_next(context)

    return limit_rate
