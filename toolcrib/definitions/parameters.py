"""A function's parameters: the schema that they publish, and the arguments that they accept."""

import inspect
import json
from base64 import b64encode
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, Field, PydanticUserError, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import SchemaError, to_jsonable_python

from toolcrib.errors import DefinitionError
from toolcrib.schema.arguments import ArgumentType, get_cached_type
from toolcrib.schema.canonical import (
    GENERATED,
    SECRET_MASK,
    SENTINEL_TYPES,
    canonicalize,
    fill_constants,
    is_generated,
    mark_generated,
)
from toolcrib.schema.coercion import Coercer, DeferringCoercer, is_absent
from toolcrib.schema.exact import ALIAS_PATHS, Schema, accepts_null, map_leaves, resolve_aliases
from toolcrib.schema.exact_json import map_floats
from toolcrib.schema.hints import find_description, resolve_alias
from toolcrib.schema.portable import make_portable
from toolcrib.schema.problems import Problem, build_invalid_argument_error, list_problems
from toolcrib.schema.traversal import walk_schema

# With more fields and items than this, only the first error in each collection is reported.
_LARGE_VALUE_COUNT = 1000
# Defaults of these types are passed without being copied.
_IMMUTABLE_TYPES = SENTINEL_TYPES | {str, int, float, bool, type(None)}


@dataclass(slots=True)
class _Parameter:
    name: str
    field: FieldInfo
    type: ArgumentType
    schema: Schema

    @property
    def published_name(self) -> str:
        alias = self.field.validation_alias
        return alias if isinstance(alias, str) else self.name

    @property
    def alias_paths(self) -> list[list[str | int]]:
        """The other locations in the arguments at which the value may be sent."""
        alias = self.field.validation_alias
        if isinstance(alias, AliasChoices):
            return alias.convert_to_aliases()
        return [alias.path] if isinstance(alias, AliasPath) else []

    def get_default(self, arguments: dict[str, Any]) -> Any:
        if type(self.field.default) in _IMMUTABLE_TYPES and self.field.default_factory is None:
            return self.field.default
        return self.field.get_default(call_default_factory=True, validated_data=arguments)


