"""The cache of derived data. It is in the app's directory, so that it is deployed with the app.

A cache file has three lines: a checksum, the data for listing tools, and the data for calling them, which is
parsed on the first call. The checksum covers the document, the options, the derivation's source code and the
other two lines, so a stale or corrupt file is derived again.
"""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from toolcrib.errors import DefinitionError

log = logging.getLogger("toolcrib")

CACHE_DIRECTORY = ".openapi-cache"
MAX_DOCUMENT_BYTES = 100_000_000
SOURCE_PATTERNS = (
    "importers/*.py",
    "importers/openapi/*.py",
    "schema/*.py",
    "config/yaml_loader.py",
    "text.py",
)
"""The source files that determine the derived data, relative to the package."""

_FORMAT = b"1"


class DerivationOptions(NamedTuple):
    """The options that affect derivation. They contain names only, so no `fixed=` value is stored."""

    operations: Sequence[str] | None
    server_headers: Sequence[str]
    default_fixed_names: Sequence[str]
    fixed_names_by_key: Mapping[str, Sequence[str]]


class DerivedData:
    def __init__(self, content: bytes) -> None:
        listing, _, self._details = content.partition(b"\n")
        self.listing: dict[str, Any] = json.loads(listing)

    @cached_property
    def details(self) -> Any:
        return json.loads(self._details)


def load_derived(app_directory: Path, suite: str, path: Path, options: DerivationOptions) -> DerivedData:
    """Return the data derived from the document at `path`, from the cache if its entry is valid."""
    try:
        if path.stat().st_size > MAX_DOCUMENT_BYTES:
            raise DefinitionError(f"{path} is larger than the limit of {MAX_DOCUMENT_BYTES:,} bytes.")
        data = path.read_bytes()
    except OSError as error:
        raise DefinitionError(f"{path} cannot be read: {error.strerror}.") from None
    encoded_options = json.dumps([suite, path.name, options]).encode()
    key = sha256(data).digest() + _compute_source_digest() + encoded_options
    cache_path = app_directory / CACHE_DIRECTORY / sha256(encoded_options).hexdigest()[:16]
    with suppress(OSError):
        checksum, _, content = cache_path.read_bytes().partition(b"\n")
        if checksum == _compute_checksum(key, content):
            return DerivedData(content)

    from toolcrib.importers.openapi.derive import derive_tools

    sections = derive_tools(path, data, **options._asdict())
    content = "\n".join(json.dumps(section, separators=(",", ":")) for section in sections).encode()
    try:
        _write_atomically(cache_path, _compute_checksum(key, content) + b"\n" + content)
    except OSError as error:
        log.warning(
            "%s is parsed at every start, because %s cannot be written (%s). "
            "Run `toolcrib list` before you deploy, and deploy that directory with the app.",
            path.name,
            cache_path.parent,
            error.strerror,
        )
    return DerivedData(content)


def _compute_checksum(key: bytes, content: bytes) -> bytes:
    return _FORMAT + b" " + sha256(key + content).hexdigest().encode()


@cache
def _compute_source_digest() -> bytes:
    package = Path(__file__).parents[2]
    paths = [path for pattern in SOURCE_PATTERNS for path in sorted(package.glob(pattern))]
    source = b"".join(path.read_bytes() for path in paths)
    return sha256(source.replace(b"\r\n", b"\n")).digest()  # A checkout on Windows has CRLF line endings.


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    (path.parent / ".gitignore").write_text("*\n", encoding="utf-8")
    # Workers start concurrently, and none may read a partially written file.
    temporary_path = path.with_suffix(f".{os.urandom(4).hex()}")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
