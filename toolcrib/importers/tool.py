"""A tool whose arguments are described by a JSON Schema instead of type hints."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from toolcrib.content import Output, build_text_block
from toolcrib.definitions.callee import Callee, Source
from toolcrib.definitions.model import Tool
from toolcrib.definitions.parameters import Parameters
from toolcrib.definitions.returns import Returns, build_tool_returns
from toolcrib.schema.coercion import Coercer
from toolcrib.schema.exact import Schema, list_branches
from toolcrib.schema.exact_json import (
    contains_exact_float,
    map_floats,
    serialize_json,
    to_exact_number,
    to_stored_number,
)
from toolcrib.schema.normalization import normalize_schema
from toolcrib.schema.portable import make_portable
from toolcrib.schema.problems import MAX_PROBLEMS, Problem, build_invalid_argument_error

_ANY_PARAMETER = inspect.Parameter("argument", inspect.Parameter.KEYWORD_ONLY, default=None)


def build_published_schema(source_schema: Schema, max_bytes: int | None = None) -> Schema:
    """Return the portable form of an input schema. Raises LookupError for an unresolvable `$ref`."""
    published = make_portable(normalize_schema(source_schema), max_bytes=max_bytes)
    published.pop("description", None)
    # The extension rejects null for a required argument, so only the source schema requires nullable ones.
    fields = published.setdefault("properties", {})
    required = [name for name in published.get("required", ()) if "type" in fields[name]]
    return published | {"type": "object", "required": required}


class SchemaParameters(Parameters):
    """Listing needs only `published`. The source schema is loaded and compiled on the first call."""

    has_decimals = True

    def __init__(
        self,
        published: Schema,
        load_source_schema: Callable[[], Schema] | None,
        parent: SchemaParameters | None = None,
        load_strict_null_names: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self.published = self.schema = published
        self._load_source_schema = load_source_schema
        self._parent = parent
        self._load_strict_null_names = load_strict_null_names

    @property
    def required_names(self) -> list[str]:
        return list(self.schema["required"])

    def select_parameters(self, names: Collection[str]) -> SchemaParameters:
        """Return a hook's parameters. Its arguments were already validated with the tool's."""
        fields = {
            name: field_schema for name, field_schema in self.schema["properties"].items() if name in names
        }
        return SchemaParameters({"type": "object", "properties": fields, "required": []}, None, self)

    def select_arguments(self, raw_arguments: Mapping[str, Any]) -> dict[str, Any]:
        if self._load_source_schema is None:
            return {name: value for name, value in raw_arguments.items() if name in self.schema["properties"]}
        return dict(raw_arguments)

    def to_stored_arguments(self, raw_arguments: Mapping[str, Any]) -> dict[str, Any]:
        stored: dict[str, Any] = map_floats(self.select_arguments(raw_arguments), to_stored_number)
        return stored

    def to_resolved_arguments(self, arguments: Mapping[str, Any]) -> None:
        """The back end applies the defaults."""

    def get_explicit_arguments(
        self, arguments: Mapping[str, Any], raw_arguments: dict[str, Any]
    ) -> dict[str, Any]:
        fields = self.schema["properties"].items()
        defaults = {
            name: field_schema["default"] for name, field_schema in fields if "default" in field_schema
        }
        explicit: dict[str, Any] = map_floats(defaults | dict(arguments), to_exact_number)
        return explicit

    def normalize_defaults(
        self,
        data: dict[str, Any],
        arguments: Mapping[str, Any],
        raw_arguments: dict[str, Any],
        **options: bool,
    ) -> dict[str, Any]:
        return data

    def validate_arguments(self, raw_arguments: dict[str, Any], *, is_write: bool = False) -> dict[str, Any]:
        """Return only the arguments that were sent: the back end applies its own defaults."""
        from toolcrib.schema.patterns import share_timeout

        problems: list[Problem] = []
        strict_null_names = self._load_strict_null_names() if is_write else ()
        coercer = Coercer(is_write, keeps_digits=True, strict_null_names=strict_null_names)
        with share_timeout():
            coerced = coercer.coerce_fields(raw_arguments, self._coercion_schema, (), problems)
            if self._load_source_schema is not None and len(problems) < MAX_PROBLEMS:
                problems += self._list_violations(coerced, problems)
        if problems:
            raise build_invalid_argument_error(problems)
        return coerced

    @cached_property
    def _source_schema(self) -> Schema:
        if self._load_source_schema is None:
            return self.schema
        return self._load_source_schema()

    @cached_property
    def _coercion_schema(self) -> Schema:
        if self._parent is not None:  # A hook's arguments are coerced like the tool's.
            parent_schema = self._parent._coercion_schema
            required = [
                name for name in parent_schema.get("required", ()) if name in self.schema["properties"]
            ]
            return parent_schema | {"required": required}
        normalized = normalize_schema(self._source_schema)
        if normalized.get("type") == "object":
            return normalized
        # The published form merges a union's branches but omits null, so fields use their source schemas.
        merged = normalize_schema(self.published)
        objects = [branch for branch in list_branches(normalized) if branch.get("type") == "object"]
        for name in merged.get("properties", ()):
            fields = [
                branch["properties"][name] for branch in objects if name in branch.get("properties", ())
            ]
            if fields:
                merged["properties"][name] = {"anyOf": fields}
        return merged

    @cached_property
    def _validator(self) -> Any:
        from toolcrib.schema.validation import Validator

        return Validator(self._source_schema)

    def _list_violations(self, arguments: dict[str, Any], known_problems: list[Problem]) -> list[Problem]:
        from toolcrib.schema.validation import list_violations

        violations = list_violations(self._validator, arguments, self._coercion_schema, MAX_PROBLEMS)
        return [new for new in violations if not any(new.overlaps(old) for old in known_problems)]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ImportedTool(Tool):
    """`function` is async and takes `**arguments`: those that were sent, and those named in `injected`."""

    requires_same_action = False

    published_input: Schema
    load_input: Callable[[], Schema]
    """Returns the source schema, including the targets of its references."""
    load_strict_null_names: Callable[[], Collection[str]] = tuple
    """The arguments in which a null that the schema rejects is an error, instead of meaning absent."""
    injected: Mapping[str, Source] = field(default_factory=dict)
    explicit_returns: Returns | None = None
    """By default any text or JSON, with no output schema."""

    def __str__(self) -> str:
        return f"tool {self.name!r} (imported by {self.suite})"

    @cached_property
    def callee(self) -> Callee:
        declared = dict.fromkeys(self.published_input["properties"], _ANY_PARAMETER)
        return Callee.from_parameters(self.function, declared, dict(self.injected))

    @cached_property
    def parameters(self) -> Parameters:
        return SchemaParameters(
            self.published_input, self.load_input, load_strict_null_names=self.load_strict_null_names
        )

    @cached_property
    def returns(self) -> Returns:
        return (self.explicit_returns or build_tool_returns(Any)).declare_notices(self.notice_fields)


def render_exact_json(value: Any) -> Output:
    """Render like a tool without a return type, except that a long number keeps every digit."""
    if not contains_exact_float(value):
        return build_tool_returns(Any).render_value(value)
    text = serialize_json(value).decode()
    return Output([build_text_block(text)], text if isinstance(value, dict) else None, form="json")
