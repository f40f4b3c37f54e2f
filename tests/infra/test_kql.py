import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.node import build_node_command
from toolcrib.errors import CODES
from toolcrib.telemetry.audit import AuditRecord

QUERIES = {path.stem: path.read_text("utf-8") for path in (ROOT / "infra" / "kql").glob("*.kql")}
ALL_QUERY_TEXT = "\n".join(QUERIES.values())


def test_microsofts_parser_accepts_every_query_and_rejects_an_invalid_one():
    node, _parser = build_node_command("@kusto/language-service-next/bridge.min.js")
    queries = QUERIES | {"invalid": "AppTraces | where Mesage has 'x'"}
    command = [node, Path(__file__).with_name("check_kql.cjs")]
    process = subprocess.run(command, input=json.dumps(queries), capture_output=True, text=True, timeout=100)

    assert process.returncode == 0, process.stderr
    findings = json.loads(process.stdout)
    assert "Mesage" in findings.pop("invalid")[0]
    assert findings == {name: [] for name in QUERIES}


def test_queries_read_only_fields_and_codes_that_a_record_has():
    fields = set(re.findall(r"\baudit\.(\w+)", ALL_QUERY_TEXT))
    codes = set(re.findall(r'"([A-Z_]{4,})"', ALL_QUERY_TEXT))

    assert {"tool", "caller", "executed"} <= fields <= set(AuditRecord.__struct_fields__)
    assert {"OUTCOME_UNKNOWN"} <= codes <= set(CODES)


def test_queries_match_the_prefix_of_a_real_record():
    [prefix] = set(re.findall(r"startswith '(.+)'", ALL_QUERY_TEXT))

    assert AuditRecord(*[None] * len(AuditRecord.__struct_fields__)).format_json().startswith(prefix)


@pytest.mark.parametrize("prefix", sorted(set(re.findall(r'startswith "(.+)"', ALL_QUERY_TEXT))))
def test_queries_match_lines_that_the_server_logs(prefix):
    assert any(f'"{prefix}' in path.read_text("utf-8") for path in (ROOT / "toolcrib").rglob("*.py"))
