"""Who is calling."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from toolcrib.injection import ServerValue

type Kind = Literal["key", "user", "app", "agent", "agent_for_user"]


@dataclass(frozen=True, kw_only=True)
class Caller(ServerValue):
    """Who is calling. Declare a parameter of this type to receive it; the model never sees that parameter.

    Attributes:
        kind: With keys, everyone is the same caller, of kind "key".
            An agent's own user account is an "agent".
        tenant_id: The Entra tenant.
        object_id: The Entra object id of the person or app.
        client_id: The app that obtained the token.
        name: For display only. It can change, so never authorise by it.
        roles: The caller's app roles.
        scopes: The token's delegated scopes.
    """

    kind: Kind = "user"
    tenant_id: str = ""
    object_id: str = ""
    client_id: str = ""
    name: str = ""
    roles: frozenset[str] = frozenset()
    scopes: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        for name in ("roles", "scopes"):
            if isinstance(values := getattr(self, name), str):
                raise TypeError(f"{name} takes a list: {name}=[{values!r}].")
            object.__setattr__(self, name, frozenset(values))

    @property
    def id(self) -> str:
        """The same for one person or app, through whichever client."""
        return "key" if self.kind == "key" else f"{self.tenant_id}/{self.object_id}".lower()

    @property
    def is_person(self) -> bool:
        """Whether a signed-in user is behind the call. Keys and app identities are shared."""
        return self.kind in ("user", "agent_for_user")

    def as_json(self) -> dict[str, Any]:
        """The stored form. Release 0.1.0 fails on any other key, so add to a row's extensions instead."""
        return {
            "kind": self.kind,
            "tenant_id": self.tenant_id,
            "object_id": self.object_id,
            "client_id": self.client_id,
            "name": self.name,
            "roles": sorted(self.roles),
            "scopes": sorted(self.scopes),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Caller:
        """The inverse of `as_json`. It ignores unknown keys."""
        return cls(
            kind=data["kind"],
            tenant_id=data["tenant_id"],
            object_id=data["object_id"],
            client_id=data["client_id"],
            name=data["name"],
            roles=data["roles"],
            scopes=data["scopes"],
        )

    def __str__(self) -> str:
        if self.kind == "key":
            return "the shared key"
        return f"{self.name} ({self.object_id})" if self.name else self.object_id


UNAUTHENTICATED_CALLER = Caller(kind="app")
