import subprocess
import sys
from unittest.mock import Mock

import pytest
from azure.core.credentials import AzureSasCredential

from tests.support import build_python_command
from toolcrib.http import credentials
from toolcrib.storage.azure import Account, ClientCache
from toolcrib.storage.store import StoreError

SETTING = "AzureWebJobsStorage"
CONNECTION_STRING = (
    "DefaultEndpointsProtocol=https;AccountName=shop;AccountKey=c2VjcmV0;EndpointSuffix=core.windows.net"
)


@pytest.mark.parametrize(
    ("environment", "url"),
    [
        (
            {SETTING: CONNECTION_STRING, f"{SETTING}__accountName": "other"},
            "https://shop.table.core.windows.net",
        ),
        ({SETTING.upper(): f" {CONNECTION_STRING};\r\n"}, "https://shop.table.core.windows.net"),
        ({SETTING: "usedevelopmentstorage=True;"}, "http://127.0.0.1:10002/devstoreaccount1"),
    ],
)
def test_a_connection_string_is_read_in_any_case_and_with_whitespace(environment, url):
    account = Account.from_environment(environment, "table")
    assert account.create_client("things").url == url
    assert "c2VjcmV0" not in repr(account)


@pytest.mark.parametrize("service", ["table", "queue"])
def test_an_identity_is_used_without_a_connection_string(service, monkeypatch):
    client_ids = []
    monkeypatch.setattr(
        credentials, "build_azure_credential", lambda id_: client_ids.append(id_) or AzureSasCredential("x")
    )
    by_name = {SETTING: "", f"{SETTING}__ACCOUNTNAME": "shop"}
    by_uri = {
        f"{SETTING}__{service}ServiceUri": f"https://shop.{service}.core.usgovcloudapi.net/",
        f"{SETTING}__credential": "ManagedIdentity",
        f"{SETTING}:clientid": "the-client",
    }
    urls = [
        Account.from_environment(environment, service).create_client("things").url
        for environment in (by_name, by_name | by_uri)
    ]
    assert [url.split("/")[2] for url in urls] == [
        f"shop.{service}.core.windows.net",
        f"shop.{service}.core.usgovcloudapi.net",
    ]
    assert client_ids == [None, "the-client"]


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({f"{SETTING}__blobServiceUri": "https://shop.blob.core.windows.net"}, "__tableServiceUri"),
        ({f"{SETTING}__accountName": "shop.example/"}, "letters and digits"),
        ({f"{SETTING}__tableServiceUri": "http://shop.example"}, "https URL"),
        ({f"{SETTING}__accountName": "shop", f"{SETTING}__credential": "c2VjcmV0"}, "managedidentity"),
        ({SETTING: "c2VjcmV0"}, "does not describe a storage account"),
        ({SETTING: "AccountKey=c2VjcmV0"}, "does not describe a storage account"),
    ],
)
def test_an_invalid_setting_is_named_without_its_value(environment, cause):
    with pytest.raises(StoreError, match=cause) as raised:
        Account.from_environment(environment, "table").create_client("things")
    assert "c2VjcmV0" not in str(raised.value)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "azure.data.tables.aio", None)
    with pytest.raises(StoreError, match="pip install azure-data-tables"):
        Account.from_environment({SETTING: CONNECTION_STRING}, "table").create_client("things")


# The table client's thread pauses while it holds the module lock of azure.core. A second thread then takes
# the lock of azure.core.exceptions and waits for azure.core, which itself imports azure.core.exceptions.
CONCURRENT_IMPORT_PROGRAM = """
import asyncio, sys, threading, time
from toolcrib.storage.azure import AzureQueues, TableStore
from toolcrib.storage.store import Put

is_paused = threading.Event()

def pause_core_import(event, arguments):
    if event == "import" and arguments[0].startswith("azure.core.") and not is_paused.is_set():
        is_paused.set()
        time.sleep(1)

async def main(environment, second_importer):
    store, queues = TableStore(environment), AzureQueues(environment)

    async def import_concurrently():
        assert await asyncio.to_thread(is_paused.wait, 30)
        if second_importer == "queue client":
            await queues.put("imports", "text")
        else:
            await asyncio.to_thread(__import__, "azure.core.exceptions")

    await asyncio.gather(store.commit("p", [Put("a", {}, "*")]), import_concurrently())
    print(list(await store.read("p", ["a", "absent"])))
    await store.close()
    await queues.close()

sys.addaudithook(pause_core_import)
asyncio.run(main({"AzureWebJobsStorage": sys.argv[1], "TOOLCRIB_TABLE": "imports"}, sys.argv[2]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("second_importer", ["queue client", "tool"])
def test_concurrent_sdk_imports_do_not_deadlock(azurite, second_importer):
    command = build_python_command("-c", CONCURRENT_IMPORT_PROGRAM, azurite, second_importer)
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (process.stderr, process.stdout.strip()) == ("", "['a']")


def test_a_client_is_cached_but_a_failure_to_create_it_is_not(run):
    create_client = Mock(side_effect=[OSError("Too many open files"), "client"])
    clients = ClientCache(create_client)
    with pytest.raises(OSError, match="Too many open files"):
        run(clients.get("things"))
    assert [run(clients.get("things")) for _ in range(2)] == ["client", "client"]
    assert create_client.call_count == 2
