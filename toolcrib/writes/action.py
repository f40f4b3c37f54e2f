"""The identity of an action: a tool, its scope values and its `same_action` arguments."""

import json
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

from toolcrib.config.settings import Settings
from toolcrib.context import CallContext
from toolcrib.definitions.model import Tool
from toolcrib.errors import ToolError
from toolcrib.schema.canonical import SECRET_MASK, canonicalize, compute_digest
from toolcrib.schema.exact_json import map_floats, to_exact_number
from toolcrib.screening import redact_data
from toolcrib.storage import keys
from toolcrib.storage.encryption import protect_digest
from toolcrib.storage.keys import ActionKeys

MAX_KEY_LENGTH = 255


@dataclass(frozen=True, slots=True, kw_only=True)
class Action:
    """A call has two identities, and is a duplicate if either matches.

    Its validated arguments make `5` and `"5.00"` one action, but depend on the tool's types and defaults.
    Its arguments as sent stay the same across a redeployment that changes those.
    """

    keys: ActionKeys
    """From the validated `same_action` arguments and the scope values."""
    alias_key: str
    """From the `same_action` arguments as sent and the scope values."""
    unscoped_alias_key: str | None
    """The alias from before `scope=True` was declared."""
    undeclared_keys: list[ActionKeys]
    """Where the call's rows are if the tool had no `same_action` or `scope=` when they were written."""
    raw_action: dict[str, Any]
    arguments_digests: list[str]
    """Of the validated arguments. In each list the first is stored, and a row may have any."""
    explicit_arguments_digest: str
    """Of the validated arguments without defaults."""
    call_digests: list[str]
    """Of all the arguments as sent."""
    shown_digests: list[str]
    shown_arguments: dict[str, Any]
    """Validated, with declared secrets masked."""
    redacted_arguments: dict[str, Any]

    @classmethod
    def from_call(cls, tool: Tool, context: CallContext, settings: Settings) -> Action:
        sent = tool.parameters.select_arguments(context.raw_arguments)
        chosen = tool.parameters.get_explicit_arguments(context.arguments, context.raw_arguments)
        masked = canonicalize(chosen, mask_secrets=True)
        # Walking long arguments is most of a write's time, so it is done again only if something was masked.
        has_secret = SECRET_MASK in json.dumps(masked) or tool.parameters.declares_secret
        original_arguments = canonicalize(chosen) if has_secret else masked  # As release 0.1.0 stored them.
        arguments = tool.parameters.normalize_defaults(original_arguments, context.arguments, sent)
        explicit_arguments = {name: value for name, value in arguments.items() if name in sent}
        raw_arguments = map_floats(sent, _normalize_number)

        shown = arguments
        if has_secret or tool.approval:
            options = {"mask_secrets": True, "keep_offsets": tool.approval is not None}
            shown = canonicalize(chosen, **options)
            shown = tool.parameters.normalize_defaults(shown, context.arguments, sent, **options)
            shown = tool.parameters.mask_secrets(shown)
        redacted = redact_data(shown)
        has_secret = has_secret or redacted != shown

        # The action's digest is never keyed: replacing the key would then let its duplicates run.
        def list_digests(data: Any) -> list[str]:
            return protect_digest(compute_digest(data), settings) if has_secret else [compute_digest(data)]

        scope = [context.scope.digest] if context.scope else []
        idempotency_key = _get_idempotency_key(tool, context)
        action = _select_action(tool, arguments)
        raw_action = _select_action(tool, raw_arguments)
        own_keys = ActionKeys.from_digest(
            compute_digest(tool.name, action, *scope), context.caller.id, tool.name, idempotency_key, scope
        )
        undeclared_actions = [action] if scope else []
        for candidate in (arguments, explicit_arguments):
            if candidate.keys() != action.keys() and candidate not in undeclared_actions:
                undeclared_actions.append(candidate)
        arguments_digests = list_digests(arguments)
        if original_arguments != arguments:
            undeclared_actions += [_select_action(tool, original_arguments), original_arguments]
            arguments_digests.append(compute_digest(original_arguments))
        return cls(
            keys=own_keys,
            alias_key=keys.ALIAS + compute_digest(tool.name, raw_action, *scope),
            unscoped_alias_key=keys.ALIAS + compute_digest(tool.name, raw_action) if scope else None,
            raw_action=raw_action,
            undeclared_keys=[
                ActionKeys.from_digest(
                    compute_digest(tool.name, each), context.caller.id, tool.name, idempotency_key
                )
                for each in undeclared_actions
            ],
            arguments_digests=arguments_digests,
            explicit_arguments_digest=compute_digest(explicit_arguments),
            call_digests=list_digests(raw_arguments),
            shown_digests=list_digests(shown) if tool.approval else [],
            shown_arguments=shown,
            redacted_arguments=redacted,
        )

    def may_match(self, stored_arguments: dict[str, Any]) -> bool:
        """Whether each action argument that was sent has its stored value, whatever its type was then."""
        return all(
            name in stored_arguments and _is_equivalent(value, stored_arguments[name])
            for name, value in self.raw_action.items()
        )

    def has_same_arguments(self, arguments_digest: str | None, call_digest: str | None) -> bool:
        """Whether a stored call had the same arguments as this one, not only the same action."""
        if call_digest is None:  # Release 0.1.0 wrote it, perhaps before an optional argument was added.
            return arguments_digest in (*self.arguments_digests, self.explicit_arguments_digest)
        return arguments_digest in self.arguments_digests or call_digest in self.call_digests