class Parameters:
    """The parameters that a client fills.

    Raw arguments are JSON data as the client sent it. Validated arguments are the function's keywords.
    """

    def __init__(self, parameters: Iterable[_Parameter]) -> None:
        self._parameters = {parameter.published_name: parameter for parameter in parameters}
        items = self._parameters.items()
        self.schema: Schema = {
            "type": "object",
            "properties": {name: parameter.schema for name, parameter in items},
            "required": [name for name, parameter in items if parameter.field.is_required()],
            "additionalProperties": False,
        }
        if alias_paths := {name: paths for name, parameter in items if (paths := parameter.alias_paths)}:
            self.schema[ALIAS_PATHS] = alias_paths

    @classmethod
    def from_signature(
        cls, declared: Iterable[inspect.Parameter], hints: Mapping[str, Any], descriptions: Mapping[str, str]
    ) -> Parameters:
        return cls(_build_parameter(each, hints, descriptions.get(each.name)) for each in declared)

    @property
    def required_names(self) -> list[str]:
        return [self._parameters[name].name for name in self.schema["required"]]

    def select_parameters(self, names: Collection[str]) -> Parameters:
        return Parameters(each for each in self._parameters.values() if each.name in names)

    def select_arguments(self, raw_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the raw arguments that belong to these parameters, by their published names."""
        if ALIAS_PATHS in self.schema:
            raw_arguments = resolve_aliases(dict(raw_arguments), self.schema)
        return {name: value for name, value in raw_arguments.items() if name in self._parameters}

    def to_stored_arguments(self, raw_arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return valid raw arguments in a form that validates to the same values after it has been stored."""
        selected = self.select_arguments(raw_arguments)
        if not self.has_decimals:
            return selected
        # Coercion turns a number into a string where the type is Decimal, so no digit is lost.
        coerced, _ = self._coerce_arguments(selected, False, [])
        storable: dict[str, Any] = map_floats(coerced, float)
        return storable

    @cached_property
    def declares_secret(self) -> bool:
        return any(schema.get("format") == "password" for schema in walk_schema(self.schema))

    def mask_secrets(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return JSON `arguments` with a mask for each value that the schema declares secret."""
        return self._map_secrets(arguments, lambda _: SECRET_MASK)

    def list_secrets(self, arguments: dict[str, Any]) -> list[str]:
        secrets: list[str] = []
        self._map_secrets(arguments, secrets.append)
        return secrets

    def _map_secrets(self, arguments: dict[str, Any], convert: Callable[[str], Any]) -> dict[str, Any]:
        """Apply `convert` to each string that can only be a secret, whatever type a validator gives it."""
        if not self.declares_secret:
            return arguments

        def convert_secret(leaf: Any, branches: list[Schema]) -> Any:
            formats = {
                branch.get("format") for branch in branches if branch.get("type", "string") == "string"
            }
            return convert(leaf) if isinstance(leaf, str) and formats == {"password"} else leaf

        mapped: dict[str, Any] = map_leaves(arguments, [self.schema], convert_secret)
        return mapped

    def to_resolved_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return validated arguments as JSON data with all defaults applied, or None if they are unknown."""
        values = self._key_by_published_name(arguments)
        resolved: dict[str, Any] = canonicalize(values, normalize=False, keep_generated=True)
        return resolved

    def get_explicit_arguments(
        self, arguments: Mapping[str, Any], raw_arguments: dict[str, Any]
    ) -> dict[str, Any]:
        """Return validated arguments by published name, with `GENERATED` for a default factory's values."""
        explicit = {}
        revalidated = self.validate_arguments(raw_arguments) if self._has_dataclasses else arguments
        selected = self.select_arguments(raw_arguments)
        for name, parameter in self._parameters.items():
            value = arguments[parameter.name]
            if is_generated(parameter.field, value) and is_absent(selected, name, parameter.schema):
                explicit[name] = GENERATED
            else:
                explicit[name] = mark_generated(value, revalidated[parameter.name])
        return explicit

    def normalize_defaults(
        self,
        data: dict[str, Any],
        arguments: Mapping[str, Any],
        raw_arguments: dict[str, Any],
        **options: bool,
    ) -> dict[str, Any]:
        """Give each default in `data` the form that it would have if the client had sent it.

        `data` is the result of `canonicalize`, with `options`, for the explicit arguments.
        """
        if GENERATED in json.dumps(data):
            first, second = (
                canonicalize(self._key_by_published_name(each), keep_generated=True, **options)
                for each in (arguments, self.validate_arguments(raw_arguments))
            )
            data = fill_constants(data, first, second)
        if self.has_decimals:
            data = map_leaves(data, [self.schema], _format_decimal_default)
        return data

    def _key_by_published_name(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: arguments[parameter.name] for name, parameter in self._parameters.items()}

    @cached_property
    def _has_dataclasses(self) -> bool:
        return any("dataclass" in parameter.type.core_types for parameter in self._parameters.values())

    @cached_property
    def published(self) -> Schema:
        required = self.schema["required"]
        properties = {
            name: make_portable(schema, optional=name not in required)
            for name, schema in self.schema["properties"].items()
        }
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }

    @cached_property
    def has_decimals(self) -> bool:
        return any(parameter.type.has_decimals for parameter in self._parameters.values())

    def validate_arguments(self, raw_arguments: dict[str, Any], *, is_write: bool = False) -> dict[str, Any]:
        """Return the function's keyword arguments, defaults included. Raises INVALID_ARGUMENT.

        `is_write` only refuses more: arguments that pass with it give the same values without it.
        """
        problems: list[Problem] = []
        coerced, coercer = self._coerce_arguments(raw_arguments, is_write, problems)
        is_deferred = type(coercer) is DeferringCoercer
        arguments: dict[str, Any] = {}
        for name, parameter in self._parameters.items():
            if name not in coerced:
                arguments[parameter.name] = parameter.get_default(arguments)
                continue
            value = coerced[name]
            validate_value = parameter.type.validate_value
            if is_deferred and parameter.type.has_input_validators:
                validate_value = parameter.type.validate_deferred
            # Coercion stops at a problem, so its count says nothing about the size of a refused value.
            elif coercer.value_count > _LARGE_VALUE_COUNT or (problems and _is_large(value)):
                validate_value = parameter.type.validate_large_value
            try:
                arguments[parameter.name] = validate_value(value)
            except ValidationError as error:
                new_problems = list_problems(error, name, value, parameter.schema)
                problems += [new for new in new_problems if not any(map(new.overlaps, problems))]
            except Exception:
                # An author's validator may raise anything for a value that does not match the schema.
                if is_deferred and not problems:
                    Coercer(is_write).coerce_fields(raw_arguments, self.schema, (), problems)
                    problems = [problem for problem in problems if problem.path[0] == name]
                if not problems:
                    raise
        if problems:
            raise build_invalid_argument_error(problems)
        return arguments

    def _coerce_arguments(
        self, raw_arguments: dict[str, Any], is_write: bool, problems: list[Problem]
    ) -> tuple[dict[str, Any], Coercer]:
        """Coerce strictly. If that fails, skip the values that the author's validators may convert."""
        coercer = Coercer(is_write)
        coerced = coercer.coerce_fields(raw_arguments, self.schema, (), problems)
        if problems and any(parameter.type.has_input_validators for parameter in self._parameters.values()):
            problems.clear()
            coercer = DeferringCoercer(is_write)
            coerced = coercer.coerce_fields(raw_arguments, self.schema, (), problems)
        return coerced, coercer


def _format_decimal_default(value: Any, branches: list[Schema]) -> Any:
    """Pydantic does not validate defaults, so the default of `fee: Decimal = 0` is still an int."""
    formats = {branch.get("format") for branch in branches if branch.get("type") != "null"}
    if type(value) in (int, float) and formats == {"decimal"}:
        return canonicalize(Decimal(str(value)))
    return value


def _is_large(value: Any) -> bool:
    pending = [value]
    for item in pending:
        if isinstance(item, dict | list):
            if len(pending) + len(item) > _LARGE_VALUE_COUNT:
                return True
            pending.extend(item.values() if isinstance(item, dict) else item)
    return False


def _build_parameter(
    declared: inspect.Parameter, hints: Mapping[str, Any], docstring_description: str | None
) -> _Parameter:
    name = declared.name
    if declared.kind not in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY):
        raise DefinitionError(
            f"`{declared}` cannot be passed by name. Declare each argument, without / or *."
        )
    if name not in hints:
        raise DefinitionError(f"`{name}` has no type hint. Add one, such as `{name}: str`.")
    try:
        field = _build_field(hints[name], declared.default)
        argument_type = _get_argument_type(field)
    except (PydanticUserError, SchemaError, NameError) as error:
        raise DefinitionError(
            f"`{name}` has a type that JSON cannot carry. Use a plain type or a pydantic model. ({error})"
        ) from error
    if "generator" in argument_type.core_types:
        raise DefinitionError(f"`{name}` is or holds an iterator, which can be read only once. Use a list.")
    # An untyped value is exempt: its author did not ask for null.
    if field.is_required() and "anyOf" in argument_type.schema and accepts_null(argument_type.schema):
        raise DefinitionError(
            f"`{name}` is required but may be None, and the extension refuses null for a required argument. "
            f"Give it a default (`= None`), or remove None from its type."
        )
    schema = dict(argument_type.schema)
    if description := field.description or docstring_description or find_description(hints[name]):
        schema["description"] = description
    if field.examples:
        schema["examples"] = to_jsonable_python(field.examples)
    has_fixed_default = not field.is_required() and field.default_factory is None
    if has_fixed_default and type(field.default) not in SENTINEL_TYPES:
        schema["default"] = _serialize_default(name, field.default, argument_type)
    return _Parameter(name, field, argument_type, schema)


