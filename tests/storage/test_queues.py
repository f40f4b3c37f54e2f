"""The `Queues` contract, tested on every implementation."""

import asyncio
import time
from base64 import b64decode
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.support.azurite import (
    build_connection_string,
    build_settings,
    create_queues,
    find_free_ports,
    generate_account_key,
)
from toolcrib.config.settings import Settings
from toolcrib.server import Server
from toolcrib.storage import get_queue_name, open_queues
from toolcrib.storage.azure import AzureQueues
from toolcrib.storage.queues import MAX_MESSAGE_BYTES
from toolcrib.storage.sqlite import SqliteStore
from toolcrib.storage.store import StoreError


@pytest.fixture
def environment(backend):
    return backend()


@pytest.fixture
def queue(environment):
    return get_queue_name(build_settings(environment), "tasks")


@pytest.fixture
def queues(environment, run):
    queues = create_queues(environment)
    yield queues
    run(queues.close())


def decode_bodies(messages):
    return sorted(b64decode(message.text).decode() for message in messages)


async def wait_for_message(queues, queue):
    while not (messages := await queues.receive(queue, 1, visibility_timeout=60)):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return messages[0]


def test_an_unused_queue_is_empty_and_creates_no_file(queues, queue, environment, run):
    assert run(queues.receive(queue, 16, visibility_timeout=60)) == []
    assert not Path(environment["TOOLCRIB_STATE"]).exists()


def test_a_message_is_base64_encoded_and_is_hidden_once_received(queues, queue, run):
    run(queues.send(queue, "<Zoë & \0 🙂>"))
    (message,) = run(queues.receive(queue, 16, visibility_timeout=60))
    assert (decode_bodies([message]), message.dequeue_count) == (["<Zoë & \0 🙂>"], 1)
    assert message.expires_at - message.inserted_at == pytest.approx(7 * 86400)
    assert run(queues.receive(queue, 16, visibility_timeout=60)) == []


def test_only_the_latest_receipt_is_valid(queues, queue, run):
    run(queues.send(queue, "a"))
    first = run(wait_for_message(queues, queue))
    run(queues.set_visibility_timeout(queue, first, 0))
    second = run(wait_for_message(queues, queue))
    assert (second.id, second.dequeue_count) == (first.id, 2)
    assert run(queues.set_visibility_timeout(queue, first, 0)) is None
    run(queues.delete(queue, first))
    renewed = run(queues.set_visibility_timeout(queue, second, 60))
    run(queues.delete(queue, renewed))
    assert run(queues.set_visibility_timeout(queue, renewed, 0)) is None


def test_messages_become_visible_and_expire_on_time(queues, queue, run):
    run(queues.send(queue, "abandoned"))
    run(queues.receive(queue, 1, visibility_timeout=1))
    run(queues.send(queue, "short-lived", ttl=1))
    run(queues.send(queue, "delayed", delay=1))
    time.sleep(1.2)
    assert decode_bodies(run(queues.receive(queue, 16, visibility_timeout=60))) == ["abandoned", "delayed"]


def test_racing_senders_and_receivers_deliver_each_message_once(queues, queue, run):
    sent = sorted(map(str, range(20)))

    async def send_and_receive():
        await asyncio.gather(*[queues.send(queue, body) for body in sent])
        return await asyncio.gather(*[queues.receive(queue, 8, visibility_timeout=60) for _ in range(4)])

    batches = run(send_and_receive())
    assert max(map(len, batches)) == 8
    assert decode_bodies(message for batch in batches for message in batch) == sent


def test_the_limits_match_azure(queues, queue, run):
    run(queues.send(queue, "x" * MAX_MESSAGE_BYTES))
    with pytest.raises(ValueError, match="49,153 bytes; the limit is 49,152"):
        run(queues.send(queue, "x" * (MAX_MESSAGE_BYTES + 1)))
    with pytest.raises(ValueError, match="not a valid queue name"):
        run(queues.send("two--hyphens", "a"))


def test_an_unread_sqlite_queue_drops_what_has_expired(tmp_path, run):
    queues, store = create_queues({"TOOLCRIB_STATE": str(tmp_path / "db")}), SqliteStore(tmp_path / "db")
    for ttl in (0, 0, 60):
        run(queues.send("unread", "a", ttl=ttl))
    assert len(run(store.scan("queue-unread", ""))) == 1
    run(store.close())
    run(queues.close())


def test_a_subscriber_is_notified_only_of_messages_sent_through_its_object(queues, queue, environment, run):
    other_queues, callback = create_queues(environment), Mock()
    with queues.subscribe(queue, callback):
        run(other_queues.send(queue, "other object"))
        run(queues.send(queue, "subscribed"))
    run(queues.send(queue, "unsubscribed"))
    run(other_queues.close())
    assert callback.call_count == 1


def test_a_server_with_a_custom_store_keeps_its_queues_there(tmp_path, run):
    store = SqliteStore(tmp_path / "custom.db")
    server = Server(settings=Settings(state=str(tmp_path / "unused.db")), store=store)
    run(server.queues.send("jobs", "a"))
    assert len(run(store.scan("queue-jobs", ""))) == 1
    assert not (tmp_path / "unused.db").exists()
    run(store.close())


def test_an_account_that_is_down_is_a_store_error(run):
    environment = {
        "Other": build_connection_string(generate_account_key(), queue=find_free_ports(1)[0]),
        "TOOLCRIB_STATE": "state.db",
    }
    queues = open_queues(build_settings(environment), "Other")
    with pytest.raises(StoreError, match="Azure queue jobs failed"):
        run(queues.send("jobs", "a"))
    run(queues.close())


def test_under_core_tools_the_queues_are_in_the_storage_account():
    environment = {"TOOLCRIB_STATE": "state.db", "FUNCTIONS_CORETOOLS_ENVIRONMENT": "true"}
    assert isinstance(create_queues(environment), AzureQueues)
