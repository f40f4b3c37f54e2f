"""The triggers that an app needs besides its MCP ones. Their code loads on their first invocation."""

from base64 import b64decode
from collections.abc import Collection

import azure.functions as func

from toolcrib.server import Server
from toolcrib.storage import get_queue_name

MAINTENANCE_SCHEDULE = "0 */5 * * * *"
WEBHOOK_SETTING = "TOOLCRIB_ESCALATION_WEBHOOK"
_CONNECTION = "AzureWebJobsStorage"


def add_service_triggers(app: func.FunctionApp, server: Server, function_names: Collection[str]) -> None:
    tools = server.tools.values()
    has_tasks = any(tool.background for tool in tools)
    has_transactions = any(tool.uses_transactions for tool in tools)
    webhook_url = server.settings.environment.get(WEBHOOK_SETTING, "").strip()
    if (has_transactions or has_tasks) and "toolcrib_upkeep" not in function_names:
        _add_timer(app, server)
    if has_transactions and "toolcrib_approvals" not in function_names:
        _add_page(app, server)
    if has_tasks and "toolcrib_tasks" not in function_names:
        _add_worker(app, server)
    if has_tasks:
        _add_tool_workers(app, server, function_names)
    if has_transactions and webhook_url and "toolcrib_escalations" not in function_names:
        _add_webhook(app, server, webhook_url)


def _add_timer(app: func.FunctionApp, server: Server) -> None:
    @app.timer_trigger(arg_name="timer", schedule=MAINTENANCE_SCHEDULE)
    async def toolcrib_upkeep(timer: func.TimerRequest) -> None:
        from toolcrib.tasks import maintenance

        await maintenance.run_maintenance(server)


def _add_page(app: func.FunctionApp, server: Server) -> None:
    # Anonymous to the host, because no key may approve: the page itself verifies who has signed in.
    @app.route("approvals/{*path}", methods=["GET", "POST"], auth_level=func.AuthLevel.ANONYMOUS)
    async def toolcrib_approvals(req: func.HttpRequest) -> func.HttpResponse:
        from toolcrib.console.messages import Request
        from toolcrib.console.views import handle_request

        path = req.route_params.get("path") or ""
        request = Request(req.method, path, req.params, req.headers, req.get_body())
        response = await handle_request(request, server)
        return func.HttpResponse(response.text, status_code=response.status_code, headers=response.headers)


def _add_worker(app: func.FunctionApp, server: Server) -> None:
    from toolcrib.tasks.routing import TaskRouter

    queue = get_queue_name(server.settings, "tasks")
    router = TaskRouter(server)

    @app.queue_trigger(arg_name="message", queue_name=queue, connection=_CONNECTION)
    async def toolcrib_tasks(message: func.QueueMessage) -> None:
        await router.route_message(_decode_message(message, server), message.id or "")

    @app.queue_trigger(arg_name="message", queue_name=f"{queue}-poison", connection=_CONNECTION)
    async def toolcrib_tasks_poison(message: func.QueueMessage) -> None:
        from toolcrib.tasks import worker

        await worker.handle_poison_message(server, _decode_message(message, server))


def _add_tool_workers(app: func.FunctionApp, server: Server, function_names: Collection[str]) -> None:
    from toolcrib.tasks.routing import get_tool_queue_name, list_routed_tools

    for tool_name in list_routed_tools(server):
        function_name = f"toolcrib_task_{tool_name}"
        if function_name.lower() in function_names:
            continue

        async def run_task(message: func.QueueMessage) -> None:
            from toolcrib.tasks import worker

            await worker.handle_message(server, _decode_message(message, server), message.id or "")

        run_task.__name__ = function_name
        queue = get_tool_queue_name(server.settings, tool_name)
        app.queue_trigger(arg_name="message", queue_name=queue, connection=_CONNECTION)(run_task)


def _add_webhook(app: func.FunctionApp, server: Server, url: str) -> None:
    from toolcrib.writes.escalations import Webhook

    webhook = Webhook(server, url)  # Now, so that a wrong URL shows at start-up and not in an emergency.
    queue = get_queue_name(server.settings, "escalations")

    @app.queue_trigger(arg_name="message", queue_name=queue, connection=_CONNECTION)
    async def toolcrib_escalations(message: func.QueueMessage) -> None:
        await webhook.post(_decode_message(message, server))


def _decode_message(message: func.QueueMessage, server: Server) -> str:
    """Our messages are Base64. The host removes that, unless host.json sets messageEncoding to none."""
    body = message.get_body()
    if server.settings.host.queues.message_encoding == "none":
        try:
            body = b64decode(body, validate=True)
        except ValueError:
            return ""  # Not ours. It is dropped as a poison message.
    return body.decode(errors="replace")
