"""Interprets the claims and audiences of Entra tokens. It does not import PyJWT."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from toolcrib.caller import Caller, Kind

Claims = Mapping[str, Any]

_APP_ID = re.compile(r"(?:api://)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})/?", re.IGNORECASE)
_AGENT_IDENTITY = "11"
_AGENT_USER_ACCOUNT = "13"


def get_app_id(audiences: Iterable[str]) -> str | None:
    """Return the client id of this app's registration, from the first audience that contains one."""
    for audience in audiences:
        if match := _APP_ID.fullmatch(audience):
            return match[1].lower()
    return None


def list_audience_forms(audiences: Iterable[str]) -> list[str]:
    """Return every `aud` value that is equivalent to one of `audiences`.

    A v2 token has the app's client id, and a v1 token has whichever form the client requested.
    """
    forms = []
    for audience in audiences:
        forms.append(audience)
        if app_id := get_app_id([audience]):
            forms += [app_id, f"api://{app_id}"]
    return forms


def get_client_id(claims: Claims) -> str:
    """Return the calling client's id in lower case, or "" if the token has none."""
    return str(claims.get("azp") or claims.get("appid") or "").lower()


def is_access_token(claims: Claims) -> bool:
    """Return whether `claims` are those of an access token, as opposed to an ID token."""
    return bool(get_client_id(claims)) and "nonce" not in claims


def is_person_id_token(claims: Claims) -> bool:
    """Return whether `claims` are those of an ID token, with no client or agent claim."""
    return (
        claims.keys().isdisjoint({"azp", "appid", "azpacr", "appidacr", "scp"})
        and claims.get("idtyp", "user") == "user"
        and claims.get("sub") != claims["oid"]
        and _get_caller_kind(claims, is_user=True) == "user"
    )


def build_caller(claims: Claims) -> Caller:
    """Build the caller from the claims of a verified token."""
    scopes = _parse_claim_values(claims.get("scp")) - {"/"}
    if "idtyp" in claims:
        is_user = claims["idtyp"] == "user"
    elif is_access_token(claims):
        # Only a user delegates scopes, and only an app is its own subject.
        is_user = bool(scopes) and claims.get("sub") != claims["oid"]
    else:
        is_user = is_person_id_token(claims)
    return Caller(
        kind=_get_caller_kind(claims, is_user=is_user),
        tenant_id=str(claims["tid"]).lower(),
        object_id=str(claims["oid"]).lower(),
        client_id=get_client_id(claims),
        name=str(claims.get("name") or claims.get("preferred_username") or claims.get("upn") or ""),
        roles=_parse_claim_values(claims.get("roles")),
        scopes=scopes,
    )


def _get_caller_kind(claims: Claims, *, is_user: bool) -> Kind:
    if _parse_claim_values(claims.get("xms_sub_fct")) & {_AGENT_IDENTITY, _AGENT_USER_ACCOUNT}:
        return "agent"
    if _AGENT_IDENTITY in _parse_claim_values(claims.get("xms_act_fct")):
        return "agent_for_user" if is_user else "agent"
    return "user" if is_user else "app"


def _parse_claim_values(claim: Any) -> frozenset[str]:
    """Accept a JSON array or a space-separated string."""
    if isinstance(claim, list):
        return frozenset(map(str, claim))
    return frozenset(str(claim or "").split())
