"""Loads an app and indexes its functions, as Microsoft's Python worker does."""

import importlib.util
import json
import logging
import os
import re
import sys
import traceback
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import azure.functions as func

from toolcrib.config.files import AppFileError, apply_local_settings
from toolcrib.config.host import HostConfig, load_host_config
from toolcrib.config.settings import SettingsError
from toolcrib.emulator.errors import StartupError
from toolcrib.emulator.function import Function
from toolcrib.functions.app import get_function_builders

logger = logging.getLogger("toolcrib.host")

TRIGGERS = frozenset(
    {
        "mcpToolTrigger",
        "mcpResourceTrigger",
        "mcpPromptTrigger",
        "httpTrigger",
        "queueTrigger",
        "timerTrigger",
    }
)


@dataclass(frozen=True)
class LoadedApp:
    """The functions that this host can run, in declaration order, and the app's host.json."""

    functions: list[Function]
    host: HostConfig = field(default_factory=HostConfig)
    app: func.FunctionRegister | None = None


def find_script(directory: Path) -> Path:
    """Return the absolute path of the app's function_app.py. Raises `StartupError` if there is none."""
    script = directory.resolve() / "function_app.py"
    if not script.is_file():
        raise StartupError(f"There is no function_app.py in {script.parent}. Pass the app's directory.")
    return script


def load_app(directory: Path, overrides: Mapping[str, str] | None = None) -> LoadedApp:
    """Set up `os.environ` as the Functions host does, read host.json and import function_app.py.

    `overrides` take precedence over the environment and local.settings.json. Raises `StartupError`.
    """
    script = find_script(directory)
    directory = script.parent
    os.environ.update(overrides or {})
    try:
        apply_local_settings(directory)
        host = load_host_config(directory, os.environ)
    except AppFileError as error:
        raise StartupError(str(error)) from None
    os.environ["AzureWebJobsScriptRoot"] = str(directory)  # noqa: SIM112

    apps = [
        value for value in vars(_import_script(script)).values() if isinstance(value, func.FunctionRegister)
    ]
    if len(apps) != 1:
        raise StartupError(f"{script} must define exactly one FunctionApp; found {len(apps)}.")
    return LoadedApp(index_app(apps[0]).functions, host, apps[0])


def index_app(app: func.FunctionRegister) -> LoadedApp:
    """Return the functions of `app` without modifying it. Unsupported functions are logged and skipped."""
    executor = _create_executor()
    functions = []
    names: set[str] = set()
    lower_case_names: set[str] = set()
    for builder in get_function_builders(app):
        try:
            declared = builder.build(app.auth_level)
        except ValueError as error:
            raise StartupError(str(error)) from None
        name = str(declared.get_function_name())
        if name in names:
            raise StartupError(f"Two functions are named '{name}'. Rename one of them.")
        all_bindings = [json.loads(binding) for binding in declared.get_raw_bindings()]
        bindings = [
            binding for binding in all_bindings if (binding["type"], binding["name"]) != ("http", "$return")
        ]
        if reason := _get_skip_reason(name, bindings, lower_case_names):
            logger.warning("Function '%s' is skipped: %s.", name, reason)
        else:
            function = Function(
                name,
                declared.get_user_function(),
                bindings[0],
                has_http_output=bindings != all_bindings,
                executor=executor,
            )
            functions.append(function)
        names.add(name)
        lower_case_names.add(name.lower())
    return LoadedApp(functions)


def _create_executor() -> ThreadPoolExecutor:
    thread_count = os.environ.get("PYTHON_THREADPOOL_THREAD_COUNT", "")
    max_workers = int(thread_count) if thread_count.isdecimal() else 0
    return ThreadPoolExecutor(max_workers or None, thread_name_prefix="function")


def _get_skip_reason(name: str, bindings: list[dict[str, Any]], lower_case_names: set[str]) -> str | None:
    if unsupported := [binding["type"] for binding in bindings if binding["type"] not in TRIGGERS]:
        return f"this host cannot run {', '.join(unsupported)} bindings (`func start` can)"
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,127}", name) or name.lower() == "host":
        return "the name must be a letter followed by up to 127 letters, digits, '_' or '-', and not 'host'"
    if name.lower() in lower_case_names:
        return "another function has the same name, ignoring case"
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]{0,127}", bindings[0]["name"]):
        return f"its arg_name '{bindings[0]['name']}' may contain only letters and digits"
    return None


def _import_script(script: Path) -> ModuleType:
    if str(script.parent) not in sys.path:
        sys.path.insert(0, str(script.parent))
    spec = importlib.util.spec_from_file_location(script.stem, script)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[script.stem] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[script.stem]
        raise StartupError(_describe_import_error(error, script)) from error
    return module


def _describe_import_error(error: BaseException, script: Path) -> str:
    """Return the error, prefixed with the innermost traceback location in the app's own code."""
    if isinstance(error, SettingsError):
        return str(error)
    if isinstance(error, SyntaxError) and error.filename:
        return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    library_directory = Path(__file__).resolve().parents[1]
    location = str(script)
    for frame in traceback.extract_tb(error.__traceback__):
        path = Path(frame.filename)
        is_installed = "site-packages" in path.parts or path.is_relative_to(library_directory)
        if path.is_relative_to(script.parent) and not is_installed:
            location = f"{path}, line {frame.lineno}"
    return f"{location}: {type(error).__name__}: {error}"
