import asyncio
import copy
import gzip
import tracemalloc
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from email.utils import format_datetime
from time import monotonic
from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import BaseModel

from tests.support.backend import (
    Backend,
    close_connection,
    reserve_unreachable_url,
    reset_connection,
    respond,
    send_invalid_http,
    stall,
    throttle,
)
from toolcrib import ApiKey, BackendError, HttpClient, Suite, ToolError
from toolcrib.context import CallContext, current_context
from toolcrib.http.urls import BaseUrl
from toolcrib.testing import Client

pytestmark = pytest.mark.slow


class Price(BaseModel):
    amount: Decimal


@pytest.fixture
def context():
    token = current_context.set(context := CallContext(tool_name="probe"))
    yield context
    current_context.reset(token)


def catch_error(request, error_type=BackendError):
    with pytest.raises(error_type) as caught:
        asyncio.run(request)
    return caught.value


def test_a_request_carries_its_path_query_body_and_credential(backend, http):
    backend.on("*", respond({"amount": "1.10"}, 201, {"ETag": "7"}))
    params = {"q": "a&b=c d", "tag": [1, True], "none": None, "day": date(2027, 1, 2)}

    response = asyncio.run(
        http.post("/orders/{id}", path={"id": "a/b?c#é"}, params=params, json=Price(amount="2.50"))
    )

    (request,) = backend.requests
    assert request.target == "/v1/orders/a%2Fb%3Fc%23%C3%A9?q=a%26b%3Dc%20d&tag=1&tag=true&day=2027-01-02"
    assert (request.json(), request.headers["authorization"]) == ({"amount": "2.50"}, "Bearer token")
    assert (response.status, response.headers["etag"]) == (201, "7")
    assert response.parse(Price).amount == Decimal("1.10")


def test_a_mapping_is_sent_as_a_form(backend, http):
    asyncio.run(http.put(data={"a": "b&c"}))
    assert backend.requests[0].body == b"a=b%26c"
    assert backend.requests[0].headers["content-type"] == "application/x-www-form-urlencoded"


@given(st.text() | st.text("./\\%2eE;?#@{}"))
@example("{id}")
def test_a_path_value_stays_one_segment_or_is_rejected(value):
    try:
        url = urlsplit(BaseUrl("https://shop.test/v1").resolve("/orders/{id}/lines", {"id": value}, None))
    except ToolError:
        assert not value or "." in value
    else:
        assert (url.netloc, url.query, url.fragment) == ("shop.test", "", "")
        assert [unquote(part) for part in url.path.split("/")] == ["", "v1", "orders", value, "lines"]


@pytest.mark.parametrize("value", ["", None, ".", "..", "../admin", "a\\..\\b", "..;x"])
def test_a_path_traversal_value_is_never_sent(backend, http, value):
    assert catch_error(http.delete("/orders/{id}", path={"id": value}), ToolError).code == "INVALID_ARGUMENT"
    assert backend.requests == []


def test_a_header_value_cannot_add_a_header(backend, http):
    assert catch_error(http.get(headers={"X-A": "b\r\nX-C: d"}), ToolError).code == "INVALID_ARGUMENT"
    assert backend.requests == []


def test_an_absolute_url_is_used_only_on_the_same_origin(backend, http):
    asyncio.run(http.get(f"{backend.url}/page?$skip=a%2Bb%3D"))
    with Backend() as other:
        for url in (other.url, f"{backend.url}@{other.url.removeprefix('http://')}/"):
            assert catch_error(http.get(url)).no_effect
    assert [request.target for request in backend.requests] == ["/page?$skip=a%2Bb%3D"]
    assert other.requests == []


def test_a_read_follows_redirects_only_on_its_origin(backend, http):
    with Backend() as other:
        backend.on("/v1/old", respond(status=301, headers={"Location": "new"}))
        backend.on("/v1/away", respond(status=302, headers={"Location": other.url}))
        backend.on("/v1/loop", respond(status=302, headers={"Location": "loop"}))
        assert asyncio.run(http.get("/old")).status == 200
        assert catch_error(http.get("/away")).status == 302
        assert catch_error(http.get("/loop")).status == 302
    assert backend.requests[1].path == "/v1/new"
    assert other.requests == []


