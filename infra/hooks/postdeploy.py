"""After deploying: check that the tools are listed, and connect the Foundry project.

The key does not exist until the code has started.
"""

import cloud
import foundry
import tool_check
from cloud import ApiClient, HookError, require_setting


def main() -> None:
    url = require_setting("MCP_URL")
    arm = cloud.create_arm_client()
    contract_path = cloud.APP_DIRECTORY / "schemas" / "contract.json"
    tool_count = tool_check.wait_for_tools(arm, require_setting("APP_ID"), contract_path)
    print(f"The MCP endpoint is {url}, and the host lists {tool_count} tools.")
    if not (project := foundry.get_project_id()):
        return
    # A connection for each release, since editing one would change every toolbox version that uses it.
    name = require_setting("AZURE_FUNCTION_NAME")
    if cloud.uses_entra():
        foundry.connect_with_identity(arm, project, name, url, f"api://{require_setting('ENTRA_CLIENT_ID')}")
    else:
        foundry.connect_with_key(arm, project, name, url, _wait_for_key(arm, require_setting("APP_ID")))
    print(f"The Foundry connection {name} targets it.")


def _wait_for_key(arm: ApiClient, app_id: str) -> str:
    path = f"{app_id}/host/default/listkeys?api-version=2023-12-01"
    for _ in cloud.poll_with_backoff():
        keys = arm.send("POST", path, {}, retry_statuses=[400])  # 400 while the host is starting.
        if key := (keys.get("systemKeys") or {}).get("mcp_extension"):
            return str(key)
    raise HookError(
        "The app has no mcp_extension key, so its code has not started. Look for an import error in "
        "Application Insights, and then run `azd deploy`."
    )


if __name__ == "__main__":
    cloud.run_hook(main)