def _build_field(hint: Any, default: Any) -> FieldInfo:
    # Pydantic resolves a type alias itself, but ignores the options in it that only a field can have.
    resolved_hint = resolve_alias(hint)
    for item in getattr(resolved_hint, "__metadata__", ()):
        if isinstance(item, FieldInfo) and (item.validation_alias or not item.is_required()):
            hint = resolved_hint
    if default is inspect.Parameter.empty:
        return FieldInfo.from_annotation(hint)
    return FieldInfo.from_annotated_attribute(hint, default)


def _get_argument_type(field: FieldInfo) -> ArgumentType:
    metadata = [item for item in field.metadata if not isinstance(item, str)]
    identity = (field.annotation, repr(field.annotation), field.discriminator, *map(_get_cache_key, metadata))
    if field.discriminator is not None:
        metadata.append(Field(discriminator=field.discriminator))
    hint = Annotated[field.annotation, *metadata] if metadata else field.annotation
    return get_cached_type(ArgumentType, hint, identity)


def _get_cache_key(metadata: object) -> object:
    """Pydantic's own metadata (a pattern, decimal places) compares by identity, so its repr is the key."""
    if type(metadata).__name__ == "_PydanticGeneralMetadata":
        return repr(metadata)
    return metadata, repr(metadata)


def _serialize_default(name: str, default: Any, argument_type: ArgumentType) -> Any:
    if default is None:
        return None
    if isinstance(default, bytes):
        return b64encode(default).decode()
    try:
        return argument_type.adapter.dump_python(default, mode="json", by_alias=True, warnings=False)
    except ValueError as error:
        raise DefinitionError(
            f"The default of `{name}` cannot be serialized as JSON. Use None or pydantic's MISSING. ({error})"
        ) from error
