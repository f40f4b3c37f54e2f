"""What is checked at registration. Each failure is a DefinitionError that says what to change."""

import inspect
import json
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from toolcrib.concurrency import to_seconds
from toolcrib.context import Attempt
from toolcrib.definitions.model import Definition, RequiredRead, Resource, Tool
from toolcrib.definitions.options import (
    MAX_DUPLICATE_WINDOW,
    Approval,
    Cache,
    Effect,
    LastGood,
    RateLimit,
    ReadFirst,
    Untrusted,
    validate_duration,
)
from toolcrib.definitions.scope import require_scope_declarations, validate_scope
from toolcrib.errors import DefinitionError, ToolError

BINDING_ADVICE = (
    "A Functions binding decorator has no effect on a toolcrib function. Remove it, and declare "
    "Annotated[T, Injected(provider)] with a provider that returns the Azure SDK client."
)

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_ROLE = re.compile(r"[^\s,;]+")
_OBJECT_OPTIONS = {
    "approval": (Approval, 'Approval(role="orders.approve")'),
    "read_first": (ReadFirst, "ReadFirst(get_order, within=300)"),
    "cache": (Cache, "Cache(60)"),
    "rate_limit": (RateLimit, "RateLimit(100, per=60)"),
}


@contextmanager
def add_error_context(definition: Definition) -> Iterator[None]:
    """Prefix the message of a DefinitionError with the definition that it concerns."""
    try:
        yield
    except DefinitionError as error:
        raise DefinitionError(f"Cannot serve {definition}. {error}") from error.__cause__


