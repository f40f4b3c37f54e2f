"""Constraints in descriptions, changes that orphan claims, toolbox prefixes, and text in reports."""

import json
import re
from datetime import date
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from pydantic import Field, create_model

from toolcrib import Suite
from toolcrib.cli import main
from toolcrib.protocol.contract import Contract
from toolcrib.release import diff
from toolcrib.release.diff import Change, diff_contracts
from toolcrib.testing import Client

REQUIRED = object()


@pytest.fixture
def run_diff(tmp_path, capsys):
    def compare_tools(old_tools, new_tools):
        """Return the level of each change by its id."""
        paths = [tmp_path / "old.json", tmp_path / "new.json"]
        for path, tools in zip(paths, (old_tools, new_tools), strict=True):
            path.write_text(json.dumps({"tools": tools}))
        exit_code = main(["diff", *map(str, paths), "--json"])
        changes = json.loads(capsys.readouterr().out)["changes"]
        levels = {change["id"]: change["level"] for change in changes}
        assert exit_code == int(any(level != "safe" for level in levels.values()))
        return levels

    return compare_tools


def list_tools(annotation, default=REQUIRED, **options):
    async def pay(invoice, value):
        """Pay an invoice."""

    pay.__annotations__ = {"invoice": str, "value": annotation, "return": str}
    if default is not REQUIRED:
        pay.__defaults__ = (default,)
    suite = Suite("billing")
    suite.tool(**{"effect": "read"} | options)(pay)
    return list(Client(suite).tools().values())


def build_bounded(base=Decimal, **constraints):
    return Annotated[base, Field(description="The amount, in euros.", **constraints)]


@pytest.mark.parametrize(
    ("strict", "relaxed", "path"),
    [
        (build_bounded(le=100), build_bounded(le=100_000), ""),
        (build_bounded(le=100), build_bounded(), ""),
        (build_bounded(lt=100), build_bounded(le=100), ""),
        (build_bounded(gt=0, le=5), build_bounded(ge=Decimal("-0.01"), le=5), ""),
        (build_bounded(le=Decimal("1E+2")), build_bounded(le=Decimal("100." + "0" * 40 + "1")), ""),
        (build_bounded(decimal_places=2), build_bounded(decimal_places=4), ""),
        (build_bounded(max_digits=5), build_bounded(max_digits=9), ""),
        (build_bounded(multiple_of=Decimal("0.5")), build_bounded(multiple_of=Decimal("0.1")), ""),
        (build_bounded(float, lt=1), build_bounded(float, le=1), ""),
        (build_bounded(float, multiple_of=0.5), build_bounded(float, multiple_of=0.25), ""),
        (list[build_bounded(le=100) | None], list[build_bounded(le=200) | None], "[]"),
        (build_bounded(le=100) | Literal["all"], build_bounded(le=200) | Literal["all"], ""),
        (list[build_bounded(le=100)], list[build_bounded(le=200)], "[]"),
        (dict[str, build_bounded(le=100)], dict[str, build_bounded(le=200)], ".*"),
        (
            create_model("Line", net=build_bounded(le=1)),
            create_model("Line", net=build_bounded(le=2)),
            ".net",
        ),
    ],
)
def test_a_bound_in_a_description_is_compared_as_a_bound(run_diff, strict, relaxed, path):
    old, new = list_tools(strict), list_tools(relaxed)
    assert run_diff(old, new) == {f"input-bound-relaxed:pay.value{path}": "widening"}
    assert run_diff(new, old) == {f"input-bound-tightened:pay.value{path}": "breaking"}


def test_a_reworded_description_does_not_hide_a_bound(run_diff):
    reworded = Annotated[Decimal, Field(description="Text. A sum.", le=200)]
    assert run_diff(list_tools(build_bounded(le=100)), list_tools(reworded)) == {
        "input-bound-relaxed:pay.value": "widening",
        "input-description-changed:pay.value": "selection",
    }


def test_a_description_that_resembles_a_constraint_does_not_hide_a_keyword(run_diff):
    old, new = (Annotated[int, Field(description="An integer, at most 5.", le=limit)] for limit in (5, 50))
    assert run_diff(list_tools(old), list_tools(new)) == {"input-bound-relaxed:pay.value": "widening"}


def build_model(**fields):
    return create_model("Line", sku=str, **fields)


@pytest.mark.parametrize(
    ("old", "new", "expected_id"),
    [
        ((str, "EUR"), (str, "USD"), "input-default-changed:pay.value"),
        ((str | None, None), (str | None, "USD"), "input-default-changed:pay.value"),
        ((int,), (float,), "input-type-added:pay.value"),
        ((Decimal,), (str,), "input-type-changed:pay.value"),
        ((date,), (str,), "input-pattern-removed:pay.value"),
        ((bool | Decimal,), (bool | str,), "input-type-changed:pay.value"),
        ((build_model(),), (build_model(unit=(str, "kg")),), "input-field-added:pay.value.unit"),
        ((list[build_model(n=int)],), (list[build_model(n=float)],), "input-type-added:pay.value[].n"),
        ((build_model(n=(int, 1)),), (build_model(n=(int, 2)),), "input-default-changed:pay.value.n"),
    ],
)
def test_a_changed_value_in_same_action_is_breaking(run_diff, old, new, expected_id):
    def diff_writes(same_action):
        return run_diff(
            *(list_tools(*signature, effect="write", same_action=same_action) for signature in (old, new))
        )

    assert diff_writes(["invoice", "value"])[expected_id] == "breaking"
    assert diff_writes(["invoice"]) == run_diff(list_tools(*old), list_tools(*new))


