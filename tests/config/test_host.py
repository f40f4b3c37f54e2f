import json
from datetime import timedelta

import pytest

from toolcrib.config.files import AppFileError
from toolcrib.config.host import HostConfig, McpConfig, QueueConfig, load_host_config, parse_time_span


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("00:10:00", timedelta(minutes=10)),
        (" 6:12 ", timedelta(hours=6, minutes=12)),
        ("23:59:59.5", timedelta(hours=24, seconds=-0.5)),
        ("1.02:03", timedelta(days=1, hours=2, minutes=3)),
        ("1.02:03:04", timedelta(days=1, hours=2, minutes=3, seconds=4)),
        ("1:02:03:04", timedelta(days=1, hours=2, minutes=3, seconds=4)),
        ("24:00:00", timedelta(days=24)),
        ("48:01:02", timedelta(days=48, hours=1, minutes=2)),
    ],
)
def test_time_spans_are_parsed_as_dotnet_parses_them(text, expected):
    assert parse_time_span(text) == expected


@pytest.mark.parametrize("text", ["", "30", "10m", "24:00", "00:60:00", "68:49:05", "1.24:00:00", "-0:01"])
def test_an_invalid_time_span_is_rejected(text):
    assert parse_time_span(text) is None


def test_a_missing_file_gives_the_defaults(tmp_path):
    assert load_host_config(tmp_path, {}) == HostConfig()


def test_values_are_typed_and_the_environment_overrides_them(tmp_path):
    extensions = {
        "HTTP": {"RoutePrefix": "/v1/"},
        "mcp": {"serverName": "orders", "system": {"webhookAuthorizationLevel": "System"}},
        "queues": {"messageEncoding": "None", "batchSize": "4", "visibilityTimeout": "00:00:30"},
    }
    (tmp_path / "host.json").write_text(json.dumps({"version": 2.0, "Extensions": extensions}))
    environment = {"AzureFunctionsJobHost__extensions__mcp__system__webhookAuthorizationLevel": "Anonymous"}

    assert load_host_config(tmp_path, environment) == HostConfig(
        version="2.0",
        route_prefix="v1",
        mcp=McpConfig(server_name="orders", is_anonymous=True),
        queues=QueueConfig(
            message_encoding="none", batch_size=4, new_batch_threshold=2, visibility_timeout_seconds=30
        ),
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [("batchSize", 33), ("maxDequeueCount", 0), ("messageEncoding", "utf8"), ("visibilityTimeout", 30)],
)
def test_an_invalid_queue_option_is_named(key, value):
    with pytest.raises(AppFileError, match=f"queues.{key} in host.json"):
        HostConfig.from_json({"extensions": {"queues": {key: value}}})
