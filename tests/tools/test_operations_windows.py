from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tools.operations.windows import MINUTES_PER_DAY, Schedule

# Each zone with a day on which its clocks change: by an hour, by half an hour, at midnight, by a whole day.
OFFSET_CHANGES = [
    ("Europe/Paris", "2027-03-28"),
    ("Europe/Paris", "2027-10-31"),
    ("America/New_York", "2027-11-07"),
    ("Australia/Lord_Howe", "2027-04-04"),
    ("America/Santiago", "2026-09-06"),
    ("Pacific/Apia", "2011-12-30"),
]
QUARTER_HOUR = timedelta(minutes=15)
times = (st.integers(0, 16) | st.integers(0, 95)).map(lambda quarters: quarters * 15)
windows = st.tuples(st.just(6) | st.integers(0, 6), times, times).filter(
    lambda window: window[1] != window[2]
)


def is_in_window(window, local):
    day, start, end = window
    minute, today = local.hour * 60 + local.minute, local.weekday()
    if start < end:
        return today == day and start <= minute < end
    return (today == day and minute >= start) or (today == (day + 1) % 7 and minute < end)


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.lists(windows, min_size=1, max_size=3), st.sampled_from(OFFSET_CHANGES), st.integers(-200, 50))
def test_the_schedule_matches_a_brute_force_scan(windows, change, quarters):
    zone = ZoneInfo(change[0])
    now = datetime.fromisoformat(change[1]).replace(tzinfo=UTC) + quarters * QUARTER_HOUR
    instants = [now + step * QUARTER_HOUR for step in range(15 * 96)]
    states = [
        any(is_in_window(window, instant.astimezone(zone)) for window in windows) for instant in instants
    ]
    schedule = Schedule(windows, zone)

    offset_now = now + timedelta(seconds=77)
    assert schedule.is_open(offset_now) == states[0]
    assert schedule.find_next_transition(offset_now).astimezone(UTC) == instants[states.index(not states[0])]


@pytest.mark.parametrize(
    ("end", "opens"), [(240, "2027-03-28T03:00:00+02:00"), (170, "2027-04-04T02:30:00+02:00")]
)
def test_a_window_that_starts_in_the_skipped_hour(end, opens):
    schedule = Schedule([(6, 150, end)], ZoneInfo("Europe/Paris"))
    assert schedule.find_next_transition(datetime(2027, 3, 27, tzinfo=UTC)).isoformat() == opens


@pytest.mark.parametrize("days", [0, 7])
def test_always_and_never_have_no_next_change(days):
    schedule = Schedule([(day, 0, MINUTES_PER_DAY) for day in range(days)], UTC)
    now = datetime(2027, 1, 1, tzinfo=UTC)
    assert (schedule.is_open(now), schedule.find_next_transition(now)) == (bool(days), None)
