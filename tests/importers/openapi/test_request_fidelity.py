"""The request that reaches the API means what the call's arguments meant, or nothing is sent."""

import pytest

from tests.importers.openapi.documents import (
    TEXT,
    build_body,
    build_object,
    build_parameter,
    build_ref,
    build_suite,
)
from toolcrib import DefinitionError, Injected
from toolcrib.testing import Client

FORM = "application/x-www-form-urlencoded"
MERGE_PATCH = "application/merge-patch+json"
STRINGS = {"type": "array", "items": TEXT}
INTEGER = {"type": "integer"}
NUMBER = {"type": "number"}
LONG_NUMBER = "12345678901234567.89"


def assert_refused(result, backend, expected_text):
    assert result.error["error"] == "INVALID_ARGUMENT"
    assert expected_text in result.error["message"]
    assert backend.requests == []


@pytest.mark.parametrize("method", ["delete", "post"])
@pytest.mark.parametrize("required", [True, False])
@pytest.mark.parametrize(
    ("schema", "options", "value"),
    [
        (STRINGS, {}, []),
        (STRINGS, {"explode": False}, []),
        (STRINGS, {}, [""]),
        (STRINGS, {"location": "header"}, []),
        ({"type": "array"}, {}, [None]),
        (TEXT, {}, ""),
        (TEXT, {}, " "),
        (TEXT, {"location": "header"}, ""),
        ({"type": "object"}, {}, {}),
        ({"type": "object"}, {"style": "deepObject"}, {"owner": "ada", "ids": []}),
        ({"type": "object"}, {"style": "deepObject"}, {"status": None}),
    ],
)
def test_an_empty_filter_on_a_write_is_refused(serve, backend, method, required, schema, options, value):
    client = serve(build_parameter("ids", schema=schema, required=required, **options), method=method)
    assert_refused(client.call("s_op", ids=value), backend, "ids")


def test_null_for_a_required_parameter_is_refused(serve, backend):
    client = serve(build_parameter("ids", schema=TEXT | {"nullable": True}, required=True), method="delete")
    assert_refused(client.call("s_op", ids=None), backend, "ids")


def test_a_read_refuses_an_empty_list_and_sends_blank_text(serve, backend):
    client = serve(build_parameter("ids", schema=STRINGS), build_parameter("q"), method="get")
    assert_refused(client.call("s_op", ids=[]), backend, "ids")
    client.call("s_op", q="")
    assert backend.requests[0].target == "/v1/x?q="


@pytest.mark.parametrize("options", [{"allowEmptyValue": True}, {"schema": {"enum": ["", "a"]}}])
def test_blank_text_is_sent_where_the_document_defines_it(serve, backend, options):
    serve(build_parameter("label", **options), method="delete").call("s_op", label="")
    assert backend.requests[0].target == "/v1/x?label="


@pytest.mark.parametrize("media_type", [FORM, "multipart/form-data"])
@pytest.mark.parametrize("value", [[], None])
def test_a_form_refuses_what_it_cannot_represent(serve, backend, media_type, value):
    client = serve(body=build_body(build_object(ids=STRINGS | {"nullable": True}), media_type))
    assert_refused(client.call("s_op", ids=value), backend, "ids")


def test_a_json_body_keeps_empty_values(serve, backend):
    serve(body=build_body(build_object(ids=STRINGS, note=TEXT))).call("s_op", ids=[], note="")
    assert backend.requests[0].json() == {"ids": [], "note": ""}


@pytest.mark.parametrize("value", [[], " ", {}, [None]])
def test_a_provider_with_an_empty_value_stops_the_call(serve, backend, value):
    client = serve(build_parameter("site"), method="get", fixed={"site": Injected(lambda: value)})
    assert (client.call("s_op").error["error"], backend.requests) == ("FORBIDDEN", [])


@pytest.mark.parametrize("version", ["3.0.3", "3.1.0"])
def test_a_merge_patch_sends_null_at_any_depth(serve, backend, version):
    labels = {"type": "object", "additionalProperties": TEXT}
    item = build_object(note=TEXT, size=INTEGER, parent=build_ref("Item"), labels=labels, tags=STRINGS)
    client = serve(
        method="patch",
        body=build_body(build_ref("Item"), MERGE_PATCH),
        schemas={"Item": item},
        version=version,
    )
    assert_refused(client.call("s_op", tags=[None]), backend, "tags")
    patch = {"note": None, "labels": {"a": None}, "parent": {"size": None, "parent": {"note": None}}}
    assert client.call("s_op", **patch).error is None
    assert (backend.requests[0].json(), backend.requests[0].headers["content-type"]) == (patch, MERGE_PATCH)


