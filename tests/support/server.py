"""Runs `toolcrib serve` in a subprocess, as a user does."""

import os
import re
import subprocess
import threading
from contextlib import contextmanager

from tests.support import ROOT, build_python_command

ENDPOINT = re.compile(r"(https?://\S+?/runtime/webhooks/mcp)\b")


class Process:
    """A running program, with everything it has printed so far in `stdout` and `stderr`."""

    def __init__(self, process):
        self.process = process
        self._lines = {"stdout": [], "stderr": []}
        self._open_stream_count = len(self._lines)
        self._changed = threading.Condition()
        for name in self._lines:
            threading.Thread(target=self._collect_lines, args=[name], daemon=True).start()

    @property
    def stdout(self):
        return "".join(self._lines["stdout"])

    @property
    def stderr(self):
        return "".join(self._lines["stderr"])

    @property
    def output(self):
        return self.stdout + self.stderr

    def wait_for(self, pattern, *, stream="output", timeout=30):
        """Return the first match of a regular expression in `stream`, once it has been printed."""

        def find_match():
            return re.search(pattern, getattr(self, stream))

        with self._changed:
            self._changed.wait_for(lambda: find_match() or not self._open_stream_count, timeout)
            found = find_match()
        assert found, f"{self.process.args} did not print {pattern!r}. It printed:\n{self.output}"
        return found

    def stop(self):
        """End the process. Afterwards its output is complete."""
        self.process.terminate()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait(10)
        with self._changed:
            self._changed.wait_for(lambda: not self._open_stream_count, 5)

    def _collect_lines(self, name):
        with getattr(self.process, name) as stream:
            for line in stream:
                with self._changed:
                    self._lines[name].append(line)
                    self._changed.notify_all()
        with self._changed:
            self._open_stream_count -= 1
            self._changed.notify_all()


@contextmanager
def run_process(command, *, env=None, cwd=ROOT):
    """Start `command`, with `env` added to the environment, and stop it on exit."""
    process = Process(
        subprocess.Popen(
            command,
            cwd=cwd,
            env={**os.environ, "PYTHONIOENCODING": "utf-8", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
    )
    try:
        yield process
    finally:
        process.stop()


@contextmanager
def serve(app_directory=ROOT, *arguments, env=None):
    """Serve `app_directory` on a free port, and yield the `Process` with its MCP endpoint as `url`.

    with serve(tmp_path, "--key", "secret", env={"NAME": "value"}) as server:
        ...
    """
    command = build_python_command("-m", "toolcrib", "serve", app_directory, "--port", 0, *arguments)
    with run_process(command, env=env) as server:
        server.url = server.wait_for(ENDPOINT, stream="stdout")[1]
        yield server
