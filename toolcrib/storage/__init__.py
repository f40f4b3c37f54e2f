"""The state that instances share: a store of rows, and queues."""

from importlib import import_module
from typing import TYPE_CHECKING, Literal

from toolcrib.config.settings import AZURE_STATE, Settings
from toolcrib.storage.store import Store, get_table_name

if TYPE_CHECKING:
    from toolcrib.storage.queues import Queues

_STORE_MODULES = {
    AZURE_STATE: "toolcrib.storage.azure",
}
"""By `Settings.state` or its URL scheme. Each module has `open_store(settings)`, and is imported on use."""
_FILE_STORE_MODULE = "toolcrib.storage.sqlite"

_MAX_QUEUE_PREFIX_LENGTH = 63 - len("-tasks-123456789012-poison")


def open_store(settings: Settings) -> Store:
    """Return the store that `settings.state` names. It connects on first use, so this does no I/O."""
    kind = settings.state.partition("://")[0]
    store: Store = import_module(_STORE_MODULES.get(kind, _FILE_STORE_MODULE)).open_store(settings)
    return store


def open_queues(settings: Settings, connection: str = "", *, store: Store | None = None) -> Queues:
    """Return the app's queues. This does no I/O.

    Args:
        settings: The app's settings.
        connection: The name of the setting that identifies a storage account. By default, the app's own.
        store: Holds the queues unless they are in Azure. By default, the queues open and close their own.
    """
    from toolcrib.storage.queues import DEFAULT_CONNECTION, StoreQueue, is_default_connection

    # Wherever the store is, the triggers of `func start` listen only to the storage account.
    is_in_azure = settings.state == AZURE_STATE or "FUNCTIONS_CORETOOLS_ENVIRONMENT" in settings.environment
    if is_in_azure or not is_default_connection(connection):
        from toolcrib.storage.azure import AzureQueues

        return AzureQueues(settings.environment, connection or DEFAULT_CONNECTION)
    if store is None:
        return StoreQueue(open_store(settings), owns_store=True)
    return StoreQueue(store)


def get_queue_name(settings: Settings, purpose: Literal["tasks", "escalations"]) -> str:
    """Return a name that starts with the table's, so that apps which share an account have separate queues.

    Each release has its own task queue, so that a candidate never runs the live release's tasks.
    """
    name = f"{get_table_name(settings.environment).lower()[:_MAX_QUEUE_PREFIX_LENGTH]}-{purpose}"
    if purpose == "tasks" and settings.release:
        return f"{name}-{settings.release}"
    return name