def validate_definition(definition: Definition) -> None:
    function = definition.function
    if not _NAME.fullmatch(definition.name):
        raise DefinitionError("Clients refuse this name. Pass name= with 1 to 64 letters, digits, _ or -.")
    if not definition.description:
        raise DefinitionError("It has no description. Add a docstring that says when to use it.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise DefinitionError("The extension sends one result per call. Return a value, do not yield.")
    if isinstance(definition.roles, str) or not all(_ROLE.fullmatch(role) for role in definition.roles):
        raise DefinitionError('roles= takes a list of names without spaces: roles=["orders.write"].')
    if not isinstance(definition.open_to_tenant, bool):
        raise DefinitionError("open_to_tenant= takes True or False.")
    if definition.open_to_tenant and definition.roles:
        raise DefinitionError("open_to_tenant=True admits callers that have no role. Remove it, or roles=.")
    if definition.explicit_timeout is not None:
        validate_duration("timeout=", definition.explicit_timeout)
    _validate_screening(definition)
    _validate_errors(definition.errors)
    definition.callee.require_hints()
    _ = definition.parameters, definition.returns
    definition.callee.validate_parameters(definition.callee.declared)
    if definition.callee.depends_on(Attempt) and getattr(definition, "effect", None) != "write":
        raise DefinitionError('Only a tool with effect="write" has an Attempt. Remove that parameter.')
    if isinstance(definition, Tool):
        _validate_options(definition)
        _validate_hooks(definition)
        _validate_action(definition)
    elif isinstance(definition, Resource):
        _validate_uri(definition)


def resolve_read_first(tool: Tool, read_first: ReadFirst, tools: Iterable[Tool]) -> RequiredRead:
    read = next((each for each in tools if read_first.tool in (each.name, each.function)), None)
    if read is None or read.effect != "read" or read is tool:
        raise DefinitionError("read_first= must name a read tool that is registered with or before it.")
    same = read.parameters.required_names if read_first.same is None else read_first.same
    _validate_names(tool, "same", same)
    pairs = dict(same) if isinstance(same, Mapping) else {name: name for name in same}
    _validate_names(read, "same", pairs.values())
    require_scope_declarations([read.callee])
    return RequiredRead(read.name, pairs, to_seconds(read_first.within))


def _validate_errors(errors: object) -> None:
    example = 'errors={KeyError: "NOT_FOUND"}'
    if not isinstance(errors, Mapping):
        raise DefinitionError(f"errors= takes a dict, such as {example}.")
    for exception_type, target in errors.items():
        if not (inspect.isclass(exception_type) and issubclass(exception_type, Exception)):
            raise DefinitionError(f"Each key of errors= is an exception type; got {exception_type!r}.")
        if callable(target):
            continue
        try:
            ToolError(target, "")
        except TypeError, ValueError:
            raise DefinitionError(
                f"errors= maps {exception_type.__name__} to {target!r}. Use an error code, as in {example}, "
                "or a function that returns a ToolError."
            ) from None


def _validate_screening(definition: Definition) -> None:
    for option in ("max_result_bytes", "max_binary_bytes"):
        limit = getattr(definition, option)
        if type(limit) is not int or limit < 1:
            raise DefinitionError(f"{option}= takes a whole number of bytes above 0.")
    if not isinstance(definition.returns_secrets, bool):
        raise DefinitionError("returns_secrets= takes True or False.")
    if not isinstance(definition.untrusted, bool | Untrusted):
        raise DefinitionError('untrusted= takes True, or Untrusted(on_instructions="block").')


def _validate_options(tool: Tool) -> None:
    if tool.effect not in typing.get_args(Effect):
        raise DefinitionError(f'effect={tool.effect!r} is unknown. Use "read", "idempotent" or "write".')
    if not isinstance(tool.pinned, bool):
        raise DefinitionError("pinned= takes True or False.")
    if not isinstance(tool.search_text, str):
        raise DefinitionError('search_text= takes one text: search_text="money back, reimburse".')
    for option, (option_type, example) in _OBJECT_OPTIONS.items():
        if not isinstance(getattr(tool, option), option_type | None):
            raise DefinitionError(f"Write {option}= like this: {option}={example}.")
    if tool.approval and not _ROLE.fullmatch(tool.approval.role):
        raise DefinitionError("An approval's role is a name without spaces.")
    if tool.effect != "write" and (tool.require_key or tool.reconcile):
        raise DefinitionError('require_key= and reconcile= need effect="write".')
    if tool.effect != "write" and tool.same_action is not None and not tool.approval:
        raise DefinitionError('same_action= needs effect="write", or an approval.')
    if tool.effect != "read" and (tool.cache or tool.fallbacks):
        raise DefinitionError('cache= and fallbacks= need effect="read".')
    if tool.background and (tool.cache or tool.fallbacks):
        raise DefinitionError("background=True excludes cache= and fallbacks=. Remove them.")
    if tool.background and tool.returns_secrets:
        raise DefinitionError("A task's result is stored, so background=True excludes returns_secrets=.")
    if tool.retries and (tool.effect == "write" or tool.retries < 0):
        raise DefinitionError('retries= takes a count, and needs effect="read" or "idempotent".')
    _validate_names(tool, "same_action", tool.same_action or ())


def _validate_action(tool: Tool) -> None:
    validate_scope(tool.scope.values())
    if tool.depends_on_scope:
        require_scope_declarations([tool.callee, *tool.fallback_hooks])
    names = list(tool.callee.declared)
    if tool.effect == "write" and tool.requires_same_action and tool.same_action is None and len(names) > 1:
        raise DefinitionError(
            "A write with several arguments must say which of them identify the action. "
            f"Add same_action={json.dumps(names)} to its decorator, and remove from that list any free text "
            "that a model may reword, such as a reason."
        )
    if tool.duplicate_window is not None:
        if tool.effect != "write":
            raise DefinitionError('duplicate_window= needs effect="write".')
        validate_duration("duplicate_window=", tool.duplicate_window)
        if tool.duplicate_window_seconds > MAX_DUPLICATE_WINDOW:
            raise DefinitionError(f"duplicate_window= is at most ten years; got {tool.duplicate_window!r}.")


def _validate_hooks(tool: Tool) -> None:
    for option in ("checks", "result_checks", "fallbacks"):
        if not isinstance(getattr(tool, option), list | tuple):
            raise DefinitionError(f"{option}= takes a list.")
    if any(isinstance(each, LastGood) for each in tool.fallbacks[:-1]):
        raise DefinitionError("LastGood must be the last of the fallbacks.")
    hooks = list(filter(None, [*tool.check_hooks, *tool.fallback_hooks, tool.reconcile_hook]))
    for hook in (*hooks, *tool.result_check_hooks):
        if hook.yields:
            raise DefinitionError(f"The hook {hook.name} yields, so it would never run. Return a value.")
    for hook in hooks:
        hook.validate_parameters(tool.callee.declared)
        if hook is not tool.reconcile_hook and hook.depends_on(Attempt):
            raise DefinitionError(f"{hook.name} runs without an Attempt. Remove that parameter.")
    for hook in tool.result_check_hooks:
        if "result" not in hook.declared:
            raise DefinitionError(f"{hook.name} checks a result, so it needs a parameter named `result`.")
        hook.validate_parameters(["result", *tool.callee.declared])
        if tool.effect != "write" and hook.depends_on(Attempt):
            raise DefinitionError(f"{hook.name} runs without an Attempt. Remove that parameter.")


def _validate_uri(resource: Resource) -> None:
    in_uri = set(resource.template.names)
    schema = resource.parameters.schema
    if unused := in_uri - set(schema["properties"]):
        raise DefinitionError(f"The URI has {{{min(unused)}}}. Add a parameter of that name.")
    if unfilled := set(schema["required"]) - in_uri:
        raise DefinitionError(
            f"Cannot resolve parameter `{min(unfilled)}`. Add {{{min(unfilled)}}} to the URI."
        )


def _validate_names(tool: Tool, option: str, names: Iterable[str]) -> None:
    if isinstance(names, str):
        raise DefinitionError(f"{option}= takes a list: {option}=[{names!r}].")
    if unknown := [name for name in names if name not in tool.callee.declared]:
        known = ", ".join(tool.callee.declared)
        raise DefinitionError(f"{option}= names `{unknown[0]}`, but {tool.name} takes only: {known}.")
