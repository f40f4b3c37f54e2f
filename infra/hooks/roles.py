"""The app roles that the suites use, as Entra describes them."""

import json
import uuid
from pathlib import Path
from typing import Any

from cloud import HookError

BASE_ROLE = "toolcrib.use"
"""For callers who need no other role: the app rejects a token that has none."""
_SETTLE_ROLE = "toolcrib.settle"


def read_roles(contract_path: Path) -> dict[str, list[str]]:
    """Return the allowed member types of each role in the contract."""
    try:
        contract = json.loads(contract_path.read_bytes())
        kinds = ("tools", "resources", "resourceTemplates", "prompts")
        entries = [entry for kind in kinds for entry in contract.get(kind, [])]
        controls = [entry.get("_meta", {}).get("toolcrib", {}) for entry in entries]
    except (OSError, ValueError, AttributeError) as error:
        raise HookError(f"App roles come from {contract_path}: {error}. Run `toolcrib freeze`.") from None
    caller_roles = {role: ["Application", "User"] for entry in controls for role in entry.get("roles", [])}
    caller_roles[BASE_ROLE] = ["Application", "User"]
    approver_roles = {entry["approval"] for entry in controls if entry.get("approval")} | {_SETTLE_ROLE}
    return caller_roles | {role: ["User"] for role in approver_roles}


def merge_roles(existing: list[dict[str, Any]], expected_roles: dict[str, list[str]]) -> list[dict[str, Any]]:
    """No role is removed: an older release may need it, and people's assignments refer to its id."""
    # `origin` is read-only: Graph rejects a request that contains it.
    roles = {}
    for role in existing:
        roles[role["value"] or role["id"]] = {key: value for key, value in role.items() if key != "origin"}
    for name, member_types in sorted(expected_roles.items()):
        new_role = {
            "id": str(uuid.uuid5(uuid.NAMESPACE_URL, f"toolcrib:role:{name}")),
            "value": name,
            "displayName": name,
            "description": f"The role {name} of the MCP server.",
            "isEnabled": True,
        }
        roles.setdefault(name, new_role)["allowedMemberTypes"] = member_types
    return list(roles.values())
