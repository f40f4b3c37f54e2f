"""Validation and encoding that every `Store` implementation shares, so that all accept the same rows."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from toolcrib.storage.store import (
    LATEST_FORMAT,
    MAX_CHANGES,
    MAX_COMMIT_BYTES,
    MAX_KEY_LENGTH,
    MAX_ROW_BYTES,
    Change,
    Put,
    Row,
    RowTooLargeError,
    StoreError,
)

PREFIX_END = "~"
"""Sorts after every character that a key may contain, so it is the upper bound of a prefix scan."""

_KEY_PATTERN = re.compile(rf"[A-Za-z0-9._-]{{1,{MAX_KEY_LENGTH}}}")


class EncodedRow(NamedTuple):
    data: bytes
    extensions: bytes
    """Empty if the row has none."""

    @property
    def size(self) -> int:
        return len(self.data) + len(self.extensions)


def validate_keys(*keys: str) -> None:
    for key in keys:
        if not _KEY_PATTERN.fullmatch(key):
            raise ValueError(
                f"{key[:80]!r} is not a valid row key or partition: use 1 to {MAX_KEY_LENGTH} "
                "ASCII letters, digits, '.', '_' and '-'."
            )


def validate_scan(partition: str, prefix: str, after: str, limit: int) -> None:
    validate_keys(partition, *filter(None, (prefix, after)))
    if limit < 1:
        raise ValueError(f"limit must be at least 1; got {limit}.")


def encode_changes(partition: str, changes: Sequence[Change]) -> dict[str, EncodedRow]:
    """Validate a commit, and return the JSON of each `Put`, by key."""
    keys = [change.key for change in changes]
    validate_keys(partition, *keys)
    if len(keys) > MAX_CHANGES:
        raise ValueError(f"A commit can have at most {MAX_CHANGES} changes; got {len(keys)}.")
    if len(set(keys)) < len(keys):
        raise ValueError("A commit may change each row only once.")
    puts = [change for change in changes if isinstance(change, Put)]
    if any(put.expires is not None and not math.isfinite(put.expires) for put in puts):
        raise ValueError("Put.expires must be a finite Unix time or None.")
    encoded = {put.key: _encode_row(put) for put in puts}
    size = sum(row.size for row in encoded.values())
    if size > MAX_COMMIT_BYTES:
        raise RowTooLargeError(f"The commit has {size:,} bytes; the limit is {MAX_COMMIT_BYTES:,}.")
    return encoded


def _encode_row(put: Put) -> EncodedRow:
    row = EncodedRow(_encode_object(put.data), _encode_object(put.extensions) if put.extensions else b"")
    if row.size > MAX_ROW_BYTES:
        raise RowTooLargeError(f"Row {put.key} has {row.size:,} bytes; the limit is {MAX_ROW_BYTES:,}.")
    return row


def _encode_object(data: Mapping[str, Any]) -> bytes:
    text = json.dumps(dict(data), ensure_ascii=False, separators=(",", ":"))
    # A lone surrogate has no UTF-8 form. backslashreplace writes it as a valid JSON escape.
    return text.encode(errors="backslashreplace")


def decode_row(
    key: str,
    format_version: object,
    data: str | bytes,
    extensions: str | bytes | None,
    version: str,
    expires: float | None,
    age: float | None,
) -> Row:
    if not (isinstance(format_version, int) and 1 <= format_version <= LATEST_FORMAT):
        raise StoreError(
            f"Row {key} has format {format_version}, and this toolcrib reads up to format {LATEST_FORMAT}. "
            "Run the version that wrote it, or a later one."
        )
    decoded_extensions = _decode_object(key, extensions) if extensions else {}
    return Row(key, _decode_object(key, data), version, expires, decoded_extensions, format_version, age)


def _decode_object(key: str, encoded: str | bytes) -> dict[str, Any]:
    try:
        data = json.loads(encoded)
    except ValueError:
        data = None
    if not isinstance(data, dict):
        raise StoreError(f"Row {key} is corrupt: its content is not a JSON object.")
    return data
