import json
from functools import partial, update_wrapper, wraps

import pytest

from toolcrib import Suite
from toolcrib.testing import Client


def look_up(city: str, api_key: str, units: str = "metric") -> str:
    """Look up a city."""
    return f"{city} {api_key} {units}"


def decorate(function):
    @wraps(function)
    def wrapper(**arguments):
        return function(**arguments)

    return wrapper


BOUND = partial(look_up, api_key="bound-value")


@pytest.mark.parametrize(
    "function", [BOUND, partial(BOUND), update_wrapper(partial(BOUND), look_up), decorate(BOUND)]
)
def test_a_bound_keyword_is_hidden_and_fixed(function):
    suite = Suite("weather")
    suite.tool(effect="read", name="look_up", description="Look up a city.")(function)
    client = Client(suite)

    assert list(client.tools()["look_up"]["inputSchema"]["properties"]) == ["city", "units"]
    assert "bound-value" not in json.dumps(client.tools())
    assert client.call("look_up", city="Lyon", api_key="other").error["error"] == "INVALID_ARGUMENT"
    assert client.call("look_up", city="Lyon").text == "Lyon bound-value metric"


def test_a_partial_has_the_name_and_description_of_its_function():
    suite = Suite("weather")
    suite.tool(effect="read")(BOUND)
    assert Client(suite).tools()["look_up"]["description"] == "Look up a city."


def test_an_argument_cannot_replace_a_value_that_is_bound_to_a_check():
    def is_below(amount: int, limit: int) -> bool:
        return amount < limit

    def pay(amount: int, limit: int) -> None:
        """Pay."""

    suite = Suite("bank")
    suite.tool(effect="idempotent", checks=[partial(is_below, limit=10)])(pay)
    assert Client(suite).call("pay", amount=50, limit=100).error["error"] == "PRECONDITION_FAILED"
