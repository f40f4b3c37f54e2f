import base64
import hashlib
import json
import logging
import subprocess
import sys
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import ROOT
from tests.support.fake_credentials import (
    CONNECTION_STRING,
    FAKE_SECRET,
    KEY,
    build_jwt,
    build_pem,
    generate_string,
)
from toolcrib.screening import prefilter, redact, redact_data
from toolcrib.screening.redaction import install_log_redaction

# A text with the placeholder "§", the secret that replaces it, and the kind in the expected marker.
CREDENTIALS = [
    (CONNECTION_STRING.replace(KEY, "§"), KEY, "storage-key"),
    ("Endpoint=sb://a.example/;SharedAccessKeyName=root;SharedAccessKey=§", KEY[-44:], "service-bus-key"),
    ("the key is § now", generate_string("s", 76) + "+ASt" + "abcdeA==", "storage-key"),
    ("the key is § now", generate_string("b", 33) + "+ASb" + "Abcdef=", "service-bus-key"),
    ("?code=§", generate_string("f", 44) + "AzFu" + "abcdeA==", "api-key"),
    ("use §", "abc8Q" + "~" + generate_string("e", 34), "secret"),
    ("use §", generate_string("c", 52) + "JQQJ9" + generate_string("d", 27), "api-key"),
    ("use §", "ghp" + "_" + generate_string("g", 36), "token"),
    ("https://a.example/c?sv=2024-11-04&sig=§&sp=r", quote(KEY[-50:], safe=""), "sas-signature"),
    ("sent Bearer § twice", FAKE_SECRET, "bearer-token"),
    ("Authorization: Basic §", base64.b64encode(b"ana:letmein").decode(), "authorization"),
    ("got §, expired", build_jwt("a"), "token"),
    ("before\n§\nafter", build_pem(generate_string("p", 64)), "private-key"),
    ("§", build_pem(generate_string("p", 64)).rpartition("\n")[0], "private-key"),
    ("postgres://ana:§@db.example:5432/shop", "p@ss" + FAKE_SECRET, "password"),
    ("redis://:§@cache.example", FAKE_SECRET, "password"),
    ("Server=db;User Id=sa;Password=§;Encrypt=true", "correct horse battery", "password"),
    ("Server=db;Password = §;Encrypt=true", "swordfish", "password"),
    ("Server=db;PWD=§;", "{a;" + FAKE_SECRET + "}", "password"),
    ("export DB_PASSWORD='§'", "two words", "password"),
    ("password: §", FAKE_SECRET, "password"),
    ("grant_type=x&client_secret=§&scope=y", FAKE_SECRET, "secret"),
    ('{"clientSecret": "§", "a": 1}', FAKE_SECRET, "secret"),
    ("{'x-api-key': '§'}", FAKE_SECRET, "api-key"),
    ('{"connectionString":"§"}', "Server=db;Uid=" + FAKE_SECRET, "connection-string"),
    ("rediss://:§@cache.example:6380/0", "aB3/" + generate_string("r", 39) + "=", "password"),
    ("Server=db;Password=§;", "it's a " + FAKE_SECRET, "password"),
    ("Server=db;Password='§';", "it''s" + FAKE_SECRET, "password"),
    ("DB_PASSWORD         = '§'", FAKE_SECRET, "password"),
    ("'password' => '§',", FAKE_SECRET, "password"),
    ("<user>ana</user><wsse:Password>§</wsse:Password>", FAKE_SECRET, "password"),
    ("API key: §", FAKE_SECRET, "api-key"),
    (
        "?next=https%3A%2F%2Fa.example%2Fc%3Fsv%3D1%26sig%3D§%26sp%3Dr",
        generate_string("u", 43) + "%253D",
        "sas-signature",
    ),
    ("has_password=yes,password=§", FAKE_SECRET, "password"),
]
ORDINARY_TEXTS = [
    "Send a Bearer token in the Authorization header. Bearer authentication/authorization applies.",
    "Authorization: Bearer <token>, Authorization: Bearer $TOKEN, Authorization: Bearer YOUR_TOKEN",
    "password=<your password> pwd=${DB_PASSWORD} password={password} Password=****; api_key=$KEY",
    "Password: required. The secret: there is none. password = read_password()",
    "postgres://user:password@host/db https://example.com:8080/a@b ssh://git@example.com",
    "https://example.com:8443?to=ana@example.com",
    "Prior authorization: Basic coverage applies. authorization: token validation failed.",
    "Forgot your password: https://example.com/help?id=12",
    "1,https://example.com,mailto:ana@example.com ssh://git@example.com:team/repository@v1",
    "WHERE password=? and connect(password=os.environ['DB'])",
    "PWD=/home/ana SharedAccessKeyName=root secretName=tls secret: grafana-v2",
    "It starts with " + build_pem("...").replace("\n", " "),
    base64.b64encode(hashlib.sha512(b"a").digest()).decode(),
    hashlib.sha256(b"a").hexdigest() + " 123e4567-e89b-12d3-a456-426614174000",
    json.dumps({"nextPageToken": KEY, "cursor": build_jwt("c"), "primaryKey": "id", "has_password": "maybe"}),
    "пароль 密码 كلمة السر İstanbul 👩‍👩‍👧 🔑 secret C:\\new\\u0041",
]


