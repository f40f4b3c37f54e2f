"""TOOLCRIB_ENCRYPTION_KEY: a Key Vault secret that the setting of every release refers to.

The value passes through neither azd's environment nor a deployment's parameters, which are both persisted.
"""

import secrets

import cloud
from cloud import ApiClient, HookError

SETTING = "TOOLCRIB_ENCRYPTION_KEY"
_VAULT_VERSION = "?api-version=2023-07-01"
_WEB_VERSION = "?api-version=2022-03-01"


def create_if_missing(arm: ApiClient, secret_id: str) -> None:
    """Uses Resource Manager, which needs no data role on the vault and never returns a secret's value."""
    if arm.find(secret_id + _VAULT_VERSION) is not None:
        return
    key = secrets.token_hex(32)
    arm.send("PUT", secret_id + _VAULT_VERSION, {"properties": {"value": key}}, secret=key)
    print(f"Generated {SETTING}, in {secret_id}.")


def resolve_reference(arm: ApiClient, app_id: str) -> None:
    """Make the app read the secret again: its first read can precede the secret, or its role on the vault.

    A failure is only printed, because an app that stores no secret argument works without the key.
    """
    path = f"{app_id}/config/configreferences/appsettings"
    try:
        for _ in cloud.poll_with_backoff():
            arm.send("POST", f"{path}/refresh{_WEB_VERSION}", {})
            reference = arm.find(f"{path}/{SETTING}{_WEB_VERSION}") or {}
            status = reference.get("properties", {}).get("status", "unknown")
            if status == "Resolved":
                return
        cause = f"Its status is {status}."
    except HookError as error:
        cause = str(error)
    print(
        f"ACTION NEEDED: the Key Vault reference {SETTING} is not known to be resolved. {cause}\n"
        "Background tools with secret arguments fail until it is. Run `azd provision` again."
    )
