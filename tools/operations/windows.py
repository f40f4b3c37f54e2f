"""Change windows. A window is open while the local time of its zone is inside it."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, tzinfo

MINUTES_PER_DAY = 24 * 60
MINUTES_PER_WEEK = 7 * MINUTES_PER_DAY


class Schedule:
    """A weekly pattern, from (weekday, start, end) in minutes. Monday is 0; windows may touch or overlap."""

    def __init__(self, windows: Iterable[tuple[int, int, int]], zone: tzinfo) -> None:
        self._zone = zone
        week = bytearray(MINUTES_PER_WEEK)
        for weekday, start, end in windows:
            for minute in range(start, end if end > start else end + MINUTES_PER_DAY):
                week[(weekday * MINUTES_PER_DAY + minute) % MINUTES_PER_WEEK] = True
        self._two_weeks = bytes(week * 2)  # So that a search can run past Sunday night.

    def is_open(self, instant: datetime) -> bool:
        return bool(self._two_weeks[self._get_minute_of_week(instant)])

    def find_next_transition(self, instant: datetime) -> datetime | None:
        """Return the local time at which it next opens or closes, or None if it never does."""
        was_open = self.is_open(instant)
        if (not was_open) not in self._two_weeks:
            return None
        instant = instant.astimezone(UTC).replace(second=0, microsecond=0)
        while self.is_open(instant) == was_open:
            minute = self._get_minute_of_week(instant)
            step = min(self._two_weeks.index(not was_open, minute) - minute, MINUTES_PER_DAY)
            # A change of UTC offset can skip into or out of a window, so the step shrinks near one.
            while step > 1 and self._get_utc_offset(
                instant + timedelta(minutes=step)
            ) != self._get_utc_offset(instant):
                step //= 2
            instant += timedelta(minutes=step)
        return instant.astimezone(self._zone)

    def _get_minute_of_week(self, instant: datetime) -> int:
        local = instant.astimezone(self._zone)
        return local.weekday() * MINUTES_PER_DAY + local.hour * 60 + local.minute

    def _get_utc_offset(self, instant: datetime) -> timedelta | None:
        return instant.astimezone(self._zone).utcoffset()
