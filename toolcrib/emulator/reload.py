"""Runs a command, and starts it again whenever the app's files change."""

import contextlib
import importlib.util
import logging
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import watchfiles

from toolcrib.emulator.server import SHUTDOWN_SECONDS

logger = logging.getLogger("toolcrib.host")

_WATCHED_SUFFIXES = {".py", ".json", ".yaml", ".yml", ".toml"}
_IGNORED_DIRECTORIES = {"__pycache__", "node_modules", "site-packages"}


def run_and_reload(command: Sequence[str], directory: Path, environment: Mapping[str, str]) -> None:
    """Return on SIGINT or SIGTERM. A command that fails is started again by the next change."""

    def is_source(_: watchfiles.Change, changed_path: str) -> bool:
        path = Path(changed_path).relative_to(directory)
        # Azurite keeps its JSON files in its working directory.
        is_ignored = any(
            part.startswith((".", "__azurite")) or part in _IGNORED_DIRECTORIES for part in path.parts
        )
        return path.suffix in _WATCHED_SUFFIXES and not is_ignored

    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The first, empty batch shows that the watch has begun, so no edit after the start is missed.
    batches = watchfiles.watch(directory, watch_filter=is_source, rust_timeout=200, yield_on_timeout=True)
    child = None
    try:
        with contextlib.suppress(KeyboardInterrupt):
            for changes in batches:
                if child is not None and changes:
                    logger.info("Reloading.")
                    _stop_process(child)
                    _delete_bytecode([path for _, path in changes])
                if child is None or changes:
                    child = subprocess.Popen(command, env=environment)
    finally:
        if child is not None:
            _stop_process(child)


def _delete_bytecode(paths: list[str]) -> None:
    """Python trusts bytecode if the source has the same size and was saved in the same second."""
    for path in paths:
        if path.endswith(".py"):
            with contextlib.suppress(OSError):
                Path(importlib.util.cache_from_source(path)).unlink()


def _stop_process(child: subprocess.Popen[bytes]) -> None:
    child.terminate()
    try:
        child.wait(SHUTDOWN_SECONDS + 5)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
