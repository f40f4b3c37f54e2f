import pytest

from tests.importers.upstream.scripted import serve_upstream


@pytest.fixture
def upstream(tmp_path):
    with serve_upstream(tmp_path) as server:
        yield server
