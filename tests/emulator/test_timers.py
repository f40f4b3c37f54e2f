import re
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cli.sample import write_app
from tests.support.server import serve
from toolcrib.emulator.listeners import parse_schedule

pytestmark = pytest.mark.slow

APP = """\
import asyncio, logging
import azure.functions as func

app = func.FunctionApp()

@app.timer_trigger(arg_name="timer", schedule="%EVERY%")
async def slow(timer: func.TimerRequest) -> None:
    logging.info("slow begins")
    await asyncio.sleep(1.3)
    logging.info("slow ends")
    raise ValueError("boom")

@app.timer_trigger(arg_name="timer", schedule="0 0 0 29 2 *", run_on_startup=True)
def eager(timer):
    logging.info("eager ran, past_due=%s", timer.past_due)

@app.timer_trigger(arg_name="timer", schedule="0 0 25 * * *")
def broken(timer): ...
"""
SATURDAY = datetime.fromisoformat("2027-01-02T16:04:30.5Z")


def test_timers_run_one_at_a_time_and_continue_after_a_failure(tmp_path):
    with serve(write_app(tmp_path, APP), env={"EVERY": "* * * * * *"}) as server:
        server.wait_for("(?s)slow begins.*slow begins")
    assert re.findall("INFO root: slow (begins|ends)", server.stderr)[:3] == ["begins", "ends", "begins"]
    assert "Function 'slow' failed" in server.stderr
    assert server.stderr.count("eager ran, past_due=False") == 1
    assert re.search("'broken' is skipped.*'25' is not from 0 to 23", server.stderr)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("0 */5 * * * *", "2027-01-02T16:05:00"),
        ("5/20 * * * * *", "2027-01-02T16:04:45"),
        ("30 9 * * Mon-FRI", "2027-01-04T09:30:00"),
        ("0 0 7,18 * * *", "2027-01-02T18:00:00"),
        ("0 0 0 13 * 5", "2027-08-13T00:00:00"),
        ("0 0 0 29 February *", "2028-02-29T00:00:00"),
        ("00:01:00", "2027-01-02T16:05:30.5"),
        ("1.00:00:00", "2027-01-03T16:04:30.5"),
        ("24:00:00", "2027-01-26T16:04:30.5"),
    ],
)
def test_the_next_occurrence(schedule, expected):
    assert parse_schedule(schedule)(SATURDAY) == datetime.fromisoformat(expected + "Z")


@pytest.mark.parametrize("schedule", ["", "daily", "00:00:00", "0 0 0 L * *", "0 0 0 30 2 *", "%NOT_SET%"])
def test_an_invalid_schedule_is_rejected(schedule):
    with pytest.raises(ValueError, match="its schedule"):
        parse_schedule(schedule)(SATURDAY)


@given(st.integers(1, 59), st.integers(1, 59), st.integers(0, 10**6))
def test_no_occurrence_is_skipped(seconds, minutes, offset):
    start = SATURDAY.replace(microsecond=0) + timedelta(seconds=offset)
    candidates = (start + timedelta(seconds=step) for step in range(1, 3601))
    expected = next(
        candidate for candidate in candidates if candidate.second % seconds == 0 == candidate.minute % minutes
    )
    assert parse_schedule(f"*/{seconds} */{minutes} * * * *")(start) == expected
