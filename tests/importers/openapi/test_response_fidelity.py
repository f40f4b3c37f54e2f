"""A result has all that the API's response said: digits, text, links and the outcome of a write."""

import json

import pytest

from tests.importers.openapi.documents import TEXT, build_body, build_object, build_parameter, build_suite
from tests.support.backend import close_connection, respond
from toolcrib import Approval, Caller
from toolcrib.testing import Client

JSON = {"Content-Type": "application/json"}
LONG_NUMBER = "12345678901234567.89"


@pytest.fixture
def build_client(tmp_path, backend):
    def build(list_fields=None, **options):
        paging = [
            build_parameter("page", schema={"type": "integer"}),
            build_parameter("site"),
            build_parameter("X-Tag", "header"),
        ]
        paths = {
            "/items": {
                "get": {"operationId": "list", "parameters": paging, **(list_fields or {})},
                "post": {"operationId": "create"},
            },
            "/items/{id}": {"get": {"operationId": "get"}},
            "/jobs/{job}.json": {"get": {"operationId": "job"}},
        }
        return Client(build_suite(tmp_path, f"{backend.url}/v1", paths, **options))

    return build


def follow_link(client, link):
    return client.call(link["tool"], **link["arguments"])


@pytest.mark.parametrize("number", [LONG_NUMBER, "-0.1234567890123456789012", "1e999", "1" + "0" * 30])
@pytest.mark.parametrize("template", ['{"rows":[{"total":%s}]}', "[%s]"])
def test_a_response_keeps_every_digit(serve, backend, number, template):
    backend.on("*", respond(template % number, headers=JSON))
    assert template % number in serve(method="get").call("s_op").text


def test_the_next_page_is_a_call_that_can_be_made(build_client, backend):
    link = (
        f'<{backend.url}/v1/items?page=2&site=lyon>; title="a, b"; rel="next", </v1/items?page=9>; rel=last'
    )
    backend.on("*", respond([1], headers={"Link": link, "X-Total-Count": "9"}), respond([2]))
    client = build_client(fixed={"site": "lyon"})
    first = client.call("s_list", **{"X-Tag": "a"})
    metadata = first.data["_http"]
    assert (first.data["result"], metadata["headers"]) == ([1], {"x-total-count": "9"})
    assert metadata["next"]["arguments"] == {"X-Tag": "a", "page": 2}
    assert metadata["last"]["url"] == "/v1/items?page=9"
    assert "lyon" not in first.text
    assert follow_link(client, metadata["next"]).data == {"result": [2]}
    assert backend.requests[1].target == "/v1/items?page=2&site=lyon"


def test_undeclared_link_parameters_travel_in_a_signed_cursor(build_client, backend):
    backend.on("*", respond({}, headers={"Link": "<?page=2&after=eyJpZCI6NDIsInMiOiJhIn0%3D>; rel=next"}))
    client = build_client({"responses": {"200": {"headers": {"Link": {"schema": TEXT}}}}})
    assert "link_cursor" in client.tools()["s_list"]["inputSchema"]["properties"]
    link = client.call("s_list").data["_http"]["next"]
    assert follow_link(client, link).error is None
    assert backend.requests[1].target == "/v1/items?page=2&after=eyJpZCI6NDIsInMiOiJhIn0%3D"

    cursor = link["arguments"]["link_cursor"]
    refused = [
        client.call("s_list", link_cursor=f"{cursor}&site=paris"),
        client.call("s_list", link_cursor="é"),
        client.call("s_get", id="1", link_cursor=cursor),
        client.acting_as(Caller(object_id="bob")).call("s_list", link_cursor=cursor),
    ]
    assert [each.error["error"] for each in refused] == ["INVALID_ARGUMENT"] * 4
    assert len(backend.requests) == 2


@pytest.mark.parametrize(
    ("status", "header", "url"),
    [
        (201, "Location", "/v1/items/a%20b"),
        (303, "Location", "/v1/items/7"),
        (202, "Operation-Location", "/v1/jobs/7.json?api-version=2025-01-01"),
        (202, "Azure-AsyncOperation", "/v1/jobs/7.json"),
    ],
)
def test_the_location_of_a_write_is_a_call_that_can_be_made(build_client, backend, status, header, url):
    backend.on("POST /v1/items", respond(status=status, headers={header: backend.url + url}))
    client = build_client()
    metadata = client.call("s_create").data["_http"]
    link = metadata[header.lower().replace("-", "_")]
    assert (metadata["status"], link["url"], len(backend.requests)) == (status, backend.url + url, 1)
    assert follow_link(client, link).data == {"ok": True}
    assert backend.requests[1].target == url
    assert client.call("s_create").error["error"] == "DUPLICATE_CALL"


