"""Checks of an app's own files and settings, and of the store that they name."""

import asyncio
import os
import re
from collections.abc import Iterator
from pathlib import Path

from toolcrib.auth.claims import get_app_id
from toolcrib.config.files import AppFileError, apply_local_settings
from toolcrib.config.host import HostConfig, load_host_config
from toolcrib.config.settings import AZURE_STATE, Settings, SettingsError, load_settings
from toolcrib.doctor.oauth import AUTH_LEVEL_SETTING, check_audiences
from toolcrib.protocol.contract import Contract, ContractError
from toolcrib.release.checks import CheckResult, skip_checks
from toolcrib.storage import open_store
from toolcrib.storage.store import StoreError

BUNDLE_ID = "Microsoft.Azure.Functions.ExtensionBundle"
MIN_BUNDLE_VERSION = (4, 36, 0)
_VERSION_RANGE = re.compile(r"[\[(](\d[\d.*]*)?(?:(,)(\d[\d.*]*)?)?([\])])|(\d[\d.*]*)")


def check_settings(directory: Path) -> list[CheckResult]:
    """Check host.json, the settings and the store of the app in `directory`.

    As a side effect, local.settings.json is copied into the environment, as when the app loads.
    """
    try:
        apply_local_settings(directory)
        host = load_host_config(directory, os.environ)
    except AppFileError as error:
        skipped = skip_checks("A file could not be read.", "bundle", "settings", "access", "store")
        return [CheckResult("files", "failed", str(error), "Correct that file."), *skipped]

    results = [_check_host_json(directory, host), _check_bundle(host)]
    try:
        settings = load_settings(directory=directory)
    except SettingsError as error:
        fix = "Correct it in local.settings.json, host.json or the environment."
        skipped = skip_checks("The settings are not valid.", "access", "store")
        return [*results, CheckResult("settings", "failed", str(error), fix), *skipped]
    return [*results, *_check_identity(settings), _check_store(settings)]


def _check_host_json(directory: Path, host: HostConfig) -> CheckResult:
    if not (directory / "host.json").is_file():
        return CheckResult("files", "failed", "There is no host.json.", "Add one beside function_app.py.")
    if host.version != "2.0":
        detail = "The Functions host rejects a host.json without its version."
        return CheckResult("files", "failed", detail, 'Add "version": "2.0" to host.json.')
    return CheckResult("files", "passed", "host.json and any local.settings.json can be read.")


def _check_bundle(host: HostConfig) -> CheckResult:
    fix = f'In host.json, set "extensionBundle": {{"id": "{BUNDLE_ID}", "version": "[4.36.0, 5.0.0)"}}.'
    if not host.bundle_id:
        return CheckResult("bundle", "failed", "With no extension bundle, Azure has no MCP triggers.", fix)
    version = str(host.bundle_version)
    if not (match := _VERSION_RANGE.fullmatch(version.replace(" ", ""))):
        return CheckResult("bundle", "failed", f"{version} is not a range of versions.", fix)
    lower_bound, comma, upper_bound, closing_bracket, bare_version = match.groups()
    if not comma:  # [4.1] is exactly 4.1, 4.* is any 4.x, and 4.1 alone is 4.1 or later.
        lower_bound = lower_bound or bare_version
        upper_bound = lower_bound if not bare_version or "*" in bare_version else None
    if upper_bound:
        max_version = _parse_version(upper_bound, wildcard=9999)
        if max_version < MIN_BUNDLE_VERSION or (max_version == MIN_BUNDLE_VERSION and closing_bracket == ")"):
            detail = f"{version} is too old. Structured errors, prompts and output schemas need 4.36.0."
            return CheckResult("bundle", "failed", detail, fix)
    if host.bundle_id.lower() != BUNDLE_ID.lower():
        return CheckResult("bundle", "not_checked", f"{host.bundle_id} numbers its versions differently.")
    if _parse_version(lower_bound or "0", wildcard=0) < MIN_BUNDLE_VERSION:
        detail = (
            f"{version} also allows bundles before 4.36.0, and Core Tools may use one that it has cached."
        )
        return CheckResult("bundle", "warning", detail, fix)
    return CheckResult("bundle", "passed", version)


