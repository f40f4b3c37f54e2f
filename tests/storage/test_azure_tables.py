"""Behaviour of Azure Tables that Azurite lacks, tested on a fake that follows the REST reference."""

import asyncio
import base64
import logging
import re
import subprocess
import traceback

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.support import build_python_command
from tests.support.azurite import generate_account_key
from toolcrib.storage import azure
from toolcrib.storage.azure import TableStore
from toolcrib.storage.store import ANY_VERSION, Put, StoreError

SIGNATURE = "verysecretsignature"
WRITE = [Put("a", {}, ANY_VERSION)]


@pytest.fixture
def fake_table(run):
    """A server whose `respond` function the test sets, with a `store` that uses it."""

    async def handle(request):
        server.requests.append(request)
        await request.read()
        return await server.respond(request)

    server = RawTestServer(handle)
    server.requests = []
    run(server.start_server(access_log=None))
    connection = f"TableEndpoint={server.make_url('/shop')};SharedAccessSignature=sv=1&sig={SIGNATURE}"
    server.store = TableStore({"AzureWebJobsStorage": connection})
    yield server
    run(server.store.close())
    run(server.close())


@pytest.fixture
def store(azurite, run):
    store = TableStore(
        {"AzureWebJobsStorage": azurite, "toolcrib_table": f"t{generate_account_key().encode().hex()[:20]}"}
    )
    yield store
    run(store.close())


def build_entity(key):
    data = {"data00": base64.b64encode(b"{}").decode(), "data00@odata.type": "Edm.Binary"}
    return {"odata.etag": 'W/"1"', "PartitionKey": "p", "RowKey": key, "format": 1, **data}


def build_error_handler(status, code):
    async def handler(request):
        message = {"lang": "en-US", "value": f"Refused: {request.url}"}
        return web.json_response({"odata.error": {"code": code, "message": message}}, status=status)

    return handler


async def close_connection(request):
    request.transport.close()
    return web.Response()


async def send_invalid_http(request):
    request.transport.write(b"not HTTP\r\n\r\n")
    return await close_connection(request)


async def send_redirect(request):
    return web.Response(status=307, headers={"Location": str(request.url)})


def test_a_scan_continues_past_empty_and_short_pages(fake_table, run):
    pages = [[], ["a"], [], [], ["b", "c"], []]

    async def handler(request):
        page_index = int(request.query.get("NextRowKey", 0))
        continuation = {
            "x-ms-continuation-NextPartitionKey": "p",
            "x-ms-continuation-NextRowKey": str(page_index + 1),
        }
        headers = continuation if page_index + 1 < len(pages) else {}
        return web.json_response({"value": list(map(build_entity, pages[page_index]))}, headers=headers)

    fake_table.respond = handler
    assert [row.key for row in run(fake_table.store.scan("p", ""))] == ["a", "b", "c"]
    assert [row.key for row in run(fake_table.store.scan("p", "", limit=2))] == ["a", "b"]
    assert len(fake_table.requests) == 6 + 5


def test_rows_are_read_by_key_and_concurrently(fake_table, run):
    barrier = asyncio.Barrier(azure.MAX_CONCURRENT_READS)

    async def handler(request):
        await barrier.wait()
        return web.json_response(build_entity(re.search(r"RowKey='(\w+)'", request.path)[1]))

    fake_table.respond = handler
    keys = {f"k{n}" for n in range(2 * azure.MAX_CONCURRENT_READS)}
    assert set(run(fake_table.store.read("p", list(keys)))) == keys
    assert len({id(request.protocol) for request in fake_table.requests}) == azure.MAX_CONCURRENT_READS


@pytest.mark.parametrize(
    ("handler", "cause"),
    [
        (build_error_handler(503, "ServerBusy"), "503 ServerBusy"),
        (build_error_handler(500, "OperationTimedOut"), "500 OperationTimedOut"),
        (build_error_handler(409, "TableBeingDeleted"), "409 TableBeingDeleted"),
        (build_error_handler(403, "AuthorizationPermissionMismatch"), "data role"),
        (send_redirect, "307"),
        (close_connection, "disconnected"),
        (send_invalid_http, "failed"),
    ],
)
def test_a_failed_write_is_sent_once_and_leaks_no_secret(fake_table, run, caplog, handler, cause):
    caplog.set_level(logging.DEBUG)
    fake_table.respond = handler
    with pytest.raises(StoreError, match=cause) as raised:
        run(fake_table.store.commit("p", WRITE))
    assert len(fake_table.requests) == 1
    assert SIGNATURE not in "".join(traceback.format_exception(raised.value)) + caplog.text


def test_a_404_from_another_service_is_not_an_absent_row(fake_table, run):
    async def handler(request):
        return web.Response(status=404, text="No such site.")

    fake_table.respond = handler
    with pytest.raises(StoreError, match="404"):
        run(fake_table.store.read("p", ["a"]))


def test_a_request_without_a_response_times_out(fake_table, run, monkeypatch):
    monkeypatch.setattr(azure, "REQUEST_TIMEOUT_SECONDS", 0.1)
    fake_table.respond = lambda request: asyncio.Event().wait()
    with pytest.raises(StoreError, match=r"(?i)did not respond|timeout"):
        run(fake_table.store.read("p", ["a"]))


def test_after_the_first_a_commit_is_one_request_and_none_is_logged(store, run, caplog):
    caplog.set_level(logging.INFO)
    run(store.commit("p", WRITE))
    assert caplog.records == []
    caplog.set_level(logging.INFO, "toolcrib.storage")
    run(store.commit("p", WRITE))
    assert caplog.text.count("Request URL") == 1


def test_purge_skips_a_row_that_changes_concurrently(store, run):
    async def renew_first(partition, changes):
        del store.commit
        await store.commit("p", [Put("c", {}, ANY_VERSION)])
        return await store.commit(partition, changes)

    run(store.commit("p", [Put(key, {}, None, 1) for key in "abcde"]))
    store.commit = renew_first
    assert run(store.purge("p", 2)) == 4
    assert [row.key for row in run(store.scan("p", ""))] == ["c"]


def test_an_invalid_table_name_is_named(run):
    with pytest.raises(StoreError, match="TOOLCRIB_TABLE must be"):
        run(TableStore({"TOOLCRIB_TABLE": "my-table"}).read("p", ["a"]))


def test_the_sdk_is_not_imported_on_the_event_loop(azurite):
    program = """
import asyncio, sys, threading
slow_imports = []
def record_import(event, arguments):
    on_loop = threading.current_thread() is threading.main_thread()
    packages = ("azure.data", "azure.core.pipeline", "aiohttp")
    if event == "import" and on_loop and arguments[0].startswith(packages):
        slow_imports.append(arguments[0])
sys.addaudithook(record_import)
from toolcrib.storage.store import Put
from toolcrib.storage.azure import TableStore
async def main(store):
    await store.commit("p", [Put("a", {}, "*")])
    await store.read("p", ["a"])
    await store.close()
asyncio.run(main(TableStore({"AzureWebJobsStorage": sys.argv[1]})))
print(slow_imports)
"""
    process = subprocess.run(
        build_python_command("-c", program, azurite), capture_output=True, text=True, timeout=60
    )
    assert (process.stdout.strip(), process.stderr) == ("[]", "")
