"""Reads host.json and local.settings.json as .NET does: with comments, trailing commas and any key case."""

import codecs
import json
import os
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import rapidjson

from toolcrib.errors import describe_parse_error

_HOST_OVERRIDE_PREFIX = "azurefunctionsjobhost__"
_PARSE_ERROR = re.compile(r"Parse error at offset (\d+): (.*?)\.?")


class AppFileError(ValueError):
    """A configuration file is invalid. The message names the file and the cause, and never a secret."""


class CaseInsensitiveDict(dict[str, Any]):
    """A JSON object whose keys keep their spelling and match in any letter case."""

    def _find_key(self, key: str) -> str:
        return next((stored_key for stored_key in self if stored_key.lower() == key.lower()), key)

    def __getitem__(self, key: str) -> Any:
        return super().__getitem__(self._find_key(key))

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(self._find_key(key), value)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and super().__contains__(self._find_key(key))

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(self._find_key(key), default)


class _Decoder(rapidjson.Decoder):
    """Collects each object as a list of pairs, so that duplicate keys can be compared."""

    def start_object(self) -> Any:
        return []

    def end_object(self, pairs: Any) -> CaseInsensitiveDict:
        values_by_key: dict[str, Any] = {}
        for key, value in pairs:
            if values_by_key.setdefault(key.lower(), value) != value:
                raise ValueError(f'"{key}" is given twice, with different values')
        return CaseInsensitiveDict(pairs)


def read_host_json(directory: Path, environment: Mapping[str, str] | None = None) -> CaseInsensitiveDict:
    """Read host.json as untyped data; a missing file is empty. Raises AppFileError.

    As on Azure, a variable such as `AzureFunctionsJobHost__functionTimeout` overrides the file.
    """
    host_json = _read_json_object(directory / "host.json")
    for name, value in (environment or {}).items():
        if name.lower().startswith(_HOST_OVERRIDE_PREFIX):
            _set_nested_value(host_json, name.split("__")[1:], value)
    return host_json


def read_local_settings(directory: Path) -> dict[str, str]:
    """Return the variables in local.settings.json, if it exists. Raises AppFileError."""
    path = directory / "local.settings.json"
    local_settings = _read_json_object(path)
    if str(local_settings.get("IsEncrypted")).lower() == "true":
        raise AppFileError(f"{path} is encrypted. Run `func settings decrypt` in that directory first.")
    variables = _read_variables(path, local_settings, "Values")
    for name, value in _read_variables(path, local_settings, "ConnectionStrings").items():
        variables[f"ConnectionStrings:{name}"] = value
    return variables


def apply_local_settings(directory: Path) -> None:
    """Copy local.settings.json into `os.environ`, keeping variables that are already set.

    This is the Functions host's job, so only the emulator and the commands may call it.
    """
    for name, value in read_local_settings(directory).items():
        os.environ.setdefault(name, value)


def _read_variables(path: Path, local_settings: CaseInsensitiveDict, section_name: str) -> dict[str, str]:
    section = local_settings.get(section_name) or {}
    if not isinstance(section, dict):
        raise AppFileError(f'{path}: "{section_name}" must be an object of names and values.')
    variables = {}
    for name, value in section.items():
        if section_name == "ConnectionStrings" and isinstance(value, dict):
            value = value.get("ConnectionString")
        if isinstance(value, dict | list):
            raise AppFileError(f'{path}: "{name}" must be a string, not an object or an array.')
        if value is None:
            continue
        if isinstance(value, Decimal):
            text = f"{value:f}"
        elif isinstance(value, str):
            text = value
        else:
            text = json.dumps(value)
        if not name or "=" in name or "\0" in name + text:
            raise AppFileError(f"{path}: {name.partition('=')[0]!r} cannot be an environment variable.")
        variables[name] = text
    return variables


def _set_nested_value(section: CaseInsensitiveDict, keys: list[str], value: str) -> None:
    for key in keys[:-1]:
        if not isinstance(section.get(key), CaseInsensitiveDict):
            section[key] = CaseInsensitiveDict()
        section = section[key]
    section[keys[-1]] = value


def _read_json_object(path: Path) -> CaseInsensitiveDict:
    # Decimal keeps trailing zeros, as .NET configuration does: version 1.10 is not version 1.1.
    decode = _Decoder(
        parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS, number_mode=rapidjson.NM_DECIMAL
    )
    try:
        text = path.read_text("utf-8-sig")
        document = decode(text)
    except FileNotFoundError:
        return CaseInsensitiveDict()
    except UnicodeDecodeError as error:
        raise AppFileError(_describe_decode_error(path, error)) from None
    except (OSError, ValueError, RecursionError) as error:
        match = _PARSE_ERROR.fullmatch(str(error))
        if match is None:
            raise AppFileError(f"{path}: {describe_parse_error(error)}.") from None
        if "\0" in text:
            raise AppFileError(f"{path}: the file has NUL bytes, as UTF-16 has. Save it as UTF-8.") from None
        if match[2] == "The document is empty":
            return CaseInsensitiveDict()
        if text.lstrip().startswith("```"):
            raise AppFileError(f"{path}: this is not valid JSON. Remove the ``` lines of Markdown.") from None
        preceding_lines = text.encode()[: int(match[1])].decode(errors="ignore").split("\n")
        position = f"line {len(preceding_lines)}, column {len(preceding_lines[-1]) + 1}"
        raise AppFileError(f"{path}, {position}: this is not valid JSON ({match[2]}).") from None
    if not isinstance(document, CaseInsensitiveDict):
        raise AppFileError(f"{path}, line 1: the file must contain one JSON object.")
    return document


def _describe_decode_error(path: Path, error: UnicodeDecodeError) -> str:
    if error.object.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return f"{path}: the file is UTF-16. Save it as UTF-8."
    line = error.object.count(b"\n", 0, error.start) + 1
    return f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8."
