"""The options of imported tools: defaults, overrides, generated names and `fixed=` arguments."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from toolcrib.definitions.options import (
    EFFECTS_BY_OPTION,
    ImportOptions,
    select_defaults,
    to_definition_fields,
)
from toolcrib.errors import DefinitionError, ToolError
from toolcrib.injection import Injected
from toolcrib.schema.exact import Schema
from toolcrib.schema.normalization import normalize_schema
from toolcrib.schema.traversal import walk_schema
from toolcrib.text import format_suggestion

MAX_TOOL_NAME_LENGTH = 53
"""Model APIs allow 64 characters, of which a client's prefix usually takes 11."""

_TOOL_NAME = re.compile(r"[A-Za-z0-9_-]+")
_PATH_SEPARATOR = re.compile(r"[./\[\]]+")


class ToolConfig(NamedTuple):
    """The resolved options of one tool. `constants` and `injected` are its `fixed=` values."""

    fields: dict[str, Any]
    """Keyword arguments for `ImportedTool`, with its `name`, `suite`, `effect` and `explicit_description`."""
    constants: dict[str, Any]
    injected: dict[str, Injected]

    @property
    def fixed_names(self) -> set[str]:
        return {*self.constants, *self.injected}


class Overrides:
    """Validates and merges the options of one import. `kind` is the term for a key in error messages."""

    def __init__(
        self,
        suite: str,
        overrides: Mapping[str, Mapping[str, Any]] | None,
        defaults: Mapping[str, Any],
        known_keys: Collection[str],
        kind: str = "tool",
    ) -> None:
        self._suite = suite
        self._defaults = defaults
        self._overrides = {} if overrides is None else overrides
        _validate_options(defaults, f"Suite {suite!r}")
        self._unused_defaults = set(defaults.get("fixed", ()))
        self._seen_arguments: set[str] = set()
        if "name" in defaults:
            raise DefinitionError(f"Suite {suite!r}: a name belongs in the override of one {kind}.")
        if not isinstance(self._overrides, Mapping):
            raise DefinitionError(f'overrides= takes a dict for each {kind}: {{"name": {{"timeout": 5}}}}.')
        for key, options in self._overrides.items():
            if key not in known_keys:
                raise build_unknown_name_error(f"Suite {suite!r} has no {kind}", key, known_keys)
            _validate_options(options, f"The override of {key!r}")

    def _select_fixed_values(self, key: str, arguments: Collection[str]) -> dict[str, Any]:
        """Return the `fixed=` values of `key`. A default applies only if its name is in `arguments`."""
        override = self._overrides.get(key, {}).get("fixed", {})
        for name in override:
            if name not in arguments:
                raise build_unknown_name_error(f"fixed=: {key!r} has no argument", name, arguments)
        self._seen_arguments.update(arguments)
        self._unused_defaults.difference_update(arguments)
        default_values = self._defaults.get("fixed", {})
        return {name: value for name, value in default_values.items() if name in arguments} | dict(override)

    def get_fixed_names(self, key: str) -> set[str]:
        """Return every name that is fixed for `key`, whether or not it is one of its arguments."""
        return {*self._defaults.get("fixed", ()), *self._overrides.get(key, {}).get("fixed", ())}

    def resolve_config(self, key: str, arguments: Collection[str], **base_options: Any) -> ToolConfig:
        """Merge `base_options` (which include `effect`), the defaults and the override of `key`."""
        override = self._overrides.get(key, {})
        effect = {**base_options, **self._defaults, **override}["effect"]
        defaults = {
            "name": _build_tool_name(self._suite, key),
            **base_options,
            **select_defaults(self._defaults, effect),
        }
        fields = to_definition_fields(defaults, override)
        fields.pop("fixed", None)
        fixed = self._select_fixed_values(key, arguments)
        injected = {name: value for name, value in fixed.items() if isinstance(value, Injected)}
        constants = {name: value for name, value in fixed.items() if name not in injected}
        return ToolConfig(fields | {"suite": self._suite}, constants, injected)

    def has_write_options(self, key: str, *, include_defaults: bool) -> bool:
        """Return whether `key` has an option that is valid only with effect="write"."""
        options = {**(self._defaults if include_defaults else {}), **self._overrides.get(key, {})}
        if options.get("same_action") is not None and not options.get("approval"):
            return True
        return any(options.get(name) for name, effects in EFFECTS_BY_OPTION.items() if effects == ("write",))

    def check_unused_defaults(self, nested_names: Collection[str] = ()) -> None:
        """Raise DefinitionError if a default fixed name matched no argument of any tool.

        A misspelt name would leave the real argument to the model.
        `nested_names` are the fixed names that caused a tool to be skipped, and so are not misspelt.
        """
        self._unused_defaults.difference_update(nested_names)
        if self._unused_defaults:
            prefix = f"fixed=: no tool of suite {self._suite!r} has an argument"
            raise build_unknown_name_error(prefix, min(self._unused_defaults), self._seen_arguments)


