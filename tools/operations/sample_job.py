"""A placeholder job: each run appends a line to a log, so that you can count the runs."""

import os
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path


def main(environment: str, job_id: str) -> None:
    # A deployed app's own directory is read-only.
    directory = Path.cwd() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
    log_path = directory / ".toolcrib" / "sample-job.log"
    log_path.parent.mkdir(exist_ok=True)
    attempt_id = os.environ.get("OPERATIONS_ATTEMPT_ID", "-")
    with log_path.open("a", encoding="utf-8") as file:
        print(datetime.now(UTC).isoformat(timespec="seconds"), environment, job_id, attempt_id, file=file)
    run_count = len(log_path.read_text(encoding="utf-8").splitlines())
    print(f"The sample job ran for {job_id} in {environment}.", end=" ")
    print(f"This is run {run_count} in .toolcrib/{log_path.name}.")
    print("No real job was restarted.")


if __name__ == "__main__":
    main(*sys.argv[1:])