@pytest.mark.parametrize("url", ["https://other.example/v1/items/7", "/v2/items/7", "/v1/other", "http://["])
def test_a_location_that_no_tool_serves_is_still_reported(build_client, backend, url):
    backend.on("*", respond({"id": 7}, 201, {"Location": url}))
    data = build_client().call("s_create").data
    assert (data["id"], data["_http"]["location"]["url"]) == (7, url)
    assert "tool" not in data["_http"]["location"]


@pytest.mark.parametrize(
    ("content", "media_type"),
    [(b"a,b", "text/csv"), (b"\x89PNG", "image/png"), (b'{"_http":1}', "application/json")],
)
def test_any_kind_of_body_keeps_its_continuation_header(serve, backend, content, media_type):
    headers = {"Content-Type": media_type, "x-ms-continuationtoken": "Zm9vYmFyMTIzNDU2Nzg5MEFCQ0RFRg"}
    backend.on("*", respond(content, headers=headers))
    data = json.loads(serve(method="get").call("s_op").content[-1]["text"])
    assert data["_http"]["headers"] == {"x-ms-continuationtoken": "Zm9vYmFyMTIzNDU2Nzg5MEFCQ0RFRg"}


def test_an_etag_is_reported_only_if_a_tool_takes_one(serve, backend):
    backend.on("*", respond({}, headers={"ETag": '"7"'}))
    assert serve(method="get").call("s_op").data == {}
    data = serve(build_parameter("If-Match", "header"), method="put").call("s_op").data
    assert data["_http"]["headers"] == {"etag": '"7"'}


@pytest.mark.parametrize("method", ["get", "post"])
@pytest.mark.parametrize("media_type", ["text/plain", "application/json", "text/csv; charset=utf-8"])
def test_a_body_that_does_not_decode_names_the_cause(serve, backend, method, media_type):
    backend.on("*", respond('{"name":"café"}'.encode("cp1252"), headers={"Content-Type": media_type}))
    result = serve(method=method).call("s_op")
    assert result.error is None
    assert "not valid UTF-8" in result.data["note"]


def test_an_explanation_that_does_not_decode_names_the_cause(serve, backend):
    backend.on("*", respond(b"refus\xe9", 400, {"Content-Type": "text/plain"}))
    error = serve().call("s_op").error
    assert error["error"] == "INVALID_ARGUMENT"
    assert "not valid UTF-8" in error["details"]["explanation"]


@pytest.mark.parametrize("method", ["post", "put"])
@pytest.mark.parametrize("status", [307, 308])
def test_a_temporary_or_permanent_redirect_means_that_nothing_ran(serve, backend, method, status):
    backend.on("*", respond(status=status, headers={"Location": "/v2/x"}), respond({"ok": True}))
    client = serve(method=method)
    error = client.call("s_op").error
    assert (error["error"], len(backend.requests)) == ("UNAVAILABLE", 1)
    assert "nothing ran" in error["message"]
    assert client.call("s_op").data == {"ok": True}


@pytest.mark.parametrize("method", ["put", "delete", "head"])
def test_an_idempotent_method_can_be_repeated(serve, backend, method):
    client = serve(build_parameter("on", schema={"type": "boolean"}), method=method)
    assert [client.call("s_op", on=on).error for on in (True, False, True)] == [None] * 3
    assert [request.query["on"] for request in backend.requests] == [["true"], ["false"], ["true"]]


def test_each_repeat_of_an_approved_put_needs_its_own_approval(serve, backend):
    client = serve(method="put", body=build_body(build_object(note=TEXT)), approval=Approval(role="approve"))
    client.approve(client.call("s_op", note="a"))
    assert client.call("s_op", note="a").error is None
    assert client.call("s_op", note="a").error["error"] == "APPROVAL_REQUIRED"
    assert len(backend.requests) == 1


def test_a_delete_whose_response_is_lost_is_not_retried_into_a_404(serve, backend):
    backend.on("*", close_connection, respond(status=404))
    error = serve(method="delete").call("s_op").error
    assert (error["error"], len(backend.requests)) == ("UNAVAILABLE", 1)
    assert "may have been applied" in error["message"]


@pytest.mark.parametrize("options", [{"effect": "write"}, {"same_action": ["id"]}, {"require_key": True}])
def test_a_put_with_the_options_of_a_write_runs_once(serve, backend, options):
    client = serve(path="/{id}", method="put", overrides={"op": options})
    client = client.with_headers({"Idempotency-Key": "one"})
    assert [client.call("s_op", id="7").error for _ in range(2)] == [None, None]
    assert len(backend.requests) == 1
