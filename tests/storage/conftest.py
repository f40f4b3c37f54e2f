import asyncio

import pytest

from tests.support.azurite import azurite, backend, create_store  # noqa: F401


@pytest.fixture
def run():
    """A function that runs an awaitable on this test's event loop."""
    with asyncio.Runner() as runner:
        yield lambda awaitable: runner.run(asyncio.wait_for(awaitable, 60))


@pytest.fixture
def store(backend, run):  # noqa: F811
    store = create_store(backend())
    yield store
    run(store.close())
