"""`toolcrib call`, and the conversion of `key=value` arguments to the types of a tool's input schema."""

import argparse
import json
from typing import Any, NoReturn

from toolcrib.cli import target
from toolcrib.cli.output import UsageError, print_json, print_text
from toolcrib.protocol.client import McpClient
from toolcrib.schema.exact_json import ExactFloat
from toolcrib.schema.traversal import COMPOSITION_KEYWORDS, iter_subschemas, resolve_pointer

_JSON_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_TYPE_DESCRIPTIONS = {
    "boolean": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "array": 'a JSON list such as ["a", "b"]',
    "object": 'a JSON object such as {"a": 1}',
    "null": "null",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.set_defaults(run=run)
    parser.add_argument("tool", metavar="TOOL")
    parser.add_argument(
        "pairs", nargs="*", default=[], metavar="key=value", help="lists and objects are JSON"
    )
    target.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    """Call one tool, and return the exit status: 1 if its result is an error."""
    raw_values = _parse_pairs(arguments.pairs)

    async def call_tool(client: McpClient) -> dict[str, Any]:
        schemas = {str(tool.get("name")): tool.get("inputSchema") for tool in await client.list_all("tools")}
        name = arguments.tool
        if name not in schemas:  # The extension ignores the case of a name, and other servers do not.
            name = next((listed for listed in schemas if listed.lower() == name.lower()), name)
        schema = schemas.get(name)
        return await client.call_tool(name, convert_arguments(raw_values, schema), schema)

    result = target.run_with_client(arguments, call_tool, print_json if arguments.json else _show_result)
    return 1 if result.get("isError") else 0


def convert_arguments(raw_values: dict[str, str], schema: Any) -> dict[str, Any]:
    """Return a tool's arguments. A value that `schema` allows to be a string stays one; others are JSON.

    Raises:
        UsageError: A value has none of its allowed types, or is a number that a float would round.
    """
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        properties = {}
    return {
        name: _convert_value(name, text, _find_types(properties.get(name), schema))
        for name, text in raw_values.items()
    }


def _parse_pairs(pairs: list[str]) -> dict[str, str]:
    raw_values: dict[str, str] = {}
    for pair in pairs:
        name, separator, text = pair.partition("=")
        if not name or not separator:
            raise UsageError(f"Write each argument as key=value, not as '{pair}'.")
        if name in raw_values:
            raise UsageError(f"{name} is given twice. Write a list as JSON.")
        raw_values[name] = text
    return raw_values


def _convert_value(name: str, text: str, types: set[str]) -> Any:
    if "string" in types:
        return text
    if "boolean" in types and text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        value = json.loads(text, parse_float=_parse_lossless_float, parse_constant=_reject_constant)
    except ValueError, RecursionError:
        value = text
    expected = [description for json_type, description in _TYPE_DESCRIPTIONS.items() if json_type in types]
    if expected and not types & _JSON_TYPES[type(value)]:
        raise UsageError(f"{name} must be {' or '.join(expected)}, not '{text}'.")
    return value


def _find_types(schema: Any, root: Any, visited_references: tuple[str, ...] = ()) -> set[str]:
    """Return the JSON types that `schema` allows, or an empty set if it does not restrict them."""
    if not isinstance(schema, dict):
        return set()
    if declared := schema.get("type"):
        return {declared} if isinstance(declared, str) else set(declared)
    if (reference := schema.get("$ref")) and reference not in visited_references:
        try:
            return _find_types(resolve_pointer(root, reference), root, (*visited_references, reference))
        except LookupError:
            return set()
    values = [schema["const"]] if "const" in schema else schema.get("enum") or []
    # `ExactFloat` is the only type of parsed JSON that is not in the table.
    alternatives = [_JSON_TYPES.get(type(value), {"number"}) for value in values]
    for _, _, subschema in iter_subschemas(schema, COMPOSITION_KEYWORDS):
        alternatives.append(_find_types(subschema, root, visited_references))
    return set().union(*alternatives) if all(alternatives) else set()


def _parse_lossless_float(text: str) -> float:
    if ExactFloat(text).is_rounded:
        raise UsageError(f"{text} cannot be sent as a number without changing its value.")
    return float(text)


def _reject_constant(text: str) -> NoReturn:
    raise ValueError(text)


def _show_result(result: dict[str, Any]) -> None:
    if blocks := result.get("content"):
        print_text("\n".join(map(_format_block, blocks if isinstance(blocks, list) else [blocks])))
    elif "structuredContent" in result:
        print_text(json.dumps(result["structuredContent"], ensure_ascii=False))


def _format_block(block: Any) -> str:
    contents = block.get("resource", block) if isinstance(block, dict) else None
    if not isinstance(contents, dict):
        return json.dumps(block, ensure_ascii=False)
    if "text" in contents:
        return str(contents["text"])
    return f"[{block.get('type')}: {contents.get('uri') or contents.get('mimeType')}]"
