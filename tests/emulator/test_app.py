import asyncio
import json
import os
import threading

import azure.functions as func
import pytest

from tests.emulator.raw_client import encode_request, run_emulator
from toolcrib.emulator.app import index_app, load_app
from toolcrib.emulator.errors import StartupError
from toolcrib.emulator.extension import Extension

TOOL = {"type": "mcpToolTrigger", "toolName": "t", "description": ""}
RESOURCE = {"type": "mcpResourceTrigger", "resourceName": "r"}


def add_function(app, fields, code=None, name="f"):
    builder = app.generic_trigger(**{"arg_name": "context", **fields})(code or (lambda context: "ok"))
    app.function_name(name)(builder)
    return app


def send_request(app, method, **params):
    return asyncio.run(Extension(index_app(app)).request(method, params))


def call_tool(app, name, **arguments):
    return send_request(app, "tools/call", name=name, arguments=arguments)["result"]["content"][0]["text"]


def test_microsofts_decorators_and_blueprints_run():
    app, blueprint = func.FunctionApp(), func.Blueprint()

    @blueprint.mcp_tool()
    def add(a: int, b: int) -> str:
        """Add."""
        return str(a + b)

    app.register_blueprint(blueprint)
    assert [call_tool(app, "add", a=1, b=2) for _ in range(2)] == ["3", "3"]
    assert len(app.get_functions()) == 1
    assert len(index_app(app).functions) == 1


def test_def_runs_on_a_thread_and_async_def_on_the_loop():
    def sync_function(call, context: func.Context):
        assert context.thread_local_storage.invocation_id == context.invocation_id
        return f"{context.function_name} {threading.current_thread() is threading.main_thread()}"

    async def async_function(context):
        return threading.current_thread() is threading.main_thread()

    assert (
        call_tool(add_function(func.FunctionApp(), {**TOOL, "arg_name": "call"}, sync_function), "t")
        == "f False"
    )
    assert call_tool(add_function(func.FunctionApp(), TOOL, async_function), "t") == "True"


def test_binary_data_type_fails_every_call():
    app = add_function(func.FunctionApp(), {**TOOL, "data_type": func.DataType.BINARY})
    assert call_tool(app, "t") == "An error occurred invoking 't'."


def test_an_indented_result_stays_one_event():
    result = {"content": [], "structuredContent": {"a": ["b\nc"]}}
    envelope = {"type": "call_tool_result", "content": json.dumps(result, indent=2).replace("\n", "\r\n")}
    app = add_function(
        func.FunctionApp(), {**TOOL, "useResultSchema": True}, lambda context: json.dumps(envelope)
    )
    with run_emulator(Extension(index_app(app))) as client:
        response = client.post(encode_request("tools/call", name="t"))
    assert len(response.text.splitlines()) == 3
    assert response.message["result"] == result


@pytest.mark.parametrize(("uri", "found"), [("x://1-2-3-4", True), ("x://1-2", False), ("long", False)])
def test_a_template_may_have_several_parameters_in_a_segment(uri, found):
    app = add_function(func.FunctionApp(), {**RESOURCE, "uri": "x://{a}-{b}-{c}"})
    uri = "x://" + "-" * 60_000 + "/" if uri == "long" else uri
    assert ("result" in send_request(app, "resources/read", uri=uri)) is found


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({**TOOL, "useWorkerInputSchema": True}, "inputSchema"),
        ({**TOOL, "outputSchema": '{"$ref": "#/a"}'}, "outputSchema"),
        ({**TOOL, "toolProperties": "nope"}, "toolProperties"),
        (
            {**TOOL, "toolProperties": '[{"propertyName":"a","propertyType":"x","enumValues":[1]}]'},
            "enumValues",
        ),
        ({**TOOL, "toolName": "FIRST"}, "already used"),
        ({**RESOURCE, "uri": "docs/readme"}, "scheme"),
        ({**RESOURCE, "uri": "x://find{?q}"}, "template"),
    ],
)
def test_an_invalid_trigger_fails_startup_as_on_the_real_host(fields, cause):
    app = add_function(func.FunctionApp(), {**TOOL, "toolName": "first"}, name="first")
    with pytest.raises(StartupError, match=f"'f'.*{cause}"):
        Extension(index_app(add_function(app, fields)))


def build_annotated_function(hint):
    def code(context: hint):
        return ""

    return code


@pytest.mark.parametrize(
    "code",
    [
        lambda: "",
        lambda context, extra=1: "",
        lambda context, **more: "",
        *map(build_annotated_function, [int, str | None, dict[str, str], "Unknown"]),
    ],
)
def test_a_bad_signature_fails_the_whole_app(code):
    with pytest.raises(StartupError, match="'f' cannot be loaded"):
        index_app(add_function(func.FunctionApp(), TOOL, code))


def test_two_functions_with_one_name_fail_the_whole_app():
    with pytest.raises(StartupError, match="Two functions are named 'f'"):
        index_app(add_function(add_function(func.FunctionApp(), TOOL), TOOL))


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("f", {**TOOL, "metadata": "[1]"}, "metadata"),
        ("f", {**TOOL, "inputSchema": {"type": "object"}}, "json.dumps"),
        ("f", {"type": "mcpToolTrigger", "toolName": "t"}, "description"),
        ("f", {**TOOL, "arg_name": "my_call"}, "arg_name"),
        ("f", {"type": "kafkaTrigger"}, "kafkaTrigger"),
        ("FIRST", TOOL, "ignoring case"),
        ("_f", TOOL, "a letter"),
    ],
)
def test_a_function_that_cannot_run_is_logged_and_skipped(name, fields, cause, caplog):
    app = add_function(func.FunctionApp(), {**TOOL, "toolName": "first"}, name="first")
    tools = send_request(add_function(app, fields, name=name), "tools/list")["result"]["tools"]
    assert [tool["name"] for tool in tools] == ["first"]
    assert f"'{name}' is skipped" in caplog.text
    assert cause in caplog.text


def test_settings_are_applied_before_the_app_is_imported(tmp_path):
    (tmp_path / "local.settings.json").write_text('{"Values": {"GREETING": "hello"}}')
    (tmp_path / "host.json").write_text('{"Extensions": {"MCP": {"servername": "mine"}}}')
    (tmp_path / "function_app.py").write_text(
        "import os, azure.functions as func\nos.environ['GREETING'] += '!'\napp = func.FunctionApp()"
    )
    response = asyncio.run(Extension(load_app(tmp_path)).request("initialize"))
    assert response["result"]["serverInfo"] == {"name": "mine", "version": "1.0.0"}
    assert os.environ["GREETING"] == "hello!"


@pytest.mark.parametrize("count", [0, 2])
def test_a_module_defines_exactly_one_app(tmp_path, count):
    apps = "".join(f"app{number} = func.FunctionApp()\n" for number in range(count))
    (tmp_path / "function_app.py").write_text("import azure.functions as func\n" + apps)
    with pytest.raises(StartupError, match=f"found {count}"):
        load_app(tmp_path)
