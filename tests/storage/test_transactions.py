from unittest.mock import AsyncMock

import pytest

from toolcrib.storage.store import ConflictError, StoreError
from toolcrib.storage.transactions import AttemptsExhaustedError, commit_and_verify, update_row


def test_an_update_is_repeated_on_the_current_state_after_a_conflict(run):
    commit = AsyncMock(side_effect=[ConflictError, "saved"])
    assert run(update_row(AsyncMock(return_value="current"), commit, initial="stale")) == "saved"
    assert [call.args for call in commit.await_args_list] == [("stale",), ("current",)]


def test_an_update_is_not_repeated_after_a_store_error_by_default(run):
    commit = AsyncMock(side_effect=StoreError("timeout"))
    with pytest.raises(StoreError, match="timeout"):
        run(update_row(AsyncMock(return_value={}), commit))
    assert commit.await_count == 1


def test_an_update_stops_after_max_attempts(run):
    commit = AsyncMock(side_effect=ConflictError)
    with pytest.raises(AttemptsExhaustedError, match="3 times"):
        run(update_row(AsyncMock(return_value={}), commit, max_attempts=3))
    assert commit.await_count == 3


def test_the_state_is_read_again_after_the_last_attempt(run):
    read, commit = AsyncMock(return_value=None), AsyncMock(side_effect=StoreError)
    assert run(update_row(read, commit, initial="held", max_attempts=1, retry_on=(StoreError,))) is None


@pytest.mark.parametrize("error_type", [ConflictError, StoreError])
def test_a_failed_commit_succeeds_only_if_it_is_verified(run, error_type):
    commit = AsyncMock(side_effect=error_type)
    assert run(commit_and_verify(commit, AsyncMock(return_value="stored"))) == "stored"
    with pytest.raises(error_type):
        run(commit_and_verify(commit, AsyncMock(return_value=None)))
    assert commit.await_count == 2
