import json
from urllib.parse import urlsplit

import pytest

from tests.cli.sample import write_app
from tests.emulator.raw_client import RawClient
from tests.support.server import serve
from toolcrib.emulator.http import MAX_BODY_BYTES
from toolcrib.emulator.http_triggers import RouteTemplate

APP = """\
import json, os
import azure.functions as func

app = func.FunctionApp(http_auth_level=func.AuthLevel.ANONYMOUS)
HOSTNAME = os.environ["WEBSITE_HOSTNAME"]

@app.route("items/special")
def later_by_name(req):
    return "never reached"

@app.route("items/{name}/{*rest}", methods=["GET", func.HttpMethod.POST])
async def echo(req: func.HttpRequest, context: func.Context) -> func.HttpResponse:
    seen = [dict(req.route_params), dict(req.params), req.get_body().decode(), req.url]
    response = func.HttpResponse(json.dumps(seen), status_code=201)
    response.headers["X-Said"] = req.params.get("say", "")
    response.headers.add("Set-Cookie", "a=1; HttpOnly")
    response.headers.add("Set-Cookie", "b=2")
    return response

@app.route(auth_level=func.AuthLevel.FUNCTION)
def locked(req):
    return HOSTNAME

@app.route("fail/{how}")
def fail(req):
    return {"none": None, "dict": {}}[req.route_params["how"]]

@app.route("broken/{id:nonsense}")
def broken(req):
    return ""
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    app_directory = write_app(tmp_path_factory.mktemp("app"), APP)
    (app_directory / "host.json").write_text('{"extensions": {"http": {"RoutePrefix": "v1"}}}')
    with serve(app_directory, "--key", "k") as server:
        yield server


def send_request(server, path, method="GET", body=b"", **headers):
    headers = {"Host": "localhost", "Content-Length": len(body), **headers}
    return RawClient(urlsplit(server.url).port).send(method, path, headers, body)


def test_a_function_gets_the_request_and_controls_the_response(server):
    path = "/V1/Items/caf%C3%A9%2F1/a/b?say=hi+there&empty="
    response = send_request(server, path, "POST", b"body")
    assert (response.status, response.headers["X-Said"]) == (201, "hi there")
    assert response.headers.get_all("Set-Cookie") == ["a=1; HttpOnly", "b=2"]
    route, query = {"name": "café%2F1", "rest": "a/b"}, {"say": "hi there", "empty": ""}
    assert json.loads(response.text) == [route, query, "body", f"http://localhost{path}"]


def test_the_first_function_by_name_handles_an_overlapping_route(server):
    assert send_request(server, "/v1/items/special").status == 201


def test_a_level_above_anonymous_needs_the_key(server):
    assert send_request(server, "/v1/locked").status == 401
    assert send_request(server, "/v1/locked?code=k").text == urlsplit(server.url).netloc


def test_unmatched_and_invalid_requests_are_rejected(server):
    assert send_request(server, "/api/items/a").status == 404
    assert send_request(server, "/v1/items/a", "PUT").status == 404
    assert send_request(server, "/v1/items/a", Origin="https://other.example").status == 403
    assert send_request(server, "/v1/items/a", "POST", **{"Content-Length": MAX_BODY_BYTES + 1}).status == 413
    server.wait_for("'broken' is skipped.*nonsense")


@pytest.mark.parametrize("path", ["fail/raise", "fail/none", "fail/dict", "items/a?say=a%0D%0Ab:c"])
def test_a_failure_is_an_empty_500(server, path):
    response = send_request(server, f"/v1/{path}")
    assert (response.status, response.text) == (500, "")


@pytest.mark.parametrize(
    ("template", "path", "expected"),
    [
        ("a/{*rest}", "a", {}),
        ("a/{*rest}", "ab", None),
        ("a/{id}", "a/", None),
        ("a/{id}", "a/1/", {"id": "1"}),
        ("a/{id}", "a/1/2", None),
        ("{kind:alpha}/{id:int?}", "hats", {"kind": "hats"}),
        ("{kind:alpha}/{id:int?}", "hats/x", None),
        ("{page=1}", "", {"page": "1"}),
        ("{id:int:range(1,5)}", "6", None),
        ("{id:length(2,3)}", "abc", {"id": "abc"}),
        (r"{id:regex(^(a|b)\d{{2}}$)}", "a12", {"id": "a12"}),
        ("v{name}.{kind}", "va.b.c", {"name": "a.b", "kind": "c"}),
        ("{a}-{b}-{c}.json", "-" * 20_000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_route_templates(template, path, expected):
    assert RouteTemplate(template).match(path.split("/")) == expected
