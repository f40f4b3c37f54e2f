from datetime import datetime
from typing import Annotated, Any
from uuid import UUID

import pytest
from pydantic import BaseModel, Field, SecretStr, create_model

from tests.support.repositories import list_pending_approvals
from toolcrib import (
    Approval,
    Attempt,
    Cache,
    Caller,
    DefinitionError,
    HttpClient,
    Injected,
    LastGood,
    Outcome,
    ReadFirst,
    Suite,
    ToolError,
)
from toolcrib.testing import Client

APPROVAL = Approval(role="approve")
request_state = {}


def get_tenant():
    return request_state["tenant"]


Tenant = Annotated[str, Injected(get_tenant, scope=True)]


class Connection:
    def __init__(self, tenant: Tenant):
        self.tenant = tenant


class Region(BaseModel):
    name: str


@pytest.fixture(autouse=True)
def _reset_tenant():
    request_state["tenant"] = "test"


def build_client(function, **options):
    suite = Suite("scoped")
    suite.tool(**{"name": "run", "description": "Run.", "effect": "write"} | options)(function)
    return Client(suite).acting_as(Caller(object_id="ann"))


async def return_tenant(invoice: str, tenant: Tenant) -> str:
    return tenant


async def return_connection_tenant(
    invoice: str, connection: Annotated[Connection, Injected(Connection)]
) -> str:
    return connection.tenant


parametrize_functions = pytest.mark.parametrize("function", [return_tenant, return_connection_tenant])


@parametrize_functions
@pytest.mark.parametrize("effect", ["read", "idempotent", "write"])
def test_an_approval_is_valid_only_in_its_scope(function, effect):
    client = build_client(function, effect=effect, approval=APPROVAL)
    approval_result = client.call("run", invoice="1")
    [request] = list_pending_approvals(client)
    assert request.scope == {"tenant": "test"}
    client.approve(approval_result)

    request_state["tenant"] = "prod"
    assert client.call("run", invoice="1").error_code == "APPROVAL_REQUIRED"
    request_state["tenant"] = "test"
    assert client.call("run", invoice="1").text == "test"


@parametrize_functions
@pytest.mark.parametrize("shared", [False, True])
def test_a_cached_result_stays_in_its_scope(function, shared):
    client = build_client(function, effect="read", cache=Cache(60, shared=shared))
    assert client.call("run", invoice="1").text == "test"
    request_state["tenant"] = "prod"
    assert client.call("run", invoice="1").text == "prod"


def test_a_last_good_result_stays_in_its_scope():
    async def read(tenant: Tenant) -> str:
        if tenant == "prod":
            raise ToolError("UNAVAILABLE", "Down.")
        return tenant

    client = build_client(read, effect="read", retries=0, fallbacks=[LastGood(60)])
    client.call("run")
    request_state["tenant"] = "prod"
    assert client.call("run").error_code == "UNAVAILABLE"


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "k"}])
def test_an_unknown_or_finished_write_blocks_only_its_own_scope(headers):
    async def refund(invoice: str, tenant: Tenant) -> str:
        if tenant == "test":
            raise ConnectionError
        return tenant

    client = build_client(refund).with_headers(headers)
    assert client.call("run", invoice="1").error_code == "OUTCOME_UNKNOWN"
    for request_state["tenant"] in ("prod", "staging"):
        assert client.call("run", invoice="1").text == request_state["tenant"]
    request_state["tenant"] = "test"
    assert client.call("run", invoice="1").error_code == "OUTCOME_UNKNOWN"


def test_a_read_receipt_stays_in_its_scope():
    suite = Suite("scoped")
    suite.tool(effect="read", name="read", description="Read.")(return_tenant)
    suite.tool(effect="write", name="write", description="Write.", read_first=ReadFirst("read"))(
        return_tenant
    )
    client = Client(suite)
    client.call("read", invoice="1")

    request_state["tenant"] = "prod"
    assert client.call("write", invoice="1").error_code == "PRECONDITION_FAILED"
    request_state["tenant"] = "test"
    assert client.call("write", invoice="1").text == "test"


def test_reconcile_gets_the_scope_of_the_attempt():
    reconciled = []

    def reconcile(connection: Annotated[Connection, Injected(Connection)]) -> Outcome:
        reconciled.append(connection.tenant)
        return Outcome.done()

    async def refund(tenant: Tenant) -> None:
        raise ConnectionError

    client = build_client(refund, reconcile=reconcile)
    client.call("run")
    request_state["tenant"] = "prod"
    client.finish()
    assert reconciled == ["test"]


def test_a_secret_scope_value_separates_actions_and_is_not_stored():
    def get_key():
        return SecretStr(f"key-of-{request_state['tenant']}")

    async def refund(key: Annotated[SecretStr, Injected(get_key, scope=True)]) -> None: ...

    client = build_client(refund, approval=APPROVAL)
    client.approve(client.call("run"))
    request_state["tenant"] = "prod"
    assert client.call("run").error_code == "APPROVAL_REQUIRED"
    assert "key-of" not in str(client.run(client.server.store.scan("writes", "")))


def test_a_value_with_scope_false_is_no_part_of_the_action():
    async def refund(tenant: Annotated[str, Injected(get_tenant, scope=False)]) -> None: ...

    client = build_client(refund)
    client.call("run")
    request_state["tenant"] = "prod"
    assert client.call("run").error_code == "DUPLICATE_CALL"


