"""Explicit nulls in writes, fixed parameters in links, and the validity of link cursors."""

from dataclasses import replace

import pytest

from tests.importers.openapi.documents import TEXT, build_body, build_parameter, build_suite
from tests.support.backend import respond
from toolcrib import Cache, Caller, Injected, LastGood
from toolcrib.testing import Client

OLD_KEY, NEW_KEY = "a1" * 20, "b2" * 20


@pytest.fixture
def build_client(tmp_path, backend):
    def build(**options):
        filters = [build_parameter("site"), build_parameter("name"), build_parameter("X-Tag", "header")]
        filters.append(build_parameter("parent", schema={"type": ["integer", "null"]}))
        nested = {"type": "object", "properties": {"note": TEXT}}
        patch = build_body({"type": "object", "properties": {"note": TEXT, "meta": nested}})
        operations = {
            method: {"operationId": method, "parameters": filters} for method in ("get", "put", "delete")
        }
        operations["patch"] = {"operationId": "patch", "requestBody": patch}
        paths = {"/items": operations, "/users/{id}": {"get": {"operationId": "user"}}}
        return Client(build_suite(tmp_path, backend.url, paths, **options))

    return build


def get_next_link(client, backend, url, tool="s_get", **arguments):
    backend.on("*", respond([], headers={"Link": f"<{url}>; rel=next"}))
    return client.call(tool, **arguments).data["_http"]["next"]


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("s_delete", {"name": None}),
        ("s_delete", {"X-Tag": None}),
        ("s_delete", {"parent": None}),
        ("s_put", {"parent": None}),
        ("s_patch", {"note": None}),
        ("s_patch", {"meta": {"note": None}}),
    ],
)
def test_a_write_refuses_a_null_that_would_be_dropped(build_client, backend, tool, arguments):
    error = build_client().call(tool, **arguments).error
    assert (error["error"], backend.requests) == ("INVALID_ARGUMENT", [])
    assert "is null" in error["message"]


def test_null_means_absent_on_a_read(build_client, backend):
    backend.on("*", respond([]))
    build_client().call("s_get", name=None, parent=None)
    assert backend.requests[0].target == "/items"


def test_fixed_names_match_in_any_case(build_client, backend):
    client = build_client(fixed={"site": "lyon"})
    link = get_next_link(client, backend, "/items?Site=lyon&c=1")
    assert "lyon" not in str(link)
    client.call("s_get", **link["arguments"])
    assert backend.requests[1].target == "/items?site=lyon&c=1"


@pytest.mark.parametrize("name", ["site", "Site"])
@pytest.mark.parametrize("site", ["lyon", Injected(lambda: "lyon", scope=False)])
def test_another_fixed_value_is_not_a_tool_call(build_client, backend, name, site):
    backend.on("*", respond({}, headers={"Location": f"/items?{name}=paris"}))
    link = build_client(fixed={"site": site}).call("s_put").data["_http"]["location"]
    assert "tool" not in link
    assert "fixes 'site' to another value" in link["note"]


@pytest.mark.parametrize("query", ["c=%FF%FE", "name=caf%E9&c=a+b"])
def test_a_link_keeps_its_bytes(build_client, backend, query):
    client = build_client()
    client.call("s_get", **get_next_link(client, backend, f"/items?{query}")["arguments"])
    assert backend.requests[1].target == f"/items?{query}"


def test_a_cursor_is_bound_to_its_path(build_client, backend):
    client = build_client()
    arguments = get_next_link(client, backend, "/users/1?c=1", "s_user", id="1")["arguments"]
    assert client.call("s_user", **arguments).error is None
    assert client.call("s_user", **arguments | {"id": "2"}).error["error"] == "INVALID_ARGUMENT"


def test_a_cursor_is_bound_to_its_scope(build_client, backend):
    sites = ["lyon"]

    def get_site() -> str:
        return sites[-1]

    client = build_client(fixed={"site": Injected(get_site, scope=True)})
    arguments = get_next_link(client, backend, "/items?c=1")["arguments"]
    assert client.call("s_get", **arguments).error is None
    sites.append("paris")
    assert client.call("s_get", **arguments).error["error"] == "INVALID_ARGUMENT"


def test_a_cursor_from_a_shared_cache_serves_another_caller(build_client, backend):
    client = build_client(cache=Cache(60, shared=True))
    get_next_link(client.acting_as(Caller(object_id="ann")), backend, "/items?c=1")
    bob = client.acting_as(Caller(object_id="bob"))
    bob.call("s_get", **bob.call("s_get").data["_http"]["next"]["arguments"])
    assert [request.target for request in backend.requests] == ["/items", "/items?c=1"]


def test_a_cursor_from_a_shared_fallback_serves_another_caller(build_client, backend):
    client = build_client(fallbacks=[LastGood(60, shared=True)])
    link = get_next_link(client.acting_as(Caller(object_id="ann")), backend, "/items?c=1")
    assert client.acting_as(Caller(object_id="bob")).call("s_get", **link["arguments"]).error is None


@pytest.mark.parametrize(
    ("first_keys", "second_keys", "is_valid"),
    [
        (OLD_KEY, OLD_KEY, True),
        (OLD_KEY, f"{NEW_KEY},{OLD_KEY}", True),
        (OLD_KEY, NEW_KEY, False),
        ("", "", False),
        ("short", "short", False),
        (f"@Microsoft.KeyVault({OLD_KEY})", f"@Microsoft.KeyVault({OLD_KEY})", False),
    ],
)
def test_a_cursor_on_a_second_instance(build_client, backend, first_keys, second_keys, is_valid):
    first, second = build_client(), build_client()
    for client, keys in [(first, first_keys), (second, second_keys)]:
        environment = {"TOOLCRIB_ENCRYPTION_KEY": keys}
        client.server.settings = replace(client.server.settings, environment=environment)
    arguments = get_next_link(first, backend, "/items?c=1")["arguments"]
    assert first.call("s_get", **arguments).error is None
    assert (second.call("s_get", **arguments).error is None) == is_valid
