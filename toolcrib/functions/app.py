"""What toolcrib needs from a `FunctionApp` beyond its public interface. It is all in this module."""

from typing import Any

import azure.functions as func
from azure.functions.decorators.function_app import FunctionBuilder

SERVER_ATTRIBUTE = "_toolcrib_server"


def get_function_builders(app: func.FunctionRegister) -> list[FunctionBuilder]:
    """The public `get_functions()` works only once, and that call belongs to the worker."""
    return app._function_builders


def list_functions(app: func.FunctionRegister) -> list[Any]:
    """Return the app's `Function` objects, without building them."""
    return [builder._function for builder in get_function_builders(app)]
