"""Runs timer and queue triggers for the lifetime of the server."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, time, timedelta
from typing import TYPE_CHECKING

from azure.functions.meta import Datum

from toolcrib.config.host import parse_time_span
from toolcrib.config.settings import Settings
from toolcrib.emulator.errors import FunctionError
from toolcrib.emulator.function import Function

if TYPE_CHECKING:
    from toolcrib.storage.queues import Queues

logger = logging.getLogger("toolcrib.host")

# The event loop's clock may stop during system suspend, so long waits recheck the wall clock.
_MAX_SLEEP_SECONDS = 30
_PAST_DUE_SECONDS = 5

type Schedule = Callable[[datetime], datetime]
"""Returns the first occurrence after the given time."""

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_WEEKDAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")
_CRON_FIELDS = ((0, 59, ()), (0, 59, ()), (0, 23, ()), (1, 31, ()), (1, 12, _MONTHS), (0, 6, _WEEKDAYS))
_CRON_ITEM = re.compile(r"(?:\*|(\w+)(?:-(\w+))?)(?:/(\d+))?")
_MAX_SEARCH_DAYS = 41 * 366  # For a 29 February on a given day of the week.


class Listeners:
    """One task for each timer or queue trigger. A function with an invalid binding is logged and skipped."""

    def __init__(
        self, functions: Iterable[Function], settings: Settings, get_app_queues: Callable[[], Queues] | None
    ) -> None:
        self._get_app_queues = get_app_queues
        self._functions = [
            function for function in functions if function.trigger["type"] in ("queueTrigger", "timerTrigger")
        ]
        self._settings = settings
        self._stop_event = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [asyncio.create_task(self._run_listener(function)) for function in self._functions]

    async def stop(self, timeout_seconds: float) -> None:
        """Start no more invocations, and wait up to `timeout_seconds` for the running ones."""
        self._stop_event.set()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout_seconds)

    async def _run_listener(self, function: Function) -> None:
        try:
            if function.trigger["type"] == "timerTrigger":
                await _listen_to_timer(function, self._stop_event)
            else:
                await self._listen_to_queue(function)
        except ValueError as error:
            logger.warning("Function '%s' is skipped: %s.", function.name, error)
        except Exception:
            logger.exception("The trigger of function '%s' has stopped.", function.name)

    async def _listen_to_queue(self, function: Function) -> None:
        # An app without queue triggers never loads the storage package.
        from toolcrib.emulator.queue_triggers import QueueListener

        app_queues = self._get_app_queues() if self._get_app_queues else None
        queue_name = _expand_settings(str(function.trigger.get("queueName")), "queue name").lower()
        await QueueListener(function, queue_name, self._settings, app_queues).run(self._stop_event)


async def _listen_to_timer(function: Function, stop_event: asyncio.Event) -> None:
    """Invoke `function` on its schedule. Occurrences that fall within an invocation are skipped."""
    get_next = parse_schedule(str(function.trigger.get("schedule")))
    due = datetime.now(UTC)
    if str(function.trigger.get("runOnStartup")).lower() != "true":
        due = get_next(due)
    while not stop_event.is_set():
        delay = (due - datetime.now(UTC)).total_seconds()
        if delay > 0:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop_event.wait(), min(delay, _MAX_SLEEP_SECONDS))
            continue
        timer = {"Schedule": {"AdjustForDST": True}, "IsPastDue": -delay > _PAST_DUE_SECONDS}
        with contextlib.suppress(FunctionError):
            await function.invoke(Datum(json.dumps(timer), "json"))
        now = datetime.now(UTC)
        due = get_next(due)
        if due <= now:
            due = get_next(now)


def parse_schedule(text: str) -> Schedule:
    """Parse an NCRONTAB expression or a time span, after expanding `%NAME%`. Raises ValueError."""
    text = _expand_settings(text, "schedule")
    try:
        interval = parse_time_span(text)
        if interval is None:
            return _parse_cron(text.lower().split())
        if not interval:
            raise ValueError("the time span is zero")
        return lambda after: after + interval
    except ValueError as error:
        raise ValueError(f"its schedule '{text}' is not valid: {error}") from None


def _expand_settings(text: str, field_name: str) -> str:
    """Replace each `%NAME%` in a binding's field with that environment variable. Raises ValueError."""
    try:
        return re.sub(r"%([^%]+)%", lambda found: os.environ[found[1]], text)
    except KeyError as missing:
        raise ValueError(
            f"its {field_name} refers to the setting {missing.args[0]}, which is not set"
        ) from None


def _parse_cron(fields: list[str]) -> Schedule:
    if len(fields) not in (5, 6):
        raise ValueError("expected second, minute, hour, day, month and day of the week, or hh:mm:ss")
    seconds, minutes, hours, days, months, weekdays = (
        _parse_cron_field(field, *limits)
        for field, limits in zip(["0", *fields][-6:], _CRON_FIELDS, strict=True)
    )

    def get_next(after: datetime) -> datetime:
        for offset in range(_MAX_SEARCH_DAYS):
            day = after.date() + timedelta(offset)
            # Unlike cron, NCRONTAB requires both the day and the day of the week to match.
            if day.month in months and day.day in days and day.isoweekday() % 7 in weekdays:
                now = (-1,) if offset else (after.hour, after.minute, after.second)
                times = itertools.product([hour for hour in hours if hour >= now[0]], minutes, seconds)
                if found := next((candidate for candidate in times if candidate > now), None):
                    return datetime.combine(day, time(*found), after.tzinfo)
        raise ValueError("its schedule matches no date")

    return get_next


def _parse_cron_field(field: str, low: int, high: int, names: Sequence[str]) -> list[int]:
    def parse_value(token: str) -> int:
        named_values = (value for value, name in enumerate(names, low) if name.startswith(token))
        value = int(token) if token.isdecimal() else next(named_values, -1)
        if not low <= value <= high:
            raise ValueError(f"'{token}' is not from {low} to {high}")
        return value

    values: set[int] = set()
    for item in field.split(","):
        parts = _CRON_ITEM.fullmatch(item)
        if parts is None:
            raise ValueError(f"'{item}' is not a value, a range or a step")
        first, last, step = parts.groups()
        start = parse_value(first) if first else low
        if last:
            end = parse_value(last)
        elif step or not first:
            end = high
        else:
            end = start
        values.update(range(min(start, end), max(start, end) + 1, int(step or 1) or 1))
    return sorted(values)
