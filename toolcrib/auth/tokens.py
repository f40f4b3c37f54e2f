"""Verifies an Entra token's signature, issuer, audience, tenant, client and lifetime."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jwt
from cachetools import FIFOCache

from toolcrib.auth.claims import (
    build_caller,
    get_app_id,
    is_access_token,
    is_person_id_token,
    list_audience_forms,
)
from toolcrib.auth.issuer import ALGORITHM, Issuer
from toolcrib.caller import Caller
from toolcrib.config.settings import Entra
from toolcrib.errors import ToolError

MAX_TOKEN_LENGTH = 32 * 1024
MAX_CACHED_TOKENS = 16_384
CLOCK_SKEW_SECONDS = 60

_MESSAGES_BY_ERROR_TYPE: dict[type[Exception], str] = {
    jwt.InvalidSignatureError: "The token's signature is invalid.",
    jwt.ExpiredSignatureError: "The token has expired.",
    jwt.ImmatureSignatureError: "The token is not valid yet. Check the server's clock.",
    jwt.InvalidAudienceError: "The token is for another audience than this server's (TOOLCRIB_AUDIENCE).",
    jwt.InvalidIssuerError: "The token is from another issuer than this server's (TOOLCRIB_TENANT_ID).",
}


class _VerifiedToken(NamedTuple):
    caller: Caller
    expires_at: float
    key_id: str


class Verifier:
    """Verifies tokens, and caches the issuer's keys and verified access tokens. No error quotes a token.

    Methods raise UNAUTHENTICATED for an invalid token, and UNAVAILABLE if the keys cannot be fetched.
    """

    def __init__(self, entra: Entra, clock: Callable[[], float] = time.time) -> None:
        self.issuer = Issuer(entra.issuer, clock)
        self.app_id = get_app_id(entra.audiences)
        self._entra = entra
        self._clock = clock
        self._audiences = list_audience_forms(entra.audiences)
        self._verified_tokens: FIFOCache[str, _VerifiedToken] = FIFOCache(MAX_CACHED_TOKENS)

    async def verify_access_token(self, token: str) -> Caller:
        """Return a bearer token's caller. Raises FORBIDDEN for a client that is not allowed."""
        if cached := self._verified_tokens.get(token):
            now = self._clock()
            if now < cached.expires_at and self.issuer.has_fresh_key(cached.key_id, now):
                return cached.caller
        claims, key_id = await self._decode_token(token, self._audiences)
        if not is_access_token(claims):
            raise _build_token_error("The token is an ID token, or names no client. Send an access token.")
        caller = build_caller(claims)
        if caller.client_id not in self._entra.allowed_clients:
            raise ToolError(
                "FORBIDDEN",
                f"The client {caller.client_id} is not allowed to call this server.",
                hint="Do not retry. An administrator can add it to TOOLCRIB_ALLOWED_CLIENTS.",
            )
        self._verified_tokens[token] = _VerifiedToken(caller, float(claims["exp"]), key_id)
        return caller

    async def verify_id_token(self, token: str) -> Caller:
        """Verify the ID token of a browser sign-in to this app, and return the person."""
        claims, _ = await self._decode_token(token, [self.app_id] if self.app_id else self._audiences)
        if not is_person_id_token(claims):
            raise _build_token_error(
                "The token is an access token or an agent's, not a person's browser sign-in."
            )
        return build_caller(claims)

    async def _decode_token(self, token: str, audiences: list[str]) -> tuple[dict[str, Any], str]:
        key_id = _read_key_id(token)
        key = await self.issuer.get_key(key_id)
        if key is None:
            raise _build_token_error("The token is signed with a key that the issuer does not publish.")
        tenant = self._entra.tenant_id
        published_issuer = (await self.issuer.get_configuration()).get("issuer", self._entra.issuer)
        try:
            claims = jwt.decode(
                token,
                key,
                algorithms=[ALGORITHM],
                audience=audiences,
                issuer=[self._entra.issuer, published_issuer, f"https://sts.windows.net/{tenant}/"],
                leeway=CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "iss", "aud", "tid", "oid"]},
            )
        except jwt.MissingRequiredClaimError as error:
            raise _build_token_error(f"The token has no {error.claim} claim.") from None
        except jwt.PyJWTError as error:
            raise _build_token_error(
                _MESSAGES_BY_ERROR_TYPE.get(type(error), "The token is malformed.")
            ) from None
        if str(claims["tid"]).lower() != tenant:
            raise _build_token_error(
                "The token is from another tenant than this server's (TOOLCRIB_TENANT_ID)."
            )
        if not claims["oid"]:
            raise _build_token_error("The token has no oid claim.")
        return claims, key_id


def _read_key_id(token: str) -> str:
    if len(token) > MAX_TOKEN_LENGTH:
        raise _build_token_error(f"The token is longer than {MAX_TOKEN_LENGTH // 1024} KB.")
    try:
        header = jwt.get_unverified_header(token)
    except jwt.PyJWTError, ValueError, RecursionError:
        raise _build_token_error("The token is malformed: it is not a JWT.") from None
    if header.get("alg") != ALGORITHM:
        raise _build_token_error(f"The token is not signed with {ALGORITHM}.")
    if not header.get("kid"):
        raise _build_token_error("The token names no signing key.")
    return str(header["kid"])


def _build_token_error(message: str) -> ToolError:
    return ToolError("UNAUTHENTICATED", message)