def _parse_version(text: str, *, wildcard: int) -> tuple[int, ...]:
    """Return three numbers. Missing ones are `wildcard` after a `*`, and otherwise 0."""
    numbers = [int(part) for part in re.findall(r"\d{1,9}", text.partition("*")[0])]
    padding = wildcard if "*" in text else 0
    return (*numbers, padding, padding, padding)[:3]


def _check_identity(settings: Settings) -> Iterator[CheckResult]:
    entra = settings.entra
    if entra and not get_app_id([entra.tenant_id]):
        detail = "TOOLCRIB_TENANT_ID is not an id, so every token would be rejected."
        yield CheckResult("settings", "failed", detail, "Copy the tenant's id from Entra, under Overview.")
    else:
        mode = "entra" if entra else "key"
        yield CheckResult("settings", "passed", f"TOOLCRIB_AUTH is {mode} here. Azure has its own settings.")
    if entra:
        yield check_audiences(entra.audiences)

    is_anonymous = settings.host.mcp.is_anonymous
    if is_anonymous and not entra:
        detail = "The webhook is anonymous and Entra is off. Once deployed, the app rejects every call."
        fix = "Set extensions.mcp.system.webhookAuthorizationLevel to System, or TOOLCRIB_AUTH to entra."
        yield CheckResult("access", "failed", detail, fix)
    elif entra and not is_anonymous:
        detail = (
            "host.json asks for the key too, so Azure rejects a valid token unless a setting overrides it."
        )
        fix = f"Where built-in auth is on, set {AUTH_LEVEL_SETTING} to Anonymous."
        yield CheckResult("access", "warning", detail, fix)
    else:
        yield CheckResult("access", "passed", f"On Azure, callers need {'a token' if entra else 'the key'}.")


def _check_store(settings: Settings) -> CheckResult:
    """Only reads, so that it creates no file and no table."""
    is_azure = settings.state == AZURE_STATE
    fix = "Until it is corrected, no write runs. "
    if is_azure:
        fix += "Check AzureWebJobsStorage, the firewall and the Storage Table Data Contributor role, "
        fix += "or Azurite."
    else:
        fix += "Set TOOLCRIB_STATE to a SQLite file in a writable directory."
    try:
        asyncio.run(_read_test_row(settings))
    except StoreError as error:
        return CheckResult("store", "failed", str(error), fix)
    if is_azure:
        return CheckResult("store", "passed", "A read from Azure Tables succeeded. Writing was not tried.")
    path = Path(settings.state)
    existing_path = next(candidate for candidate in (path, *path.absolute().parents) if candidate.exists())
    if not os.access(existing_path, os.W_OK) or not (existing_path == path or existing_path.is_dir()):
        return CheckResult("store", "failed", f"{existing_path} cannot be written to.", fix)
    if existing_path == path:
        return CheckResult("store", "passed", f"{path} can be read.")
    return CheckResult("store", "passed", f"{path} is created on first use.")


async def _read_test_row(settings: Settings) -> None:
    store = open_store(settings)
    try:
        await store.read("doctor", ["doctor"])
    finally:
        await store.close()


def check_contract(path: Path, current: Contract) -> CheckResult:
    """Check that the contract frozen at `path` equals the app's `current` one."""
    if not path.exists():
        return CheckResult("contract", "not_checked", f"There is no {path}.", "Run `toolcrib freeze`.")
    try:
        frozen = Contract.load(path)
    except ContractError as error:
        return CheckResult("contract", "failed", str(error), "Run `toolcrib freeze`.")
    if frozen.digest == current.digest:
        return CheckResult("contract", "passed", f"{path} is up to date.")
    fix = "`toolcrib freeze --check` shows how. If that is intended, run `toolcrib freeze`."
    return CheckResult("contract", "failed", f"The app has drifted from {path}.", fix)