def test_a_relaxed_bound_in_same_action_orphans_no_claim(run_diff):
    old, new = (list_tools(build_bounded(le=n), effect="write", same_action=["value"]) for n in (1, 2))
    assert run_diff(old, new) == {"input-bound-relaxed:pay.value": "widening"}


WRITE = {"effect": "write", "same_action": ["a"]}
READ = {"effect": "read"}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (WRITE, WRITE | {"same_action": ["a", "b"]}, {"safeguard-changed:t.same_action": "breaking"}),
        (WRITE, WRITE | {"same_action": []}, {"safeguard-changed:t.same_action": "breaking"}),
        (WRITE, {"effect": "write"}, {"safeguard-removed:t.same_action": "breaking"}),
        (WRITE | {"duplicate_window": 60}, READ, {"effect-changed:t": "breaking"}),
        (WRITE, WRITE | {"scope": ["tenant"]}, {"safeguard-added:t.scope.tenant": "breaking"}),
        (WRITE | {"scope": ["tenant"]}, WRITE, {"safeguard-removed:t.scope.tenant": "breaking"}),
        (READ | {"scope": ["a", "b"]}, READ | {"scope": ["a"]}, {"safeguard-removed:t.scope.b": "widening"}),
        (WRITE, WRITE | {"duplicate_window": 600}, {"safeguard-changed:t.duplicate_window": "breaking"}),
        (WRITE | {"duplicate_window": 10**6}, WRITE, {"safeguard-changed:t.duplicate_window": "breaking"}),
        (WRITE | {"duplicate_window": 600}, WRITE, {"duplicate-window-extended:t": "safe"}),
        (WRITE, WRITE | {"duplicate_window": 86400}, {}),
        (WRITE, WRITE | {"duplicate_window": "1h"}, {"unknown-change:t.duplicate_window": "breaking"}),
        (READ, READ | {"open_to_tenant": True}, {"safeguard-removed:t.open_to_tenant": "widening"}),
        (READ | {"open_to_tenant": True}, READ, {"safeguard-added:t.open_to_tenant": "breaking"}),
        (READ | {"budget": 1}, READ | {"budget": True}, {"unknown-change:t.budget": "breaking"}),
        (READ | {"budget": False}, READ, {"unknown-change:t.budget": "breaking"}),
    ],
)
def test_changed_controls_have_the_expected_rule_and_level(run_diff, old, new, expected):
    assert (
        run_diff(*([{"name": "t", "_meta": {"toolcrib": controls}}] for controls in (old, new))) == expected
    )


def build_tools(*names, **fields):
    return [{"name": name, **fields} for name in names]


@pytest.mark.parametrize("prefix", ["toolcrib___", "my_shop."])
def test_a_toolbox_prefix_is_no_change(run_diff, prefix):
    unprefixed, prefixed = build_tools("a", "b"), build_tools(f"{prefix}a", f"{prefix}b")
    assert run_diff(unprefixed, prefixed) == run_diff(prefixed, unprefixed) == {}
    assert run_diff(unprefixed, build_tools(f"{prefix}a", description="New.")) == {
        "tool-removed:b": "breaking",
        "description-changed:a": "selection",
    }
    policy = {"tool_configuration": {"require_approval": "always"}}
    toolbox = build_tools(f"{prefix}a", f"{prefix}b", "web_search", _meta=policy)
    assert run_diff(unprefixed, toolbox) == {"tool-added:web_search": "safe"}


@pytest.mark.parametrize(("old", "new"), [(["a", "b"], ["admin.a", "b"]), (["x___a"], ["y___a"])])
def test_a_rename_is_not_a_toolbox_prefix(run_diff, old, new):
    assert run_diff(build_tools(*old), build_tools(*new))[f"tool-removed:{old[0]}"] == "breaking"


@settings(max_examples=200, derandomize=True)
@given(st.text("\\|`a<*@[", min_size=1, max_size=8))
def test_markdown_renders_text_unchanged(text):
    report = diff.format_markdown([Change("tool-removed", text, reason=text)])
    tokens = MarkdownIt("commonmark").enable("table").parse(report)
    cells = [token.children for token in tokens if token.type == "inline"][-3:]
    assert [[(token.type, token.content) for token in cell] for cell in cells] == [
        [("code_inline", expected)] for expected in (f"tool-removed:{text}", "A tool was removed", text)
    ]


@pytest.mark.parametrize("line_break", ["\n", "\r", "\u2028", "\x85"])
def test_a_line_break_in_a_name_starts_no_row(line_break):
    changes = diff_contracts(
        Contract.from_listing({"tools": build_tools(f"a{line_break}forged")}),
        Contract.from_listing({"tools": []}),
    )
    for report in (diff.format_text(changes), diff.format_markdown(changes)):
        assert "a forged" in report
        assert not any(re.match(r"\s*forged", line) for line in report.splitlines())
