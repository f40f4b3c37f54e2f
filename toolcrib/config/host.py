"""The typed form of host.json, and the parser for .NET time spans."""

import math
import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from toolcrib.config.files import AppFileError, read_host_json

DEFAULT_FUNCTION_TIMEOUT_SECONDS = 30 * 60

_MAX_BATCH_SIZE = 32
_TIME_SPAN = re.compile(r"(?:(\d{1,7})[.:])??(\d{1,7}):([0-5]?\d)(?::([0-5]?\d(?:\.\d+)?))?", re.ASCII)


# Named tuples, because creating dataclasses adds measurably to every app's start-up.
class McpConfig(NamedTuple):
    """`extensions.mcp` in host.json."""

    server_name: str | None = None
    server_version: str | None = None
    instructions: str | None = None
    is_anonymous: bool = False
    """Whether `system.webhookAuthorizationLevel` lets requests in without a key."""
    use_absolute_endpoint_uri: bool = False


class QueueConfig(NamedTuple):
    """`extensions.queues` in host.json."""

    message_encoding: Literal["base64", "none"] = "base64"
    batch_size: int = 16
    new_batch_threshold: int = 8
    max_dequeue_count: int = 5
    visibility_timeout_seconds: float = 0
    max_polling_interval_seconds: float = 2
    """The default is that of the Functions host in development. On Azure it is 60."""


class HostConfig(NamedTuple):
    """The parts of host.json that toolcrib and its emulator use."""

    version: str | None = None
    function_timeout_seconds: float = DEFAULT_FUNCTION_TIMEOUT_SECONDS
    """`math.inf` if `functionTimeout` is -1."""
    route_prefix: str = "api"
    """The path prefix of HTTP triggers, without leading or trailing slashes."""
    bundle_id: str | None = None
    bundle_version: str | None = None
    mcp: McpConfig = McpConfig()
    queues: QueueConfig = QueueConfig()

    @classmethod
    def from_json(cls, host_json: Mapping[str, Any]) -> Self:
        """Raises AppFileError, naming the key of an invalid value."""
        root = _Section(host_json)
        route_prefix = root.get_string("extensions.http.routePrefix")
        if route_prefix is None:
            route_prefix = cls().route_prefix
        return cls(
            version=root.get_string("version"),
            function_timeout_seconds=_parse_function_timeout(root),
            route_prefix=route_prefix.strip("/"),
            bundle_id=root.get_string("extensionBundle.id"),
            bundle_version=root.get_string("extensionBundle.version"),
            mcp=_parse_mcp_config(_Section(host_json, "extensions.mcp.")),
            queues=_parse_queue_config(_Section(host_json, "extensions.queues.")),
        )


def load_host_config(directory: Path, environment: Mapping[str, str]) -> HostConfig:
    """The typed form of `read_host_json`. Raises AppFileError."""
    return HostConfig.from_json(read_host_json(directory, environment))


def parse_time_span(text: str) -> timedelta | None:
    """Parse `[d.]hh:mm[:ss[.f]]` as .NET's `TimeSpan.Parse` does, or return None.

    .NET also accepts a bare number, as days. That is rejected here, because its author means seconds.
    """
    match = _TIME_SPAN.fullmatch(text.strip())
    if match is None:
        return None
    days, hours, minutes, seconds = (float(part or 0) for part in match.groups())
    has_three_integers = match[1] is None and match[4] is not None and match[4].isdecimal()
    if hours > 23 and has_three_integers:
        # .NET falls back to d:hh:mm, so 24:00:00 is 24 days.
        days, hours, minutes, seconds = hours, minutes, seconds, 0
    if hours > 23:
        return None
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)


class _Section:
    """Reads values by dotted key. .NET configuration converts every value from its string form."""

    def __init__(self, host_json: Mapping[str, Any], key_prefix: str = "") -> None:
        self._host_json = host_json
        self._key_prefix = key_prefix

    def get_string(self, key: str) -> str | None:
        value: Any = self._host_json
        for segment in (self._key_prefix + key).split("."):
            if not isinstance(value, Mapping):
                return None
            value = value.get(segment)
        return None if value is None else str(value)

    def get_keyword(self, key: str) -> str:
        """Return the value stripped and in lower case, or "" if it is missing."""
        return (self.get_string(key) or "").strip().lower()

    def get_integer(self, key: str, default: int, *, minimum: int, maximum: int = 2**31 - 1) -> int:
        text = self.get_keyword(key) or str(default)
        if not re.fullmatch(r"\d{1,10}", text) or not minimum <= int(text) <= maximum:
            raise self.build_error(key, f"an integer from {minimum} to {maximum}")
        return int(text)

    def get_seconds(self, key: str, default: float) -> float:
        text = self.get_string(key)
        if text is None:
            return default
        duration = parse_time_span(text)
        if duration is None:
            raise self.build_error(key, 'a time span such as "00:10:00"')
        return duration.total_seconds()

    def build_error(self, key: str, expected: str) -> AppFileError:
        actual = self.get_string(key)
        return AppFileError(f"{self._key_prefix}{key} in host.json must be {expected}; got {actual!r}.")


def _parse_function_timeout(root: _Section) -> float:
    if root.get_keyword("functionTimeout") == "-1":
        return math.inf
    return root.get_seconds("functionTimeout", DEFAULT_FUNCTION_TIMEOUT_SECONDS)


def _parse_mcp_config(section: _Section) -> McpConfig:
    return McpConfig(
        server_name=section.get_string("serverName"),
        server_version=section.get_string("serverVersion"),
        instructions=section.get_string("instructions"),
        # .NET also accepts the enum member's number.
        is_anonymous=section.get_keyword("system.webhookAuthorizationLevel") in ("anonymous", "0"),
        use_absolute_endpoint_uri=section.get_keyword("messageOptions.useAbsoluteUriForEndpoint") == "true",
    )


def _parse_queue_config(section: _Section) -> QueueConfig:
    defaults = QueueConfig()
    encoding = section.get_keyword("messageEncoding") or defaults.message_encoding
    if encoding not in ("base64", "none"):
        raise section.build_error("messageEncoding", "base64 or none")
    batch_size = section.get_integer("batchSize", defaults.batch_size, minimum=1, maximum=_MAX_BATCH_SIZE)
    return QueueConfig(
        message_encoding="none" if encoding == "none" else "base64",
        batch_size=batch_size,
        new_batch_threshold=section.get_integer("newBatchThreshold", batch_size // 2, minimum=0),
        max_dequeue_count=section.get_integer("maxDequeueCount", defaults.max_dequeue_count, minimum=1),
        visibility_timeout_seconds=section.get_seconds(
            "visibilityTimeout", defaults.visibility_timeout_seconds
        ),
        max_polling_interval_seconds=section.get_seconds(
            "maxPollingInterval", defaults.max_polling_interval_seconds
        ),
    )