def encode_dotnet_json(text):
    return json.dumps(text).replace("+", "\\u002B").replace("&", "\\u0026").replace("/", "\\/")


@pytest.mark.parametrize(("text", "secret", "kind"), CREDENTIALS, ids=range(len(CREDENTIALS)))
def test_only_the_credential_is_replaced_at_every_escape_depth(text, secret, kind):
    original, expected = text.replace("§", secret), text.replace("§", f"(REDACTED:{kind})")
    assert redact(original) == expected
    assert redact(expected) == expected
    assert json.loads(redact(json.dumps(original))) == expected
    assert json.loads(redact(encode_dotnet_json(original))) == expected
    assert json.loads(json.loads(redact(json.dumps(encode_dotnet_json(original))))) == expected


@pytest.mark.parametrize("text", ORDINARY_TEXTS, ids=range(len(ORDINARY_TEXTS)))
def test_ordinary_text_is_unchanged(text):
    assert redact(text) == text


def test_a_value_is_redacted_by_its_key():
    data = {"db": {"password": "é", "connectionString": "x", "port": 5432}, "client_secret": ["a", None]}
    assert redact_data(data) == {
        "db": {
            "password": "(REDACTED:password)",
            "connectionString": "(REDACTED:connection-string)",
            "port": 5432,
        },
        "client_secret": ["(REDACTED:secret)", None],
    }
    assert redact_data({"name": "DB_PASSWORD", "value": FAKE_SECRET})["value"] == "(REDACTED:password)"


@pytest.mark.parametrize(
    "data",
    [
        {"headers": {"Authorization": f"Basic {FAKE_SECRET}"}},
        {"headers": [["authorization", f"Token {FAKE_SECRET}"]]},
        {"name": "Proxy-Authorization", "value": f"Basic {FAKE_SECRET}"},
        {"Name": "DB_PASSWORD", "Value": FAKE_SECRET},
        {"name": "Client secret", "value": FAKE_SECRET},
        {"API Key": FAKE_SECRET},
    ],
)
def test_headers_and_settings_are_redacted_in_their_usual_forms(data):
    assert prefilter.may_contain_secret(json.dumps(data))
    assert FAKE_SECRET not in json.dumps(redact_data(data))


def test_report_rows_are_unchanged():
    rows = [
        {"name": "Forgot password", "value": 15000},
        {"name": "Victoria's Secret", "value": "1200.00"},
        {"authorization": "Basic coverage"},
    ]
    assert redact_data(rows) == rows


def test_metadata_about_secrets_is_unchanged():
    data = {
        "password": {"type": "string"},
        "secret": True,
        "api_key": "",
        "next_cursor": build_jwt("c"),
        "token": KEY,
    }
    assert redact_data(data) == data


def test_redacted_keys_do_not_collide():
    redacted = redact_data({build_jwt("a"): 1, build_jwt("b"): 2})
    assert list(redacted.values()) == [1, 2]
    assert "eyJ" not in str(redacted)


def test_a_lone_surrogate_does_not_hide_a_credential():
    assert KEY not in redact(f"\ud800 {CONNECTION_STRING}")


