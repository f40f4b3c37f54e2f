import asyncio
import json
from datetime import date
from decimal import Decimal

import azure.functions as func
import pytest

from toolcrib import Image, Message, Suite, ToolError, register
from toolcrib.testing import Client, ProtocolError

suite = Suite("s")


@suite.tool(effect="read")
def echo(amount: Decimal) -> list[Decimal]:
    """Echo."""
    return [amount]


@suite.resource("notes://{day}/{title}")
def read_note(day: date, title: str) -> str:
    """A note."""
    if title == "deleted":
        raise ToolError("NOT_FOUND", "No such note.")
    return f"{day:%A}: {title}"


@suite.resource("notes://find?q={q}&n={n}")
async def find_notes(q: str, n: int) -> dict[str, str | int | None]:
    """JSON that looks like the extension's envelope."""
    return {"q": q, "n": n, "content": None}


@suite.resource("notes://logo", mime_type="image/png")
def read_logo() -> bytes:
    """The logo."""
    return b"\x89PNG"


@suite.prompt()
def review(count: int, strict: bool = False) -> list[str | Message]:
    """Review."""
    return [f"{count + 1} {strict}", Message("assistant", Image(b"PNG"))]


@suite.prompt()
def return_result_like_text() -> str:
    """Text that looks like a prompt result."""
    return '{"messages": []}'


@pytest.fixture(params=["1.5.0", "1.6.0"])
def client(request):
    return Client(suite, extension=request.param)


def test_a_tool_returns_its_result(client):
    assert client.call("echo", amount="1.10").data == {"result": ["1.10"]}


def test_template_parameters_are_decoded_and_typed(client):
    assert client.read("NOTES://2026-01-02/caf%C3%A9%20a%2Fb+c") == "Friday: café a/b+c"


def test_json_with_a_content_key_is_returned_unchanged(client):
    assert json.loads(client.read("notes://find?q=a%26b&n=2")) == {"q": "a&b", "n": 2, "content": None}


def test_binary_resources_and_mime_types(client):
    assert client.read("notes://logo") == b"\x89PNG"
    templates = client.request("resources/templates/list")["resourceTemplates"]
    assert [template["mimeType"] for template in templates] == ["text/plain", "application/json"]


@pytest.mark.parametrize(
    "uri",
    [
        "notes://2026-01-02/deleted",
        "notes://not-a-date/a",
        "notes://2026-01-02/%FF",
        "notes://2026-01-02/..%2Fsecrets",
        "notes://2026-01-02/%2Fetc%2Fpasswd",
        "notes://find?q=a&x=1&n=2",
    ],
)
def test_a_failed_read_is_a_protocol_error(client, uri):
    with pytest.raises(ProtocolError) as raised:
        client.read(uri)
    assert raised.value.code == -32603


def test_prompts_take_typed_arguments_and_return_several_messages(client):
    assert client.prompt("review", count="2", strict="false") == [
        {"role": "user", "content": {"type": "text", "text": "3 False"}},
        {"role": "assistant", "content": {"type": "image", "data": "UE5H", "mimeType": "image/png"}},
    ]
    assert client.prompt("return_result_like_text")[0]["content"]["text"] == '{"messages": []}'
    with pytest.raises(ProtocolError):
        client.prompt("review", count="many")


@pytest.mark.parametrize(
    ("number", "expected"), [("0.10000000000000000001",) * 2, ("9" * 5000, "INVALID_ARGUMENT")]
)
def test_numbers_are_parsed_from_the_payload_without_loss_of_precision(number, expected):
    app = func.FunctionApp()
    register(app, suite)
    trigger = app.get_functions()[0].get_user_function()
    assert expected in asyncio.run(trigger(f'{{"name":"echo","arguments":{{"amount":{number}}}}}'))
