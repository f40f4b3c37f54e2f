"""Serialization of results as JSON that matches the exact schema and loses no value silently.

A model's instance can be modified or built without validation, and pydantic writes NaN as null. Checking the
JSON text catches both, and runs none of the author's validators twice.
"""

import marshal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import fields as dataclass_fields
from dataclasses import is_dataclass
from datetime import date, datetime
from decimal import Decimal
from functools import cached_property
from math import isfinite
from typing import Any

from pydantic import BaseModel, TypeAdapter
from pydantic_core import SchemaSerializer, from_json, to_json

from toolcrib.schema.bounded import CoreSchema, build_bounded_validator, is_core_pattern
from toolcrib.schema.exact import Schema, list_branches
from toolcrib.schema.generation import generate_schema
from toolcrib.schema.patterns import compile_matcher
from toolcrib.schema.portable import make_portable
from toolcrib.schema.traversal import walk_schema

_BOUNDS = {"minimum": "ge", "exclusiveMinimum": "gt", "maximum": "le", "exclusiveMaximum": "lt"}
# For each JSON type: the core schema's type, and its name for each constraint.
_CORE_TYPES: dict[str, tuple[str, dict[str, str]]] = {
    "string": ("str", {"minLength": "min_length", "maxLength": "max_length", "pattern": "pattern"}),
    "integer": ("int", _BOUNDS),
    "number": ("float", _BOUNDS),
    "boolean": ("bool", {}),
    "null": ("none", {}),
    "array": ("list", {"minItems": "min_length", "maxItems": "max_length"}),
    "object": ("dict", {}),
}
_VALUE_KEYWORDS = ("anyOf", "properties", "additionalProperties", "items", "prefixItems")
_ANY_SERIALIZER = SchemaSerializer({"type": "any"})
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_SCALARS = frozenset((str, int, float, bool, type(None), Decimal, date, datetime))
_NON_FINITE_MESSAGE = "it holds NaN or infinity, which JSON cannot represent"
# Matches a serialized non-finite Decimal, and a non-finite float in a key.
_may_hold_non_finite = compile_matcher('NaN|Infinity|(?:inf|nan|None)(?:":|,)')


