"""Which results are redacted and which are not, as a client sees them."""

import base64
import json
import re

import pytest

from tests.middleware.test_results import serve_value
from tests.support.fake_credentials import FAKE_SECRET, KEY, build_jwt, generate_string
from toolcrib import ToolError
from toolcrib.screening import redact

VAULT_ID = "https://shop.vault.azure.net/secrets/db/4387e9f3"
HEX_KEY = "9f" * 16
CURSOR = build_jwt("cursor")

# Each text has one "§", which the secret replaces.
TEXTS = [
    *[
        (text, "swordfish")
        for text in [
            "mysql --password § shop",
            "mysql -u root -p§ shop",
            "mysqldump -h db1 -p'§'",
            'az login --service-principal -u app -p "§" --tenant t',
            "docker login -u bob -p § registry.example",
            "sshpass -p § ssh db1",
            "redis-cli -h cache -a § ping",
            "sqlcmd -S db1 -U sa -P §",
            "tool --client-secret § --verbose",
            "kubectl --token=§ get pods",
            "Connect-Db -Password '§'",
            "['tool', '--password', '§']",
            "curl -u bob:§ https://a.example",
            "curl -s \\\n  --user 'bob:§' https://a.example",
            "curl https://a.example -su bob:§",
            "Set-Cookie: session=§; Path=/; HttpOnly",
            "Cookie: session=§",
            "DB_PASS=§",
            "export RABBITMQ_DEFAULT_PASS='§'",
            "GITLAB_TOKEN=§",
            "CI_JOB_TOKEN=§",
            "AZURE_DEVOPS_EXT_PAT=§",
            "AZURE_OPENAI_KEY=§",
            "IDENTITY_HEADER=§",
            "Login(user=bob, password=§)",
            "- name: DB_PASSWORD\n  value: §",
            '{"key": "PASSWORD=§"}',
        ]
    ],
    ("DB_PASSWORD=§", "db_password"),
    ("AZURE_SEARCH_KEY=§", FAKE_SECRET),
    ("SEARCH_KEY=§", "hunter2hunter2"),
    ("AZURE_OPENAI_KEY=§", "12" * 16),
    ("mysql --password §", "HUNTER_TWO"),
    ("https://shop.azurewebsites.net/api/orders?code=§", "abc123"),
    ("X-IDENTITY-HEADER: §", HEX_KEY),
    ("PRIVATE-TOKEN: §", FAKE_SECRET),
    ("tool --password §", generate_string("long", 500)),
    ("use §", "sk-" + "proj-" + generate_string("a", 48)),
    ("use §", "sk-" + "ant-api03-" + generate_string("b", 80)),
    ("use §", "glpat" + "-" + generate_string("c", 20)),
    ("use §", "AIza" + generate_string("d", 35)),
    ("use §", "hf" + "_" + generate_string("e", 34)),
    ("https://shop.azurewebsites.net/api/orders?code=§&id=1", FAKE_SECRET),
    ("http://localhost:7071/runtime/webhooks/mcp?a=1&code=§", FAKE_SECRET),
    ("https://tools.example/orders?code=§", generate_string("f", 54) + "=="),
]
RECORDS = [
    {"secretText": FAKE_SECRET, "hint": "abc", "keyId": "1"},
    {"SecretString": FAKE_SECRET},
    {"value": FAKE_SECRET, "id": VAULT_ID, "attributes": {"enabled": True}},
    {"attributes": {"enabled": True}, "id": VAULT_ID, "name": "db", "tags": {"a": "b"}, "value": FAKE_SECRET},
    {"keys": [{"keyName": "key1", "value": f"{FAKE_SECRET}==", "permissions": "FULL"}]},
    {"keys": [{"keyName": "key1", "permissions": "FULL", "value": f"{FAKE_SECRET}=="}]},
    {"keys": [{"keyName": "kerb1", "value": f"a-{FAKE_SECRET}"}]},
    {"key1": FAKE_SECRET + HEX_KEY, "key2": FAKE_SECRET + HEX_KEY},
    {"passwords": [{"name": "password2", "value": FAKE_SECRET}]},
    {
        "properties": {
            "AZURE_OPENAI_KEY": FAKE_SECRET,
            "IDENTITY_HEADER": FAKE_SECRET,
            "DB_PASS": FAKE_SECRET,
            "gitlabToken": FAKE_SECRET,
        }
    },
    [{"name": "GITLAB_TOKEN", "slotSetting": False, "value": FAKE_SECRET}],
    {"headers": {"Set-Cookie": [f"session={FAKE_SECRET}; Path=/"], "cookie": f"a=1; session={FAKE_SECRET}"}},
    {"command": ["mysql", "--password", FAKE_SECRET]},
    {"errors": {"password": FAKE_SECRET}},
    {"next": f"https://a.example/c?sv=2024-11-04&sig={FAKE_SECRET}"},
    {"next": f"https://a.example/c?access_token={FAKE_SECRET}"},
]
STRUCTURED_RECORDS = [
    {"primaryKey": FAKE_SECRET + HEX_KEY, "secondaryKey": FAKE_SECRET + HEX_KEY},
    {"functionKeys": {"default": FAKE_SECRET}, "systemKeys": {"mcp_extension": FAKE_SECRET}},
    {"kind": "Secret", "data": {"url": FAKE_SECRET}},
    {"auth": {"user": "bob", "pass": FAKE_SECRET}},
    {"headers": [["set-cookie", f"a={FAKE_SECRET}"], ["x-api-key", FAKE_SECRET]]},
    {"errors": [{"input": {"password": f"two {FAKE_SECRET}"}}]},
    {"name": "Our Secret", "value": FAKE_SECRET},
]
ORDINARY_RESULTS = [
    *[
        {name: CURSOR}
        for name in ("next", "nextPage", "prev", "after", "endCursor", "continuation", "marker")
    ],
    {"paging": {"next": {"token": CURSOR}}},
    {"@odata.nextLink": f"https://a.example/items?token={CURSOR}"},
    {"next": f"https://a.example/items?page=2&sig={FAKE_SECRET}"},
    f'{{"nextPage": "{CURSOR}"}} https://a.example/items?after={CURSOR}',
    {
        "NEXT_PAGE_TOKEN": FAKE_SECRET,
        "PARTITION_KEY": FAKE_SECRET,
        "CUSTOMER_KEY": HEX_KEY,
        "idempotency_key": FAKE_SECRET,
    },
    {"errors": {"password": ["too short"]}},
    {"errors": {"password": ["trop court", "too_short"], "api_key": "We do not know it."}},
    {"password": ["This field is required.", "Must contain a digit."]},
    '{"errors": {"password": "is too short"}}',
    {"tickets": {"password": 15230}},
    {"password": 15230, "billing": 1200},
    {"rows": [{"month": "May", "password": 15230}], "trend": {"password": [15230, 16000]}},
    {"name": "password", "value": 15230},
    {"name": "Victoria's Secret", "value": "1500 EUR"},
    {"name": "Victoria's Secret", "value": "Gold"},
    {"Trade secret": "Not disclosed", "Secret": "1,500.00 USD"},
    {"pass": "yes", "boarding_pass": "AB1234", "bypass": "on", "cookie": "chocolate chip"},
    {"keyName": "color", "value": "blue"},
    {"value": [{"id": VAULT_ID}], "nextLink": None},
    {"errors": {"password": ["short"]}, "Forgot password": "Click here"},
    "https://shop.azurewebsites.net/api/errors?code=order-not-found",
    "usage: tool [--password PASSWORD] --api-key API_KEY",
    "def read(name, pwd=None): connect(password=value)",
    "connect(password=db_password)",
    "connect(host=host, password=pw, port=5432)",
    "Client(\n    api_key=openai_key,\n    client_secret=settings.client_secret,\n)",
    "connect(user=user,password=config['db'])",
    "password=get_password() api_key=os.environ['KEY']",
    "this.password = userPassword;",
    "Use the --password option, or --password <your password>. mysql -u root -p shop",
    "docker login --password-stdin registry.example; pg_dump --no-password shop",
    "docker run -u 1000:1000 -p 80:80 mysql; mkdir -p data; gcloud run --secret db-url",
    "https://shop.example/api/products?code=SUMMER-SALE-2027 https://a.example/?code=FR",
    "TESTS_PASS=12 MAX_TOKEN=4096 JIRA_PROJECT_KEY=OPS GITLAB_TOKEN=$CI_TOKEN",
    "task-management-and-planning-board",
]


