import asyncio
import json
import re

import pytest

from tests.cli.sample import write_app
from tests.support.azurite import create_queues
from tests.support.server import serve

pytestmark = pytest.mark.slow

APP = """\
import asyncio, logging
import azure.functions as func

app = func.FunctionApp()

@app.queue_trigger(arg_name="message", queue_name="%JOBS%", connection="AzureWebJobsStorage")
async def job(message: func.QueueMessage) -> None:
    text = message.get_body().decode()
    logging.info("begins %s, try %d of %d", text, message.dequeue_count, message.insertion_time.year)
    await asyncio.sleep(0.05)
    logging.info("ends %s", text)
    if text == "bad":
        raise ValueError(text)

@app.queue_trigger(arg_name="message", queue_name="jobs-poison", connection="")
def poison(message):
    logging.info("poisoned %s", message.get_body().decode())

@app.queue_trigger(arg_name="message", queue_name="%MISSING%", connection="")
def broken(message): ...
"""


def test_a_trigger_follows_host_json(tmp_path):
    app_directory = write_app(tmp_path, APP)
    options = {"MessageEncoding": "None", "batchSize": 1, "maxDequeueCount": "2"}
    (app_directory / "host.json").write_text(json.dumps({"extensions": {"queues": options}}))
    environment = {"TOOLCRIB_STATE": str(tmp_path / "state.db"), "JOBS": "Jobs"}
    queues = create_queues(environment)
    with asyncio.Runner() as runner:
        for text in ("good", "bad"):
            runner.run(queues.put("jobs", text))
        runner.run(queues.close())
    with serve(app_directory, env=environment) as server:
        server.wait_for("poisoned bad")
    assert re.findall(r"root: (begins \w+, try \d|ends)", server.stderr) == [
        *("begins good, try 1", "ends"),
        *("begins bad, try 1", "ends", "begins bad, try 2", "ends"),
    ]
    assert re.search("'broken' is skipped.*MISSING", server.stderr)