@given(st.text(), st.sampled_from(CREDENTIALS), st.text())
def test_no_surrounding_lines_hide_a_credential(before, credential, after):
    text, secret, _ = credential
    original = f"{before}\n{text.replace('§', secret)}\n{after}"
    assert secret not in redact(original)
    assert prefilter.may_contain_secret(json.dumps([original], ensure_ascii=False))


# Without what would turn the Base64 after them into a credential: an assignment, or the Bearer scheme.
WORDS = st.text(st.characters(exclude_characters=":=")).filter(lambda text: "bearer" not in text.lower())


@pytest.mark.parametrize("scheme", ["Bearer", "BEARER", "bearer"])
def test_base64_after_the_bearer_scheme_is_a_credential(scheme):
    token = base64.b64encode(bytes(range(32))).decode()
    assert redact(f"secret {scheme} {token}") == f"secret {scheme} (REDACTED:bearer-token)"


@given(WORDS, st.binary(min_size=32, max_size=64))
def test_words_and_digests_are_unchanged(words, digest):
    text = f"secret {words} {base64.b64encode(digest).decode()} {digest.hex()}"
    assert redact(text) == text


FRAGMENTS = [
    "password",
    "=",
    '"',
    "\\",
    ": ",
    "sig=",
    "://",
    "@",
    ";",
    "Bearer ",
    FAKE_SECRET,
    "\n",
    "é",
    "\\u0041",
]


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_the_prefilter_has_no_false_negatives_on_json(text):
    if redact(text) != text:
        assert prefilter.may_contain_secret(json.dumps({"a": text}, ensure_ascii=False))


@pytest.mark.parametrize(
    "unit",
    [
        "password=",
        'pwd="',
        "pwd={",
        "pwd=a ",
        "://a:",
        "://a:@",
        "://a:b/",
        "a;pwd=",
        "<password ",
        "%26sig%3d",
        "pwd=''",
        "Bearer ",
        "eyJ.eyJ",
        "sig=",
        "\\",
        build_pem("")[:32],
    ],
)
def test_repetitive_text_is_scanned_to_its_end(unit):
    # Quadratic work on this much text would outlast the suite's timeout.
    text = unit * (300_000 // len(unit))
    assert redact(f"{text}\n{CONNECTION_STRING}").endswith(
        "(REDACTED:storage-key);EndpointSuffix=core.windows.net"
    )


@pytest.mark.parametrize("logger", ["toolcrib", "toolcrib.any.child", "tools.billing", ""])
def test_log_records_and_tracebacks_are_redacted_for_every_logger(caplog, logger):
    install_log_redaction()
    try:
        raise RuntimeError("outer") from ValueError(CONNECTION_STRING)
    except RuntimeError:
        logging.getLogger(logger).exception("100%% failed: %s", f"password={FAKE_SECRET}")
    assert KEY not in caplog.text
    assert FAKE_SECRET not in caplog.text
    assert "Traceback" in caplog.text
    assert caplog.records[0].exc_info is None


@pytest.mark.slow
def test_log_redaction_is_installed_by_a_server_and_not_by_a_suite():
    script = """
import logging
default_factory = logging.getLogRecordFactory()
from toolcrib import Suite
from toolcrib.server import Server
Suite("any")
assert logging.getLogRecordFactory() is default_factory
Server()
assert logging.getLogRecordFactory() is not default_factory
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_a_clean_record_keeps_its_exception(caplog):
    install_log_redaction()
    error = ValueError("plain")
    logging.getLogger("toolcrib").error("failed", exc_info=error)
    assert caplog.records[0].exc_info[1] is error


@given(st.sampled_from(CREDENTIALS), st.integers(0, 40), st.sampled_from(["fine", "\ud800"]))
def test_a_credential_is_found_in_any_row_of_many(credential, index, filler):
    text = credential[0].replace("§", credential[1])
    rows = [{"note": [filler]} for _ in range(40)]
    original = [*rows[:index], {"note": [text]}, *rows[index:]]
    assert redact_data(original) == [*rows[:index], {"note": [redact(text)]}, *rows[index:]]
    assert original[index] == {"note": [text]}


def test_a_key_applies_to_nested_values():
    marker = "(REDACTED:password)"
    data = {"password": [[FAKE_SECRET] * 20, {"value": FAKE_SECRET}]}
    assert redact_data(data) == {"password": [[marker] * 20, {"value": marker}]}
