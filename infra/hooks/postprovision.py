"""After provisioning: create the encryption key and, with Entra, register the app's address and identity."""

import cloud
import encryption_key
import registration
from cloud import require_setting


def main() -> None:
    arm = cloud.create_arm_client()
    encryption_key.create_if_missing(arm, require_setting("ENCRYPTION_KEY_RESOURCE_ID"))
    encryption_key.resolve_reference(arm, require_setting("APP_ID"))
    if not cloud.uses_entra():
        return
    graph = cloud.create_graph_client()
    app = registration.get_by_client_id(graph, require_setting("ENTRA_CLIENT_ID"))
    app_url, tenant_id = require_setting("APP_URL"), require_setting("AZURE_TENANT_ID")
    registration.allow_sign_in(graph, app, app_url)
    registration.trust_identity(graph, app, tenant_id, require_setting("APP_PRINCIPAL_ID"))
    print(f"Approvers sign in at {app_url}/.auth/login/aad?post_login_redirect_uri=/api/approvals")


if __name__ == "__main__":
    cloud.run_hook(main)
