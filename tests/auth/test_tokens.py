import asyncio
import time
from dataclasses import replace

import jwt
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.issuer import APP, CLIENT, TENANT, USER, Issuer, get_private_key
from toolcrib import Caller, ToolError
from toolcrib.auth import tokens
from toolcrib.auth.claims import build_caller, is_access_token, is_person_id_token
from toolcrib.auth.issuer import (
    MAX_KEY_AGE_SECONDS,
    REFRESH_SECONDS,
    RETRY_SECONDS,
    UNKNOWN_KEY_INTERVAL_SECONDS,
)
from toolcrib.auth.tokens import Verifier

pytestmark = pytest.mark.anyio

OTHER_ID = "99999999-9999-4999-8999-999999999999"


class OffsetClock:
    offset_seconds = 0

    def __call__(self):
        return time.time() + self.offset_seconds


@pytest.fixture
def clock():
    return OffsetClock()


@pytest.fixture
def verifier(issuer, clock):
    return Verifier(issuer.entra, clock)


async def get_rejection_message(verify, token):
    with pytest.raises(ToolError) as raised:
        await verify(token)
    assert len(token) < 20 or token[-20:] not in str(raised.value)
    return str(raised.value)


async def test_a_v2_token_gives_the_caller(issuer, verifier):
    assert await verifier.verify_access_token(
        issuer.issue_access_token(roles=["a", "b"], scp="x y")
    ) == Caller(
        kind="user",
        tenant_id=TENANT,
        object_id=USER,
        client_id=CLIENT,
        name="Test User",
        roles={"a", "b"},
        scopes={"x", "y"},
    )


async def test_a_v1_token_gives_the_same_caller(issuer, verifier):
    old_token = issuer.issue_access_token(
        ver="1.0", iss=f"https://sts.windows.net/{TENANT}/", aud=f"api://{APP}", azp=None, appid=CLIENT
    )
    assert await verifier.verify_access_token(old_token) == await verifier.verify_access_token(
        issuer.issue_access_token()
    )


@pytest.mark.parametrize("setting", [APP, APP.upper(), f"api://{APP}", f"api://{APP}/"])
@pytest.mark.parametrize("audience", [APP, f"api://{APP}", "https://tools.example"])
async def test_any_listed_audience_is_accepted_in_either_form(issuer, setting, audience):
    verifier = Verifier(replace(issuer.entra, audiences=("https://tools.example", setting)))
    assert (await verifier.verify_access_token(issuer.issue_access_token(aud=audience))).object_id == USER


@pytest.mark.parametrize("kind", ["access_token", "id_token"])
@pytest.mark.parametrize(
    ("claims", "cause"),
    [
        ({"iss": f"https://login.microsoftonline.com/{OTHER_ID}/v2.0"}, "another issuer"),
        ({"iss": f"https://sts.windows.net/{OTHER_ID}/"}, "another issuer"),
        ({"aud": OTHER_ID}, "another audience"),
        ({"aud": APP[:-1]}, "another audience"),
        ({"tid": OTHER_ID}, "another tenant"),
        ({"exp": 1000}, "expired"),
        ({"nbf": 2**33}, "not valid yet"),
        ({"exp": "soon"}, "malformed"),
        ({"oid": ""}, "no oid"),
        *(({name: None}, f"no {name}") for name in ("exp", "iss", "aud", "tid", "oid")),
    ],
)
async def test_each_claim_is_checked(issuer, verifier, kind, claims, cause):
    text = await get_rejection_message(
        getattr(verifier, f"verify_{kind}"), getattr(issuer, f"issue_{kind}")(**claims)
    )
    assert text.startswith("UNAUTHENTICATED")
    assert cause in text


async def test_the_signature_is_checked(issuer, verifier):
    assert "signature" in await get_rejection_message(
        verifier.verify_access_token, issuer.sign_token({}, key=get_private_key(1))
    )


