"""How HttpClient uses the deadline and the side effect tracker of the current call."""

import pytest

from tests.support.backend import (
    reserve_unreachable_url,
    reset_connection,
    respond,
    send_invalid_http,
    stall,
    throttle,
)
from toolcrib import HttpClient, Suite
from toolcrib.testing import Client

pytestmark = pytest.mark.slow


def build_client(send_request, effect="write", **options):
    suite = Suite("bank")

    @suite.tool(effect=effect, **options)
    async def pay() -> str:
        """Pay."""
        await send_request()
        return "paid"

    return Client(suite)


def call_and_get_error_code(client):
    return (client.call("pay").error or {}).get("error")


@pytest.mark.parametrize(
    ("step", "error_code"),
    [
        (respond(status=400), "INVALID_ARGUMENT"),
        (respond(status=401), "FORBIDDEN"),
        (respond(status=409), "PRECONDITION_FAILED"),
        (throttle(0), "RATE_LIMITED"),
    ],
)
def test_a_rejected_write_can_be_repeated(backend, step, error_code):
    backend.on("*", step, respond())
    client = build_client(HttpClient(backend.url).post)
    assert [call_and_get_error_code(client) for _ in range(3)] == [error_code, None, "DUPLICATE_CALL"]
    assert len(backend.requests) == 2


@pytest.mark.parametrize(
    "step",
    [
        *(respond(status=status) for status in (408, 500, 503, 504)),
        respond(status=302, headers={"Location": "/"}),
        reset_connection,
        send_invalid_http(),
    ],
)
def test_any_other_failure_of_a_write_is_unknown(backend, step):
    backend.on("*", step, respond())
    client = build_client(HttpClient(backend.url).post)
    assert [call_and_get_error_code(client), call_and_get_error_code(client)] == ["OUTCOME_UNKNOWN"] * 2
    assert len(backend.requests) == 1


def test_a_write_that_was_never_sent_is_released_even_once_the_breaker_opens():
    with reserve_unreachable_url() as url:
        http = HttpClient(url)
        client = build_client(http.post)
        assert [call_and_get_error_code(client) for _ in range(7)] == ["UNAVAILABLE"] * 7
    assert http.breaker.state == "open"


def test_a_failed_credential_sends_nothing(backend):
    class FailingCredential:
        async def headers(self):
            raise RuntimeError("no token")

    client = build_client(HttpClient(backend.url, credential=FailingCredential()).post)
    assert [call_and_get_error_code(client), call_and_get_error_code(client)] == ["UNAVAILABLE"] * 2
    assert backend.requests == []


def test_a_write_outlives_the_deadline_and_settles_its_claim(backend):
    backend.on("*", stall(then=respond()))
    client = build_client(HttpClient(backend.url).post, timeout=1)
    assert call_and_get_error_code(client) == "OUTCOME_UNKNOWN"
    backend.release()
    client.finish()
    assert call_and_get_error_code(client) == "DUPLICATE_CALL"
    assert len(backend.requests) == 1


def test_a_read_ends_at_the_deadline(backend):
    backend.on("*", stall())
    assert (
        call_and_get_error_code(build_client(HttpClient(backend.url, timeout=600).get, "read", timeout=0.1))
        == "TIMEOUT"
    )


def test_a_read_is_retried_when_throttled_and_not_when_rejected(backend):
    backend.on("*", throttle(0), respond([], 403))
    assert call_and_get_error_code(build_client(HttpClient(backend.url).get, "read")) == "FORBIDDEN"
    assert len(backend.requests) == 2
