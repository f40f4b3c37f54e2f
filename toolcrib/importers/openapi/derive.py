"""Deriving tools from an OpenAPI document, as JSON data that can be cached."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from toolcrib.importers.openapi.arguments import ArgumentReader
from toolcrib.importers.openapi.document import (
    UnsupportedOperationError,
    parse_document,
    resolve_object,
    truncate_text,
)
from toolcrib.importers.openapi.requests import CURSOR_ARGUMENT, Route, is_json
from toolcrib.importers.overrides import NestedFixedNameError, build_unknown_name_error
from toolcrib.importers.tool import build_published_schema
from toolcrib.schema.normalization import ConstraintError

MAX_DESCRIPTION_LENGTH = 1024
MAX_SCHEMA_BYTES = 24_000

_CURSOR_SCHEMA = {
    "type": "string",
    "minLength": 1,
    "description": "Only as given in the `_http` field of an earlier result.",
}
_METHODS = ("get", "put", "post", "delete", "options", "head", "patch", "trace")


class _Operation(NamedTuple):
    key: str
    method: str
    path: str
    fields: dict[str, Any]

    @property
    def labels(self) -> set[str]:
        """The values of `operations=` that select it."""
        labels = [self.key, f"{self.method} {self.path}", self.fields.get("operationId") or self.key]
        if isinstance(tags := self.fields.get("tags"), list):
            labels += tags
        return set(map(str, labels))


def derive_tools(
    path: Path,
    data: bytes,
    *,
    operations: Sequence[str] | None,
    server_headers: Sequence[str],
    default_fixed_names: Sequence[str],
    fixed_names_by_key: Mapping[str, Sequence[str]],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the data for listing the tools, and the data for calling them."""
    document = parse_document(path, data)
    skipped: dict[str, str] = {}
    all_operations = _list_operations(document, skipped)
    reader = ArgumentReader(document, server_headers)
    tools, calls = {}, {}
    nested_names = []
    for operation in _select_operations(path, all_operations, operations):
        fixed = {*default_fixed_names, *fixed_names_by_key.get(operation.key, ())}
        try:
            tools[operation.key], calls[operation.key] = _derive_tool(document, reader, operation, fixed)
        except NestedFixedNameError as error:
            skipped[operation.key] = str(error)
            nested_names.append(error.name)
        except (UnsupportedOperationError, ConstraintError) as error:
            skipped[operation.key] = str(error)
        except RecursionError:
            skipped[operation.key] = "its schemas are nested too deeply"
        except (TypeError, AttributeError, LookupError) as error:
            skipped[operation.key] = f"its description does not follow OpenAPI ({error!r})"
    listing = {
        "operation_keys": [operation.key for operation in all_operations],
        "tools": tools,
        "skipped": skipped,
        "nested_fixed_names": nested_names,
    }
    return listing, {"calls": calls, "definitions": reader.converter.definitions}


def _list_operations(document: dict[str, Any], skipped: dict[str, str]) -> list[_Operation]:
    operations = []
    for path, item in document["paths"].items():
        if path.startswith("x-"):
            continue
        try:
            item = resolve_object(document, item or {})
        except UnsupportedOperationError as error:
            skipped[path] = str(error)
            continue
        for name, fields in item.items():
            if name.lower() in _METHODS and isinstance(fields, dict):
                key = str(fields.get("operationId") or f"{name.upper()} {path}")
                operations.append(
                    _Operation(key, name.upper(), path, fields | {"path_parameters": item.get("parameters")})
                )
    # No operation keeps a duplicate id, or the document's order would decide which one the name calls.
    key_counts = Counter(operation.key.lower() for operation in operations)
    for index, operation in enumerate(operations):
        if key_counts[operation.key.lower()] > 1:
            operations[index] = operation._replace(key=f"{operation.method} {operation.path}")
    return operations


