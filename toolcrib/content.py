"""What a function may return besides data, and the result of a call."""

import json
from base64 import b64encode
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

from toolcrib.errors import ToolError

type Block = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Image:
    """An image in a result.

    Args:
        data: The bytes of the image file.
        mime_type: Its media type.
    """

    data: bytes
    mime_type: str = "image/png"

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes) or not self.mime_type.startswith("image/"):
            raise ValueError("Image takes the file's bytes and a type such as image/png.")


@dataclass(frozen=True, slots=True)
class ResourceLink:
    """A link to a resource, which the client can read if it needs the content.

    Args:
        uri: An absolute URI.
        name: The name that clients show.
        description: What the resource holds.
        mime_type: Its media type.
    """

    uri: str
    name: str
    _: KW_ONLY
    description: str | None = None
    mime_type: str | None = None

    def __post_init__(self) -> None:
        if not urlsplit(self.uri).scheme:
            raise ValueError("ResourceLink takes an absolute URI, such as shop://orders/CMD-123456.")


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a prompt.

    Args:
        role: Who speaks.
        content: What they say or show.
    """

    role: Literal["user", "assistant"]
    content: str | Image | ResourceLink

    def __post_init__(self) -> None:
        if self.role not in ("user", "assistant"):
            raise ValueError('Message takes the role first: "user" or "assistant".')


@dataclass(slots=True)
class Output:
    """A function's value as content blocks and JSON text, before it is screened."""

    blocks: list[Block]
    structured_json: str | None = None
    form: Literal["content", "json", "mixed"] = "content"
    """With "json", the one block is JSON text. With "mixed", the blocks and the JSON are independent."""


@dataclass(frozen=True, slots=True)
class Result:
    """The success or failure of a call. Middleware receives one from `call_next`, and returns one.

    Attributes:
        content: MCP content blocks. Those of a prompt also have a `role`.
        structured_json: The structured content as JSON text, so that it is serialised only once.
        error: The failure, or None on success.
    """

    content: list[Block]
    structured_json: str | None = None
    error: ToolError | None = None

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Result:
        """Build a success from structured content, which must match the tool's output schema."""
        from pydantic_core import to_json

        text = to_json(data).decode()
        return cls([build_text_block(text)], text)

    @classmethod
    def from_text(cls, text: str) -> Result:
        """Build a success for a resource, a prompt, or a tool that returns `str` or has no output schema."""
        return cls([build_text_block(text)])

    @property
    def is_error(self) -> bool:
        """Whether the call failed."""
        return self.error is not None

    @property
    def error_code(self) -> str | None:
        """The code of the failure, or None on success."""
        return self.error.code if self.error else None

    @property
    def data(self) -> Any:
        """A new copy of the structured content, or None. A value that is not an object is under "result"."""
        return None if self.structured_json is None else json.loads(self.structured_json)

    @property
    def text(self) -> str:
        """The text blocks, joined by line breaks."""
        return "\n".join(block["text"] for block in self.content if block["type"] == "text")


def build_text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def to_block(item: object) -> Block:
    if isinstance(item, str):
        item.encode()  # A lone surrogate fails here, where it is reported as an invalid result.
        return build_text_block(item)
    if isinstance(item, Image):
        return {"type": "image", "data": b64encode(item.data).decode(), "mimeType": item.mime_type}
    if isinstance(item, ResourceLink):
        optional = {"description": item.description, "mimeType": item.mime_type}
        link = {"type": "resource_link", "uri": item.uri, "name": item.name}
        return link | {key: value for key, value in optional.items() if value is not None}
    raise TypeError(f"expected str, Image or ResourceLink, got {type(item).__name__}")