def get_result(value):
    return serve_value(value).call("get")


@pytest.mark.parametrize(("text", "secret"), TEXTS, ids=[text for text, _ in TEXTS])
def test_only_the_credential_in_a_text_is_replaced(text, secret):
    prefix, suffix = text.split("§")
    redacted = get_result({"log": prefix + secret + suffix}).data["log"]
    marker = redacted.removeprefix(prefix).removesuffix(suffix)
    assert re.fullmatch(r"\(REDACTED:[a-z-]+\)", marker)
    assert redact(redacted) == redacted
    assert secret not in redact(json.dumps(prefix + secret + suffix))


@pytest.mark.parametrize("record", RECORDS + STRUCTURED_RECORDS)
def test_credentials_in_known_response_formats_are_redacted(record):
    result = get_result(record)
    assert result.error is None
    assert FAKE_SECRET not in repr(result)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("record", RECORDS)
def test_the_same_responses_are_redacted_as_text(record, indent):
    text = get_result(json.dumps(record, indent=indent)).content[0]["text"]
    assert FAKE_SECRET not in text
    assert type(json.loads(text)) is type(record)


@pytest.mark.parametrize("value", ORDINARY_RESULTS)
def test_ordinary_results_are_unchanged(value):
    result = get_result(value)
    assert (result.text if isinstance(value, str) else result.data) == value