def test_a_merge_patch_does_not_change_a_schema_that_other_operations_share(tmp_path, backend):
    operations = {
        "patch": {"operationId": "update", "requestBody": build_body(build_ref("Item"), MERGE_PATCH)},
        "post": {"operationId": "create", "requestBody": build_body(build_ref("Item"))},
    }
    schemas = {"Item": build_object(labels={"type": "object", "additionalProperties": TEXT})}
    client = Client(build_suite(tmp_path, backend.url, {"/x": operations}, schemas))
    assert_refused(client.call("s_create", labels={"a": None}), backend, "labels")


@pytest.mark.parametrize("version", ["3.0.3", "3.1.0"])
@pytest.mark.parametrize("flag", [{"nullable": True}, {"nullable": "true"}, {"x-nullable": True}])
def test_a_nullable_field_sends_null_at_any_depth(serve, backend, version, flag):
    schema = build_object(
        note=TEXT | flag, rows={"type": "array", "items": build_object(size=INTEGER | flag)}
    )
    serve(body=build_body(schema), version=version).call("s_op", note=None, rows=[{"size": None}])
    assert backend.requests[0].json() == {"note": None, "rows": [{"size": None}]}


@pytest.mark.parametrize(
    ("constraint", "valid", "invalid"),
    [
        (INTEGER | {"maximum": "1e3"}, 1000, 5000000),
        (INTEGER | {"maximum": " +1000 "}, 1000, 1001),
        (INTEGER | {"maximum": "9007199254740993"}, 9007199254740993, 9007199254740994),
        (INTEGER | {"minimum": "1", "exclusiveMinimum": "true", "maximum": "Infinity"}, 2, 1),
        ({"type": "number", "maximum": ".5"}, 0.5, 0.6),
        (TEXT | {"maxLength": "2.0"}, "ab", "abc"),
        (STRINGS | {"uniqueItems": "True"}, ["a"], ["a", "a"]),
    ],
)
def test_a_quoted_constraint_is_enforced(serve, backend, constraint, valid, invalid):
    client = serve(body=build_body(build_object(amount=constraint)))
    assert_refused(client.call("s_op", amount=invalid), backend, "amount")
    client.call("s_op", amount=valid)
    assert backend.requests[0].json() == {"amount": valid}


@pytest.mark.parametrize(
    "constraint",
    [
        {"maximum": "1,000"},
        {"maximum": "1 000"},
        {"maximum": [1000]},
        {"maximum": True},
        {"minimum": "NaN"},
        {"maxItems": "ten"},
        {"maxLength": 1.5},
        {"enum": "a, b"},
    ],
)
def test_an_unreadable_constraint_skips_only_its_operation(tmp_path, backend, constraint):
    operations = {
        "get": {"operationId": "get"},
        "post": {"operationId": "pay", "requestBody": build_body(build_ref("A"))},
    }
    suite = build_suite(
        tmp_path, backend.url, {"/x": operations}, {"A": build_object(amount=INTEGER | constraint)}
    )
    ((keyword, value),) = constraint.items()
    assert list(Client(suite).tools()) == ["s_get"]
    assert f"{keyword}: {value!r}" in suite.skipped["pay"]


@pytest.mark.parametrize(
    "operation",
    [
        {"requestBody": build_body(build_object(site=TEXT, meta=build_object(site=TEXT)))},
        {"requestBody": build_body(build_object(meta=build_object(Site=TEXT)))},
        {
            "requestBody": build_body(
                build_object(rows={"type": "array", "items": {"oneOf": [TEXT, build_ref("Node")]}})
            )
        },
        {"requestBody": build_body({"type": "object", "additionalProperties": build_ref("Node")})},
        {"parameters": [build_parameter("filter", schema=build_object(site=TEXT), style="deepObject")]},
        {"parameters": [build_parameter("filter[site]")]},
    ],
)
def test_a_declared_nested_fixed_name_skips_the_operation(tmp_path, backend, operation):
    operations = {"get": {"operationId": "get"}, "post": {"operationId": "send", **operation}}
    schemas = {"Node": build_object(child=build_ref("Node"), origin=build_object(site=TEXT))}
    suite = build_suite(tmp_path, backend.url, {"/x": operations}, schemas, fixed={"site": "lyon"})
    assert list(Client(suite).tools()) == ["s_get"]
    assert "'site' cannot be fixed" in suite.skipped["send"]


