"""Plans and evidence as files. `python -m tests.release.test_plan` writes their JSON Schemas."""

import json
import re

import jsonschema
import pytest
import yaml

from tests.support import ROOT
from toolcrib.release.evidence import Evidence, EvidenceError
from toolcrib.release.plan import Consumer, Plan, PlanError
from toolcrib.release.plan_loader import load_declared_changes, load_plan

SCHEMAS = {"release-plan": Plan, "evidence": Evidence}
REQUIRED_KEYS = "owner: me\nbaseline: b.json\n"
PLAN = REQUIRED_KEYS + "candidate:\n  url: https://shop.example/mcp\n  version: 1.10\n"
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(30))


def build_schema(model):
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **model.model_json_schema()}


@pytest.fixture
def load_text(tmp_path):
    def write_and_load(text, encoding="utf-8", reader=load_plan):
        (tmp_path / "plan.yaml").write_bytes(text.encode(encoding))
        return reader(tmp_path / "plan.yaml")

    return write_and_load


@pytest.mark.parametrize("name", SCHEMAS)
def test_the_committed_schemas_match_the_models(name):
    committed = json.loads((ROOT / f"schemas/{name}.schema.json").read_bytes())
    assert committed == build_schema(SCHEMAS[name]), "Run: python -m tests.release.test_plan"


def test_the_shipped_plan_matches_its_schema():
    jsonschema.validate(yaml.safe_load((ROOT / "release/plan.yaml").read_bytes()), build_schema(Plan))


def test_the_documented_examples_are_valid_plans(load_text, monkeypatch):
    monkeypatch.setenv("CANDIDATE_VERSION", "8")
    page = (ROOT / "docs/qualify.md").read_text("utf-8")
    direct_plan, toolbox_plan = map(load_text, re.findall(r"```yaml\n(.*?)```", page, re.DOTALL))
    assert direct_plan.url == "https://shop.example.com/runtime/webhooks/mcp"
    assert toolbox_plan.url.endswith("/toolboxes/shop/versions/8/mcp?api-version=v1")


def test_scalars_are_not_implicitly_converted(load_text):
    arguments = "{country: no, day: 2027-01-02, zip: 01234, at: 12:30, n: 2, s: '2', b: true, z: null}"
    consumers = "consumers:\n- &c {name: no, follows: 2, canary: yes}\n- {<<: *c, name: b}\n"
    plan = load_text(
        f"{PLAN}{consumers}controls:\n- {{name: a, kind: error, tool: t, arguments: {arguments}}}"
    )
    assert plan.version == "1.10"
    assert plan.consumers == [Consumer(name=name, follows="2", canary=True) for name in ("no", "b")]
    assert list(plan.controls[0].arguments.values()) == [
        "no",
        "2027-01-02",
        "01234",
        "12:30",
        2,
        "2",
        True,
        None,
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encoding_and_comments_do_not_change_the_digest(load_text, encoding):
    assert load_text(f"# Note\n{PLAN}".replace("\n", "\r\n"), encoding).digest == load_text(PLAN).digest


def test_the_digest_covers_resolved_values_but_no_credential(load_text, monkeypatch):
    text = PLAN.replace("1.10", "${V:-1}") + "identities: {default: {env: K}}"
    original_digest = load_text(text).digest
    monkeypatch.setenv("K", "rotated")
    assert load_text(text).digest == original_digest
    monkeypatch.setenv("V", "2")
    assert load_text(text).digest != original_digest


def test_a_version_that_only_resembles_default_is_valid(load_text):
    assert load_text(PLAN.replace("1.10", "delta")).version == "delta"


def test_declared_changes_are_read_without_validating_other_keys(load_text):
    text = "candidate: {url: '${UNSET_URL}'}\ndeclared_changes:\n- {id: 'tool-removed:a', reason: no}"
    assert load_text(text, reader=load_declared_changes) == {"tool-removed:a": "no"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is a mapping"),
        (PLAN + "owner: you", "line 6: `owner`: This key is given twice"),
        (PLAN + "consumers:\n\t- name: a", "line 7.*not tabs"),
        (PLAN + "control: []", "line 6.*Did you mean 'controls'"),
        (
            PLAN + "consumers:\n- name: a\n  identity: b",
            r"line 8: `consumers\[0\].identity`.*anonymous, default",
        ),
        (PLAN + "require: [*x]", "line 6.*quote text"),
        (PLAN + "thresholds: {tool_call_accuracy: 90}", "line 6.*equal to 1"),
        (PLAN + ALIAS_BOMB, "fewer aliases"),
        (PLAN + "a: &a [*a]", "refers to itself"),
        (PLAN + "a:\n" + "- " * 2000, "nested"),
        (PLAN + "identities: {a: hunter2}", "line 6.*no credential"),
        (PLAN + "identities: {a: {token: hunter2}}", "no credential"),
        (PLAN + "identities: {a: {env: hunter2}}", "no credential"),
        (PLAN.replace("/mcp", "/mcp?code=hunter2"), "line 4.*contains a credential"),
        (PLAN.replace("https", "http"), "https"),
        (PLAN.replace("/mcp", "/toolboxes/shop/mcp"), "pin its version"),
        (PLAN.replace("1.10", "Latest"), "line 5.*Name the version"),
        (PLAN.replace("1.10", "${UNSET_VERSION}"), "Set UNSET_VERSION"),
        (PLAN + "consumers: [{name: a, follows: defualt}]", "Did you mean 'default'"),
        (REQUIRED_KEYS, "either `candidate`"),
    ],
    ids=lambda value: value[-24:],
)
def test_an_invalid_plan_reports_the_line_and_the_cause(load_text, text, message):
    with pytest.raises(PlanError, match=message) as raised:
        load_text(text)
    assert "hunter2" not in str(raised.value)


def test_evidence_round_trips_and_rejects_invalid_content(tmp_path):
    path = tmp_path / "evidence.json"
    times = {"created_at": "2020-01-01T00:00:00Z", "expires_at": "2020-01-02T00:00:00Z"}
    evidence = Evidence(verdict="passed", version="2", contract_digest="c", plan_digest="p", **times)
    evidence.save(path)
    assert Evidence.load(path) == evidence
    for edit, message in (
        ({"format": 2}, "format 2"),
        ({"checks": [{"id": "a", "status": "failed"}]}, "blocks"),
        ({"checks": [{"id": "a", "status": "warning"}]}, "only `toolcrib doctor`"),
        ({"checks": [{"id": "a", "status": "passed", "fix": "Retry."}]}, "only `toolcrib doctor`"),
        ({"checks": [{"id": "a", "status": "passed", "extra": 1}]}, "extra"),
    ):
        path.write_text(json.dumps(evidence.model_dump(mode="json") | edit))
        with pytest.raises(EvidenceError, match=message):
            Evidence.load(path)


if __name__ == "__main__":
    for name, model in SCHEMAS.items():
        (ROOT / f"schemas/{name}.schema.json").write_text(json.dumps(build_schema(model), indent=2) + "\n")