def digest_each_argument(tool: Tool, action: Action) -> dict[str, str]:
    """Digest the values that a task must still have when it starts, whatever type its numbers then have."""
    names = set(action.redacted_arguments)
    if not tool.approval:
        hook_names = tool.reconcile_hook.declared if tool.reconcile_hook else ()
        names &= {*tool.action_arguments, *tool.parameters.select_parameters(hook_names).schema["properties"]}
    as_text = json.loads(json.dumps(action.redacted_arguments), parse_int=str, parse_float=str)
    return {name: compute_digest(as_text[name]) for name in names}


def _is_equivalent(sent: Any, stored: Any) -> bool:
    """`stored` is validated, so it may have more fields, and a number in the form of a string."""
    if isinstance(sent, dict) and isinstance(stored, dict):
        return all(name in stored and _is_equivalent(item, stored[name]) for name, item in sent.items())
    if isinstance(sent, list) and isinstance(stored, list):
        return len(sent) == len(stored) and all(map(_is_equivalent, sent, stored, strict=True))
    if sent == stored:
        return True
    try:
        return Decimal(str(sent)) == Decimal(str(stored))
    except InvalidOperation:
        return False


def _select_action(tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
    # Not `action_arguments` for the default: an imported tool may take arguments that its schema omits.
    if tool.same_action is None:
        return arguments
    return {name: arguments[name] for name in tool.action_arguments if name in arguments}


def _normalize_number(number: float) -> Any:
    """One spelling for a number, whether or not its parser kept its digits."""
    return canonicalize(to_exact_number(number))


def _get_idempotency_key(tool: Tool, context: CallContext) -> str | None:
    if tool.effect != "write" or context.is_background_run:  # A task's key was checked when it was submitted.
        return None
    key = (context.get_header("idempotency-key") or "").strip()
    if len(key) > MAX_KEY_LENGTH:
        raise ToolError(
            "INVALID_ARGUMENT",
            f"The Idempotency-Key header is longer than {MAX_KEY_LENGTH} characters.",
            hint="The application must send a shorter key, such as a UUID.",
        )
    if not key and tool.require_key and not tool.approval:
        raise ToolError("IDEMPOTENCY_KEY_REQUIRED", f"{tool.name} needs an Idempotency-Key header.")
    return key or None
