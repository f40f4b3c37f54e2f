"""The `Store` contract, tested on every implementation."""

import asyncio
import random
import secrets
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from toolcrib.storage import azure, sqlite
from toolcrib.storage.store import (
    ANY_VERSION,
    LATEST_FORMAT,
    MAX_CHANGES,
    MAX_KEY_LENGTH,
    MAX_ROW_BYTES,
    ConflictError,
    Delete,
    Put,
    Row,
    RowTooLargeError,
    StoreError,
    scan_all,
)


def put_rows(run, store, *keys, expires=None, partition="p"):
    return run(store.commit(partition, [Put(key, {"key": key}, ANY_VERSION, expires) for key in keys]))


def scan_keys(run, store, prefix="", **options):
    return [row.key for row in run(store.scan("p", prefix, **options))]


def test_a_new_store_is_empty(store, run):
    assert run(store.read("p", ["a"])) == run(store.read("p", [])) == run(store.commit("p", [])) == {}
    assert scan_keys(run, store) == []
    assert run(store.purge("p", 1e10)) == 0


def test_a_row_survives_a_round_trip(store, run):
    data = {
        "text": "é 😀 \x00 \ud800 \\ud800 '\"\r\n",
        "big": 2**70,
        "half": 0.5,
        "nested": [{"a": None}, True],
    }
    versions = run(store.commit("p", [Put("a", data, None, 1798905600.123456), Put("b", {}, None)]))
    assert run(store.read("p", ["a", "b", "a", "absent"])) == {
        "a": Row("a", data, versions["a"], 1798905600.123456),
        "b": Row("b", {}, versions["b"], None),
    }


def test_partitions_and_letter_cases_are_distinct(store, run):
    put_rows(run, store, "a", expires=1)
    assert run(store.read("P", ["a"])) == run(store.read("p", ["A"])) == {}
    assert run(store.scan("q", "")) == []
    assert run(store.purge("q", 2)) == 0


@pytest.mark.parametrize("index", [0, 3])
def test_one_failed_condition_rolls_back_the_whole_commit(store, run, index):
    stale = put_rows(run, store, "taken")["taken"]
    versions = put_rows(run, store, "taken", "kept", "changed")
    before = run(store.scan("p", ""))
    for failing in [
        Put("taken", {}, None),
        Put("taken", {}, stale),
        Put("absent", {}, stale),
        Delete("taken", stale),
        Delete("absent", stale),
        Delete("absent", ANY_VERSION),
    ]:
        changes = [
            Put("new", {}, None),
            Delete("kept", versions["kept"]),
            Put("changed", {}, versions["changed"]),
        ]
        changes.insert(index, failing)
        with pytest.raises(ConflictError):
            run(store.commit("p", changes))
        assert run(store.scan("p", "")) == before


def test_a_version_is_never_reused(store, run):
    versions = set()
    for _ in range(10):
        version = put_rows(run, store, "a")["a"]
        assert run(store.commit("p", [Delete("a", version)])) == {}
        versions.add(version)
    assert len(versions) == 10


@pytest.mark.parametrize("exists", [False, True])
def test_one_of_many_racing_commits_wins(store, run, exists):
    version = put_rows(run, store, "a")["a"] if exists else None

    async def commit_concurrently():
        commits = [
            store.commit("p", [Put("a", {"n": n}, version), Put(f"by{n}", {}, None)]) for n in range(20)
        ]
        return await asyncio.gather(*commits, return_exceptions=True)

    results = run(commit_concurrently())
    (winner,) = [n for n, result in enumerate(results) if not isinstance(result, ConflictError)]
    assert run(store.read("p", ["a"]))["a"].data == {"n": winner}
    assert scan_keys(run, store, "by") == [f"by{winner}"]


