"""The app registration. Each step adds what is missing and keeps what an administrator has added."""

import hashlib
import uuid
from typing import Any

import grants
import roles
from cloud import ApiClient

VS_CODE_CLIENT_ID = "aebc6443-996d-45c2-90f0-388ff96faa56"
_SCOPE = "user_impersonation"
_CLAIMS = ("idtyp", "xms_act_fct", "xms_sub_fct")
# Entra returns these for an object that has not replicated yet.
_REPLICATION_STATUSES = (400, 404)
_UPSERT_HEADERS = {"Prefer": "create-if-missing"}

Json = dict[str, Any]


def find_or_create_app(graph: ApiClient, subscription: str, environment: str) -> Json:
    """Uses a unique name, so that another machine or an interrupted run creates no duplicate."""
    digest = hashlib.sha256(f"{subscription}/{environment}".lower().encode()).hexdigest()[:32]
    path = f"/applications(uniqueName='toolcrib-{digest}')"
    properties = {"displayName": f"{environment} MCP server", "signInAudience": "AzureADMyOrg"}
    app: Json = (
        graph.find(path)
        or graph.send("PATCH", path, properties, headers=_UPSERT_HEADERS)
        or graph.send("GET", path, retry_statuses=[404])
    )
    return app


def get_by_client_id(graph: ApiClient, client_id: str) -> Json:
    app: Json = graph.send("GET", f"/applications(appId='{client_id}')")
    return app


def configure_app(graph: ApiClient, app: Json, expected_roles: dict[str, list[str]]) -> Json:
    """Return the app's service principal, with the registration's `appRoles`."""
    path = f"/applications/{app['id']}"
    api = app["api"] | {"requestedAccessTokenVersion": 2}
    api["oauth2PermissionScopes"] = _add_entry(api["oauth2PermissionScopes"], "value", _build_scope())
    changes = {
        "identifierUris": _add_value(app["identifierUris"], f"api://{app['appId']}"),
        "api": api,
        "appRoles": roles.merge_roles(app["appRoles"], expected_roles),
        "requiredResourceAccess": _add_sign_in_scopes(app.get("requiredResourceAccess") or []),
        "optionalClaims": _add_optional_claims(app["optionalClaims"] or {}),
    }
    graph.send("PATCH", path, changes, retry_statuses=[404])

    # A separate request: Graph pre-authorizes only a scope that it has already saved.
    scope = next(entry for entry in api["oauth2PermissionScopes"] if entry["value"] == _SCOPE)
    clients = _add_entry(
        api["preAuthorizedApplications"], "appId", {"appId": VS_CODE_CLIENT_ID, "delegatedPermissionIds": []}
    )
    vs_code = next(entry for entry in clients if entry["appId"] == VS_CODE_CLIENT_ID)
    vs_code["delegatedPermissionIds"] = _add_value(vs_code["delegatedPermissionIds"], scope["id"])
    graph.send(
        "PATCH",
        path,
        {"api": api | {"preAuthorizedApplications": clients}},
        retry_statuses=_REPLICATION_STATUSES,
    )

    principal_path = f"/servicePrincipals(appId='{app['appId']}')"
    principal: Json = (
        graph.find(principal_path)
        or graph.send(
            "PATCH", principal_path, {}, headers=_UPSERT_HEADERS, retry_statuses=_REPLICATION_STATUSES
        )
        or graph.send("GET", principal_path, retry_statuses=[404])
    )
    # The principal's own copy of the roles lags behind the registration's.
    return principal | {"appRoles": changes["appRoles"]}


def allow_sign_in(graph: ApiClient, app: Json, app_url: str) -> None:
    """Let a browser sign in to the approvals page of the app at `app_url`."""
    web = {
        "redirectUris": _add_value(app["web"]["redirectUris"], f"{app_url}/.auth/login/aad/callback"),
        "implicitGrantSettings": app["web"]["implicitGrantSettings"] | {"enableIdTokenIssuance": True},
    }
    graph.send("PATCH", f"/applications/{app['id']}", {"web": web})


def trust_identity(graph: ApiClient, app: Json, tenant: str, principal_id: str) -> None:
    """Add the managed identity as a federated credential, in place of a client secret."""
    credential = {
        "issuer": f"https://login.microsoftonline.com/{tenant}/v2.0",
        "subject": principal_id,
        "audiences": ["api://AzureADTokenExchange"],
    }
    path = f"/applications/{app['id']}/federatedIdentityCredentials(name='function-app')"
    graph.send("PATCH", path, credential, headers=_UPSERT_HEADERS)


def _build_scope() -> Json:
    title, description = "Use the MCP server", "Call the server's tools as the signed-in user."
    return {
        "id": str(uuid.uuid5(uuid.NAMESPACE_URL, f"toolcrib:scope:{_SCOPE}")),
        "value": _SCOPE,
        "type": "User",
        "isEnabled": True,
        "adminConsentDisplayName": title,
        "adminConsentDescription": description,
        "userConsentDisplayName": title,
        "userConsentDescription": description,
    }


def _add_sign_in_scopes(resources: list[Json]) -> list[Json]:
    """Admin consent covers only the scopes that the registration declares."""
    resources = _add_entry(
        resources, "resourceAppId", {"resourceAppId": grants.GRAPH_APP_ID, "resourceAccess": []}
    )
    graph = next(entry for entry in resources if entry["resourceAppId"] == grants.GRAPH_APP_ID)
    for scope_id in grants.SIGN_IN_SCOPES.values():
        graph["resourceAccess"] = _add_entry(graph["resourceAccess"], "id", {"id": scope_id, "type": "Scope"})
    return resources


def _add_optional_claims(existing: Json) -> Json:
    result = dict(existing)
    for token_type in ("accessToken", "idToken"):
        claims = existing.get(token_type) or []
        for name in _CLAIMS:
            claims = _add_entry(
                claims, "name", {"name": name, "essential": False, "additionalProperties": []}
            )
        # Without this property only an app's token has the idtyp claim.
        type_claim = next(claim for claim in claims if claim["name"] == "idtyp")
        type_claim["additionalProperties"] = _add_value(
            type_claim["additionalProperties"], "include_user_token"
        )
        result[token_type] = claims
    return result


def _add_value(values: list[str], value: str) -> list[str]:
    return values if value in values else [*values, value]


def _add_entry(entries: list[Json], key: str, new_entry: Json) -> list[Json]:
    return entries if any(entry[key] == new_entry[key] for entry in entries) else [*entries, new_entry]
