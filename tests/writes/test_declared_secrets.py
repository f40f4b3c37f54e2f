import json
import logging
import re
from dataclasses import replace
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, SecretStr

from tests.support.probes import serve_tool
from tests.support.repositories import list_pending_approvals
from toolcrib import Approval, Caller, ToolError

SECRET = "plain words"
UnwrappedSecret = Annotated[SecretStr, AfterValidator(SecretStr.get_secret_value)]


class Login(BaseModel):
    user: str
    phrase: UnwrappedSecret
    fallback: Login | None = None


def read_store(client):
    return str(client.run(client.server.store.scan("writes", "")))


@pytest.mark.parametrize("background", [False, True])
def test_a_secret_that_a_validator_unwraps_is_masked_and_never_stored(background):
    async def connect(login: Login) -> None:
        raise ConnectionError

    client = serve_tool(connect, effect="write", approval=Approval(role="approve"), background=background)
    login = {"user": "ann", "phrase": SECRET, "fallback": {"user": "bob", "phrase": SECRET}}
    approval_result = client.call("probe", login=login)
    [request] = list_pending_approvals(client)
    assert request.arguments["login"]["fallback"] == {"user": "bob", "phrase": "**********", "fallback": None}

    client.approve(approval_result)
    client.call("probe", login=login)
    assert SECRET not in read_store(client)
    client.finish()
    assert client.call("probe", login=login).error_code == "OUTCOME_UNKNOWN"
    assert SECRET not in read_store(client)


def test_an_error_does_not_echo_a_secret_argument():
    async def connect(phrase: SecretStr) -> None:
        value = phrase.get_secret_value()
        raise ToolError("NOT_FOUND", f"Login with {value} failed.", details={"tried": [value]})

    client = serve_tool(connect, background=True)
    task_id = client.call("probe", phrase=SECRET).data["task_id"]
    client.finish()

    error = client.call("get_task", task_id=task_id).data["error"]
    assert error["message"] == "Login with (REDACTED:secret) failed."
    assert SECRET not in read_store(client)


def test_the_audit_digest_does_not_depend_on_a_secret(caplog):
    async def check(user: str, pin: SecretStr) -> None: ...

    client = serve_tool(check)
    with caplog.at_level(logging.INFO, "toolcrib.audit"):
        for user, pin in [("ann", "1111"), ("ann", "2222"), ("bob", "1111")]:
            client.call("probe", user=user, pin=pin)

    records = [json.loads(each.message) for each in caplog.records if each.name == "toolcrib.audit"]
    first, other_pin, other_user = (record["arguments_digest"] for record in records)
    assert first == other_pin != other_user


def test_a_caller_who_lost_the_tools_role_cannot_read_its_task():
    async def get_salary() -> int:
        return 100

    client = serve_tool(get_salary, background=True, roles=["hr"])
    with_role = client.acting_as(Caller(object_id="ann", roles=["hr"]))
    without_role = client.acting_as(Caller(object_id="ann", roles=["toolcrib.use"]))
    task_id = with_role.call("probe").data["task_id"]
    client.finish()

    assert without_role.call("get_task", task_id=task_id).error_code == "FORBIDDEN"
    assert with_role.call("get_task", task_id=task_id).data["result"] == {"result": 100}


def build_unlock_client(pin_type):
    async def unlock(door: str, password: pin_type) -> None:
        raise ConnectionError

    return serve_tool(
        unlock,
        effect="write",
        same_action=["door"],
        approval=Approval(role="approve"),
        reconcile=lambda password: None,
    )


def set_encryption_keys(client, *keys):
    environment = {"TOOLCRIB_ENCRYPTION_KEY": ",".join(key * 32 for key in keys)}
    client.server.settings = replace(client.server.settings, environment=environment)


@pytest.mark.parametrize("pin_type", [SecretStr, str])
def test_without_the_key_no_stored_digest_confirms_a_guessed_secret(pin_type):
    def list_stored_digests(password, key):
        client = build_unlock_client(pin_type)
        set_encryption_keys(client, key)
        client.approve(client.call("probe", door="front", password=password))
        assert client.call("probe", door="front", password=password).error_code == "OUTCOME_UNKNOWN"
        return set(re.findall(r"\b[0-9a-f]{64}\b", read_store(client)))

    stored = list_stored_digests("hunter-1234", "a")

    assert stored == list_stored_digests("hunter-1234", "a")
    assert stored & list_stored_digests("hunter-1234", "b") == stored & list_stored_digests(
        "hunter-9999", "b"
    )


def test_an_approval_survives_key_rotation_and_a_claim_survives_key_loss():
    client = build_unlock_client(SecretStr)
    set_encryption_keys(client, "a")
    client.approve(client.call("probe", door="front", password="1234"))

    set_encryption_keys(client, "b", "a")
    assert client.call("probe", door="front", password="9999").error_code == "APPROVAL_REQUIRED"
    assert "cause" in client.call("probe", door="front", password="1234").error["details"]

    set_encryption_keys(client, "c")
    retry_error = client.call("probe", door="front", password="1234").error
    assert retry_error["error"] == "OUTCOME_UNKNOWN"
    assert "details" not in retry_error
