import pytest

from tests.importers.openapi.documents import TEXT, build_body, build_object, build_parameter, build_ref
from toolcrib import ApiKey, Approval, Caller, DefinitionError, HttpClient, Injected

LIST, OBJECT = ["a&", "b"], {"r": 1, "g": True}
FORM = "application/x-www-form-urlencoded"


def get_input_schema(client):
    return client.tools()["s_op"]["inputSchema"]


@pytest.mark.parametrize(
    ("location", "style", "explode", "value", "sent"),
    [
        ("path", "simple", False, "a/b?c#{d}", "/a%2Fb%3Fc%23%7Bd%7D"),
        ("path", "simple", False, LIST, "/a%26,b"),
        ("path", "simple", True, OBJECT, "/r=1,g=true"),
        ("path", "label", True, LIST, "/.a%26.b"),
        ("path", "matrix", False, OBJECT, "/;p=r,1,g,true"),
        ("path", "matrix", True, LIST, "/;p=a%26;p=b"),
        ("query", "form", True, "a&b=c", "/x?p=a%26b%3Dc"),
        ("query", "form", True, LIST, "/x?p=a%26&p=b"),
        ("query", "form", False, LIST, "/x?p=a%26,b"),
        ("query", "form", True, OBJECT, "/x?r=1&g=true"),
        ("query", "spaceDelimited", False, LIST, "/x?p=a%26%20b"),
        ("query", "pipeDelimited", False, LIST, "/x?p=a%26%7Cb"),
        ("query", "deepObject", True, {"a": {"b": [1]}}, "/x?p%5Ba%5D%5Bb%5D%5B0%5D=1"),
    ],
)
def test_each_parameter_style_is_serialized(serve, backend, location, style, explode, value, sent):
    path = "/{p}" if location == "path" else "/x"
    serve(build_parameter("p", location, {}, style=style, explode=explode), path=path).call("s_op", p=value)
    assert backend.requests[0].target == f"/v1{sent}"


@pytest.mark.parametrize(
    "sent",
    [
        {"id": ".."},
        {"id": "a/../b"},
        {"id": ""},
        {"X-Note": "a\r\nX-Admin: 1"},
        {"more": {"Tenant": "b"}},
        {"tenant": "b"},
    ],
)
def test_an_argument_cannot_alter_another_part_of_the_request(serve, backend, sent):
    parameters = (
        build_parameter("X-Note", "header"),
        build_parameter("more", schema={}),
        build_parameter("tenant"),
    )
    client = serve(*parameters, path="/x/{id}", fixed={"tenant": "a"})
    assert client.call("s_op", **{"id": "1"} | sent).error["error"] == "INVALID_ARGUMENT"
    assert backend.requests == []


def test_reserved_headers_are_never_arguments(serve, backend, monkeypatch):
    monkeypatch.setenv("DEPOT_KEY", "key-of-the-depot")
    names = ["Authorization", "host", "Cookie", "x_key", "X-Version", "X-HTTP-Method-Override", "X-Note"]
    parameters = [build_parameter(name, "header", required=True) for name in names]
    client = serve(*parameters, credential=ApiKey("DEPOT_KEY", "X-Key"), headers={"x-version": "2"})
    assert list(get_input_schema(client)["properties"]) == ["X-Note"]
    client.call("s_op", **{"X-Note": "hi"})
    sent = backend.requests[0].headers
    assert (sent["x-key"], sent["x-version"], sent["x-note"]) == ("key-of-the-depot", "2", "hi")


def test_conflicting_and_invalid_names_are_each_sent_in_their_location(serve, backend):
    parameters = (
        build_parameter("id"),
        build_parameter("id", "header"),
        build_parameter("$top"),
        build_parameter("at<"),
    )
    client = serve(
        *parameters, path="/{id}", body=build_body(build_object(id=TEXT), "application/vnd.api+json")
    )
    client.call("s_op", id="1", query_id="2", header_id="3", body_id="4", top="5", at_lt="6")
    (sent,) = backend.requests
    assert (sent.target, sent.headers["id"], sent.json()) == ("/v1/1?id=2&%24top=5&at%3C=6", "3", {"id": "4"})
    assert sent.headers["content-type"] == "application/vnd.api+json"


def test_a_fixed_name_is_hidden_and_set_wherever_it_occurs(serve, backend):
    def get_caller_kind(caller: Caller):
        return caller.kind

    client = serve(
        path="/{site}",
        body=build_body(build_object("site", site=TEXT, to=TEXT)),
        fixed={"site": Injected(get_caller_kind, scope=True)},
    )
    assert list(get_input_schema(client)["properties"]) == ["to"]
    assert client.call("s_op", body_site="other").error["error"] == "INVALID_ARGUMENT"
    client.call("s_op")
    assert (backend.requests[0].target, backend.requests[0].json()) == ("/v1/key", {"site": "key"})


def test_a_fixed_name_that_the_model_could_still_set_is_refused(serve):
    with pytest.raises(DefinitionError, match="'site' cannot be fixed inside a body"):
        serve(
            build_parameter("site"),
            body=build_body({"type": "array", "items": build_object(site=TEXT)}),
            fixed={"site": "a"},
        )