@pytest.mark.parametrize(("status", "no_effect"), [(301, False), (302, False), (307, True), (308, True)])
def test_a_redirected_write_is_not_sent_again(backend, http, status, no_effect):
    backend.on("/v1/old", respond(status=status, headers={"Location": "new"}))
    assert catch_error(http.post("/old")).no_effect is no_effect
    assert len(backend.requests) == 1


@pytest.mark.parametrize(
    "options", [{"credential": ApiKey("KEY")}, {"headers": {"Authorization": "Bearer x"}}]
)
def test_credentials_need_https_except_on_loopback(options):
    with pytest.raises(ValueError, match="https"):
        HttpClient("http://shop.test", **options)


@pytest.mark.parametrize(
    ("status", "code", "kind", "no_effect"),
    [
        (400, "INVALID_ARGUMENT", "bad_argument", True),
        (401, "FORBIDDEN", "refusal", True),
        (403, "FORBIDDEN", "refusal", True),
        (404, "NOT_FOUND", "bad_argument", True),
        (405, "UNAVAILABLE", "bad_argument", True),
        (408, "TIMEOUT", "timeout", False),
        (409, "PRECONDITION_FAILED", "refusal", True),
        (412, "PRECONDITION_FAILED", "refusal", True),
        (422, "INVALID_ARGUMENT", "bad_argument", True),
        (429, "RATE_LIMITED", "transient", True),
        (501, "UNAVAILABLE", "outage", False),
        (503, "UNAVAILABLE", "transient", False),
        (504, "TIMEOUT", "timeout", False),
    ],
)
def test_statuses_are_classified_and_only_a_rejection_has_no_effect(
    backend, http, context, status, code, kind, no_effect
):
    backend.on("*", respond("secret body", status))
    error = catch_error(http.post("/secret-path", params={"sig": "secret"}))
    assert (error.code, error.kind, error.status, error.backend) == (code, kind, status, "the shop")
    assert (error.no_effect, context.effects.may_have_written) == (no_effect, not no_effect)
    assert "secret" not in f"{error!r} {error.to_json_data('')}"
    assert error.response.text == "secret body"


def test_retry_after_is_seconds_or_a_date(backend, http):
    future_date = format_datetime(datetime.now(UTC) + timedelta(seconds=600), usegmt=True)
    backend.on("*", *map(throttle, [7, future_date, "Sun, 06 Nov 1994 08:49:37 GMT", "soon", "nan"]))
    delays = [catch_error(http.get()).retry_after_seconds for _ in range(5)]
    assert delays == [7, pytest.approx(600, abs=60), 0, None, None]


@pytest.mark.parametrize("drop", [reset_connection, close_connection])
@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE", "POST"])
def test_nothing_is_resent_when_a_pooled_connection_drops(backend, http, context, method, drop):
    backend.on("/v1/x", drop, respond())

    async def send_on_reused_connection():
        await http.get()
        await http.request(method, "/x")

    error = catch_error(send_on_reused_connection())
    assert [request.path for request in backend.requests] == ["/v1", "/v1/x"]
    assert (error.kind, error.no_effect, context.effects.may_have_written) == (
        "transient",
        method == "GET",
        method != "GET",
    )


def test_a_write_that_was_never_sent_has_no_effect(backend, context):
    with reserve_unreachable_url() as url:
        refused = catch_error(HttpClient(url).post())
    no_tls = catch_error(HttpClient(backend.url.replace("http", "https"), timeout=2).post())
    assert (refused.kind, refused.no_effect, no_tls.no_effect, context.effects.may_have_written) == (
        "outage",
        True,
        True,
        False,
    )


