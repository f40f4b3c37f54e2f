"""The trigger binding of each tool, resource and prompt."""

from typing import Any

from pydantic_core import to_json

from toolcrib.definitions import listing
from toolcrib.definitions.model import Definition, Prompt, Resource, Tool
from toolcrib.schema.exact import Schema


def build_binding(definition: Definition) -> dict[str, Any]:
    fields: dict[str, Any]
    if isinstance(definition, Tool):
        entry = listing.describe_tool(definition)
        output_schema = entry.get("outputSchema")
        fields = {
            "type": "mcpToolTrigger",
            "toolName": definition.name,
            "toolProperties": encode_json_text(_list_tool_properties(entry["inputSchema"])),
            "inputSchema": encode_json_text(entry["inputSchema"]),
            "useWorkerInputSchema": True,
            "outputSchema": output_schema and encode_json_text(output_schema),
            "useResultSchema": True,
        }
    elif isinstance(definition, Resource):
        entry = listing.describe_resource(definition)
        fields = {
            "type": "mcpResourceTrigger",
            "uri": definition.uri,
            "resourceName": definition.name,
            "title": definition.title,
            "mimeType": definition.mime_type,
        }
    else:
        assert isinstance(definition, Prompt)
        entry = listing.describe_prompt(definition)
        fields = {
            "type": "mcpPromptTrigger",
            "promptName": definition.name,
            "title": definition.title,
            "promptArguments": encode_json_text(entry["arguments"]),
            "useResultSchema": True,
        }
    fields["description"] = entry["description"]
    if "_meta" in entry:
        fields["metadata"] = encode_json_text(entry["_meta"])
    return {name: value for name, value in fields.items() if value is not None}


def get_trigger_name(definition: Definition) -> str:
    """The kind in front keeps any MCP name, "host" and "2fa" included, a legal and distinct function name."""
    return f"{definition.kind}_{definition.name}"


def encode_json_text(value: Any) -> str:
    return to_json(value, inf_nan_mode="null").decode()


def _list_tool_properties(input_schema: Schema) -> list[dict[str, Any]]:
    properties = []
    for name, schema in input_schema["properties"].items():
        is_array = schema.get("type") == "array"
        item = schema["items"] if is_array else schema
        tool_property = {
            "propertyName": name,
            "propertyType": item.get("type", "string"),
            "description": schema.get("description", ""),
            "isRequired": name in input_schema["required"],
            "isArray": is_array,
        }
        # Any enum value but a string stops the whole host.
        if item.get("type") == "string" and "enum" in item:
            tool_property["enumValues"] = item["enum"]
        properties.append(tool_property)
    return properties
