import asyncio
from typing import Annotated

import pytest
from pydantic import BaseModel

from tests.support.payment_app import ADA, PaymentApp
from tests.support.probes import serve_tool
from toolcrib import Attempt, Caller, DefinitionError, Injected, ReadFirst, Suite
from toolcrib.testing import Client


def get_tenant(caller: Caller) -> str:
    return caller.tenant_id


Tenant = Annotated[str, Injected(get_tenant)]
suite = Suite("s")


@suite.tool(effect="read")
def get_identity(tenant: Tenant, caller: Caller) -> str:
    """Return the tenant and the object id."""
    return f"{tenant}/{caller.object_id}"


def test_injected_values_are_hidden_and_cannot_be_sent():
    client = Client(suite).acting_as(ADA)
    assert client.tools()["get_identity"]["inputSchema"]["properties"] == {}
    assert client.call("get_identity").text == "t/ada"
    assert client.call("get_identity", tenant="other").error_code == "INVALID_ARGUMENT"


def test_a_test_can_override_a_provider():
    assert Client(suite, overrides={get_tenant: "fake"}).call("get_identity").text == "fake/"


def test_a_provider_runs_once_per_call():
    connections = []

    async def connect():
        connections.append(len(connections))
        return connections[-1]

    def check(connection: Annotated[int, Injected(connect)]): ...

    def probe(connection: int = Injected(connect)) -> int:
        return connection

    client = serve_tool(probe, checks=[check])
    assert [client.call("probe").data["result"] for _ in range(2)] == [0, 1]


def take_optional_caller(caller: Caller | None = None): ...
def take_optional_tenant(tenant: Tenant | None = None): ...
def take_attempt_in_read(attempt: Attempt): ...
def take_unresolvable_dependency(value: Annotated[int, Injected(lambda account: 1)]): ...


@pytest.mark.parametrize(
    "function",
    [take_optional_caller, take_optional_tenant, take_attempt_in_read, take_unresolvable_dependency],
)
def test_an_unresolvable_injection_fails_at_registration(function):
    with pytest.raises(DefinitionError, match=function.__name__):
        serve_tool(function)


def test_a_caller_cannot_be_a_field_of_an_argument_model():
    with pytest.raises(DefinitionError):

        class Order(BaseModel):
            placed_by: Caller


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"same_action": ["acount"]}, "takes only: account"),
        ({"same_action": "account"}, "takes a list"),
        ({"roles": "bank.write"}, "takes a list"),
        ({"approval": True}, "Approval"),
        ({"timeout": 0}, "above 0"),
        ({"checks": [lambda total: None]}, "Cannot resolve parameter `total`"),
        ({"read_first": ReadFirst("missing")}, "must name a read tool"),
        ({"read_first": ReadFirst("balance", same=["amount"])}, "balance takes only"),
        ({"effect": "read", "reconcile": lambda: None}, 'need effect="write"'),
    ],
)
def test_an_invalid_safeguard_option_fails_at_registration(options, expected_message):
    with pytest.raises(DefinitionError, match=expected_message):
        PaymentApp(**options)


def test_a_read_is_cancelled_at_its_deadline():
    cancelled = []

    async def probe() -> None:
        try:
            await asyncio.sleep(0)
            await asyncio.Event().wait()
        finally:
            cancelled.append(True)

    assert serve_tool(probe, timeout=0.05).call("probe").error_code == "TIMEOUT"
    assert cancelled == [True]
