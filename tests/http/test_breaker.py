from contextlib import suppress
from datetime import timedelta

import pytest

from toolcrib import Breaker, ToolError


@pytest.fixture
def now():
    return [0]


@pytest.fixture(params=[30, timedelta(seconds=30)])
def breaker(request, now):
    return Breaker("the shop", failures=2, reset_seconds=request.param, clock=lambda: now[0])


def record_failure(breaker, code="UNAVAILABLE"):
    with suppress(ToolError), breaker.guard():
        raise ToolError(code, "No.")


def catch_rejection(breaker):
    with pytest.raises(ToolError) as raised, breaker.guard():
        pass
    return raised.value


def test_only_consecutive_transient_failures_open_it(breaker):
    for code in ("UNAVAILABLE", "NOT_FOUND", "TIMEOUT"):
        record_failure(breaker, code)
    assert breaker.state == "closed"
    record_failure(breaker)
    error = catch_rejection(breaker)
    assert (error.code, error.retry_after_seconds, error.no_effect) == ("UNAVAILABLE", 30, True)


def test_only_one_probe_runs_at_a_time(breaker, now):
    record_failure(breaker)
    record_failure(breaker)
    now[0] = 30
    record_failure(breaker)
    assert catch_rejection(breaker).retry_after_seconds == 30
    now[0] = 60
    with breaker.guard():
        catch_rejection(breaker)
    assert breaker.state == "closed"


def test_a_slow_success_from_before_it_opened_does_not_close_it(breaker):
    with breaker.guard():
        record_failure(breaker)
        record_failure(breaker)
    assert breaker.state == "open"
