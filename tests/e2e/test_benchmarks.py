"""The benchmarks still run, and detect incorrect responses. Nothing here is timed."""

import json
import shutil
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from benchmarks import calls, soak
from benchmarks.__main__ import collect_samples
from benchmarks.chart import PANELS, draw_chart
from benchmarks.entra import configure_key_auth, configure_token_auth, create_issuer
from benchmarks.reads import LARGE_READ, PAGE_READ, SMALL_READ
from benchmarks.report import format_tables, write_section
from benchmarks.scenarios import Row, Scenario, measure_worker
from benchmarks.servers import LOW_LEVEL, SDK, TOOLCRIB, BenchmarkError, start_server, write_app
from tests.support import skip_unless


@pytest.fixture(scope="module", params=[TOOLCRIB, SDK, LOW_LEVEL], ids=lambda server: server.name)
def server(request, tmp_path_factory):
    skip_unless(sys.platform != "win32", "The benchmarks run on uvloop, which Windows lacks")
    directory = tmp_path_factory.mktemp("bench") / "app"
    write_app(directory, tool_count=40)
    with start_server(request.param, directory) as running:
        yield running


def test_every_server_returns_the_expected_results(server):
    for call in [SMALL_READ, PAGE_READ, LARGE_READ, replace(SMALL_READ, tool="get_order_status_shop1")]:
        assert "shipped" in calls.call_once(server, call)


def test_every_server_validates_arguments(server):
    with pytest.raises(BenchmarkError, match=r'"isError": ?true'):
        calls.call_once(server, replace(SMALL_READ, arguments={"order_id": "123"}))


def test_an_incorrect_response_under_load_stops_the_run(server, monkeypatch):
    skip_unless(shutil.which("wrk"), "wrk is not installed")
    other_response = calls.call_once(server, SMALL_READ).replace("shipped", "pending")
    monkeypatch.setattr(calls, "call_once", lambda *_: other_response)

    with pytest.raises(BenchmarkError, match=r'"correct": 0, "incorrect": [1-9]'):
        calls.apply_load(server, SMALL_READ, seconds=1)


def test_a_listing_must_contain_every_tool(server):
    assert len(calls.time_listings(server, tool_count=40, repeats=2)) == 2
    with pytest.raises(BenchmarkError, match="listed 40 tools of 41"):
        calls.time_listings(server, tool_count=41, repeats=1)


def test_the_key_and_the_token_are_required(tmp_path):
    directory = write_app(tmp_path / "app", tool_count=20)
    with create_issuer() as issuer:
        for configuration in [configure_key_auth(), configure_token_auth(issuer)]:
            with start_server(configuration, directory) as running:
                assert "shipped" in calls.call_once(running, SMALL_READ)
                with pytest.raises(BenchmarkError):
                    calls.call_once(replace(running, credentials={}), SMALL_READ)


def test_bytecode_is_cached_regardless_of_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path / "bytecode"))
    with start_server(TOOLCRIB, write_app(tmp_path / "app", tool_count=20)) as running:
        calls.call_once(running, SMALL_READ)

    assert list((tmp_path / "bytecode").rglob("shop0.*.pyc"))


def test_in_the_soak_every_caller_reaches_every_tool(tmp_path):
    skip_unless(shutil.which("wrk") and shutil.which("ps"), "wrk or ps is not installed")
    samples = list(soak.sample_memory(tmp_path, calls=1, callers=5))

    with (tmp_path / "soak/server.log").open() as log:
        records = [json.loads(line) for line in log if line.startswith('{"audit"') and line.endswith("\n")]
    # The call that records the expected response comes from one more caller.
    assert len({(record["tool"], record["caller"]) for record in records}) == len(soak.TOOLS) * (5 + 1)
    assert all(rss_megabytes > 10 for _, rss_megabytes in samples)


def test_growing_memory_misses_the_soaks_target():
    assert soak.format_report([(0, 50), (200, 80), (1000, 81)]).endswith(": met.")
    assert soak.format_report([(0, 50), (200, 80), (1000, 90)]).endswith(": **missed**.")


@pytest.mark.parametrize(("module", "audited"), [("with_toolcrib", True), ("with_bare_triggers", False)])
def test_the_worker_runs_both_apps_and_ours_is_audited(tmp_path, module, audited):
    directory = write_app(tmp_path / "app", tool_count=20, module=module)

    assert len(measure_worker(directory)) == 3
    assert ('{"audit"' in (directory / "worker.log").read_text()) == audited


def test_variants_alternate_and_the_first_round_is_not_counted():
    clock, row = iter(range(6)), Row("Turn")
    variants = dict.fromkeys(["ours", "theirs"], lambda: {row: next(clock)})

    assert collect_samples([Scenario("turns", variants)], rounds=2) == {
        row: {"ours": [3, 4], "theirs": [2, 5]}
    }


def test_the_table_marks_missed_targets():
    variants = {"toolcrib": [20, 40, 90], SDK.name: [10, 20, 10]}
    text = format_tables({Row("Fast", at_least=2): variants, Row("Small", at_most=1): variants})

    assert "| Fast | 40.0 | 10.0 | 2.00 (2.00 to 9.00) | ≥ 2: met |" in text
    assert text.endswith("≤ 1: **missed** |")


def test_the_charts_bars_are_in_proportion():
    svg = ElementTree.fromstring(draw_chart({row: {"toolcrib": [1], SDK.name: [3]} for row in PANELS}))

    toolcrib_width, peer_width = (
        int(svg.find(f".//*[@class='{kind}']").get("width")) for kind in ["ours", "peer"]
    )
    assert peer_width == 3 * toolcrib_width


def test_writing_replaces_one_section_and_needs_its_markers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("a\n<!-- soak -->old<!-- /soak -->\nb")

    write_section(page, "soak", "new")
    with pytest.raises(BenchmarkError, match="lacks the markers"):
        write_section(page, "waits", "lost")

    assert page.read_text() == "a\n<!-- soak -->\n\nnew\n\n<!-- /soak -->\nb"
