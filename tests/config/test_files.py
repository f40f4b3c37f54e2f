import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcrib.config.files import AppFileError, apply_local_settings, read_host_json, read_local_settings

HOST_JSON = """// Notes
{
  "Extensions": {"MCP": { /* more
     notes */ "instructions": "café http://a/*b*/, }", // and more
  },},
}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_host_json_accepts_a_bom_crlf_comments_and_any_key_case(tmp_path, encoding, newline):
    (tmp_path / "host.json").write_text(HOST_JSON, encoding, newline=newline)
    assert read_host_json(tmp_path)["extensions"]["mcp"].get("Instructions") == "café http://a/*b*/, }"


@given(value=st.text('/*,}]"\\ a\n'))
def test_text_that_looks_like_a_comment_is_kept(tmp_path_factory, value):
    directory = tmp_path_factory.mktemp("app")
    (directory / "host.json").write_text(f'{{"a": {json.dumps(value)}, /* " */}}')
    assert read_host_json(directory) == {"a": value}


def test_missing_files_are_empty(tmp_path):
    assert (read_host_json(tmp_path), read_local_settings(tmp_path)) == ({}, {})


def test_environment_variables_override_the_files(tmp_path, monkeypatch):
    (tmp_path / "host.json").write_text('{"functionTimeout": "00:05:00"}')
    (tmp_path / "local.settings.json").write_text('{"values": {"PRESET": "file", "N": 1.10, "ON": true}}')
    monkeypatch.setenv("PRESET", "environment")
    monkeypatch.setenv("AzureFunctionsJobHost__FUNCTIONTIMEOUT", "00:01:00")
    apply_local_settings(tmp_path)
    assert [os.environ[name] for name in ("PRESET", "N", "ON")] == ["environment", "1.10", "true"]
    assert read_host_json(tmp_path, os.environ) == {"functionTimeout": "00:01:00"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'/*\n*/{\n"Values": {"A": "secret" "B": ""}}', "line 3"),
        (b'{\n"Values": {"A": "secret\xe9"}}', "line 2: this is not UTF-8"),
        (b'{"IsEncrypted": true, "Values": {"A": "secret"}}', "func settings decrypt"),
        (b'{"Values": {"A": {"B": "secret"}}}', '"A" must be a string'),
        (b'{"Values": {"A": "secret", "a": ""}}', "given twice"),
        ('{"Values": {"A": "secret"}}'.encode("utf-16"), "is UTF-16"),
        ('{"Values": {"A": "secret"}}'.encode("utf-16-le"), "UTF-16"),
        (rb'{"Values": {"A": "C:\secret"}}', "Invalid escape"),
        ('// é\r\n{"é": 1 "secret"}'.encode(), "line 2, column 9"),
        (b"```json\n{}\n```", "Markdown"),
        (b"[]", "one JSON object"),
    ],
)
def test_an_error_names_the_file_and_the_cause_but_no_value(tmp_path, content, cause):
    (tmp_path / "local.settings.json").write_bytes(content)
    with pytest.raises(AppFileError, match=rf"local\.settings\.json.*{cause}") as raised:
        read_local_settings(tmp_path)
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")