@pytest.mark.parametrize("meta", [{"site": "paris"}, {"a": [{"SITE": "paris"}]}, {"origin.site": "paris"}])
def test_a_free_form_object_may_not_contain_a_fixed_name(serve, backend, meta):
    client = serve(body=build_body(build_object(site=TEXT, meta={"type": "object"})), fixed={"site": "lyon"})
    assert_refused(client.call("s_op", meta=meta), backend, "'site'")
    client.call("s_op", meta={"website": "site"})
    assert backend.requests[0].json() == {"meta": {"website": "site"}, "site": "lyon"}


def test_a_fixed_name_is_set_in_any_letter_case(serve, backend):
    client = serve(build_parameter("site"), body=build_body(build_object(Site=TEXT)), fixed={"site": "lyon"})
    assert client.tools()["s_op"]["inputSchema"]["properties"] == {}
    client.call("s_op")
    assert (backend.requests[0].target, backend.requests[0].json()) == ("/v1/x?site=lyon", {"Site": "lyon"})


def test_fixing_a_prefixed_argument_does_not_fix_the_unprefixed_one(serve, backend):
    serve(build_parameter("id"), path="/{id}", fixed={"query_id": "7"}).call("s_op", id="1")
    assert backend.requests[0].target == "/v1/1?id=7"


def test_a_misspelt_fixed_name_fails_at_startup(serve):
    with pytest.raises(DefinitionError, match="Did you mean 'site'"):
        serve(build_parameter("site"), fixed={"stie": "lyon"})


@pytest.mark.parametrize(
    ("location", "style", "explode", "value"),
    [
        ("query", "pipeDelimited", False, ["a|b"]),
        ("query", "spaceDelimited", False, ["a b", "c"]),
        ("query", "form", False, ["a,b"]),
        ("query", "form", False, {"a": "b,c"}),
        ("header", "simple", False, ["a,b"]),
        ("header", "simple", True, {"a=b": "c"}),
        ("path", "simple", False, ["a,b"]),
        ("path", "label", True, ["a.b"]),
        ("path", "label", False, ["a,b"]),
        ("path", "matrix", True, ["a;p=b"]),
    ],
)
def test_an_item_that_contains_the_delimiter_is_refused(serve, backend, location, style, explode, value):
    path = "/{p}" if location == "path" else "/x"
    client = serve(build_parameter("p", location, {}, style=style, explode=explode), path=path)
    assert_refused(client.call("s_op", p=value), backend, "separator")


def test_a_delimited_form_field_refuses_its_delimiter(serve, backend):
    client = serve(
        body=build_body(build_object(tags=STRINGS), FORM, encoding={"tags": {"style": "pipeDelimited"}})
    )
    assert_refused(client.call("s_op", tags=["a|b"]), backend, "'|'")


def test_a_delimiter_is_text_where_nothing_is_joined(serve, backend):
    client = serve(build_parameter("tags", schema=STRINGS), build_parameter("q", explode=False))
    client.call("s_op", tags=["a,b|c"], q="d,e")
    assert backend.requests[0].query == {"tags": ["a,b|c"], "q": ["d,e"]}


@pytest.mark.parametrize(
    ("media_type", "expected"),
    [("application/json", '{"rows":[%s]}'), (FORM, "rows=%s"), ("multipart/form-data", "\r\n%s\r\n")],
)
def test_an_argument_keeps_every_digit_in_every_position(serve, backend, media_type, expected):
    parameters = [build_parameter(location, location, NUMBER) for location in ("path", "query", "header")]
    schema = build_object(rows={"type": "array", "items": NUMBER})
    client = serve(*parameters, path="/{path}", body=build_body(schema, media_type))
    # The test client's own floats would be rounded, so the numbers are sent as text, which is repaired.
    client.call("s_op", path=LONG_NUMBER, query=LONG_NUMBER, header=LONG_NUMBER, rows=f"[{LONG_NUMBER}]")
    (sent,) = backend.requests
    assert (sent.target, sent.headers["header"]) == (f"/v1/{LONG_NUMBER}?query={LONG_NUMBER}", LONG_NUMBER)
    assert expected % LONG_NUMBER in sent.body.decode()
