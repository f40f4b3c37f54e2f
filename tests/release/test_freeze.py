"""`toolcrib freeze`, the contract file and its digest."""

import hashlib
import json
import random
import subprocess
import sys

import pytest
import rfc8785

from tests.support import ROOT
from tests.support.server import serve
from toolcrib.cli import main
from toolcrib.protocol.contract import Contract, ContractError

pytestmark = pytest.mark.slow


def run_toolcrib(*arguments):
    command = [sys.executable, "-m", "toolcrib", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_the_shipped_contract_has_not_drifted():
    process = run_toolcrib("freeze", ROOT, "--check")
    assert process.returncode == 0, process.stdout + process.stderr


def test_the_app_and_its_url_freeze_to_the_same_file(tmp_path):
    with serve(ROOT, "--dev", "--key", "secret-key") as server:
        process = run_toolcrib("freeze", f"{server.url}?code=secret-key", "-o", tmp_path / "live.json")
        assert run_toolcrib("freeze", server.url, "-o", tmp_path / "unauthorized.json").returncode == 2
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "live.json").read_text("utf-8") == (ROOT / "schemas/contract.json").read_text("utf-8")


def test_the_digest_is_sha256_of_the_rfc_8785_form():
    tool = {"name": "é", "inputSchema": {"maximum": 1e21, "minimum": 1.0}}
    canonical_json = '{"prompts":[],"resourceTemplates":[],"resources":[],"tools":[{"inputSchema":{"maximum":1e+21,"minimum":1},"name":"é"}]}'  # noqa: E501
    assert (
        Contract.from_listing({"tools": [tool]}).digest
        == f"sha256:{hashlib.sha256(canonical_json.encode()).hexdigest()}"
    )


def build_listing(reorder):
    schema = {
        "properties": dict(
            reorder([("enum", {"enum": reorder(["x", 1])}), ("b", {"type": reorder(["null", "string"])})])
        ),
        "required": reorder(["enum", "b"]),
        "anyOf": reorder([{"maximum": 2**63 - 1}, {"minimum": 1}]),
    }
    tool = {"name": "a", "inputSchema": schema, "_meta": {"toolcrib": {"roles": reorder(["r", "s"])}}}
    prompt = {"name": "p", "arguments": reorder([{"name": "x"}, {"name": "y"}])}
    return {"tools": reorder([tool, {"name": "b"}]), "prompts": [prompt]}


def test_insignificant_order_does_not_change_the_digest():
    assert (
        Contract.from_listing(build_listing(list)).digest
        == Contract.from_listing(build_listing(lambda items: items[::-1])).digest
    )


@pytest.mark.parametrize("keyword", ["default", "prefixItems", "examples"])
def test_significant_order_changes_the_digest(keyword):
    first, second = (
        {"tools": [{"name": "a", "inputSchema": {keyword: items}}]} for items in ([True, {}], [{}, True])
    )
    assert Contract.from_listing(first).digest != Contract.from_listing(second).digest


def test_a_contract_contains_no_secret():
    meta = {
        "tool_configuration": {
            "server_url": "https://a.example/mcp?code=hunter",
            "require_approval": "never",
        }
    }
    tool = {"name": "a", "description": "Uses https://me:" + "hunter99@db.example/x", "_meta": meta}
    frozen = Contract.from_listing({"tools": [tool]}).to_json()
    assert "hunter" not in frozen
    assert "require_approval" in frozen


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_frozen_file_loads_with_any_encoding_and_crlf(tmp_path, encoding):
    contract = Contract.from_listing(build_listing(list))
    (tmp_path / "c.json").write_text(contract.to_json(), encoding=encoding, newline="\r\n")
    assert Contract.load(tmp_path / "c.json").digest == contract.digest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "line 1"),
        ("{}", 'no "tools"'),
        ('{"tools": [{}]}', 'no "name"'),
        ('{"tools": [{"name": "a"}, {"name": "a"}]}', "twice"),
        ('{"tools": [], "nextCursor": "2"}', "one page"),
        ('{"tools": [], "format": 2}', "Upgrade"),
        ('{"tools": [], "digest": "sha256:0"}', "edited"),
        ('{"tools": [{"name": "a", "inputSchema": {"maximum": NaN}}]}', "not a JSON number"),
        ("[" * 100_000, "recursion"),
    ],
    ids=lambda value: value[:40],
)
def test_an_invalid_file_reports_its_name_and_the_cause(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(ContractError, match=f"c.json: .*{message}"):
        Contract.load(tmp_path / "c.json")


def test_diff_and_freeze_exit_codes(tmp_path, capsys):
    def write_contract(name, *tools):
        (tmp_path / name).write_text(json.dumps({"tools": [{"name": tool} for tool in tools]}))
        return str(tmp_path / name)

    first, second = write_contract("first.json", "a"), write_contract("second.json", "a", "b")
    plan = tmp_path / "plan.yaml"
    plan.write_text("declared_changes:\n  - id: tool-removed:b\n    reason: Unused.\n")
    assert main(["diff", first, second]) == 0
    assert main(["diff", second, first]) == 1
    assert main(["diff", first, "missing"]) == 2
    assert main(["freeze", first, "-o", first, "--check"]) == 0
    assert main(["freeze", second, "-o", first, "--check"]) == 1
    capsys.readouterr()
    assert main(["diff", second, first, "--plan", str(plan), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["changes"][0]["reason"] == "Unused."


def test_the_digest_and_the_text_match_the_reference_encoders():
    generator = random.Random(8)
    texts = ["a", "Z", "é", "\u2028", "\x7f", "\x00\b\n\x1f", '"\\/', "\ufb33", "\U0001f600", "1e-7", ""]

    def generate_value(depth):
        if depth and generator.random() < 0.7:
            items = [generate_value(depth - 1) for _ in range(generator.randrange(3))]
            return generator.choice([items, dict(zip(generator.sample(texts, 2), items, strict=False))])
        number = generator.choice([1, -2.5, generator.random()]) * 10.0 ** generator.randrange(-9, 24)
        return generator.choice(
            [None, True, -0.0, generator.randrange(2**53), number, number, generator.choice(texts)]
        )

    for _ in range(1000):
        contract = Contract.from_listing(
            {"tools": [{"name": n, "inputSchema": {"default": generate_value(2)}} for n in "ab"]}
        )
        lists = {"tools": [*contract.tools.values()], "resources": [], "resourceTemplates": [], "prompts": []}
        digest = f"sha256:{hashlib.sha256(rfc8785.dumps(lists)).hexdigest()}"
        frozen = {"format": 1, "digest": digest, **lists}
        assert contract.to_json() == json.dumps(frozen, indent=2, ensure_ascii=False) + "\n"
