"""Reports the caller's identity and roles, to diagnose authentication and authorization."""

from pydantic import BaseModel, Field

from toolcrib import Caller, Suite

suite = Suite("identity")


class Identity(BaseModel):
    kind: str = Field(description="One of key, user, app, agent and agent_for_user.")
    name: str
    tenant_id: str
    object_id: str
    client_id: str = Field(description="The application that the call came through.")
    roles: list[str]
    scopes: list[str]


@suite.tool(effect="read")
async def whoami(caller: Caller) -> Identity:
    """Return who you are signed in as, and your roles. Use it to explain a FORBIDDEN error.

    With a shared key, the kind is "key" and the name and ids are empty.
    """
    return Identity(**caller.as_json())