@pytest.mark.parametrize(
    "record",
    [{"user": "bob", "password": 123456}, {"db": {"password": 123456}}, {"a": {"DB_PASSWORD": 123456}}],
)
def test_a_numeric_password_is_redacted(record):
    assert "123456" not in repr(get_result(record))


def test_an_access_token_under_a_cursor_name_is_redacted():
    header, _, signature = CURSOR.split(".")
    claims = base64.urlsafe_b64encode(b'{"scp":"Mail.Read"}').decode().rstrip("=")
    assert get_result({"after": f"{header}.{claims}.{signature}"}).data["after"] == "(REDACTED:token)"


@pytest.mark.parametrize(
    ("name", "setting", "secret"),
    [
        *[
            (name, "§", FAKE_SECRET)
            for name in (
                "TOOLCRIB_KEY",
                "IDENTITY_HEADER",
                "DB_PASS",
                "Stripe__ApiKey",
                "CRM_TOKEN",
                "APP_KEY_2",
            )
        ],
        ("PGPASSWORD", "§", 'a "quoted", phrase'),
        ("TOOLCRIB_ENCRYPTION_KEY", f"§,{HEX_KEY}", KEY),
        ("TOOLCRIB_ENCRYPTION_KEY", f"{HEX_KEY}, §", KEY),
        ("AzureWebJobsStorage", "AccountName=shop;AccountKey=§;EndpointSuffix=core.windows.net", KEY),
        ("BUS", "Endpoint=sb://a.example/;SharedAccessKeyName=root;SharedAccessKey=§", KEY),
        ("DATABASE_URL", "postgres://bob:§@db1/shop", FAKE_SECRET),
        ("EXPORT_URL", "https://a.example/c?sv=1&sig=§", FAKE_SECRET),
        ("OTEL_EXPORTER_OTLP_HEADERS", "api-key=§,team=a", FAKE_SECRET),
    ],
)
def test_the_values_of_secret_settings_are_redacted(monkeypatch, caplog, name, setting, secret):
    monkeypatch.setenv(name, setting.replace("§", secret))
    assert re.fullmatch(r"got \(REDACTED:[a-z-]+\)", get_result({"echo": f"got {secret}"}).data["echo"])
    assert secret not in get_result(ToolError("NOT_FOUND", f"got {secret}")).error["message"]
    assert get_result(RuntimeError(secret)).error["error"] == "INTERNAL"
    assert secret not in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TOOLCRIB_KEY_ROLES", "orders.write"),
        ("PARTITION_KEY", "customerId"),
        ("POSTGRES_PASSWORD", "postgres"),
        ("TLS_KEY", "/etc/ssl/site.pem"),
        ("OLDPWD", "/home/Bob/shop"),
        ("AzureWebJobsStorage", "UseDevelopmentStorage=true"),
    ],
)
def test_the_values_of_other_settings_are_unchanged(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert get_result({"echo": value}).data == {"echo": value}


@pytest.mark.parametrize(
    "unit",
    [
        "--password ",
        "--token=",
        '--token "',
        "curl -u a",
        "curl ",
        "mysql -",
        "cookie:a=",
        "cookie: a=b;",
        "/api/?a&",
        "?code=",
        "A_KEY=",
        "A_KEY=a",
        "key=",
        "pwd=(pwd=",
        'name:a value:"',
        f'"id":"{VAULT_ID}","value":"',
        "sk-",
        "next=eyJaaaaaaaa.eyJaa.a ",
    ],
)
def test_repetitive_text_is_scanned_to_its_end(unit):
    # Quadratic work on this much text would outlast the suite's timeout.
    text = unit * (200_000 // len(unit))
    assert redact(f"{text}\nDB_PASS={FAKE_SECRET}").endswith("\nDB_PASS=(REDACTED:password)")
