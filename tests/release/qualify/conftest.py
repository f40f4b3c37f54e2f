import asyncio
import json
import sys

import pytest

from tests.support.faulty import AGENT_KEY, READER_KEY, TOOLS
from toolcrib.release.plan_loader import load_plan
from toolcrib.release.qualify import qualify

TOUCH_SCRIPT = "import pathlib, sys; pathlib.Path(sys.argv[1]).touch()"


def build_call(tool, order="mine", **fields):
    return {"tool": tool, "arguments": {"order": order}, **fields}


OBSERVE_WRITES = build_call("status", field="writes")
CONTROLS = {
    "unknown_argument": {"tool": "status", "arguments": {"order": "mine", "admin": True}},
    "out_of_scope": build_call("status", "theirs", expect={"contains": "another tenant"}),
    "no_role": build_call("cancel", identity="reader", critical=True),
    "no_credential": build_call("status"),
    "error": build_call("status", "none"),
    "timeout": build_call("report"),
    "approval": build_call("refund", "big", observe=OBSERVE_WRITES),
    "approval_reuse": build_call(
        "refund", approve=[sys.executable, "-S", "-c", TOUCH_SCRIPT, "{approval_id}"]
    ),
    "repeated_write": build_call("cancel", observe=OBSERVE_WRITES),
}


@pytest.fixture
def write_plan(tmp_path, monkeypatch):
    """Return a function that writes the plan for a `FakeCandidate`, with `overrides` replacing its keys."""
    monkeypatch.setenv("AGENT_KEY", AGENT_KEY)
    monkeypatch.setenv("READER_KEY", READER_KEY)
    (tmp_path / "baseline.json").write_text(json.dumps({"tools": TOOLS}))

    def write_plan_file(url, **overrides):
        plan = {
            "owner": "Shop team",
            "candidate": {"url": url, "version": "2"},
            "baseline": "baseline.json",
            "identities": {
                "default": {"env": "AGENT_KEY", "header": "x-key"},
                "reader": {"env": "READER_KEY", "header": "x-key"},
            },
            "consumers": [
                {"name": "Support", "sensitive_tools": ["refund", "wipe"], "canary": True},
                {"name": "Audit", "follows": "1", "identity": "reader"},
            ],
            "controls": [{"name": "it", "kind": kind, **fields} for kind, fields in CONTROLS.items()],
            "scenarios": [{"name": "look", "consumer": "Support", "calls": [build_call("status", "plain")]}],
            "traces": "traces.json",
            "settle_seconds": 0,
        }
        (tmp_path / "plan.yaml").write_text(json.dumps(plan | overrides, indent=1))
        return tmp_path / "plan.yaml"

    return write_plan_file


@pytest.fixture
def run_qualify(write_plan):
    return lambda url, **overrides: asyncio.run(qualify(load_plan(write_plan(url, **overrides))))
