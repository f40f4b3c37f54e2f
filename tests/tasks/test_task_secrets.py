import json
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated
from unittest.mock import create_autospec

import pytest
from pydantic import AfterValidator, BaseModel, Secret, SecretBytes, SecretStr

from tests.compatibility import scenario
from toolcrib import Approval, Suite
from toolcrib.storage.encryption import KEY_SETTING, Cipher
from toolcrib.testing import Client

SECRET = "correct horse battery"
OLD_KEY, NEW_KEY = "o" * 32, "n" * 32


@dataclass
class Login:
    phrase: Secret[str]


class Server(BaseModel):
    logins: list[Login]


def build_client(hint=SecretStr, effect="write", **options):
    """Return a client of one background tool, and the list of the values that it has run with."""
    suite, received = Suite("vault"), []

    @suite.tool(effect=effect, background=True, **options)
    async def rotate(value: hint) -> None:
        """Rotate a credential."""
        received.append(value)

    return Client(suite), received


def set_keys(client, keys):
    client.server.settings = replace(client.server.settings, environment={KEY_SETTING: keys})


def read_state_files(client):
    return b"".join(path.read_bytes() for path in Path(client.server.settings.state).parent.iterdir())


def get_status(client, task_id):
    return client.call("get_task", task_id=task_id).data


@pytest.mark.parametrize("effect", ["read", "write"])
@pytest.mark.parametrize(
    ("hint", "argument", "expected"),
    [
        (SecretStr, SECRET, SecretStr(SECRET)),
        (SecretBytes, SECRET, SecretBytes(SECRET.encode())),
        (dict[str, Secret[str]], {"a": SECRET}, {"a": Secret[str](SECRET)}),
        (Server, {"logins": [{"phrase": SECRET}]}, Server(logins=[Login(Secret[str](SECRET))])),
        (dict[str, str], {"password": SECRET}, {"password": SECRET}),
    ],
)
def test_a_secret_reaches_the_function_but_not_the_state_file(effect, hint, argument, expected):
    client, received = build_client(hint, effect)
    task_id = client.call("rotate", value=argument).data["task_id"]
    client.finish()
    assert get_status(client, task_id)["state"] == "succeeded"
    assert received == [expected]
    assert SECRET.encode() not in read_state_files(client)


@pytest.mark.parametrize(
    ("hint", "argument"),
    [
        (Annotated[SecretStr, AfterValidator(SecretStr.get_secret_value)], SECRET),
        (deque[Secret[str]], [SECRET]),
    ],
)
def test_a_secret_is_found_in_the_schema_or_in_any_collection(hint, argument):
    client, _ = build_client(hint, "read")
    assert client.call("rotate", value=argument).data["task_id"]
    assert SECRET.encode() not in read_state_files(client)


def test_a_task_waits_for_its_key_and_runs_after_rotation():
    client, received = build_client()
    set_keys(client, OLD_KEY)
    task_id = client.call("rotate", value=SECRET).data["task_id"]
    set_keys(client, NEW_KEY)
    client.finish()
    queued_status = get_status(client, task_id)
    assert queued_status["state"] == "queued"
    assert received == []
    assert KEY_SETTING in queued_status["next_step"]
    set_keys(client, f"{NEW_KEY},{OLD_KEY}")
    client.advance(300)
    client.finish()
    assert received == [SecretStr(SECRET)]


def test_on_azure_only_a_call_with_a_secret_needs_the_key():
    secret_client, _ = build_client(approval=Approval(role="approve"))
    plain_client, received = build_client(str)
    for client in (secret_client, plain_client):
        client.server.settings = replace(client.server.settings, on_azure=True)
    assert f"{KEY_SETTING}=" in secret_client.call("rotate", value=SECRET).error["message"]
    plain_client.call("rotate", value="text")
    plain_client.finish()
    assert received == ["text"]


FIRST_RELEASE_PROGRAM = """
import json, sys
from pydantic import SecretStr
from toolcrib import Suite
from toolcrib.core.settings import Settings
from toolcrib.pipeline import upkeep
from toolcrib.testing import Client

suite, received = Suite("vault"), []

@suite.tool(effect="write", background=True)
async def rotate(value: SecretStr = SecretStr("default")) -> None:
    '''Rotate a credential.'''
    received.append(value.get_secret_value())

client = Client(suite)
client.runtime.settings = Settings(state=sys.argv[1])
client.advance(300)
if sys.argv[2] == "worker":
    client.finish()
else:
    client.run(upkeep.run(client.runtime))
print(json.dumps(received))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("step", "expected"), [("worker", "has changed"), ("timer", "arguments were lost")])
def test_an_encrypted_task_processed_by_the_first_release_fails_without_running(step, expected, tmp_path):
    client, received = build_client()
    task_id = client.call("rotate", value=SECRET).data["task_id"]
    arguments = ["-c", FIRST_RELEASE_PROGRAM, client.server.settings.state, step]
    assert (
        json.loads(scenario.run_first_release(scenario.extract_first_release(tmp_path), arguments, {})) == []
    )
    client.finish()
    assert expected in get_status(client, task_id)["error"]["message"]
    assert received == []


def test_arguments_are_encrypted_once_per_submission(monkeypatch):
    encrypt = create_autospec(Cipher.encrypt, side_effect=Cipher.encrypt)
    monkeypatch.setattr(Cipher, "encrypt", encrypt)
    client, received = build_client()
    client.call("rotate", value=SECRET)
    client.finish()
    assert encrypt.call_count == 1
    assert received == [SecretStr(SECRET)]
