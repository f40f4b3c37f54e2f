"""Adds unknown fields to stored rows, to simulate a later release."""

from toolcrib.storage.store import Put, scan_all


def read_rows(driver, prefix=""):
    return driver.client.run(scan_all(driver.server.store, "writes", prefix))


def add_fields_to_rows(driver, *, data=None, extensions=None):
    """Add `data` to every row that guards a write and to the caller in it, and add `extensions`."""
    for row in read_rows(driver):
        if row.key.startswith("escalation-"):  # It is being sent and deleted in the background.
            continue
        new_data = row.data | (data or {})
        if "caller" in new_data:
            new_data["caller"] |= data or {}
        put = Put(row.key, new_data, row.version, row.expires, {**row.extensions, **(extensions or {})})
        driver.client.run(driver.server.store.commit("writes", [put]))