def test_a_scan_respects_its_prefix_start_and_limit(store, run):
    keys = ["a", "a-", "a.", "a0", "aZ", "a_", "az", "azz", "b"]
    put_rows(run, store, *reversed(keys))
    assert scan_keys(run, store) == keys
    assert scan_keys(run, store, "a") == keys[:-1]
    assert scan_keys(run, store, "a_") == ["a_"]
    assert scan_keys(run, store, "a", after="a", limit=2) == ["a-", "a."]
    assert scan_keys(run, store, "az", after="a") == ["az", "azz"]
    assert scan_keys(run, store, "a", after="b") == []


def test_more_rows_than_a_page_are_read_scanned_and_purged(store, run, monkeypatch):
    monkeypatch.setattr(azure, "MAX_PAGE_SIZE", 40)
    monkeypatch.setattr(sqlite, "PURGE_BATCH_SIZE", 40)
    keys = [f"k{n:03}" for n in range(MAX_CHANGES + 10)]
    put_rows(run, store, *keys[:MAX_CHANGES], expires=5)
    put_rows(run, store, *keys[MAX_CHANGES:], expires=5)
    assert sorted(run(store.read("p", keys))) == keys
    assert scan_keys(run, store, limit=90) == keys[:90]
    assert [row.key for row in run(scan_all(store, "p", "k"))] == keys
    assert run(store.purge("p", 5)) == len(keys)


def test_purge_deletes_only_what_has_expired(store, run):
    for key, expires in {"old": 9, "due": 1798905600.5, "later": 1798905600.75, "never": None}.items():
        put_rows(run, store, key, expires=expires)
    put_rows(run, store, "renewed", expires=9)
    put_rows(run, store, "renewed")
    assert run(store.purge("p", 1798905600.5)) == 2
    assert scan_keys(run, store) == ["later", "never", "renewed"]


