import pytest

from tests.support.azurite import azurite, backend  # noqa: F401


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    """The file in which the app records each execution."""
    path = tmp_path / "ledger.txt"
    path.touch()
    monkeypatch.setenv("LEDGER", str(path))
    return path
