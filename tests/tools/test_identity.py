from toolcrib import Caller
from toolcrib.testing import Client
from tools import identity


def test_a_key_caller_has_roles_but_no_name():
    result = Client(identity.suite, roles=["b", "a"]).call("whoami").data
    assert (result["kind"], result["name"], result["roles"]) == ("key", "", ["a", "b"])


def test_a_signed_in_caller_is_described_in_full():
    caller = Caller(
        kind="agent_for_user", tenant_id="t", object_id="o", client_id="c", name="N", scopes=["s"]
    )
    assert Client(identity.suite).acting_as(caller).call("whoami").data == caller.as_json()


def test_the_caller_is_not_an_argument():
    client = Client(identity.suite)
    assert not client.tools()["whoami"]["inputSchema"].get("properties")
    assert client.call("whoami", caller={"kind": "user"}).error["error"] == "INVALID_ARGUMENT"
