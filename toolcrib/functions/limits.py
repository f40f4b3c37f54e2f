"""What the Functions host and the MCP extension refuse. They compare names ignoring case."""

from collections.abc import Mapping
from typing import Any

import azure.functions as func

from toolcrib.definitions.model import Definition, Resource, Tool
from toolcrib.definitions.validation import BINDING_ADVICE
from toolcrib.errors import DefinitionError
from toolcrib.functions.app import list_functions
from toolcrib.functions.bindings import build_binding, get_trigger_name

MAX_TOOL_NAME_LENGTH = 64
MAX_FOREGROUND_SECONDS = 230
"""Azure's load balancer ends an HTTP request after this long, whatever functionTimeout says."""

_NAME_FIELDS = {"toolName": "tool name", "promptName": "prompt name", "uri": "URI"}
_FUNCTION_NAME = "function name"


class HostLimits:
    """Checks definitions one at a time, against each other and against the functions that `app` has.

    Args:
        app: The function app.
        client_prefix: What clients put before a tool's name.
        function_timeout: host.json's functionTimeout in seconds, or None not to check against it.
    """

    def __init__(self, app: func.FunctionApp, client_prefix: str, function_timeout: float | None) -> None:
        self.bindings: dict[Definition, dict[str, Any]] = {}
        self._client_prefix = client_prefix
        self._function_timeout = function_timeout
        self._owners: dict[tuple[str, str], object] = {}
        self._resources: list[Resource] = []
        self._functions_without_trigger = []
        for function in list_functions(app):
            name, trigger = function.get_function_name(), function.get_trigger()
            if trigger is None:
                self._functions_without_trigger.append(function.get_user_function())
            for label, value in _list_names(trigger.get_dict_repr() if trigger else {}, name).items():
                self._owners[label, value.lower()] = f"function {name!r}"

    @property
    def function_names(self) -> set[str]:
        """In lower case."""
        return {name for label, name in self._owners if label == _FUNCTION_NAME}

    def validate(self, definition: Definition, is_listed: bool) -> None:
        if definition.function in self._functions_without_trigger:
            raise DefinitionError(BINDING_ADVICE)
        self._validate_timeout(definition)
        if definition.meta:
            _validate_meta_keys(definition.meta)
        prefix = self._client_prefix if is_listed else ""
        if isinstance(definition, Tool) and len(prefix + definition.name) > MAX_TOOL_NAME_LENGTH:
            raise DefinitionError(
                f"With the client's prefix {prefix!r} its name is over {MAX_TOOL_NAME_LENGTH} characters. "
                "Shorten it, or pass your own client_prefix= to register()."
            )
        self.bindings[definition] = build_binding(definition)
        self._reserve_names(definition)

    def _validate_timeout(self, definition: Definition) -> None:
        if definition.explicit_timeout is None:
            return
        timeout = definition.timeout
        if definition.response_timeout > MAX_FOREGROUND_SECONDS:
            alternative = ", or add background=True" if isinstance(definition, Tool) else ""
            raise DefinitionError(
                f"timeout={timeout:g} is above the {MAX_FOREGROUND_SECONDS} seconds after which Azure ends a "
                f"request. Use timeout={MAX_FOREGROUND_SECONDS} or less{alternative}."
            )
        if self._function_timeout is not None and timeout > self._function_timeout:
            raise DefinitionError(
                f"timeout={timeout:g} is above functionTimeout ({self._function_timeout:g} seconds), "
                f'at which the host restarts the worker. Lower it, or set "functionTimeout": '
                f'"{_format_next_minute(timeout)}" in host.json.'
            )

    def _reserve_names(self, definition: Definition) -> None:
        names = _list_names(self.bindings[definition], get_trigger_name(definition))
        if isinstance(definition, Resource):
            names["URI"] = definition.template.outline
        for label, name in names.items():
            if owner := self._owners.get((label, name.lower())):
                raise DefinitionError(
                    f"Its {label} is also that of {owner}, ignoring case. Change one of them."
                )
            self._owners[label, name.lower()] = definition
        if isinstance(definition, Resource):
            self._validate_reachable(definition)
            self._resources.append(definition)

    def _validate_reachable(self, resource: Resource) -> None:
        for earlier in self._resources:
            if earlier.template.shadows(resource.template):
                raise DefinitionError(
                    f"{earlier.uri!r} matches every URI of {resource.uri!r}, and the extension uses "
                    f"the first template that matches. Declare {resource.uri!r} first."
                )


def _list_names(binding: dict[str, Any], function_name: str) -> dict[str, str]:
    names = {
        label: binding[field] for field, label in _NAME_FIELDS.items() if isinstance(binding.get(field), str)
    }
    return names | {_FUNCTION_NAME: function_name}


def _validate_meta_keys(meta: object) -> None:
    if not isinstance(meta, Mapping):
        return
    if len({str(key).lower() for key in meta}) < len(meta):
        raise DefinitionError("The extension merges keys of meta= that differ only by case. Rename one.")
    for value in meta.values():
        _validate_meta_keys(value)


def _format_next_minute(seconds: float) -> str:
    """Return the first whole minute after `seconds`, as a .NET time span."""
    minutes = int(seconds // 60) + 1
    days, hours = divmod(minutes // 60, 24)
    time_span = f"{hours:02}:{minutes % 60:02}:00"
    return f"{days}.{time_span}" if days else time_span