def test_a_failed_credential_has_no_effect(backend, context):
    class FailingCredential:
        async def headers(self):
            raise RuntimeError("secret")

    error = catch_error(HttpClient(backend.url, credential=FailingCredential()).post())
    assert (error.no_effect, context.effects.may_have_written, backend.requests) == (True, False, [])
    assert "secret" not in str(error)


def test_the_writes_option_overrides_the_method(http, context):
    asyncio.run(http.post(writes=False))
    assert not context.effects.may_have_written
    asyncio.run(http.get(writes=True))
    assert context.effects.may_have_written


@pytest.mark.parametrize(
    "step",
    [
        send_invalid_http(),
        send_invalid_http(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{"),
        respond("not gzip", headers={"Content-Encoding": "gzip"}),
        respond("<html>"),
        respond("[" * 10_000),
        respond({"amount": "much"}),
    ],
)
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_an_invalid_response_is_a_failure_of_the_back_end(backend, http, step, method):
    backend.on("*", step)

    async def fetch():
        response = await http.request(method, timeout=5)
        return response.json(), response.parse(Price)

    error = catch_error(fetch())
    assert (error.code, error.no_effect) == ("UNAVAILABLE", method == "GET")


@pytest.mark.parametrize(
    ("body", "charset"), [(b"\xe9", "latin-1"), (b"\xef\xbb\xbf\xc3\xa9", "utf-8"), (b"\xc3\xa9", "nonsense")]
)
def test_text_follows_the_declared_charset(backend, http, body, charset):
    backend.on("*", respond(body, headers={"Content-Type": f"text/plain; charset={charset}"}))
    assert asyncio.run(http.get()).text == "é"


def test_a_charset_that_is_not_a_text_encoding_is_named(backend, http):
    backend.on("*", respond("text", headers={"Content-Type": "text/plain; charset=hex"}))
    with pytest.raises(BackendError, match="not valid HEX"):
        _ = asyncio.run(http.get()).text


def test_a_timeout_can_be_a_timedelta(backend, http):
    backend.on("*", stall())
    timeout = timedelta(milliseconds=50)
    assert catch_error(HttpClient(backend.url, timeout=timeout).get()).code == "TIMEOUT"
    assert catch_error(http.get(timeout=timeout)).code == "TIMEOUT"


def test_size_is_bounded_after_decompression(backend):
    backend.on("/big", respond(gzip.compress(bytes(60_000_000)), headers={"Content-Encoding": "gzip"}))
    backend.on("/fits", respond(bytes(100_000)))
    http = HttpClient(backend.url, max_response_bytes=100_000)
    assert len(asyncio.run(http.get("/fits")).body) == 100_000

    tracemalloc.start()
    error = catch_error(http.get("/big"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "100000 bytes" in error.message
    assert peak < 10_000_000


def test_a_read_ends_at_the_calls_deadline(backend, http, context):
    backend.on("*", stall())
    current_context.set(copy.replace(context, deadline=monotonic() + 0.05))
    error = catch_error(http.get(timeout=1000))
    assert (error.code, error.kind, error.no_effect) == ("TIMEOUT", "timeout", True)


def test_a_write_tool_runs_past_its_deadline_but_not_past_its_lease(backend, http, context):
    context.effects.lease_end = monotonic() + 60
    current_context.set(copy.replace(context, deadline=0))
    assert asyncio.run(http.get()).status == asyncio.run(http.post()).status == 200
    context.effects.lease_end = monotonic()
    assert catch_error(http.post(), ToolError).code == "TIMEOUT"
    assert len(backend.requests) == 2


def test_a_rejection_after_an_accepted_write_leaves_the_outcome_unknown(backend, http):
    suite = Suite("shop")

    @suite.tool(effect="write")
    async def pay() -> None:
        """Pay."""
        await http.post("/reserve")
        await http.post("/charge")

    client = Client(suite)
    backend.on("*", throttle(), respond(), throttle())
    codes = [client.call("pay").error["error"] for _ in range(3)]
    assert codes == ["RATE_LIMITED", "OUTCOME_UNKNOWN", "OUTCOME_UNKNOWN"]
    assert len(backend.requests) == 3