def _select_operations(
    path: Path, operations: list[_Operation], selectors: Sequence[str] | None
) -> list[_Operation]:
    if selectors is None:
        return [operation for operation in operations if operation.method == "GET"]
    labels = {label for operation in operations for label in operation.labels}
    methods = set()
    for selector in selectors:
        if selector.lower() in _METHODS and (selector.isupper() or selector not in labels):
            methods.add(selector.upper())
        elif selector != "*" and selector not in labels:
            raise build_unknown_name_error(
                f"operations=: {path.name} has no operation, tag or method", selector, labels
            )
    if "*" in selectors:
        return operations
    return [
        operation
        for operation in operations
        if operation.method in methods or not operation.labels.isdisjoint(selectors)
    ]


def _derive_tool(
    document: dict[str, Any], reader: ArgumentReader, operation: _Operation, fixed: Collection[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    method, fields = operation.method, operation.fields
    if method == "TRACE":
        raise UnsupportedOperationError("TRACE would show the model the request's credentials")
    if not operation.path.startswith("/"):
        raise UnsupportedOperationError("its path does not begin with /")
    path = operation.path.partition("#")[0]
    parameters = [*(fields["path_parameters"] or ()), *(fields.get("parameters") or ())]
    signature = reader.read_signature(method, path, fields | {"parameters": parameters}, fixed)
    exposed = {
        name: argument
        for name, argument in signature.arguments.items()
        if name not in fixed and not argument.binding.copied_from
    }
    schema: dict[str, Any] = {
        "type": "object",
        "properties": {name: argument.schema for name, argument in exposed.items()},
        "required": [name for name, argument in exposed.items() if argument.is_required],
        "additionalProperties": False,
    }
    reader.converter.resolve_definitions(schema)
    # Any GET can be the target of a link, but the argument is published only where paging is documented.
    accepts_cursor = method == "GET" and CURSOR_ARGUMENT not in signature.arguments
    published = schema
    if accepts_cursor:
        schema = schema | {"properties": schema["properties"] | {CURSOR_ARGUMENT: _CURSOR_SCHEMA}}
        if _declares_link_header(document, fields):
            published = schema
    listing_entry = {
        "method": method,
        "description": _build_description(operation),
        "arguments": list(signature.arguments),
        "schema": build_published_schema(
            published | {"$defs": reader.converter.definitions}, MAX_SCHEMA_BYTES
        ),
    }
    bindings = {name: argument.binding for name, argument in signature.arguments.items()}
    route = Route(
        method,
        path,
        bindings,
        signature.media_type,
        signature.requires_body,
        _build_accept_header(document, fields),
        required_parameters=[name for name, argument in exposed.items() if argument.is_required],
        fixed_names=signature.fixed_names,
        accepts_cursor=accepts_cursor,
    )
    return listing_entry, {"schema": schema, "route": route._asdict()}


def _build_description(operation: _Operation) -> str:
    summary, description = (
        str(operation.fields.get(name) or "").strip() for name in ("summary", "description")
    )
    if summary and not description.startswith(summary.rstrip(".")):
        description = f"{summary.rstrip('.')}. {description}"
    prefix = "Deprecated. " if operation.fields.get("deprecated") is True else ""
    return truncate_text(
        prefix + (description or f"{operation.method} {operation.path}"), MAX_DESCRIPTION_LENGTH
    )


def _declares_link_header(document: dict[str, Any], fields: dict[str, Any]) -> bool:
    with suppress(UnsupportedOperationError, AttributeError, TypeError):
        for status, response in fields.get("responses", {}).items():
            if status.startswith("2"):
                headers = resolve_object(document, response).get("headers", ())
                if any(name.lower() == "link" for name in headers):
                    return True
    return False


def _build_accept_header(document: dict[str, Any], fields: dict[str, Any]) -> str:
    """Prefer JSON if it is offered. Invalid `responses` do not cause the operation to be skipped."""
    offered: list[str] = []
    with suppress(UnsupportedOperationError, AttributeError, TypeError):
        for status, response in fields.get("responses", {}).items():
            if status.startswith("2"):
                offered += resolve_object(document, response).get("content", ())
    json_types = [
        media_type
        for media_type in offered
        if is_json(media_type) and media_type.isascii() and media_type.isprintable()
    ]
    return f"{min(json_types, key=len)}, */*;q=0.5" if json_types else "*/*"
