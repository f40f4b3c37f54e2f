"""Credentials that only their structure or context identifies, as data and inside text."""

import base64
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.middleware.test_results import serve_value
from tests.support.fake_credentials import KEY, build_jwt
from toolcrib.screening import prefilter, redact

SECRET = "Zq8vT3mK9x" + "Lp2Rw7Yb4N"
YAML_RECORDS = [
    {"apiVersion": "v1", "data": {"db": SECRET}, "kind": "Secret", "metadata": {"name": "db"}},
    {"items": [{"kind": "Secret", "stringData": {"url": SECRET}}, {"kind": "ConfigMap", "data": {"a": "b"}}]},
    {"items": [{"data": {"db": SECRET}, "type": "Opaque"}]},
    {"functionKeys": {"default": SECRET}, "systemKeys": {"mcp_extension": SECRET}},
    {"password": {"old": SECRET, "new": SECRET}},
    {"passwords": [SECRET]},
    {"secrets": {"db": SECRET, "production": {"cache": SECRET}}},
    {"secrets": [{"name": "db", "value": SECRET}]},
    {"auths": {"registry.example": {"auth": SECRET}}},
    {"ParameterKey": "DBPassword", "ParameterValue": SECRET},
]
RECORDS = [
    *YAML_RECORDS,
    ["curl", "-u", f"bob:{SECRET}"],
    ["/usr/bin/mysql", f"-p{SECRET}"],
    ["docker", "login", "-u", "bob", "-p", f"a b;{SECRET}"],
    {"primarySharedKey": f"{SECRET * 4}abcdef=="},
    {"value": [{"name": "query", "key": SECRET}, {"name": None, "key": f"{SECRET * 2}abcdefghijkl"}]},
    {"client_secret": {"value": SECRET}},
    {"OptionName": "DB_PASSWORD", "Value": SECRET},
    {"columns": ["user", "password"], "rows": [["bob", SECRET]]},
    {"columns": [{"name": "id"}, {"name": "api_key"}], "rows": [[1, SECRET]]},
    {"token": SECRET, "expires_in": 3600},
    {"token": SECRET, "user": {"id": 1}},
    {"auth": {"token": SECRET}},
    {"token": SECRET, "path": "/api/login"},
    {"token": SECRET},
    {"data": {"account": "shop", "Token": SECRET}},
    {"items": [{"id": 1, "token": SECRET}]},
    {"name": "token", "value": SECRET},
    [["password", SECRET]],
    [["host", "db1"], ["password", f"two {SECRET}"], ["password", SECRET]],
    {"headers": [["Accept", "*/*"], ["X-Api-Key", SECRET]]},
    [["token", SECRET]],
    [["passwords", [SECRET]]],
    {"rows": [["DB_PASSWORD", SECRET, "2026-01-01"]]},
    ["client_secret", SECRET],
    {"password": f"{SECRET} is not mine"},
    {"password": f"must be {SECRET}"},
    {"errors": {"password": f"{SECRET} is too short"}},
]
TEXTS = [
    '<add key="DbPassword" value="§"/>',
    '<add value="§" key="DbPassword"/>',
    "ENV DB_PASSWORD §",
    "WITH PASSWORD '§'",
    "create role bob login password '§';",
    "IDENTIFIED BY '§'",
    "alter user bob identified with mysql_native_password by '§';",
    "ConvertTo-SecureString '§' -AsPlainText",
    "'§' | ConvertTo-SecureString",
    "machine a.example login bob password §",
    "https://a.example/auth/callback?token=§",
    "token: §",
    "dict_items([('user', 'bob'), ('password', '§')])",
    "token_type: mac\ntoken: §",
    "$ kubectl get secret db -o yaml\r\ndata:\r\n  db: § # note\r\nkind: Secret\r\n",
    "kind: Secret\nstringData:\n  file: |\n    §\n  empty:\n---\nkind: ConfigMap\ndata:\n  a: b\n",
    'It returned {"functionKeys": {"default": "§", "trunc',
]
ORDINARY_RESULTS = [
    {"accountKey": "ACC-1001", "ACCOUNT_KEY": "ACC-1001", "REGION_KEY": "westeurope-01"},
    {"existingSecret": "db-credentials", "passwordSecret": {"name": "db", "key": "password"}},
    {"LastEvaluatedKey": build_jwt("cursor")},
    {"secrets": ["db-credentials", "DB_PASSWORD"]},
    {"secrets": [{"id": SECRET, "name": "db", "created_at": "2026-01-01T00:00:00Z"}]},
    {"password": {"type": "string", "pattern": "^[a-z]{8,64}$"}},
    {"api_key": {"redacted_value": "sk-abc...def", "creator": {"contact": "bob@a.example"}}},
    {"columns": ["month", "password"], "rows": [["May", 15230]]},
    {"user": "bob", "orders": [1], "token": KEY},
    {"items": [{"expires_in": 5}], "token": SECRET},
    {"nextLink": f"https://a.example/auth/users?token={SECRET}"},
    {"url": f"https://a.example/orders?token={SECRET}"},
    {"command": ["docker", "run", "-u", "1000:1000", "-p", "80:80", "mysql"]},
    {"token": SECRET, "has_more": True},
    {"orders": [1], "meta": {"token": SECRET}},
    {"token": base64.b64encode(b'{"offset": 20, "v": 1}').decode()},
    {"token": "internationalization", "asset": {"token": "0x" + "9f" * 20}},
    [["token", SECRET], ["page", 2]],
    [["password", 15230], ["billing", 1200]],
    [["password", "email"], ["next", build_jwt("cursor")]],
    {"errors": [["password", "needs one more digit"]]},
    {"required": ["password", "nickname"]},
    {"password": ["Ensure this field has at least 8 characters.", "The password is not valid."]},
    {"STORE_KEY": "ST-1001", "AZURE_PARTITION_KEY": "tenant-1"},
    {"note": "Each row is identified by 'order_id'."},
]


