"""Needs a data set, so it is not copied to a new app."""

import pytest

from tests.support import ROOT, skip_unless
from toolcrib.testing import Client
from tools.operations import suite

pytestmark = pytest.mark.slow


def test_each_public_runbook_is_found_by_its_alerts_name(tmp_path, monkeypatch):
    directory = ROOT.parent / "shared" / "data" / "runbooks"
    skip_unless(directory.is_dir(), "The runbooks data set is absent.")
    (tmp_path / "mine.toml").write_text(f"runbooks.folder = '{directory}'", encoding="utf-8")
    monkeypatch.setenv("OPERATIONS_FILE", str(tmp_path / "mine.toml"))
    client = Client(suite)
    for path in directory.glob("*/*.md"):
        matches = client.call("search_runbooks", query=path.stem, limit=1).data["runbooks"]
        assert matches[0]["uri"].endswith(path.stem.lower())