class ResultType:
    """The schemas, validator and serializer of one return type. Methods raise ValueError or TypeError."""

    def __init__(self, hint: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(hint)
        self.schema = generate_schema(self._adapter.core_schema, "serialization")
        self.published_schema = make_portable(self.schema, output=True)
        self.is_object = all(branch.get("type") == "object" for branch in list_branches(self.schema))

    def validate_value(self, value: Any) -> Any:
        # Without the module no such object exists, so the traversal is skipped.
        if "numpy" in sys.modules and self._may_hold_numpy_values(value):
            value = _to_builtin_types(value)
        return self._validate_python(value, by_name=True)

    def _may_hold_numpy_values(self, value: Any) -> bool:
        """A model has already converted its typed fields, except that pandas' NaT passes as a datetime."""
        if self._has_untyped_values or "pandas" in sys.modules:
            return True
        item_types = set(map(type, value)) if type(value) is list else {type(value)}
        return not all(BaseModel in item_type.__mro__ for item_type in item_types)

    def serialize_value(self, validated: Any) -> str:
        serializer = self._adapter.serializer
        if self._allows_iterators:
            validated = _guard_iterators(validated)
        text = serializer.to_json(validated, by_alias=True, warnings="error")
        self.validate_json(text)
        if self._allows_null_number or self._has_mapping:
            _reject_non_finite(serializer, validated, text, checks_nulls=self._allows_null_number)
        return text.decode()

    @cached_property
    def validate_json(self) -> Callable[[bytes], object]:
        """Raises ValidationError if the JSON text does not match the exact schema."""
        definitions: dict[int, CoreSchema] = {}
        root = _to_core_schema(self.schema, definitions)
        schema = {"type": "definitions", "schema": root, "definitions": list(definitions.values())}
        return build_bounded_validator(schema, method_name="validate_json", bounds_patterns=True)

    @cached_property
    def _validate_python(self) -> Callable[..., Any]:
        return build_bounded_validator(
            self._adapter.core_schema, self._adapter.validator, bounds_patterns=True
        )

    @cached_property
    def _value_schemas(self) -> list[Schema]:
        return walk_schema(self.schema, _VALUE_KEYWORDS)

    @cached_property
    def _allows_null_number(self) -> bool:
        """Whether `validate_json` would accept the null that is written for NaN or infinity."""
        return self._has_untyped_values or any(
            {"number", "null"} <= {branch.get("type") for branch in list_branches(schema)}
            for schema in self._value_schemas
        )

    @cached_property
    def _has_untyped_values(self) -> bool:
        for schema in self._value_schemas:
            if schema.get("type") == "object" and schema.get("additionalProperties", True) is True:
                return True
            if schema.get("type") == "array" and not isinstance(schema.get("items"), dict):
                return True
            if any("type" not in branch for branch in list_branches(schema)):
                return True
        return False

    @cached_property
    def _allows_iterators(self) -> bool:
        # The repr includes the return types of serializers, which `walk_core_schema` skips.
        return self._has_untyped_values or "'type': 'generator'" in repr(self._adapter.core_schema)

    @cached_property
    def _has_mapping(self) -> bool:
        return any(each.get("type") == "object" and "properties" not in each for each in self._value_schemas)


def serialize_untyped(value: Any) -> str:
    """Serialize a result that has no declared type. Raises ValueError or TypeError."""
    if "numpy" in sys.modules:
        value = _to_builtin_types(value)
    value = _guard_iterators(value)
    text = to_json(value, inf_nan_mode="constants")
    _reject_constants(text)
    _reject_non_finite(_ANY_SERIALIZER, value, text, checks_nulls=True)
    return text.decode()


def _to_core_schema(schema: Any, definitions: dict[int, CoreSchema]) -> CoreSchema:
    """Translate an exact schema. Objects and arrays, which may be recursive, are added to `definitions`."""
    if not isinstance(schema, dict) or not ("type" in schema or "anyOf" in schema):
        return {"type": "any"}
    if "enum" in schema:
        return {"type": "literal", "expected": schema["enum"]}
    if schema.get("type") in ("object", "array"):
        if id(schema) not in definitions:
            definitions[id(schema)] = None
            definitions[id(schema)] = _translate_type(schema, definitions) | {"ref": str(id(schema))}
        return {"type": "definition-ref", "schema_ref": str(id(schema))}
    if "anyOf" not in schema:
        return _translate_type(schema, definitions)
    members = [_to_core_schema(each, definitions) for each in schema["anyOf"] if each.get("type") != "null"]
    if not members:
        return {"type": "none"}
    # An optional field needs no union, so a recursive one needs no cache.
    core = members[0]
    if len(members) > 1:
        core = {"type": "union", "choices": members, "mode": "left_to_right"}
    if len(members) < len(schema["anyOf"]):
        return {"type": "nullable", "schema": core}
    return core


def _translate_type(schema: Schema, definitions: dict[int, CoreSchema]) -> CoreSchema:
    if "properties" in schema:
        fields = {}
        for name, member in schema["properties"].items():
            fields[name] = {
                "type": "typed-dict-field",
                "schema": _to_core_schema(member, definitions),
                "required": name in schema.get("required", ()),
            }
        return {"type": "typed-dict", "fields": fields}
    kind, constraint_names = _CORE_TYPES[schema["type"]]
    core = {name: schema[keyword] for keyword, name in constraint_names.items() if keyword in schema}
    if kind == "list":
        core["items_schema"] = _to_core_schema(schema.get("items"), definitions)
    elif kind == "dict":
        core["values_schema"] = _to_core_schema(schema.get("additionalProperties"), definitions)
    elif "pattern" in core and not is_core_pattern(core["pattern"]):
        core["regex_engine"] = "python-re"  # `build_bounded_validator` replaces it.
    return {"type": kind, "strict": True, **core}


def _reject_non_finite(serializer: SchemaSerializer, value: Any, text: bytes, *, checks_nulls: bool) -> None:
    """Raise ValueError if a null, string or key in `text`, the JSON of `value`, stands for NaN or infinity.

    Each model configures how those are written, so only its Python dump still holds them.
    """
    has_match = _may_hold_non_finite(text)
    if not has_match and not (checks_nulls and b"null" in text):
        return
    dumped = _dump_value(serializer, value)
    if has_match and _has_non_finite(dumped, includes_floats=False):
        raise ValueError(_NON_FINITE_MESSAGE)
    exact = to_json(dumped, inf_nan_mode="constants", bytes_mode="base64", serialize_unknown=True)
    if exact.count(b"null") < text.count(b"null"):
        _reject_constants(exact)


def _reject_constants(text: bytes) -> None:
    if b"NaN" in text or b"Infinity" in text:
        try:
            from_json(text, allow_inf_nan=False)
        except ValueError:
            raise ValueError(_NON_FINITE_MESSAGE) from None


def _dump_value(serializer: SchemaSerializer, value: Any) -> Any:
    try:
        return serializer.to_python(value, by_alias=True, warnings=False)
    except TypeError:  # A set of models has no Python dump.
        return serializer.to_python(value, mode="json", by_alias=True, warnings=False)


def _has_non_finite(value: Any, *, includes_floats: bool) -> bool:
    """Decimals and dict keys always count. Other floats count only with `includes_floats`."""
    if isinstance(value, Decimal):
        return not value.is_finite()
    if isinstance(value, float):
        return includes_floats and not isfinite(value)
    if isinstance(value, dict):
        if any(type(key) is not str and _has_non_finite(key, includes_floats=True) for key in value):
            return True
        value = list(value.values())
    return isinstance(value, _COLLECTIONS) and any(
        _has_non_finite(item, includes_floats=includes_floats) for item in value
    )


def _guard_iterators(value: Any) -> Any:
    """Return `value`, or a copy in which each iterator raises ValueError at an item with NaN or infinity.

    Serialization consumes an iterator, so its items cannot be inspected afterwards.
    """
    with suppress(ValueError):
        marshal.dumps(value)  # It accepts only plain data, and is several times faster than the traversal.
        return value
    return _replace_iterators(value)


def _replace_iterators(value: Any) -> Any:
    if isinstance(value, Iterator) and not isinstance(value, BaseModel):
        return (_check_item(item) for item in value)
    return _map_members(value, _replace_iterators)


def _check_item(item: Any) -> Any:
    if _has_non_finite(_dump_value(_ANY_SERIALIZER, item), includes_floats=True):
        raise ValueError(_NON_FINITE_MESSAGE)
    return _replace_iterators(item)


def _map_members(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to the non-scalar members of a container, which is copied only if one changes."""
    members: Iterable[tuple[Any, Any]]
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list | tuple | deque):
        members = enumerate(value)
    elif isinstance(value, BaseModel):
        members = (vars(value) | (value.__pydantic_extra__ or {})).items()
    elif is_dataclass(value):
        members = [(field.name, getattr(value, field.name, None)) for field in dataclass_fields(value)]
    else:
        return value

    changes: dict[Any, Any] = {}
    for key, member in members:
        if type(member) not in _SCALARS and (converted := convert(member)) is not member:
            changes[key] = converted
    if not changes:
        return value
    if isinstance(value, BaseModel):
        return value.model_copy(update=changes)
    if isinstance(value, tuple):
        return tuple(changes.get(index, member) for index, member in enumerate(value))
    copied = copy(value)
    for key, converted in changes.items():
        if isinstance(copied, dict | list | deque):
            copied[key] = converted
        else:
            object.__setattr__(copied, key, converted)  # The dataclass may be frozen.
    return copied


def _to_builtin_types(value: Any) -> Any:
    """Return `value` with its NumPy and pandas objects replaced by Python values. Neither is imported."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, dict):
        if not _are_scalars(value):
            value = {_to_builtin_types(key): item for key, item in value.items()}
        return value if _are_scalars(value.values()) else _map_members(value, _to_builtin_types)
    if kind is list:
        return value if _are_scalars(value) else _map_members(value, _to_builtin_types)
    if BaseModel in kind.__mro__:  # Several times faster than `isinstance`, which calls the metaclass.
        is_flat = _are_scalars(vars(value).values()) and not value.__pydantic_extra__
        return value if is_flat else _map_members(value, _to_builtin_types)
    package = kind.__module__.partition(".")[0]
    if package == "numpy":
        return _convert_numpy(value)
    if package == "pandas":
        return _convert_pandas(value)
    if kind is set or kind is frozenset:
        return kind(map(_to_builtin_types, value))
    if isinstance(value, Iterator):
        return map(_to_builtin_types, value)
    return _map_members(value, _to_builtin_types)


def _are_scalars(values: Iterable[Any]) -> bool:
    return _SCALARS.issuperset(map(type, values))


def _convert_numpy(value: Any) -> Any:
    dtype = getattr(value, "dtype", None)
    if dtype is None:
        return value
    if dtype.kind in "mM" and dtype.name.endswith(("ns]", "ps]", "fs]", "as]")):
        value = value.astype(f"{dtype.kind}8[us]")  # `tolist` gives integers for units that datetime lacks.
    elif dtype.kind == "f" and dtype.itemsize != 8:
        value = value.astype(str).astype(float)  # Keeps a float32 0.1 from becoming 0.10000000149011612.
    return _to_builtin_types(value.tolist())


def _convert_pandas(value: Any) -> Any:
    class_name = type(value).__name__
    if class_name in ("NaTType", "NAType"):
        return None
    if class_name in ("Period", "Interval"):
        return str(value)
    if class_name not in ("DataFrame", "Series"):
        return _to_builtin_types(value.tolist()) if hasattr(value, "tolist") else value
    has_labels = value.index.dtype.kind != "i" or any(value.index.names)
    if class_name == "DataFrame" and has_labels:
        value = value.reset_index()
    value = value.astype(object).where(value.notna(), None)  # In these two, NaN marks a missing value.
    if class_name == "DataFrame":
        if not value.columns.is_unique:
            raise ValueError("the DataFrame has duplicate column names")
        return _to_builtin_types(value.to_dict("records"))
    if has_labels and not value.index.is_unique:
        raise ValueError("the Series has duplicate index labels")
    return _to_builtin_types(value.to_dict() if has_labels else value.tolist())