def test_the_largest_rows_and_keys_fit_and_can_be_overwritten(store, run):
    key = "k" * MAX_KEY_LENGTH
    max_text_bytes = MAX_ROW_BYTES - len('{"t":""}')
    ascii_text = {"t": random.Random(1).randbytes(max_text_bytes // 2).hex()}
    wide_text = {"t": "😀" * (max_text_bytes // 4)}
    changes = [Put(key, ascii_text, None), Put("wide", wide_text, None), Put("third", ascii_text, None)]
    versions = run(store.commit(key, changes))
    rows = run(store.read(key, [key, "wide"]))
    assert (rows[key].data, rows["wide"].data) == (ascii_text, wide_text)
    run(store.commit(key, [Put(key, {"t": ""}, versions[key]), Put("wide", {}, ANY_VERSION)]))
    assert [row.data for row in run(store.read(key, [key, "wide"])).values()] in (
        [{"t": ""}, {}],
        [{}, {"t": ""}],
    )


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ([Put("a", {"t": "x" * (MAX_ROW_BYTES - 7)}, None)], RowTooLargeError, "900,001 bytes"),
        ([Put(key, {"t": "x" * 800_000}, None) for key in "abcd"], RowTooLargeError, "The commit has"),
        ([Put(f"k{n}", {}, None) for n in range(MAX_CHANGES)], ValueError, "at most 100"),
        ([Put("a", {}, None), Delete("a", ANY_VERSION)], ValueError, "only once"),
        ([Put("a", {}, None, float("inf"))], ValueError, "finite"),
    ],
)
def test_a_commit_over_a_limit_changes_nothing(store, run, changes, error, cause):
    with pytest.raises(error, match=cause):
        run(store.commit("p", [Put("first", {}, None), *changes]))
    assert scan_keys(run, store) == []


def test_a_key_that_azure_could_misread_is_rejected(store, run):
    for key in ["a/b", "a'b", "a b", "é", "a\n", "k" * (MAX_KEY_LENGTH + 1)]:
        for operation in [
            store.read("p", [key]),
            store.read(key, ["a"]),
            store.scan("p", key),
            store.scan("p", "", after=key),
            store.commit("p", [Put(key, {}, None)]),
            store.purge(key, 0),
        ]:
            with pytest.raises(ValueError, match="ASCII letters"):
                run(operation)


def test_extensions_are_replaced_and_deleted_with_their_row(store, run):
    extensions = {"scope": "é" * 100_000}
    run(store.commit("p", [Put("a", {"n": 1}, None, extensions=extensions)]))
    assert run(store.read("p", ["a"]))["a"].extensions == extensions
    assert [row.extensions for row in run(store.scan("p", ""))] == [extensions]

    run(store.commit("p", [Put("a", {"n": 2}, ANY_VERSION)]))
    assert run(store.read("p", ["a"]))["a"].extensions == {}

    run(store.commit("p", [Put("a", {}, ANY_VERSION, extensions=extensions)]))
    run(store.commit("p", [Delete("a", ANY_VERSION)]))
    run(store.commit("p", [Put("a", {}, None)]))
    assert run(store.read("p", ["a"]))["a"].extensions == {}


def test_a_row_of_a_later_format_is_rejected(store, run):
    run(store.commit("p", [Put("a", {}, None, format_version=LATEST_FORMAT + 1)]))
    for operation in (store.read("p", ["a"]), store.scan("p", "")):
        with pytest.raises(StoreError, match=f"has format {LATEST_FORMAT + 1}"):
            run(operation)


def test_a_store_works_from_another_loop_and_after_closing(store, run):
    async def read_and_close():
        rows = await store.read("p", ["a"])
        await store.close()
        return list(rows)

    put_rows(run, store, "a")
    assert asyncio.run(read_and_close()) == run(read_and_close()) == run(read_and_close()) == ["a"]


KEYS = ["a", "a-1", "aB", "b"]
CHANGE = st.tuples(
    st.sampled_from(["put", "put", "delete"]),
    st.sampled_from(["current", "current", "stale", "any"]),
    st.dictionaries(st.text(max_size=3), st.integers() | st.text(max_size=5), max_size=2),
    st.none() | st.integers(0, 4),
)
STEP = st.dictionaries(st.sampled_from(KEYS), CHANGE, min_size=1, max_size=3) | st.integers(0, 4)


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(st.lists(STEP, min_size=3, max_size=10))
def test_a_store_matches_a_dict_model(store, run, steps):
    partition = secrets.token_hex(4)
    stale = put_rows(run, store, "elsewhere")["elsewhere"]
    model = {}
    for step in steps:
        if isinstance(step, int):
            unexpired = {key: row for key, row in model.items() if row.expires is None or row.expires > step}
            assert run(store.purge(partition, step)) == len(model) - len(unexpired)
            model = unexpired
            continue
        changes, allowed = [], True
        for key, (kind, condition, data, expires) in step.items():
            current = model[key].version if key in model else None
            version = {"current": current, "stale": stale, "any": ANY_VERSION}[condition]
            changes.append(
                Put(key, data, version, expires) if kind == "put" else Delete(key, version or stale)
            )
            allowed &= condition != "stale" and (kind == "put" or key in model)
        if allowed:
            versions = run(store.commit(partition, changes))
            model = {key: row for key, row in model.items() if key not in step}
            model |= {
                c.key: Row(c.key, c.data, versions[c.key], c.expires) for c in changes if type(c) is Put
            }
        else:
            with pytest.raises(ConflictError):
                run(store.commit(partition, changes))
        assert run(store.scan(partition, "")) == [model[key] for key in sorted(model)]
    assert run(store.read(partition, KEYS)) == model


def test_a_row_has_an_age_by_the_stores_own_clock(store, run, monkeypatch):
    started_at = time.monotonic()
    run(store.commit("p", [Put("a", {}, None, extensions={"n": 1})]))
    monkeypatch.setattr(time, "time", lambda real_time=time.time: real_time() + 600)

    while not (age := run(store.read("p", ["a"]))["a"].age):  # Azure reports whole seconds.
        assert age == 0
        run(asyncio.sleep(0.1))
    assert age <= run(store.scan("p", ""))[0].age <= time.monotonic() - started_at + 0.01
