import pytest

from tests.importers.openapi.documents import build_suite
from tests.support.backend import Backend, respond
from toolcrib.importers.openapi import cache
from toolcrib.testing import Client


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_DIRECTORY", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def backend():
    with Backend(respond({"ok": True})) as server:
        yield server


@pytest.fixture
def serve(tmp_path, backend):
    """Return a factory of clients for one operation, whose tool is `s_op`."""

    def build_client(*parameters, path="/x", method="post", body=None, **options):
        operation = {"operationId": "op", "parameters": parameters, "requestBody": body}
        return Client(build_suite(tmp_path, f"{backend.url}/v1", {path: {method: operation}}, **options))

    return build_client
