"""Conversion between rows and the dataclasses that they store.

Releases share a store, so a row can be older or newer than the code that reads it:

- To rename an attribute, change its key in `fields`. The stored name stays.
- To add an attribute, give it a default and list it in `extensions`. Other releases keep serving.
- To change what a stored field means, append a migration and raise `store.LATEST_FORMAT`. Earlier releases
  then reject those rows.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from toolcrib.storage.store import Put, Row, StoreError

type Migration = Callable[[Row], Row]
"""Converts the `data` and `extensions` of a row to the next format version."""


@dataclass(frozen=True, kw_only=True)
class StoredRecord:
    """The base of stored dataclasses. It carries a later release's fields through `dataclasses.replace`."""

    unknown_data: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    unknown_extensions: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)


class Codec[T: StoredRecord]:
    """Reads and writes one type of record.

    Args:
        record_type: The dataclass.
        fields: The stored name, in `Row.data`, of each attribute of format 1.
        extensions: The stored name, in `Row.extensions`, of each attribute that was added later.
            A value of None is not stored.
        omit_if_none: Attributes in `fields` that are not stored while they are None.
        migrations: One step for each format version after 1, oldest first.
    """

    def __init__(
        self,
        record_type: type[T],
        *,
        fields: Mapping[str, str],
        extensions: Mapping[str, str] | None = None,
        omit_if_none: Collection[str] = (),
        migrations: Sequence[Migration] = (),
    ) -> None:
        self._record_type = record_type
        self._fields = fields
        self._extensions = extensions or {}
        self._omit_if_none = {*omit_if_none, *self._extensions}
        self._migrations = migrations
        self.format_version = len(migrations) + 1

    def decode(self, row: Row, **attributes: Any) -> T:
        """Build the record from `row` and the `attributes` that are not stored. Raises StoreError."""
        if row.format_version > self.format_version:
            raise StoreError(
                f"Row {row.key} has format {row.format_version}, and this toolcrib reads such rows up to "
                f"format {self.format_version}. Run the version that wrote it, or a later one."
            )
        for migrate in self._migrations[row.format_version - 1 :]:
            row = migrate(row)
        unknown_data, unknown_extensions = dict(row.data), dict(row.extensions)
        for names, remaining in ((self._fields, unknown_data), (self._extensions, unknown_extensions)):
            for attribute, stored_name in names.items():
                if stored_name in remaining:
                    attributes[attribute] = remaining.pop(stored_name)
        try:
            return self._record_type(
                **attributes, unknown_data=unknown_data, unknown_extensions=unknown_extensions
            )
        except TypeError as error:
            raise StoreError(f"Row {row.key} is corrupt: {error}") from None

    def encode(self, record: T, key: str, version: str | None, expires: float | None = None) -> Put:
        """Build the change that stores `record`. `key`, `version` and `expires` are those of `Put`."""
        data = self._collect_values(record, self._fields, record.unknown_data)
        extensions = self._collect_values(record, self._extensions, record.unknown_extensions)
        return Put(key, data, version, expires, extensions, self.format_version)

    def _collect_values(
        self, record: T, names: Mapping[str, str], unknown: Mapping[str, Any]
    ) -> dict[str, Any]:
        values = dict(unknown)
        for attribute, stored_name in names.items():
            value = getattr(record, attribute)
            if value is not None or attribute not in self._omit_if_none:
                values[stored_name] = value
        return values
