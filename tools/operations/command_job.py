"""Running a job's command, which comes entirely from the operations file and never from the model."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import IO

from toolcrib import ToolError
from tools.data_files import build_configuration_error
from tools.operations.config import Job
from tools.operations.models import JobRun

log = logging.getLogger(__name__)

MAX_OUTPUT_BYTES = 4000
# Masking a shorter value, such as "1" or "eu", would garble the output.
MIN_SECRET_BYTES = 8

# Variables that programs need to start. The app's other settings contain credentials.
_INHERITED_VARIABLES = (
    *("PATH", "HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "LD_LIBRARY_PATH"),
    *("SYSTEMROOT", "COMSPEC", "PATHEXT", "TEMP", "TMP", "USERPROFILE"),
)


async def run_job(job: Job, directory: Path, attempt_id: str) -> JobRun:
    command = [
        part.replace("{python}", sys.executable).replace("{folder}", str(directory))
        for part in job.command or ()
    ]
    if missing := [name for name in job.pass_settings if name not in os.environ]:
        raise build_configuration_error(f"The job's pass_settings names {missing[0]}. Add that app setting.")
    names = (*_INHERITED_VARIABLES, *job.pass_settings)
    environment = {name: os.environ[name] for name in names if name in os.environ}
    environment["OPERATIONS_ATTEMPT_ID"] = attempt_id
    passed_values = (os.fsencode(environment[name]) for name in job.pass_settings)
    secrets = sorted(
        (value for value in passed_values if len(value) >= MIN_SECRET_BYTES), key=len, reverse=True
    )

    # A dedicated thread: some Windows event loops cannot run a subprocess, and the default pool is small.
    executor = ThreadPoolExecutor(1)
    future = executor.submit(_run_command, command, environment, secrets, job.timeout_seconds)
    executor.shutdown(wait=False)
    failure, output = await asyncio.wrap_future(future)
    if failure:
        log.error("The command of attempt %s %s. It printed: %r", attempt_id, failure, output)
        # It may have done part of its work, so this becomes OUTCOME_UNKNOWN.
        raise ToolError("JOB_FAILED", f"The job's command {failure}.")
    return JobRun(status="finished", output=output)


def _run_command(
    command: list[str], environment: dict[str, str], secrets: list[bytes], timeout_seconds: float
) -> tuple[str | None, str]:
    """Return the cause of a failure, or None, and the end of the output with `secrets` masked."""
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise build_configuration_error(f"The job's command could not be started: {cause}.") from None

    tail = bytearray()
    # Keep more than is returned, so that a secret at the truncation point is still masked.
    max_tail_bytes = MAX_OUTPUT_BYTES + max(map(len, secrets), default=0)
    reader = Thread(target=_read_tail, args=(process.stdout, tail, max_tail_bytes), daemon=True)
    reader.start()
    try:
        exit_code = process.wait(timeout_seconds)
        failure = f"ended with exit code {exit_code}" if exit_code else None
    except subprocess.TimeoutExpired:
        _kill_process_group(process)
        failure = f"was stopped after {timeout_seconds:g} seconds"
    reader.join(1)  # A daemon that the command started may keep the pipe open indefinitely.
    output = bytes(tail)
    for secret in secrets:
        output = output.replace(secret, b"*" * len(secret))
    return failure, output[-MAX_OUTPUT_BYTES:].decode(errors="replace").strip()


def _read_tail(pipe: IO[bytes], tail: bytearray, max_tail_bytes: int) -> None:
    with pipe:
        while chunk := pipe.read(65536):
            tail += chunk
            del tail[:-max_tail_bytes]


def _kill_process_group(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its children too.
    process.wait()
