"""A small function app for the command-line tests."""

APP = """\
import json, logging, os, time
import azure.functions as func

app = func.FunctionApp()
DEV = os.environ.get("TOOLCRIB_DEV")
TYPES = {"text": "string", "count": "integer", "flag": "boolean"}
SCHEMA = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}

@app.mcp_tool_trigger(arg_name="context", tool_name="echo", description="Echo \\x1b[31mit.",
                      use_worker_input_schema=True, input_schema=json.dumps(SCHEMA))
def echo(context):
    print("noise")
    logging.info("echo was called")
    return json.dumps(json.loads(context)["arguments"])

@app.mcp_tool()
def about(context: func.MCPToolContext) -> str:
    token = context["transport"]["properties"]["headers"].get("Authorization")
    return f"version-1 dev={DEV} {token} \\x1b[2J"

@app.mcp_tool()
def fail() -> str:
    raise ValueError("private")

@app.mcp_tool_trigger(arg_name="context", tool_name="slow", description="")
def slow(context):
    logging.info("slow has started")
    time.sleep(0.5)
    return "finished"

@app.mcp_resource_trigger(arg_name="context", uri="notes://{id}", resource_name="note")
def note(context):
    return ""
"""


def write_app(directory, source=APP):
    (directory / "function_app.py").write_text(source, "utf-8")
    return directory
