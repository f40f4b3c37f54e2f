"""Tool search, and suites made from an OpenAPI document or another MCP server."""

import json
import shutil
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle

import yaml

from benchmarks.waits import Step, Wait, catalogs, create_temporary_directory
from tests.support.server import serve
from toolcrib import Suite
from toolcrib.testing import Client

FIRST_SEARCHES = 3


@contextmanager
def prepare_search(count: int, *, first: bool) -> Iterator[Step]:
    tools = catalogs.generate_tools(count)
    with create_temporary_directory() as directory:
        contract = catalogs.write_json(directory / "up.json", {"tools": tools})
        suite = Suite.from_mcp("up", url=catalogs.UNUSED_URL, contract=contract, effect="read")
    clients = cycle([Client(suite, search=True) for _ in range(FIRST_SEARCHES + 1 if first else 1)])
    expected_tools = cycle(tools)

    def step() -> None:
        tool = next(expected_tools)
        query = " ".join([*tool["name"].split("_")[:2], *tool["description"].split()[:8]])
        assert tool["name"] in next(clients).call("tool_search", query=query).text

    yield step


@contextmanager
def prepare_openapi_start(count: int, *, cached: bool) -> Iterator[Step]:
    source = f"Suite.from_openapi('api', 'api.yaml', base_url={catalogs.UNUSED_URL!r})"
    with catalogs.create_app_with_source(source) as directory:
        text = yaml.dump(
            catalogs.generate_openapi(count), Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper)
        )
        (directory / "api.yaml").write_text(text, encoding="utf-8")

        def step() -> None:
            if not cached:
                shutil.rmtree(directory / ".openapi-cache", ignore_errors=True)
            catalogs.run_command(directory, "list", expected_output="api_rows")

        yield step


@contextmanager
def prepare_openapi_call(rows: int) -> Iterator[Step]:
    body = json.dumps([{"id": n, "name": f"Pallet {n}", "status": "shipped"} for n in range(rows)]).encode()

    class Api(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self.send_response_only(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with catalogs.create_app_with_source("") as directory, ThreadingHTTPServer(("127.0.0.1", 0), Api) as api:
        threading.Thread(target=api.serve_forever, daemon=True).start()
        document = catalogs.write_json(directory / "api.json", catalogs.generate_openapi(20))
        with chdir(directory):  # Where the cache goes.
            suite = Suite.from_openapi("api", document, base_url=f"http://127.0.0.1:{api.server_port}")
        try:
            yield partial(_get_rows, Client(suite), "api_rows", rows)
        finally:
            api.shutdown()


@contextmanager
def prepare_upstream_start(count: int) -> Iterator[Step]:
    with catalogs.create_app(count) as directory:
        yield partial(
            catalogs.run_command, directory, "call", "get_rows", "count=1", expected_output="Pallet 0"
        )


@contextmanager
def prepare_proxied_call(rows: int) -> Iterator[Step]:
    with catalogs.create_app_with_source("") as directory, serve(directory) as upstream:
        catalogs.run_command(directory, "freeze", "-o", "up.json", expected_output="Froze")
        suite = Suite.from_mcp("up", url=upstream.url, contract=directory / "up.json", effect="read")
        yield partial(_get_rows, Client(suite), "up_get_rows", rows)


def _get_rows(client: Client, tool: str, rows: int) -> None:
    text = client.call(tool, count=rows).text
    assert f"Pallet {rows - 1}" in text, text[:500]


WAITS = [
    Wait("Tool search", 500, "tools", partial(prepare_search, first=False), repeats=50),
    Wait(
        "Tool search, first call", 500, "tools", partial(prepare_search, first=True), repeats=FIRST_SEARCHES
    ),
    Wait(
        "`toolcrib list`, new OpenAPI YAML",
        100,
        "operations",
        partial(prepare_openapi_start, cached=False),
        1,
    ),
    Wait(
        "`toolcrib list`, cached OpenAPI", 100, "operations", partial(prepare_openapi_start, cached=True), 1
    ),
    Wait("Call through OpenAPI", 100, "rows", prepare_openapi_call, repeats=30),
    Wait("`toolcrib call`, app with a frozen upstream", 100, "tools", prepare_upstream_start, repeats=1),
    Wait("Proxied call, with the upstream's own time", 100, "rows", prepare_proxied_call, repeats=30),
]
