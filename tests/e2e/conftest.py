import secrets
from types import SimpleNamespace

import pytest

from tests.support.server import serve


@pytest.fixture(scope="session")
def anonymous_app(shipped_app):
    """The shipped app, with no key."""
    with serve(shipped_app) as server:
        yield SimpleNamespace(url=server.url, headers={})


@pytest.fixture(scope="session")
def keyed_app(shipped_app):
    """The shipped app, requiring a key."""
    key = secrets.token_hex(16)
    with serve(shipped_app, "--key", key) as server:
        yield SimpleNamespace(url=server.url, key=key, headers={"x-functions-key": key})


@pytest.fixture(params=["anonymous_app", "keyed_app"])
def app(request):
    """The shipped app's `url`, and the `headers` that a client must send."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def anyio_backend():
    return "asyncio"
