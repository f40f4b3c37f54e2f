import pytest

from tests.proof.harness import PaymentHarness
from tests.support.azurite import azurite, backend  # noqa: F401
from toolcrib.writes import execution


@pytest.fixture(autouse=True)
def _disable_retry_delays(monkeypatch):
    monkeypatch.setattr(execution, "_RETRY_DELAYS_SECONDS", (0, 0, 0))


@pytest.fixture
def harness(backend):  # noqa: F811
    harness = PaymentHarness(backend())
    yield harness
    harness.close()
