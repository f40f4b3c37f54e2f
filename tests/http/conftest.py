import pytest

from tests.support.backend import Backend, respond
from toolcrib import HttpClient


class StaticCredential:
    async def headers(self):
        return {"Authorization": "Bearer token"}


@pytest.fixture
def backend():
    with Backend(respond({})) as backend:
        yield backend


@pytest.fixture
def http(backend):
    return HttpClient(f"{backend.url}/v1/", credential=StaticCredential(), name="the shop")
