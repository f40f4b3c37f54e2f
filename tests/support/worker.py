"""Drives Microsoft's real Python worker, as the Functions host does but without gRPC.

The worker keeps module-level state, so each app gets its own process: `start_worker` runs this
file as a program and exchanges one line of JSON with it per call.
"""

import asyncio
import json
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace


class WorkerError(Exception):
    """The worker could not index the app, or a function raised."""


class Worker:
    """An indexed app. `functions` maps each function's name to its bindings."""

    def __init__(self, process, reader):
        self._process = process
        self._reader = reader
        self.functions = self._receive()

    def find_trigger(self, **fields):
        """Return the name and binding of the one function whose trigger has these fields."""
        [function] = [
            (name, binding)
            for name, bindings in self.functions.items()
            for binding in bindings
            if binding["type"].endswith("Trigger") and fields.items() <= binding.items()
        ]
        return function

    def invoke(self, payload, **fields):
        """Send `payload` as JSON text to the trigger with these fields, and return the function's text."""
        return self._send({"string": json.dumps(payload)}, fields)

    def fire_timer(self, **fields):
        """Fire the timer with these fields."""
        return self._send({"json": json.dumps({"IsPastDue": False})}, {"type": "timerTrigger", **fields})

    def deliver_message(self, queue, text, message_id="1"):
        """Deliver an already decoded message to the trigger of `queue`."""
        metadata = {"Id": {"string": message_id}, "DequeueCount": {"json": "1"}}
        return self._send({"string": text}, {"queueName": queue}, metadata)

    def request(self, route, *, method="GET", params=None, query=None, headers=None, body=""):
        """Invoke the HTTP trigger of `route`. Returns its `status`, `headers` and `text`."""
        http = {"method": method, "url": "http://localhost/", "body": body}
        http |= {"params": params or {}, "query": query or {}, "headers": headers or {}}
        return SimpleNamespace(**self._send({"http": http}, {"route": route}))

    def _send(self, data, fields, metadata=None):
        name, binding = self.find_trigger(**fields)
        call = {"function": name, "parameter": binding["name"], "data": data, "metadata": metadata or {}}
        print(json.dumps(call), file=self._process.stdin, flush=True)
        return self._receive()

    def _receive(self):
        line = self._reader.submit(self._process.stdout.readline).result(timeout=60)
        if not line:
            raise WorkerError("The worker exited. Its output is in the captured stderr.")
        reply = json.loads(line)
        if "error" in reply:
            raise WorkerError(reply["error"])
        return reply["value"]


@contextmanager
def start_worker(app_directory, *, env=None):
    """Index the function app in `app_dir`, and yield a `Worker` that invokes its functions."""
    with (
        ThreadPoolExecutor(1) as reader,
        subprocess.Popen(
            # -P keeps this directory off sys.path, where its modules could shadow the app's.
            [sys.executable, "-P", __file__, str(app_directory)],
            cwd=app_directory,
            env={**os.environ, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        try:
            yield Worker(process, reader)
        finally:
            process.kill()


# The rest runs in the subprocess.


class Message(SimpleNamespace):
    """A fake protobuf message. The worker receives its message classes from the host."""

    def WhichOneof(self, group):  # noqa: N802
        return "data" if group == "rpc_data" else next(iter(vars(self)), None)


class BindingInfo(Message):
    undefined, out, inout = 0, 1, 2


class StatusResult(Message):
    Failure, Success = 0, 1


PROTOS = SimpleNamespace(
    RpcHttp=Message,
    BindingInfo=BindingInfo,
    StatusResult=StatusResult,
    WorkerInitResponse=Message,
    WorkerMetadata=Message,
    FunctionMetadataResponse=Message,
    RpcFunctionMetadata=Message,
    InvocationResponse=Message,
    TypedData=Message,
    RpcException=Message,
)


def check_status(response):
    if response.result.status != StatusResult.Success:
        raise WorkerError(response.result.exception.message)
    return response


async def index_app(runtime, app_directory):
    sys.path.insert(0, app_directory)
    init = Message(capabilities={}, function_app_directory=app_directory)
    request = Message(request=Message(worker_init_request=init), properties={"protos": PROTOS, "host": ""})
    check_status(await runtime.worker_init_request(request))
    metadata = check_status(await runtime.functions_metadata_request(None))
    return {function.name: function for function in metadata.function_metadata_results}


async def invoke_function(runtime, function, parameter, data, metadata):
    if http := data.get("http"):
        data = {"http": Message(**http | {"body": Message(bytes=http["body"].encode())})}
    invocation = Message(
        invocation_id=str(uuid.uuid4()),
        function_id=function.function_id,
        input_data=[Message(name=parameter, data=Message(**data))],
        trigger_metadata={name: Message(**value) for name, value in metadata.items()},
        trace_context=Message(trace_parent="", trace_state="", attributes={}),
        retry_context=Message(retry_count=0, max_retry_count=0, exception=None),
    )
    response = await runtime.invocation_request(Message(request=Message(invocation_request=invocation)))
    return_value = check_status(response).return_value
    if http := getattr(return_value, "http", None):
        return {
            "status": int(http.status_code),
            "headers": http.headers,
            "text": http.body.bytes.decode(),
        }
    return getattr(return_value, "string", None)


async def main(app_directory):
    import azure_functions_runtime as runtime

    # The app's stdout must not mix with the replies.
    reply_stream, sys.stdout = sys.stdout, sys.stderr

    def send_reply(**fields):
        print(json.dumps(fields), file=reply_stream, flush=True)

    try:
        functions = await index_app(runtime, app_directory)
    except WorkerError as error:
        send_reply(error=str(error))
        return
    send_reply(
        value={name: list(map(json.loads, function.raw_bindings)) for name, function in functions.items()}
    )

    while line := await asyncio.to_thread(sys.stdin.readline):
        call = json.loads(line)
        try:
            send_reply(value=await invoke_function(runtime, functions[call.pop("function")], **call))
        except WorkerError as error:
            send_reply(error=str(error))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
