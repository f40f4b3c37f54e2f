"""The field types of operations.toml. Each validation error shows the expected format."""

import re
from datetime import time
from typing import Annotated, Any
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator, PlainValidator

from tools.operations.models import NAME_PATTERN

_WEEKDAY_NAMES = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"]
_RESOURCE_ID_PREFIX = r"/subscriptions/[\w-]+/resourceGroups/[\w.()-]+/providers"


def _build_pattern_validator(pattern: str, advice: str) -> AfterValidator:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(validate_text)


def _parse_weekday(value: Any) -> int:
    text = str(value).strip().lower()
    for number, day in enumerate(_WEEKDAY_NAMES):
        if len(text) >= 3 and day.startswith(text):
            return number
    raise ValueError('write one day, such as "Mon" or "Monday"')


def _parse_minute_of_day(value: Any) -> int:
    text = value.isoformat() if isinstance(value, time) else str(value).strip()
    match = re.fullmatch(r"(\d?\d):([0-5]\d)(:00)?", text)
    if not match or (minute := int(match[1]) * 60 + int(match[2])) > 24 * 60:
        raise ValueError('write a time from "00:00" to "24:00"')
    return minute


def _parse_time_zone(value: Any) -> ZoneInfo:
    try:
        return ZoneInfo(str(value))
    except KeyError, ValueError, OSError:
        for name in available_timezones():
            if name.lower() == str(value).strip().lower():
                return ZoneInfo(name)
    raise ValueError('write an IANA time zone, such as "Europe/Paris" or "UTC"')


def _validate_url(text: str) -> str:
    parts = urlsplit(text.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.port == 0:
        raise ValueError('write a URL with no password, such as "https://example.com/healthz"')
    return parts.geturl()


Weekday = Annotated[int, PlainValidator(_parse_weekday)]
MinuteOfDay = Annotated[int, PlainValidator(_parse_minute_of_day)]
Zone = Annotated[ZoneInfo, PlainValidator(_parse_time_zone)]
Url = Annotated[str, AfterValidator(_validate_url)]
Name = Annotated[
    str, _build_pattern_validator(NAME_PATTERN, "write the name in lower-case letters, digits, - and _")
]
ResourceId = Annotated[
    str,
    _build_pattern_validator(
        rf"(?i){_RESOURCE_ID_PREFIX}(/\w[\w.()-]*)+",
        'write it like "/subscriptions/ID/resourceGroups/GROUP/providers/NAMESPACE/TYPE/NAME"',
    ),
]
JobResourceId = Annotated[
    str,
    _build_pattern_validator(
        rf"(?i){_RESOURCE_ID_PREFIX}/Microsoft\.App/jobs/[\w-]+",
        'write it like "/subscriptions/ID/resourceGroups/GROUP/providers/Microsoft.App/jobs/NAME"',
    ),
]