def test_claims_stored_before_scope_was_declared_block_every_scope_and_disclose_nothing():
    async def refund(invoice: str, tenant: Annotated[str, Injected(get_tenant, scope=False)]) -> str:
        if invoice == "unknown":
            raise ConnectionError
        return "the first tenant's result"

    before = build_client(refund)
    before.call("run", invoice="unknown")
    before.with_headers({"Idempotency-Key": "k"}).call("run", invoice="finished")
    after = build_client(return_tenant)
    after.server.store = before.server.store
    request_state["tenant"] = "prod"

    unknown = after.call("run", invoice="unknown").error
    assert unknown["error"] == "OUTCOME_UNKNOWN"
    assert "details" not in unknown
    for client in (after, after.with_headers({"Idempotency-Key": "k"})):
        duplicate = client.call("run", invoice="finished")
        assert duplicate.error_code == "DUPLICATE_CALL"
        assert "first tenant" not in duplicate.text


@pytest.mark.parametrize(
    "options",
    [
        {"effect": "write"},
        {"effect": "idempotent", "approval": APPROVAL},
        {"effect": "read", "cache": Cache(60)},
        {"effect": "read", "fallbacks": [LastGood(60)]},
    ],
)
@pytest.mark.parametrize("hint", [str, int | None, UUID, datetime, Region, dict[str, str], SecretStr, Any])
def test_plain_data_must_declare_its_scope(hint, options):
    async def refund(tenant: Annotated[hint, Injected(get_tenant)]) -> None: ...

    with pytest.raises(DefinitionError, match=r"`tenant`.*Injected\(get_tenant, scope=True\)"):
        build_client(refund, **options)


def test_plain_data_that_a_provider_depends_on_must_declare_its_scope():
    def connect(tenant: Annotated[str, Injected(get_tenant)]): ...

    async def refund(client: Annotated[HttpClient, Injected(connect)]) -> None: ...

    with pytest.raises(DefinitionError, match="`tenant` of connect needs scope="):
        build_client(refund)


def test_a_plain_read_needs_no_declaration():
    async def read(tenant: Annotated[str, Injected(get_tenant)]) -> str:
        return tenant

    assert build_client(read, effect="read").call("run").text == "test"


def test_a_scope_value_must_be_plain_data_that_exists_before_the_attempt():
    def get_attempt_id(attempt: Attempt): ...

    async def with_client(client: Annotated[HttpClient, Injected(get_tenant, scope=True)]) -> None: ...

    async def with_attempt(attempt_id: Annotated[str, Injected(get_attempt_id, scope=True)]) -> None: ...

    with pytest.raises(DefinitionError, match="not plain data"):
        build_client(with_client)
    with pytest.raises(DefinitionError, match="before there is an Attempt"):
        build_client(with_attempt)


def test_the_contract_lists_scope_names():
    assert build_client(return_connection_tenant).tools()["run"]["_meta"]["toolcrib"]["scope"] == ["tenant"]


@parametrize_functions
@pytest.mark.parametrize("effect", ["read", "write"])
def test_a_task_runs_in_the_scope_that_it_was_submitted_in(function, effect):
    client = build_client(function, effect=effect, background=True)
    task_id = client.call("run", invoice="1").data["task_id"]
    request_state["tenant"] = "prod"
    client.finish()
    assert client.call("get_task", task_id=task_id).data["result"] == {"result": "test"}


def test_a_task_whose_scope_cannot_be_restored_fails_without_running():
    executions = []

    async def refund(tenant: Annotated[Any, Injected(get_tenant, scope=True)]) -> None:
        executions.append(tenant)

    client = build_client(refund, background=True)
    task_id = client.call("run").data["task_id"]
    request_state["tenant"] = "prod"
    client.finish()
    assert client.call("get_task", task_id=task_id).data["error"]["error"] == "PRECONDITION_FAILED"
    assert executions == []


class Target(BaseModel):
    environment: str = Field(default_factory=get_tenant)


def test_a_generated_field_of_a_scope_value_is_part_of_the_scope():
    async def deploy(target: Annotated[Target, Injected(lambda: Target(), scope=True)]) -> str:
        return target.environment

    client = build_client(deploy, approval=APPROVAL)
    client.approve(client.call("run"))
    request_state["tenant"] = "prod"
    assert client.call("run").error_code == "APPROVAL_REQUIRED"
    [request] = list_pending_approvals(client)
    assert request.scope == {"target": {"environment": "prod"}}


def test_the_contract_changes_with_the_structure_of_a_scope_value():
    def get_controls(**fields):
        model = create_model("Tenant", id=str, **fields)

        async def refund(tenant: Annotated[model, Injected(get_tenant, scope=True)]) -> None: ...

        return build_client(refund).tools()["run"]["_meta"]["toolcrib"]

    assert get_controls() == get_controls(__doc__="Documented.")
    assert get_controls() != get_controls(region=(str | None, None))


def test_declaring_scope_while_changing_a_default_orphans_no_claim():
    async def before(invoice: str, currency: str = "EUR") -> None: ...

    async def after(invoice: str, tenant: Tenant, currency: str = "USD") -> None: ...

    first, second = (build_client(each, same_action=["invoice", "currency"]) for each in (before, after))
    second.server.store = first.server.store
    first.call("run", invoice="1")
    assert second.call("run", invoice="1").error_code == "DUPLICATE_CALL"
