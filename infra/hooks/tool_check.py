"""Checks that the deployed host lists the app's tools.

A deployment succeeds even if function_app.py cannot be imported, and leaves an app with no functions.
This uses Resource Manager, since the deployer may have no credential for the endpoint and no route to it.
"""

import json
from pathlib import Path

import cloud
from cloud import ApiClient, HookError

_NAME_FIELDS = ("toolName", "resourceName", "promptName")
_STARTING_STATUSES = (400, 404)


def wait_for_tools(arm: ApiClient, app_id: str, contract_path: Path) -> int:
    """Return the number of tools that the host lists, once it has those of the contract."""
    expected_tools = _read_listed_tools(contract_path)
    for _ in cloud.poll_with_backoff():
        try:
            functions = arm.send("GET", f"{app_id}/functions?api-version=2023-12-01")["value"]
        except HookError as error:
            if error.status not in _STARTING_STATUSES:
                raise
            cause = f"The host has not started: {error}"
            continue
        bindings = [
            binding
            for function in functions
            for binding in (function["properties"].get("config") or {}).get("bindings", [])
        ]
        tools = {binding["toolName"] for binding in bindings if "toolName" in binding}
        if not any(field in binding for binding in bindings for field in _NAME_FIELDS):
            cause = "The app lists no tool, resource or prompt, so its code has not started."
        elif missing_tools := sorted(expected_tools - tools):
            cause = (
                f"The app does not list {', '.join(missing_tools)}. "
                f"If {contract_path.name} is out of date, run `toolcrib freeze`."
            )
        else:
            return len(tools)
    raise HookError(
        f"{cause}\nLook for an import error in Application Insights, and check in the deployment log that "
        "the remote build used Python 3.14. Then run `azd deploy`."
    )


def _read_listed_tools(contract_path: Path) -> set[str]:
    if not contract_path.exists():
        return set()
    try:
        tools = json.loads(contract_path.read_bytes()).get("tools", [])
        # With tool search the contract also has tools without a trigger, and does not say which they are.
        search_tools = [tool for tool in tools if tool.get("_meta", {}).get("toolcrib", {}).get("catalog")]
        return {tool["name"] for tool in search_tools or tools}
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise HookError(
            f"Cannot read the tools in {contract_path}: {error}. Run `toolcrib freeze`."
        ) from None
