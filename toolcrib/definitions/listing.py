"""Definitions as MCP lists them. Every adapter starts from these entries."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from pydantic import BaseModel, Field
from pydantic_core import PydanticSerializationError, to_jsonable_python

from toolcrib.content import Result
from toolcrib.definitions.model import Definition, Prompt, Resource, Tool
from toolcrib.definitions.returns import Returns, build_tool_returns
from toolcrib.errors import DefinitionError

type Entry = dict[str, Any]

_BACKGROUND_NOTE = (
    "It runs in the background and answers at once with a task_id. Call get_task for the result."
)


class TaskReceipt(BaseModel):
    task_id: str = Field(description="Pass it to get_task.")
    next_step: str


def describe_tool(tool: Tool) -> Entry:
    annotations = {
        "readOnlyHint": tool.effect == "read",
        "destructiveHint": tool.effect != "read",
        "idempotentHint": tool.effect != "write",
    }
    if tool.untrusted:
        annotations["openWorldHint"] = True
    return _build_entry(
        tool,
        inputSchema=tool.parameters.published,
        outputSchema=get_published_returns(tool).schema,
        annotations=annotations,
    )


def describe_resource(resource: Resource) -> Entry:
    uri_field = "uriTemplate" if resource.template.names else "uri"
    return _build_entry(resource, mimeType=resource.mime_type, **{uri_field: resource.uri})


def describe_prompt(prompt: Prompt) -> Entry:
    schema = prompt.parameters.published
    arguments = [
        {"name": name, "description": field.get("description", ""), "required": name in schema["required"]}
        for name, field in schema["properties"].items()
    ]
    return _build_entry(prompt, arguments=arguments)


def get_published_description(definition: Definition) -> str:
    if isinstance(definition, Tool) and definition.background:
        return f"{definition.description}\n\n{_BACKGROUND_NOTE}"
    return definition.description


def get_published_returns(definition: Definition) -> Returns:
    """A background tool responds with a receipt. Its own result comes only through `get_task`."""
    if isinstance(definition, Tool) and definition.background:
        return _get_receipt_returns()
    return definition.returns


def build_task_receipt(task_id: str) -> Result:
    next_step = "Only submitted so far. Call get_task with this task_id to learn how it ends."
    return Result.from_data(TaskReceipt(task_id=task_id, next_step=next_step).model_dump())


@cache
def _get_receipt_returns() -> Returns:
    return build_tool_returns(TaskReceipt)


def _build_entry(definition: Definition, **fields: Any) -> Entry:
    entry = {
        "name": definition.name,
        "title": definition.title,
        "description": get_published_description(definition),
        **fields,
        "_meta": _build_meta(definition) or None,
    }
    return {name: value for name, value in entry.items() if value is not None}


def _build_meta(definition: Definition) -> dict[str, Any]:
    meta: dict[str, Any] = {}
    if definition.meta is not None:
        if not isinstance(definition.meta, Mapping):
            raise DefinitionError("meta= must be a dict; with anything else the host drops the function.")
        if "toolcrib" in (str(key).lower() for key in definition.meta):
            raise DefinitionError('The key "toolcrib" of meta= lists the safeguards. Use another.')
        try:
            meta = to_jsonable_python(dict(definition.meta), inf_nan_mode="null")
        except PydanticSerializationError as error:
            raise DefinitionError(f"meta= must hold only JSON values. ({error})") from error
    if controls := definition.controls:
        meta["toolcrib"] = controls
    return meta
