"""Type aliases, NumPy and pandas values, and the official SDK's content classes in results."""

import sys
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pytest
from mcp import types as sdk
from pydantic import MISSING, BaseModel

from tests.support.probes import serve_result
from toolcrib import DefinitionError, Image, ResourceLink, Suite
from toolcrib.testing import Client

type Chart = Image | str
type OneOrMore[T] = T | list[T]
type Blob = bytes
type Markdown = Annotated[str, "A page."]

TEXT_BLOCK = {"type": "text", "text": "See:"}
IMAGE_BLOCK = {"type": "image", "data": "UE5H", "mimeType": "image/png"}
SDK_TEXT = sdk.TextContent(type="text", text="See:")
SDK_IMAGE = sdk.ImageContent.model_validate(IMAGE_BLOCK)


class Summary(BaseModel):
    total: Any
    note: str | MISSING = MISSING


@dataclass
class Shipment:
    shipped_at: datetime | None


@pytest.mark.parametrize("hint", [Chart, list[Chart], OneOrMore[Chart], Annotated[Chart, "A chart."]])
def test_an_alias_of_content_types_is_resolved(hint):
    assert serve_result(hint, Image(b"PNG")).call("probe").content == [IMAGE_BLOCK]
    assert serve_result(hint, "See:").call("probe").content == [TEXT_BLOCK]
    assert serve_result(hint, 7).call("probe").error["error"] == "INVALID_TOOL_RESULT"


@pytest.mark.parametrize(
    ("hint", "message"), [(Blob, "cannot return bytes"), (OneOrMore[Chart | int], "only")]
)
def test_an_alias_of_an_unsupported_type_is_a_definition_error(hint, message):
    with pytest.raises(DefinitionError, match=message):
        serve_result(hint, None)


def test_a_resource_may_return_an_alias_of_str_or_bytes():
    suite = Suite("docs")

    @suite.resource("docs://page")
    def get_page() -> Markdown:
        """A page."""
        return "# Title"

    @suite.resource("docs://logo")
    def get_logo() -> Blob:
        """A logo."""
        return b"PNG"

    client = Client(suite)
    mime_types = {each["uri"]: each["mimeType"] for each in client.request("resources/list")["resources"]}
    assert mime_types == {"docs://page": "text/plain", "docs://logo": "application/octet-stream"}
    assert client.read("docs://page") == "# Title"
    assert client.read("docs://logo") == b"PNG"


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (Any, {"total": np.arange(4).sum()}, {"total": 6}),
        (dict, {np.int64(1): np.eye(2, dtype=bool)}, {"1": [[True, False], [False, True]]}),
        (dict[str, Any], {"mean": np.float32(0.1), "ids": {np.uint8(1)}}, {"mean": 0.1, "ids": [1]}),
        (Any, {"rows": (row for row in np.ones((1, 1), dtype=int))}, {"rows": [[1]]}),
        (Any, {"at": np.array(["2026-01-02", "NaT"], "M8[ns]")}, {"at": ["2026-01-02T00:00:00", None]}),
        (Summary, Summary(total=np.int64(6)), {"total": 6}),
        (int, np.int64(2**62 + 1), {"result": 2**62 + 1}),
        (date, np.datetime64("2026-01-02"), {"result": "2026-01-02"}),
        (Decimal, np.int64(3), {"result": "3"}),
    ],
)
def test_numpy_values_are_sent_as_plain_json(hint, value, expected):
    assert serve_result(hint, value).call("probe").data == expected


@pytest.mark.parametrize("value", [np.float32("inf"), np.array([np.nan])])
def test_a_non_finite_numpy_value_is_refused(value):
    assert serve_result(Any, {"ratio": value}).call("probe").error["error"] == "INVALID_TOOL_RESULT"


def test_numpy_values_are_converted_when_pandas_is_not_loaded(monkeypatch):
    monkeypatch.delitem(sys.modules, "pandas")
    assert serve_result(list[int], [np.int64(2**62 + 1)]).call("probe").data == {"result": [2**62 + 1]}
    assert serve_result(Summary, Summary(total=np.int64(6))).call("probe").data == {"total": 6}


def test_pandas_missing_values_are_sent_as_null():
    frame = pd.DataFrame({"shipped_at": pd.to_datetime(["2026-01-02", None])})
    expected = [{"shipped_at": "2026-01-02T00:00:00"}, {"shipped_at": None}]
    for hint in (list[dict[str, Any]], list[Shipment]):
        assert serve_result(hint, frame.to_dict("records")).call("probe").data == {"result": expected}
    assert serve_result(Any, {"rows": frame}).call("probe").data == {"rows": expected}
    assert serve_result(int | None, pd.NA).call("probe").data == {"result": None}


def test_a_pandas_index_of_labels_is_kept():
    means = pd.DataFrame({"city": ["Lyon", "Nice"], "price": [2.0, None]}).groupby("city").mean()
    assert serve_result(Any, {"frame": means, "series": means["price"]}).call("probe").data == {
        "frame": [{"city": "Lyon", "price": 2.0}, {"city": "Nice", "price": None}],
        "series": {"Lyon": 2.0, "Nice": None},
    }


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Any, [SDK_TEXT, SDK_IMAGE]),
        (list[sdk.TextContent | sdk.ImageContent], [SDK_TEXT, SDK_IMAGE]),
        (list[str | Image], [SDK_TEXT, SDK_IMAGE]),
        (Any, sdk.CallToolResult(content=[SDK_TEXT, SDK_IMAGE])),
    ],
)
def test_sdk_content_is_sent_as_content_blocks(hint, value):
    client = serve_result(hint, value)
    assert "outputSchema" not in client.tools()["probe"]
    assert client.call("probe").content == [TEXT_BLOCK, IMAGE_BLOCK]


def test_an_sdk_resource_link_is_equivalent_to_ours():
    link = sdk.ResourceLink(type="resource_link", uri="a://b", name="b")
    expected = serve_result(ResourceLink, ResourceLink("a://b", "b")).call("probe").content
    assert serve_result(sdk.ResourceLink, link).call("probe").content == expected


def test_an_sdk_result_keeps_its_structured_content_and_is_screened():
    value = sdk.CallToolResult(content=[SDK_TEXT], structured_content={"id": 1, "password": "hunter2-x9"})
    result = serve_result(Any, value).call("probe")
    assert result.data["id"] == 1
    assert "hunter2" not in str(result.data)


@pytest.mark.parametrize(
    ("hint", "replacement"), [(sdk.CallToolResult, "ToolError"), (list[sdk.ContentBlock], "ResourceLink")]
)
def test_an_unsupported_sdk_type_names_its_replacement(hint, replacement):
    with pytest.raises(DefinitionError, match=replacement):
        serve_result(hint, None)


def test_an_sdk_error_result_is_never_sent_as_a_success(caplog):
    value = sdk.CallToolResult(content=[SDK_TEXT], is_error=True)
    assert serve_result(Any, value).call("probe").error["error"] == "INVALID_TOOL_RESULT"
    assert "Raise ToolError" in caplog.text
