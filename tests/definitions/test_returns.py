import json
from datetime import date
from decimal import Decimal
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, Field, SecretStr, computed_field, field_serializer

from tests.support.probes import serve_result
from toolcrib import Image, ResourceLink


class Row(BaseModel):
    n: int = Field(ge=0)
    ratio: float = 0.5


class SecretRow(Row):
    password: str = "hunter2"


class Aliased(BaseModel):
    order_id: str = Field(alias="orderId")

    @computed_field
    def upper_id(self) -> str:
        return self.order_id.upper()


class Priced(BaseModel):
    amount: Decimal

    @field_serializer("amount")
    def serialize_as_number(self, amount):
        return float(amount)


def copy_with(row, **values):
    return row.model_copy(update=values)


@pytest.mark.parametrize(
    ("hint", "value", "data"),
    [
        (Row, Row(n=1), {"n": 1, "ratio": 0.5}),
        (Row, {"n": 1, "password": "hunter2"}, {"n": 1, "ratio": 0.5}),
        (Row, SecretRow(n=1), {"n": 1, "ratio": 0.5}),
        (Aliased, {"order_id": "a"}, {"orderId": "a", "upper_id": "A"}),
        (list[Row], [Row(n=1)], {"result": [{"n": 1, "ratio": 0.5}]}),
        (Priced, Priced(amount="1.5"), {"amount": 1.5}),
        (Row | None, None, {"result": None}),
        (None, None, {"result": None}),
        (int, 10**30, {"result": 10**30}),
        (dict[str, date], {"é": date(2026, 1, 2)}, {"é": "2026-01-02"}),
        (Any, {"a": Decimal("1.10")}, {"a": "1.10"}),
    ],
)
def test_data_is_sent_as_structured_content_and_as_compact_text(hint, value, data):
    result = serve_result(hint, value).call("probe")
    assert result.data == data
    assert result.text == json.dumps(data, separators=(",", ":"), ensure_ascii=False)


def test_text_is_sent_unchanged():
    result = serve_result(str, 'say "hi"\n').call("probe")
    assert (result.text, result.data) == ('say "hi"\n', {"result": 'say "hi"\n'})


def test_a_secret_type_is_masked_in_the_text_too():
    assert "hunter2" not in str(serve_result(SecretStr, "hunter2").call("probe"))


@pytest.mark.parametrize("hint", [list[str | Image | ResourceLink], Any])
def test_images_and_links_are_content_blocks(hint):
    client = serve_result(hint, ["See:", Image(b"PNG"), ResourceLink("a://b", "b", mime_type="a/b")])
    assert "outputSchema" not in client.tools()["probe"]
    assert client.call("probe").content == [
        {"type": "text", "text": "See:"},
        {"type": "image", "data": "UE5H", "mimeType": "image/png"},
        {"type": "resource_link", "uri": "a://b", "name": "b", "mimeType": "a/b"},
    ]


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Row, None),
        (Row, {"n": "hunter2"}),
        (Row, copy_with(Row(n=1), n=-1)),
        (Row, copy_with(Row(n=1), n="hunter2")),
        (Row, Row.model_construct()),
        (list[Row], [Row(n=1, ratio=float("nan"))]),
        (float, float("inf")),
        (str, 5),
        (str, "\ud800"),
        (Annotated[str, Field(max_length=2)], "hunter2"),
        (Image, "hunter2"),
        (Any, object()),
    ],
)
def test_a_value_that_violates_the_declared_type_is_not_sent(hint, value, caplog):
    result = serve_result(hint, value).call("probe")
    assert result.error["error"] == "INVALID_TOOL_RESULT"
    assert "hunter2" not in result.text
    assert result.error["correlation_id"] in caplog.text
