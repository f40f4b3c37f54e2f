"""Defaults and validators cannot make a write run twice, or run with unapproved values."""

import asyncio
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from tests.support.probes import serve_tool
from toolcrib import Approval, Outcome, Records, ToolError

APPROVAL = Approval(role="approve")


class Email(BaseModel):
    body: str
    postage: Decimal = 1.5
    to: list[str] = Field(default_factory=lambda: ["billing@example.com"])


@pytest.mark.parametrize("step", [1, -1])
def test_an_omitted_argument_is_the_same_action_as_its_default(step):
    async def send(email: Email, fee: Decimal = 0) -> None: ...

    client = serve_tool(send, effect="write", same_action=["email", "fee"])
    explicit = {"email": {"body": "Hi", "postage": "1.50", "to": ["billing@example.com"]}, "fee": 0}
    first, second = [{"email": {"body": "Hi"}}, explicit][::step]

    assert client.call("probe", **first).error is None
    assert client.call("probe", **second).error_code == "DUPLICATE_CALL"


def test_an_approval_is_bound_to_the_value_of_a_default_factory():
    configuration, accounts = {"account": "sandbox"}, []

    async def transfer(account: Annotated[str, Field(default_factory=lambda: configuration["account"])]):
        accounts.append(account)

    client = serve_tool(transfer, effect="write", approval=APPROVAL)
    client.approve(client.call("probe"))

    configuration["account"] = "production"
    assert client.call("probe").error_code == "APPROVAL_REQUIRED"
    configuration["account"] = "sandbox"
    assert client.call("probe").error is None
    assert accounts == ["sandbox"]


@pytest.mark.parametrize("approval", [APPROVAL, None])
def test_a_task_does_not_run_with_values_that_changed_in_the_queue(approval):
    tags, deployed_versions = {"latest": "1.0"}, []

    async def deploy(version: Annotated[str, AfterValidator(lambda tag: tags.get(tag, tag))]) -> None:
        deployed_versions.append(version)

    client = serve_tool(deploy, effect="write", approval=approval, background=True)
    if approval:
        client.approve(client.call("probe", version="latest"))
    task_id = client.call("probe", version="latest").data["task_id"]

    tags["latest"] = "2.0"
    client.finish()
    client.advance(3600)
    client.finish()

    assert deployed_versions == []
    assert client.call("get_task", task_id=task_id).data["error"]["error"] == "PRECONDITION_FAILED"


@pytest.mark.parametrize("failure", [ToolError("NOT_FOUND", "No such contact."), ConnectionError()])
def test_an_asyncio_task_leaked_by_a_failed_attempt_cannot_write(failure):
    write_unblocked, attempts = asyncio.Event(), []

    async def credit(records: Records) -> dict:
        async def add_credit():
            await write_unblocked.wait()
            return await records.update("credits", lambda data: {"count": data.get("count", 0) + 1})

        attempts.append(asyncio.create_task(add_credit()))
        if len(attempts) == 1:
            raise failure
        write_unblocked.set()
        await asyncio.gather(*attempts, return_exceptions=True)
        return await records.get("credits")

    client = serve_tool(credit, effect="write", reconcile=lambda: Outcome.not_done())

    assert client.call("probe").error is not None
    assert client.call("probe").data == {"count": 1}
