"""Microsoft's storage emulator, and the fixtures that run a test on each kind of store.

Import `azurite` and `backend` into a conftest.py to use them.
"""

import base64
import secrets
import socket
import tempfile
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.node import build_node_command
from tests.support.server import run_process
from toolcrib.config.settings import Settings
from toolcrib.storage import open_queues, open_store

ACCOUNT = "toolcribtests"
FLAGS = ["--disableTelemetry", "--inMemoryPersistence", "--silent", "--skipApiVersionCheck"]


def find_free_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def build_connection_string(key, **ports):
    endpoints = [f"{name.title()}Endpoint=http://127.0.0.1:{port}/{ACCOUNT}" for name, port in ports.items()]
    return ";".join(
        ["DefaultEndpointsProtocol=http", f"AccountName={ACCOUNT}", f"AccountKey={key}", *endpoints]
    )


def generate_account_key():
    return base64.b64encode(secrets.token_bytes(32)).decode()


@contextmanager
def run_azurite():
    """Start blobs, queues and tables on free ports, and yield the connection string."""
    ports = dict(zip(["blob", "queue", "table"], find_free_ports(3), strict=True))
    options = [argument for name, port in ports.items() for argument in (f"--{name}Port", port)]
    command = build_node_command("azurite/dist/src/azurite.js", *FLAGS, *options)
    key = generate_account_key()
    with (
        tempfile.TemporaryDirectory() as directory,
        run_process(command, cwd=directory, env={"AZURITE_ACCOUNTS": f"{ACCOUNT}:{key}"}) as process,
    ):
        process.wait_for("Table service is successfully listening", timeout=60)
        yield build_connection_string(key, **ports)


@pytest.fixture(scope="session")
def azurite():
    """The connection string of an Azurite that lasts for the test run."""
    with run_azurite() as connection:
        yield connection


@pytest.fixture(scope="session", params=["sqlite", "tables"])
def backend(request, tmp_path_factory):
    """A function that returns the environment of a new, empty store, on each kind of store in turn."""
    if request.param == "sqlite":
        return lambda: {"TOOLCRIB_STATE": str(tmp_path_factory.mktemp("state") / "state.db")}
    account = {"TOOLCRIB_STATE": "azure", "AzureWebJobsStorage": request.getfixturevalue("azurite")}
    return lambda: {**account, "TOOLCRIB_TABLE": f"t{secrets.token_hex(8)}"}


def build_settings(environment):
    return Settings(state=environment["TOOLCRIB_STATE"], environment=environment)


def create_store(environment):
    return open_store(build_settings(environment))


def create_queues(environment):
    return open_queues(build_settings(environment))