def test_a_provider_with_no_value_stops_the_call(serve, backend):
    client = serve(build_parameter("site"), fixed={"site": Injected(lambda: None, scope=True)})
    assert (client.call("s_op").error["error"], backend.requests) == ("FORBIDDEN", [])


def test_a_form_nests_as_its_encoding_says(serve, backend):
    schema = build_object(deep={"type": "object"}, plain={"type": "object"}, many={"type": "array"})
    client = serve(body=build_body(schema, FORM, encoding={"deep": {"style": "deepObject"}}))
    client.call("s_op", deep={"a": 1}, plain={"a": 1}, many=[1, "&"])
    assert backend.requests[0].body == b"deep%5Ba%5D=1&plain=%7B%22a%22%3A1%7D&many=1&many=%26"


@pytest.mark.parametrize(
    ("schema", "kind", "value", "sent"),
    [
        ({"type": "array"}, "application/json", [1], b"[1]"),
        (TEXT, "*/*", "a", b'"a"'),
        (TEXT, "text/plain", "a", b"a"),
    ],
)
def test_a_body_that_is_no_object_is_one_argument(serve, backend, schema, kind, value, sent):
    serve(body=build_body(schema, kind)).call("s_op", body=value)
    assert backend.requests[0].body == sent


SCHEMAS = {
    "Word": TEXT,
    "Pet": build_object("kind", kind=TEXT)
    | {"discriminator": {"propertyName": "kind", "mapping": {"cat": "Cat"}}},
    "Cat": {"allOf": [build_ref("Pet"), build_object(lives={"type": "integer"}, friend=build_ref("Pet"))]},
    "Shape": {"oneOf": [build_ref("Dot"), build_ref("Box")], "discriminator": {"propertyName": "is"}},
    "Dot": {"allOf": [build_ref("Shape"), build_object(**{"is": TEXT})]},
    "Box": {"allOf": [build_ref("Shape"), build_object(**{"is": TEXT})]},
    "Stored": build_object(id=TEXT | {"readOnly": True}, name=TEXT),
}


@pytest.mark.parametrize(
    ("version", "schema", "valid", "invalid"),
    [
        ("3.0.3", {"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        ("3.0.3", {"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ("3.0.3", {"type": "integer", "maximum": "10"}, 10, 11),
        ("3.0.3", build_ref("Word") | {"maxLength": 1}, "long", 1),
        ("3.1.0", build_ref("Word") | {"maxLength": 1}, "a", "long"),
        (
            "3.0.3",
            build_ref("Pet"),
            {"kind": "cat", "friend": {"kind": "Pet"}},
            {"kind": "cat", "lives": "many"},
        ),
        ("3.0.3", build_ref("Shape"), {"is": "Box"}, {"is": "Ring"}),
        ("3.0.3", {"allOf": [build_ref("Stored"), {"required": ["id"]}]}, {"name": "a"}, {"id": "1"}),
    ],
)
def test_the_documents_own_dialect_is_enforced(serve, backend, version, schema, valid, invalid):
    client = serve(body=build_body(build_object("v", v=schema)), schemas=SCHEMAS, version=version)
    assert client.call("s_op", v=invalid).error["error"] == "INVALID_ARGUMENT"
    assert client.call("s_op", v=valid).error is None
    assert [each.json() for each in backend.requests] == [{"v": valid}]


def test_a_large_schema_is_truncated_when_published_and_fully_enforced(serve):
    wide = {f"L{n}": build_object(**{f"f{i}": build_ref(f"L{n + 1}") for i in range(9)}) for n in range(6)}
    client = serve(
        body=build_body(build_ref("L0")), schemas=wide | {"L6": TEXT | {"description": "Words. " * 999}}
    )
    assert len(str(get_input_schema(client))) < 30_000
    deep = {"f0": {"f0": {"f0": {"f0": {"f0": 1}}}}}
    assert client.call("s_op", f0=deep).error["details"]["fields"] == ["f0.f0.f0.f0.f0.f0"]


def test_an_approval_is_valid_only_for_the_same_fixed_values(serve):
    test_site, same_site, prod_site = (
        serve(
            build_parameter("site"),
            fixed={"site": site},
            effect="idempotent",
            approval=Approval(role="approve"),
        )
        for site in ("test", "test", "prod")
    )
    same_site.server.store = prod_site.server.store = test_site.server.store
    test_site.approve(test_site.call("s_op"))
    assert same_site.call("s_op").error is None

    test_site.approve(test_site.call("s_op"))
    assert prod_site.call("s_op").error["error"] == "APPROVAL_REQUIRED"


@pytest.mark.parametrize(
    ("options", "expected_seconds"), [({}, 30), ({"timeout": 5}, 5), ({"background": True}, 1795)]
)
def test_a_read_has_the_timeout_that_its_server_gives_the_tool(serve, monkeypatch, options, expected_seconds):
    timeouts, send_request = [], HttpClient.request

    async def record_timeout(self, *arguments, **request_options):
        timeouts.append(request_options["timeout"])
        return await send_request(self, *arguments, **request_options)

    monkeypatch.setattr(HttpClient, "request", record_timeout)
    client = serve(method="get", **options)
    client.call("s_op")
    client.finish()
    assert client.server.tools["s_op"].timeout == expected_seconds
    (timeout,) = timeouts
    assert expected_seconds / 10 < timeout <= expected_seconds
