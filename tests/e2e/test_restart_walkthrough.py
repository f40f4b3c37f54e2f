"""The commands of docs/operations.md, against the shipped app."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

from tests.support import ROOT, run_cli, wait_until
from tests.support.deployment import copy_deployed_files
from tests.support.server import serve


def test_an_approved_restart_runs_once_despite_retries(tmp_path):
    app = copy_deployed_files(tmp_path / "app")
    page = (ROOT / "docs" / "operations.md").read_text(encoding="utf-8")
    search, restart, approve, repeat, get_task = re.findall(
        r"^toolcrib ((?:call|approvals) .*)", page, re.MULTILINE
    )
    log = app / ".toolcrib" / "sample-job.log"

    with serve(app, env={"TOOLCRIB_KEY_ROLES": "operations.write"}) as server:

        def run_command(line):
            return run_cli(*shlex.split(line.replace("$URL", server.url)), cwd=app).stdout

        def retry_call(attempt_number):
            arguments = {
                "environment": "staging",
                "job_id": "nightly-export",
                "reason": f"Try {attempt_number}.",
            }
            params = {"name": "restart_job", "arguments": arguments}
            body = json.dumps(
                {"jsonrpc": "2.0", "id": attempt_number, "method": "tools/call", "params": params}
            )
            headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
            with urlopen(Request(server.url, body.encode(), headers), timeout=30) as response:
                result = json.loads(re.search(r"\{.*", response.read().decode())[0])["result"]
            return json.loads(result["content"][0]["text"]).get("error")

        assert "restart `nightly-export`" in json.loads(run_command(search))["runbooks"][0]["text"]
        error = json.loads(run_command(restart))
        assert {error["error"], retry_call(0)} == {"APPROVAL_REQUIRED"}
        assert "Approved" in run_command(approve.replace("ID", f"{error['details']['approval_id']} --yes"))
        assert not log.exists()

        def get_final_state(task_id):
            # The task's status is printed first, then the job's result.
            output = run_command(get_task.replace("TASK", task_id))
            status, end = json.JSONDecoder().raw_decode(output)
            if status["state"] in ("queued", "running"):
                return None
            return status["state"], json.loads(output[end:])["status"]

        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda line: json.loads(run_command(line)), [repeat] * 3))
            (task_id,) = [result["task_id"] for result in results if "task_id" in result]
            assert {result.get("error") for result in results} <= {None, "IN_PROGRESS", "DUPLICATE_CALL"}
            assert wait_until(lambda: get_final_state(task_id), timeout=60) == ("succeeded", "finished")
            assert set(pool.map(retry_call, range(50))) == {"DUPLICATE_CALL"}

    assert len(log.read_text().splitlines()) == 1
