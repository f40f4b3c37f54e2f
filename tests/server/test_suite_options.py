"""Suite-wide defaults, `errors=` and durations."""

from datetime import timedelta

import pytest

from toolcrib import Cache, DefinitionError, ErrorCode, RateLimit, Suite, ToolError
from toolcrib.testing import Client, ProtocolError


async def ping() -> str:
    """Respond."""
    return "pong"


def test_a_definition_takes_its_suites_defaults_unless_it_has_its_own():
    suite = Suite("shop", roles=["shop.use"], retries=1, duplicate_window=timedelta(minutes=1))
    suite.tool(effect="read", name="inherits")(ping)
    suite.tool(effect="write", name="replaces", roles=["shop.write"])(ping)
    suite.tool(effect="read", name="has_none", roles=[])(ping)
    suite.tool(effect="read", name="is_open", open_to_tenant=True)(ping)
    suite.resource("shop://ping")(ping)
    client = Client(suite)

    assert {name: tool["_meta"]["toolcrib"] for name, tool in client.tools().items()} == {
        "inherits": {"effect": "read", "roles": ["shop.use"]},
        "replaces": {"effect": "write", "roles": ["shop.write"], "duplicate_window": 60, "same_action": []},
        "has_none": {"effect": "read"},
        "is_open": {"effect": "read", "open_to_tenant": True},
    }
    assert client.call("inherits").error_code == "FORBIDDEN"
    with pytest.raises(ProtocolError):
        client.read("shop://ping")


def test_durations_may_be_timedeltas():
    suite, minute = Suite("shop"), timedelta(minutes=1)
    suite.tool(effect="read", timeout=minute, cache=Cache(minute), rate_limit=RateLimit(1, per=minute))(ping)
    client = Client(suite)

    assert [client.call("ping").error_code for _ in range(2)] == [None, "RATE_LIMITED"]
    client.advance(61)
    assert client.call("ping").error is None


def test_a_misspelt_option_is_a_type_error_of_the_decorator():
    with pytest.raises(TypeError, match=r"timout.*Did you mean 'timeout'"):
        Suite("shop").tool(effect="read", timout=5)


@pytest.mark.parametrize(
    ("exception", "expected_code", "expected_message"),
    [
        (KeyError("SELECT secret"), "NOT_FOUND", "The tool failed with KeyError."),
        (IndexError(), "PRECONDITION_FAILED", "The tool failed with IndexError."),
        (ValueError("too many"), "INVALID_ARGUMENT", "Bad: too many"),
        (ToolError("FORBIDDEN", "No."), "FORBIDDEN", "No."),
        (OSError(), "INTERNAL", "The tool failed unexpectedly."),
    ],
)
def test_the_most_specific_entry_of_errors_applies(exception, expected_code, expected_message):
    suite = Suite("shop", errors={LookupError: "PRECONDITION_FAILED", KeyError: "UPSTREAM_ERROR"})
    own_errors = {
        KeyError: ErrorCode.NOT_FOUND,
        ValueError: lambda error: ToolError("INVALID_ARGUMENT", f"Bad: {error}"),
    }

    @suite.tool(effect="read", errors=own_errors)
    def fail() -> None:
        """Fail."""
        raise exception

    error = Client(suite).call("fail").error

    assert error["error"] == expected_code
    assert error["message"] == expected_message


@pytest.mark.parametrize(
    ("code", "expected_code", "expected_run_count"),
    [("PRECONDITION_FAILED", "PRECONDITION_FAILED", 2), ("UNAVAILABLE", "OUTCOME_UNKNOWN", 1)],
)
def test_a_mapped_exception_in_a_write_counts_as_that_error(code, expected_code, expected_run_count):
    suite, runs = Suite("shop", errors={KeyError: code}), []

    @suite.tool(effect="write")
    async def pay() -> None:
        """Pay."""
        runs.append(1)
        raise KeyError

    client = Client(suite)

    assert [client.call("pay").error_code for _ in range(2)] == [expected_code] * 2
    assert len(runs) == expected_run_count


@pytest.mark.parametrize(
    "errors", [[KeyError], {"KeyError": "NOT_FOUND"}, {KeyError: "not found"}, {KeyError: 404}]
)
def test_malformed_errors_fail_at_registration(errors):
    suite = Suite("shop", errors=errors)
    suite.tool(effect="read")(ping)

    with pytest.raises(DefinitionError, match="errors="):
        Client(suite)
