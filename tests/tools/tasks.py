"""Run a background tool to completion."""

from dataclasses import replace


def finish_task(client, submission):
    """Run the task of `submission`, and return the result of get_task with the task's own data or error."""
    assert submission.error is None, submission.text
    client.finish()
    status = client.call("get_task", task_id=submission.data["task_id"])
    return replace(status, data=status.data["result"], error=status.data["error"])
