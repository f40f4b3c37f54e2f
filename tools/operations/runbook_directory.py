"""Runbooks from a directory of Markdown files."""

import re
import threading
from collections import Counter
from functools import cache
from hashlib import sha256
from pathlib import Path

from toolcrib import SearchIndex
from tools.data_files import SAMPLE_TEXT, build_configuration_error
from tools.operations.models import Runbook

MAX_FILE_BYTES = 1_000_000

_FRONT_MATTER = re.compile(r"\s*(---|\+\+\+)[ \t]*\n(.*?)^\1[ \t]*$", re.DOTALL | re.MULTILINE)
_TITLE = re.compile(r"""^title[ \t]*[:=][ \t]*(?:"(.+)"|'(.+)'|([^\s>|"'].*))""", re.MULTILINE | re.I)
_KEY = re.compile(r"^[\w-]+[ \t]*[:=]", re.MULTILINE)
_HEADING = re.compile(r"\s*(?:#+[ \t]+(.+)|(.+)\n=+[ \t]*$)", re.MULTILINE)


class RunbookDirectory:
    def __init__(self, directory: Path) -> None:
        if not directory.is_dir():
            raise build_configuration_error(
                "At runbooks.folder, name a directory that exists, relative to the file."
            )
        self.unreadable: list[str] = []
        self._runbooks: dict[str, Runbook] = {}
        fields = {}
        for runbook_id, name in _assign_ids(_list_markdown_files(directory)).items():
            try:
                front_matter, text = _read_markdown(directory / name)
            except ValueError as error:  # One unreadable file must not make the others unavailable.
                self.unreadable.append(f"{name.as_posix()}: {error}")
                continue
            title = _find_title(front_matter, text) or name.stem
            self._runbooks[runbook_id] = Runbook(f"runbooks://{runbook_id}", title, text)
            fields[runbook_id] = {
                "title": f"{title} {name.with_suffix('')}",
                "tags": _KEY.sub("", front_matter),
                "text": text,
            }
        self._index = SearchIndex(fields, weights={"title": 3, "tags": 2})

    async def search(self, query: str, limit: int) -> list[Runbook]:
        return [self._runbooks[runbook_id] for runbook_id, _ in self._index.search(query, limit)]

    async def get(self, runbook_id: str) -> Runbook | None:
        return self._runbooks.get(runbook_id.lower())

    def count_samples(self) -> int:
        return sum(SAMPLE_TEXT in runbook.text for runbook in self._runbooks.values())


_load_cached_directory = cache(RunbookDirectory)
_load_lock = threading.Lock()


def open_runbook_directory(path: Path) -> RunbookDirectory:
    with _load_lock:  # Concurrent calls share one index instead of each building its own.
        return _load_cached_directory(path)


def _list_markdown_files(directory: Path) -> list[Path]:
    names = (path.relative_to(directory) for path in sorted(directory.rglob("*")) if path.is_file())
    return [
        name
        for name in names
        if name.suffix.lower() in (".md", ".markdown") and not any(part[0] == "." for part in name.parts)
    ]


def _assign_ids(names: list[Path]) -> dict[str, Path]:
    """An id is the host part of a URI, so it is short, lower-case ASCII."""
    slugs = {name: "-".join(re.findall("[a-z0-9]+", str(name.with_suffix("")).lower())) for name in names}
    slug_counts = Counter(slugs.values())
    ids = {}
    for name, slug in slugs.items():
        if slug_counts[slug] > 1 or not 0 < len(slug) <= 63 or not str(name).isascii():
            slug = f"{slug[:50]}-{sha256(bytes(name)).hexdigest()[:12]}".lstrip("-")
        ids[slug] = name
    return ids


def _read_markdown(path: Path) -> tuple[str, str]:
    """Return the front matter and the body. Raises ValueError with the cause."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES} bytes. Split it.")
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8. Save it as UTF-8.") from None
    except OSError as error:
        raise ValueError(error.strerror) from None
    if not text.strip():
        raise ValueError("it is empty.")
    match = _FRONT_MATTER.match(text)
    # Without a key in it, that is text between two horizontal rules.
    if match and _KEY.search(match[2]):
        return match[2], text[match.end() :].strip()
    return "", text.strip()


def _find_title(front_matter: str, text: str) -> str | None:
    match = _TITLE.search(front_matter) or _HEADING.match(text)
    return next(filter(None, match.groups())).strip() if match else None