@pytest.mark.parametrize(("algorithm", "key"), [("none", None), ("HS256", jwt.Key.load("k" * 32, "HS256"))])
async def test_only_rs256_is_accepted(issuer, verifier, algorithm, key):
    claims = jwt.decode(issuer.issue_access_token(), options={"verify_signature": False})
    assert "RS256" in await get_rejection_message(
        verifier.verify_access_token, jwt.encode(claims, key, algorithm, {"kid": "key-0"})
    )


@pytest.mark.parametrize("token", ["", "a.b.c", "é.\udcff.x", "W10.e30.", "x" * 40_000], ids=range(5))
async def test_a_malformed_token_is_rejected_without_a_request_to_the_issuer(issuer, verifier, token):
    assert (await get_rejection_message(verifier.verify_access_token, token)).startswith("UNAUTHENTICATED")
    assert issuer.requests == []


async def test_an_unlisted_client_is_forbidden_and_named(issuer, verifier):
    text = await get_rejection_message(verifier.verify_access_token, issuer.issue_access_token(azp=OTHER_ID))
    assert text.startswith(f"FORBIDDEN: The client {OTHER_ID}")


@pytest.mark.parametrize(
    ("claims", "kind"),
    [
        ({"idtyp": "user"}, "user"),
        ({"idtyp": "app"}, "app"),
        ({"idtyp": "device"}, "app"),
        ({"scp": None, "roles": ["a"]}, "app"),
        ({"scp": ""}, "app"),
        ({"scp": "/"}, "app"),
        ({"sub": USER}, "app"),
        ({"idtyp": "app", "xms_act_fct": "3 11", "xms_sub_fct": "11 9"}, "agent"),
        ({"scp": "/", "xms_act_fct": "11"}, "agent"),
        ({"idtyp": "user", "xms_act_fct": "11 3"}, "agent_for_user"),
        ({"idtyp": "user", "xms_act_fct": "11", "xms_sub_fct": "13"}, "agent"),
        ({"xms_act_fct": "111", "xms_sub_fct": "1 3"}, "user"),
    ],
)
async def test_claims_determine_the_caller_kind(issuer, verifier, claims, kind):
    assert (await verifier.verify_access_token(issuer.issue_access_token(**claims))).kind == kind


async def test_an_id_token_is_rejected_as_an_access_token(issuer, verifier):
    token = issuer.issue_id_token(roles=["approve"])
    person = await verifier.verify_id_token(token)
    assert (person.kind, person.object_id, person.roles) == ("user", USER, {"approve"})
    assert "ID token" in await get_rejection_message(verifier.verify_access_token, token)
    assert "ID token" in await get_rejection_message(
        verifier.verify_access_token, issuer.issue_id_token(azp=CLIENT)
    )


async def test_a_cached_access_token_is_rejected_as_an_id_token(issuer, verifier):
    token = issuer.issue_access_token()
    await verifier.verify_access_token(token)
    assert "access token" in await get_rejection_message(verifier.verify_id_token, token)


@pytest.mark.parametrize(
    "claims",
    [
        {"scp": ""},
        {"appid": CLIENT},
        {"idtyp": "app"},
        {"sub": USER},
        {"xms_sub_fct": "13"},
        {"xms_act_fct": 11},
    ],
)
async def test_an_app_or_agent_cannot_sign_in(issuer, verifier, claims):
    assert "not a person's" in await get_rejection_message(
        verifier.verify_id_token, issuer.issue_id_token(**claims)
    )


async def test_an_id_token_of_another_listed_app_is_rejected(issuer):
    verifier = Verifier(replace(issuer.entra, audiences=(APP, OTHER_ID)))
    assert "audience" in await get_rejection_message(
        verifier.verify_id_token, issuer.issue_id_token(aud=OTHER_ID)
    )


@given(
    st.dictionaries(
        st.sampled_from(["azp", "appid", "scp", "nonce", "idtyp", "sub", "xms_act_fct", "xms_sub_fct"]),
        st.sampled_from(["", "/", "x", "user", "app", "11", "13", USER]),
    )
)
def test_token_types_are_exclusive_and_no_caller_is_a_person_by_default(claims):
    claims |= {"tid": TENANT, "oid": USER}
    assert not (is_access_token(claims) and is_person_id_token(claims))
    if is_access_token(claims) and build_caller(claims).is_person:
        assert claims.get("idtyp") == "user" or claims["scp"] not in ("", "/")


