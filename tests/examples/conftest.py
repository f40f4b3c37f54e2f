from types import SimpleNamespace

import pytest

from tests.support import run_cli
from tests.support.server import serve


@pytest.fixture
def shop(shipped_app, tmp_path):
    """The shipped app behind a key, with new state, and an administrator who can `approve`."""
    state = str(tmp_path / "state.db")
    settings = {"TOOLCRIB_STATE": state, "TOOLCRIB_KEY_ROLES": "orders.write"}

    def approve(approval_id):
        assert run_cli("approvals", "approve", approval_id, "--yes", "--state", state).returncode == 0

    with serve(shipped_app, "--key", "the-shop-key", env=settings) as server:
        yield SimpleNamespace(url=server.url, key="the-shop-key", approve=approve)
