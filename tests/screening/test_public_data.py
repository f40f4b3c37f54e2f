"""The false positives of redaction on public data."""

import json

import pytest
import yaml

from tests.support import ROOT
from toolcrib.screening import redact_data

DATA_DIRECTORY = ROOT.parent / "shared" / "data"


def parse_file(path):
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in text.splitlines()]
    if path.suffix == ".json":
        return json.loads(text)
    return text if path.suffix == ".md" else yaml.load(text, yaml.CBaseLoader)


def iter_values(data, name=""):
    if isinstance(data, dict):
        for key, value in data.items():
            yield from iter_values(value, key)
    elif isinstance(data, list):
        for value in data:
            yield from iter_values(value, name)
    else:
        yield name, data


@pytest.mark.slow
def test_only_example_credentials_are_redacted():
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("The public data is not at ../shared/data.")
    string_count, changed_names = 0, []
    for path in DATA_DIRECTORY.rglob("*"):
        if path.suffix in (".json", ".jsonl", ".yaml", ".yml", ".md") and path.name != "SOURCE.md":
            data = parse_file(path)
            for original, redacted in zip(iter_values(data), iter_values(redact_data(data)), strict=True):
                string_count += isinstance(original[1], str)
                if redacted != original:
                    changed_names.append(original[0])
    assert string_count >= 117_209
    assert sorted(changed_names) == [
        "Binding.Secret",
        "client_secret",
        "example",
        "response",
        "response",
        "response",
        "response",
        "secret",
        *["token"] * 4,
        "uri",
    ]