async def test_new_and_old_keys_are_accepted_immediately_after_a_rotation(issuer, verifier):
    old_token = issuer.issue_access_token()
    caller = await verifier.verify_access_token(old_token)
    issuer.rotate_keys()
    verifications = [verifier.verify_access_token(issuer.issue_access_token()) for _ in range(5)]
    assert await asyncio.gather(*verifications, verifier.verify_access_token(old_token)) == [caller] * 6
    assert issuer.requests.count("keys") == 2


async def test_a_withdrawn_key_invalidates_a_cached_token(issuer, verifier, clock):
    token = issuer.issue_access_token()
    await verifier.verify_access_token(token)
    issuer.rotate_keys(withdraw=True)
    clock.offset_seconds = REFRESH_SECONDS
    with pytest.raises(ToolError, match="does not publish"):  # noqa: PT012
        async with asyncio.timeout(10):
            while await verifier.verify_access_token(token):  # noqa: ASYNC110
                await asyncio.sleep(0)


async def test_fetches_for_unknown_key_ids_are_throttled(issuer, verifier, clock):
    for index in range(50):
        assert "does not publish" in await get_rejection_message(
            verifier.verify_access_token, issuer.sign_token({}, kid=f"x{index}")
        )
    assert issuer.requests.count("keys") == 2
    clock.offset_seconds = UNKNOWN_KEY_INTERVAL_SECONDS
    issuer.rotate_keys()
    assert await verifier.verify_access_token(issuer.issue_access_token())


async def test_an_issuer_outage_fails_closed_throttles_retries_and_recovers(issuer, verifier, clock):
    issuer.is_down = True
    token = issuer.issue_access_token()
    for _ in range(20):
        assert (await get_rejection_message(verifier.verify_access_token, token)).startswith("UNAVAILABLE")
    assert len(issuer.requests) == 1
    issuer.is_down = False
    clock.offset_seconds = RETRY_SECONDS
    assert await verifier.verify_access_token(token)


async def test_cached_keys_are_used_during_an_outage_until_their_maximum_age(clock):
    with Issuer() as issuer:
        verifier = Verifier(issuer.entra, clock)
        token = issuer.issue_access_token(exp=2**33)
        await verifier.verify_access_token(token)
    clock.offset_seconds = REFRESH_SECONDS
    assert await verifier.verify_access_token(token)
    clock.offset_seconds = MAX_KEY_AGE_SECONDS
    assert (await get_rejection_message(verifier.verify_access_token, token)).startswith("UNAVAILABLE")


async def test_a_slow_fetch_does_not_block_the_loop_and_survives_a_cancelled_waiter(issuer, verifier):
    issuer.responses_enabled.clear()
    first, second = (
        asyncio.create_task(verifier.verify_access_token(issuer.issue_access_token())) for _ in range(2)
    )
    done, _ = await asyncio.wait([first, second], timeout=0.05)
    assert not done
    first.cancel()
    issuer.responses_enabled.set()
    assert (await second).object_id == USER
    assert issuer.requests.count("keys") == 1


async def test_a_token_is_cached_until_it_expires(issuer, verifier, clock):
    token = issuer.issue_access_token(exp=int(time.time()) + 100)
    caller = await verifier.verify_access_token(token)
    assert await verifier.verify_access_token(token) is caller
    clock.offset_seconds = 101
    assert await verifier.verify_access_token(token) is not caller


async def test_the_cache_is_bounded(issuer, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_CACHED_TOKENS", 2)
    verifier = Verifier(issuer.entra)
    access_tokens = [issuer.issue_access_token() for _ in range(3)]
    callers = [await verifier.verify_access_token(token) for token in access_tokens]
    assert await verifier.verify_access_token(access_tokens[2]) is callers[2]
    assert await verifier.verify_access_token(access_tokens[0]) is not callers[0]