def get_text(value):
    return serve_value(value).call("get").content[0]["text"]


@pytest.mark.parametrize("record", RECORDS)
def test_a_record_is_redacted_equally_as_data_and_as_json_text(record):
    expected = json.loads(get_text(record))
    expected_text = json.dumps(expected, indent=2)
    assert "REDACTED" in expected_text
    assert SECRET not in expected_text
    assert get_text(json.dumps(record, indent=2)) == expected_text
    assert get_text(f"Response: {record!r}") == f"Response: {expected!r}"
    assert json.loads(get_text(json.dumps(json.dumps(record)))) == json.dumps(expected)
    assert get_text(expected_text) == expected_text


@pytest.mark.parametrize("record", YAML_RECORDS)
def test_a_record_is_redacted_equally_as_data_and_as_yaml_text(record):
    assert yaml.safe_load(get_text(yaml.safe_dump(record))) == json.loads(get_text(record))


@pytest.mark.parametrize("template", TEXTS)
def test_only_the_credential_in_a_text_is_replaced(template):
    text = template.replace("§", SECRET)
    expected = [
        template.replace("§", f"(REDACTED:{kind})") for kind in ("password", "secret", "token", "api-key")
    ]
    assert json.loads(get_text({"log": text}))["log"] in expected
    assert SECRET not in get_text(json.dumps({"log": text}))


@pytest.mark.parametrize("value", ORDINARY_RESULTS)
def test_identifiers_and_page_tokens_are_unchanged(value):
    assert json.loads(get_text(value)) == value
    assert get_text(json.dumps(value)) == json.dumps(value)


@pytest.mark.parametrize(
    ("name", "secret"),
    [
        ("password", "this horse is not mine"),
        ("password", "my cat must be fed"),
        ("password", "swordfish"),
        ("AZURE_OPENAI_KEY", "prod-east1"),
        ("AZURE_SEARCH_KEY", "swordfish"),
        ("MAPS_KEY", "ABC-1001"),
    ],
)
def test_a_credential_made_of_words_is_redacted(name, secret):
    for value in ({name: secret}, [[name, secret]], json.dumps({name: secret}), f"{name}='{secret}'"):
        text = get_text(value)
        assert "REDACTED" in text
        assert secret not in text


def test_a_variable_in_yaml_is_redacted_but_an_annotation_is_not():
    text = "AZURE_OPENAI_KEY: swordfish\r\nDB_PASSWORD: SecretStr\n"
    assert get_text(text) == text.replace("swordfish", "(REDACTED:api-key)")


def test_deeply_nested_pairs_are_redacted():
    value = [["password", SECRET]]
    for _ in range(40):
        value = [["x-secrets", value]]
    assert json.loads(get_text(value)) == json.loads(json.dumps(value).replace(SECRET, "(REDACTED:password)"))


FRAGMENTS = [
    *"{}[]()\"':,\n |\\",
    "- ",
    "  ",
    "a: ",
    "secrets:\n",
    "kind: Secret\n",
    "data:",
    '"passwords":',
    SECRET,
]


@settings(derandomize=True)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=60).map("".join))
def test_malformed_documents_do_not_hide_a_credential(text):
    text += f"\n\nDB_PASS={KEY}"
    assert prefilter.may_contain_secret(json.dumps(text))
    assert KEY not in redact(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit",
    [
        "[",
        '{"secrets":',
        "['",
        '["\\"',
        "secrets:\n- ",
        "a: |\n\n",
        "\n",
        " ",
        "grant ",
        'value="',
        "token=a1b2c3d4&",
    ],
)
def test_repetitive_text_is_scanned_to_its_end(unit):
    # Quadratic work on this much text would outlast the suite's timeout.
    text = "kind: Secret\nidentified: |" + unit * (200_000 // len(unit))
    assert redact(f"{text}\nDB_PASS={SECRET}").endswith("\nDB_PASS=(REDACTED:password)")
