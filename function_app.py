"""The function app. Add your own suites here, and any other triggers and bindings that you need."""

import azure.functions as func

from toolcrib import register
from tools import identity, operations, orders, pricing

app = func.FunctionApp()
register(app, orders.suite, operations.suite, pricing.suite, identity.suite)


@app.route(route="health", methods=["GET"], auth_level=func.AuthLevel.ANONYMOUS)
async def health(req: func.HttpRequest) -> func.HttpResponse:
    """An ordinary HTTP trigger. It is anonymous, so it reports only that the app responds."""
    return func.HttpResponse('{"status": "ok"}', mimetype="application/json")