def list_fixed_names(
    overrides: Mapping[str, Mapping[str, Any]] | None, defaults: Mapping[str, Any]
) -> tuple[list[str], dict[str, list[str]]]:
    """Return the names in the default `fixed=`, and those in each override, before the tools are known."""
    names_by_key = {}
    if isinstance(overrides, Mapping):
        for key, options in overrides.items():
            _validate_options(options, f"The override of {key!r}")
            if options.get("fixed"):
                names_by_key[key] = sorted(options["fixed"])
    _validate_options(defaults, "The suite")
    return sorted(defaults.get("fixed", ())), names_by_key


def _build_tool_name(suite: str, key: str) -> str:
    """The name depends on no other tool, so adding an operation renames none."""
    return sanitize_name(f"{suite}_{key}", MAX_TOOL_NAME_LENGTH, _TOOL_NAME)


def sanitize_name(name: str, max_length: int, valid_pattern: re.Pattern[str]) -> str:
    """Return `name` if it is valid. Otherwise clean and truncate it, and append a digest of the original."""
    if len(name) <= max_length and valid_pattern.fullmatch(name):
        return name
    from hashlib import sha256

    suffix = "_" + sha256(name.encode(errors="replace")).hexdigest()[:6]
    cleaned = "_".join(_TOOL_NAME.findall(name))
    return cleaned[: max_length - len(suffix)].rstrip("_") + suffix


def build_unknown_name_error(prefix: str, name: object, known_names: Collection[str]) -> DefinitionError:
    return DefinitionError(f"{prefix} {name!r}.{format_suggestion(str(name), known_names)}")


def _validate_options(options: Mapping[str, Any], owner: str) -> None:
    if not isinstance(options, Mapping):
        raise DefinitionError(f'{owner} must be a dict of options, such as {{"effect": "read"}}.')
    allowed = ImportOptions.__optional_keys__
    for name in options:
        if name not in allowed:
            raise build_unknown_name_error(f"{owner} has an unknown option", name, allowed)
    if not isinstance(options.get("fixed", {}), Mapping):
        raise DefinitionError(f'{owner}: fixed= takes a dict, such as {{"tenant": "contoso"}}.')


class NestedFixedNameError(ValueError):
    """A schema declares the fixed name `name` at a position that the server does not set."""

    def __init__(self, name: str, argument: str) -> None:
        super().__init__(f"{name!r} cannot be fixed inside a body or parameter: it is part of {argument!r}")
        self.name = name


class FixedNames:
    """Matches keys as back ends bind them: in any letter case, and at the end of `a.b`, `a/b` or `a[b]`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {name.casefold(): name for name in names}

    def find_match(self, key: str) -> str | None:
        key = key.casefold()
        last_segment = _PATH_SEPARATOR.split(key.rstrip("[]"))[-1]
        return self._names.get(key) or self._names.get(last_segment)

    def check_schema(self, argument: str, schema: Schema, root: Schema) -> None:
        """Raise NestedFixedNameError if `schema`, whose references point into `root`, declares a name."""
        if not self._names:
            return
        for subschema in walk_schema(normalize_schema(schema, root)):
            for key in subschema.get("properties", ()):
                if name := self.find_match(key):
                    raise NestedFixedNameError(name, argument)

    def check_value(self, argument: str, value: Any) -> None:
        """Raise INVALID_ARGUMENT if `value` has a fixed name as a key, which a free-form object allows."""
        pending = [value] if self._names else []
        while pending:
            item = pending.pop()
            if isinstance(item, list):
                pending += item
            elif isinstance(item, dict):
                pending += item.values()
                for key in item:
                    if name := self.find_match(key):
                        raise ToolError(
                            "INVALID_ARGUMENT",
                            f"The server sets {name!r}, so {argument} may not contain that key.",
                            hint="Remove the key and call again.",
                        )


def get_provided_values(arguments: Mapping[str, Any], injected: Collection[str]) -> dict[str, Any]:
    """Return the values of the `injected` arguments. Raises FORBIDDEN if a provider returned nothing."""
    provided = {name: arguments[name] for name in injected}
    # Without a filter such as the tenant, the request could access every tenant's data.
    if any(map(_is_empty, provided.values())):
        raise ToolError("FORBIDDEN", "The server has no value for an argument that it sets for this caller.")
    return provided


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_empty, value))
    return value is None or value == {}
