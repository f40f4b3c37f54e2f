"""Arguments and results pass through an upstream tool with their meaning unchanged."""

import pytest

from tests.importers.upstream.scripted import build_tool
from tests.support.backend import respond
from toolcrib import Injected

STRING_SCHEMA = {"type": "string"}
LONG_NUMBER = "12345678901234567.89"


def build_object(**properties):
    return {"type": "object", "properties": properties}


def respond_with_bytes(result):
    def handler(request):
        content = b'{"jsonrpc":"2.0","id":%d,"result":%s}' % (request.json()["id"], result)
        respond(content, headers={"Content-Type": "application/json"})(request)

    return handler


@pytest.mark.parametrize(
    "template",
    [
        '{"content":[],"structuredContent":{"total":N}}',
        '{"content":[{"type":"text","text":"{\\"total\\": N}"}],"structuredContent":{"total":N}}',
        '{"content":[{"type":"text","text":"{\\"total\\": N}"}]}',
        '{"content":[{"type":"image","data":"","mimeType":"image/png"}],"structuredContent":{"total":N}}',
    ],
)
def test_a_result_keeps_every_digit(upstream, template):
    upstream.tools = [build_tool("get", outputSchema=build_object(total={"type": "number"}))]
    upstream.enqueue_handlers(respond_with_bytes(template.replace("N", LONG_NUMBER).encode()))
    assert f'{{"total":{LONG_NUMBER}}}' in upstream.build_client().call("up_get").text


def test_a_response_that_is_not_utf8_names_the_cause(upstream):
    upstream.enqueue_handlers(respond_with_bytes(b'{"content":[{"type":"text","text":"caf\xe9"}]}'))
    assert "not valid UTF-8" in upstream.build_client().call("up_get").error["message"]


@pytest.mark.parametrize(
    "schema", [STRING_SCHEMA, STRING_SCHEMA | {"enum": ["a"]}, {"allOf": [STRING_SCHEMA]}]
)
def test_a_nullable_argument_sends_null(upstream, schema):
    upstream.tools = [
        build_tool("put", inputSchema=build_object(meta=build_object(note=schema | {"nullable": True})))
    ]
    upstream.build_client().call("up_put", meta={"note": None})
    assert upstream.get_requests()[0].json()["params"]["arguments"] == {"meta": {"note": None}}


def test_a_quoted_bound_is_enforced_or_skips_the_tool(upstream):
    upstream.tools = [
        build_tool(name, inputSchema=build_object(amount={"type": "integer", "maximum": maximum}))
        for name, maximum in [("put", "1e3"), ("pay", "1,000")]
    ]
    assert "maximum: '1,000'" in upstream.build_suite().skipped["pay"]
    client = upstream.build_client()
    assert client.call("up_put", amount=5000000).error["error"] == "INVALID_ARGUMENT"
    assert client.call("up_put", amount=1000).error is None


def test_a_fixed_name_cannot_be_sent_at_any_depth(upstream):
    upstream.tools = [
        build_tool("put", inputSchema=build_object(site=STRING_SCHEMA, meta={"type": "object"})),
        build_tool(
            "move", inputSchema=build_object(site=STRING_SCHEMA, meta=build_object(site=STRING_SCHEMA))
        ),
    ]
    assert "'site' cannot be fixed" in upstream.build_suite(fixed={"site": "lyon"}).skipped["move"]
    client = upstream.build_client(fixed={"site": "lyon"})
    assert client.call("up_put", meta={"a": {"site": "paris"}}).error["error"] == "INVALID_ARGUMENT"
    client.call("up_put", meta={})
    assert [request.json()["params"]["arguments"] for request in upstream.get_requests()] == [
        {"meta": {}, "site": "lyon"}
    ]


def test_a_provider_with_no_value_stops_the_call(upstream):
    client = upstream.build_client(
        overrides={"get": {"effect": "read", "fixed": {"id": Injected(lambda: None)}}}
    )
    assert (client.call("up_get").error["error"], upstream.get_requests()) == ("FORBIDDEN", [])


def test_a_redirected_write_did_not_run(upstream):
    upstream.enqueue_handlers(respond(status=307, headers={"Location": "/other"}))
    client = upstream.build_client()
    assert client.call("up_put").error["error"] == "UNAVAILABLE"
    assert client.call("up_put").error is None


def test_an_argument_keeps_every_digit(upstream):
    upstream.tools = [
        build_tool("put", inputSchema=build_object(amount={"type": "number"}, meta={"type": "object"}))
    ]
    upstream.build_client().call("up_put", amount=LONG_NUMBER, meta=f'{{"fee": {LONG_NUMBER}}}')
    assert (
        f'{{"amount":{LONG_NUMBER},"meta":{{"fee":{LONG_NUMBER}}}}}'
        in upstream.get_requests()[0].body.decode()
    )
