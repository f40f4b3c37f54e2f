import asyncio

import pytest

from tests.support.backend import Backend, respond
from toolcrib.testing import Client
from tools.operations import backends, health, suite


@pytest.mark.parametrize(
    "failing_step",
    [
        respond(status=503),
        respond({"status": "error"}),
        respond({"status": "OUT_OF_SERVICE"}),
        respond("Unavailable"),
    ],
)
def test_a_failing_service_is_probed_on_every_call_until_it_recovers(failing_step):
    with Backend(*[failing_step] * 7, respond()) as service:
        result = [asyncio.run(health.probe_url(service.url))[0] for _ in range(8)]
    assert result == [*["unavailable"] * 7, "available"]


def test_failing_health_checks_have_no_breaker_to_open_against_restarts():
    assert asyncio.run(backends.resource_manager()).breaker is None


@pytest.fixture
def client(monkeypatch, tmp_path):
    (tmp_path / "operations.toml").write_text('services.this-app.own_path = "/api/health"')
    monkeypatch.setenv("OPERATIONS_FILE", str(tmp_path / "operations.toml"))
    monkeypatch.delenv("WEBSITE_HOSTNAME", raising=False)
    return Client(suite)


def test_the_app_is_probed_at_its_own_address(client, monkeypatch):
    with Backend(respond({"status": "ok"})) as app:
        monkeypatch.setenv("WEBSITE_HOSTNAME", app.url.removeprefix("http://"))
        assert client.call("get_service_status", service="this-app").data["status"] == "available"
    assert [request.path for request in app.requests] == ["/api/health"]


def test_an_app_that_is_not_served_says_so(client):
    result = client.call("get_service_status", service="this-app").data
    assert result["status"] == "unknown"
    assert "not being served" in result["detail"]


def test_a_path_that_would_change_the_host_name_is_refused(client, tmp_path):
    (tmp_path / "operations.toml").write_text('services.this-app.own_path = "api/health"')
    assert "/api/health" in client.call("get_service_status", service="this-app").error["message"]
