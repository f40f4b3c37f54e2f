"""Classifies a field of a JSON object by its sibling fields and by the key of the object itself."""

import re
from base64 import b64decode
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from toolcrib.screening import credentials, names
from toolcrib.screening.names import compile_pattern

_LABEL_FIELDS = ("name", "key", "Name", "Key", "OptionName")
_ACCOUNT_FIELDS = frozenset(("user", "username", "user_name", "login", "email", "host", "server", "account"))
_SETTINGS_NAME = r"(?i)(?:^|db|database|auth|credentials?|config|settings|env|login|user|account|connection)$"
_MESSAGES_NAME = r"(?i)(?:errors?|messages|warnings|violations|modelstate|hints|descriptions)$"
_ERROR_CODE = r"(?i)(?:too|not|min|max)[_.-]?[a-z]+|invalid|incorrect|missing|blank|weak|mismatch|expired"
_PASSWORD_VERSION = r"(?i)old|new|current|previous|confirm(?:ation)?|repeat|plain(?:text)?|initial|temporary"
# Fields that describe a credential, or a schema of one, and do not hold it.
_METADATA_FIELD = (
    r"(?i:name|type|kind|ref|from|path|file|ur[il]|version|description|title|label|format|pattern|status|hint"
    r"|algorithm|owner|namespace|prefix|tags|labels|annotations|metadata|properties|schema|examples?|e?tag"
    r"|fingerprint|thumbprint|message|errors?|cursor|link|date|time)$"
    r"|(?:^|_)(?:ids?|at|by|on)$|[a-z](?:Ids?|ID|At|By|On)$|^(?:key|uid|arn|ARN)$"
    r"|(?i:redacted|masked|email)"
)
_AUTH_NAME = r"(?i)(?:auth|authentication|login|credentials?|session|user)$"
_EXPIRY_FIELD = r"(?i)expir(?:es|y|ation)"
_PAGING_FIELD = (
    r"(?i)next|cursor|(?<!home)pag(?:e|ing|ination)|limit|more$|(?<!ac)(?<!dis)count(?!r)|total|items|results"
    r"|offset|truncated|continuation"
)
_PAGING_NAME = r"(?i)pag(?:e|ing|ination)|^_?(?:meta|metadata|links)$"
_SEARCH_QUERY_KEY = r"[0-9A-F]{32}|(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9]{52}"


class Record:
    """One JSON object. `name` is its key in its parent, or "" at the root."""

    def __init__(self, name: str, fields: Mapping[Any, Any]) -> None:
        self._name = name[-64:]
        self._fields = fields

    def classify_field(self, key: str, value: Any) -> str | None:
        """Return the kind of credential that a known response format puts in this field, or None."""
        fields = self._fields
        if isinstance(value, Mapping):
            if key in ("functionKeys", "systemKeys"):
                return "api-key"
            return "secret" if self._is_kubernetes_secret_data(key) else None
        if not isinstance(value, str):
            return None
        if value.startswith("{") and value != "{}" and self._is_kubernetes_secret_data(key):
            return "secret"  # A YAML flow mapping.
        if self._name == "auths" and key in ("auth", "identitytoken", "registrytoken"):
            return None if names.is_placeholder(value) else "password"
        if key == "key" and len(fields) == 2 and "name" in fields:
            is_named_query = "query" in str(fields["name"]).lower()
            pattern = "[A-Za-z0-9]{20,}" if is_named_query else _SEARCH_QUERY_KEY
            if compile_pattern(pattern).fullmatch(value) and _is_opaque(value):
                return "api-key"
        label = self._get_label() if key in ("value", "Value") else key
        if label.lower() == "token" and self._is_credential_token(value):
            return "token"
        if key in ("value", "Value"):
            identifier = str(fields.get("id") or fields.get("Id"))
            if compile_pattern(f"(?i){credentials.KEY_VAULT_SECRET_ID}").match(identifier):
                return "secret"
            if key_name := fields.get("keyName") or fields.get("KeyName") or fields.get("key_name"):
                return credentials.classify_key_entry(str(key_name), value)
        if key == "primaryKey" and "secondaryKey" in fields:
            return names.classify_value("secondaryKey", value)
        if key == "pass" and self._has_account_field and "fail" not in fields:
            return names.classify_value("password", value)
        return None

    def get_effective_name(self, key: str, value: Any) -> str:
        """Return the name that classifies `value`, or "" if `key` does not describe it."""
        name = key
        if key in ("value", "Value"):
            name = self._get_label()
        elif key.endswith(("Value", "_value")):
            name = self._get_prefixed_label(key)
        elif key in ("token", "href", "url") and names.is_cursor_name(self._name):
            return self._name
        if names.find_rule(name) is None:
            return self._name if self._inherits_name(key, value) else name
        if self._is_quantity(name, value) or self._is_message(value):
            return ""
        return name

    def get_column_names(self, key: str) -> list[str]:
        """Return the names of a table's columns if `key` holds its rows, or an empty list."""
        if key not in ("rows", "Rows", "data", "values", "records"):
            return []
        columns = next(filter(None, map(self._fields.get, ("columns", "Columns", "headers", "fields"))), None)
        if not isinstance(columns, list):
            return []
        return [_get_column_name(column) for column in columns]

    def _is_kubernetes_secret_data(self, key: str) -> bool:
        # The items of a SecretList have no `kind`.
        is_secret = self._fields.get("kind") == "Secret" or self._fields.get("type") == "Opaque"
        return is_secret and key in ("data", "stringData")

    def _inherits_name(self, key: str, value: Any) -> bool:
        """Whether the object's own name applies to this field, as in {"secrets": {"db": "..."}}."""
        if self._name == "auths":
            return isinstance(value, Mapping)
        rule = names.find_rule(self._name)
        if rule is None or compile_pattern(_METADATA_FIELD).search(key) or names.is_cursor_name(key):
            return False
        if not isinstance(value, str):
            # Under a singular name, a nested object is a related entity, such as the key's creator.
            return isinstance(value, Mapping) and self._name.lower().endswith("s")
        is_password_version = rule.kind == "password" and compile_pattern(_PASSWORD_VERSION).fullmatch(key)
        return bool(is_password_version) or _is_opaque(value)

    def _get_prefixed_label(self, key: str) -> str:
        """Return the label of a pair such as ParameterKey and ParameterValue, or else `key`."""
        for suffix in ("Key", "Name", "key", "name"):
            label = self._fields.get(key[: -len("value")] + suffix)
            if isinstance(label, str) and names.find_rule(label):
                return label
        return key

    def _get_label(self) -> str:
        """Settings and headers often come as {"name": "DB_PASSWORD", "value": "..."}."""
        label = next(filter(None, map(self._fields.get, _LABEL_FIELDS)), None)
        return label if isinstance(label, str) else self._name

    def _is_quantity(self, name: str, value: Any) -> bool:
        """A number under "password" is a count, as of tickets, unless the object describes an account."""
        if isinstance(value, str):
            return " " in name and bool(compile_pattern(r"\d++\.\d++").fullmatch(value))
        if isinstance(value, list):
            return all(type(item) is int for item in value)
        if type(value) is not int:
            return False
        if " " in name:
            return True
        if name.isupper() or self._has_account_field:
            return False
        if len(self._fields) > 1 and self._has_only_numbers:
            return True
        is_qualified = name.lower() not in ("password", "passphrase", "passwd", "pwd")
        if name not in self._fields:  # It is the label of a row.
            return not is_qualified
        return not compile_pattern(_SETTINGS_NAME).search(self._name)

    def _is_message(self, value: Any) -> bool:
        """Under "errors", frameworks map each field's name to what is wrong with it."""
        if not compile_pattern(_MESSAGES_NAME).search(self._name):
            return False
        if isinstance(value, list):
            return all(_is_message_text(item) or str(item).isalpha() for item in value)
        return _is_message_text(value)

    def _is_credential_token(self, value: str) -> bool:
        """Whether the value of a field named only `token` is a credential, and not a page token."""
        if names.is_cursor_name(self._name) or not _is_opaque(value):
            return False
        if self._has_oauth_field:
            return True
        if self._describes_page:
            return False
        return self._describes_login or (names.is_random_value(value) and not _encodes_position(value))

    @cached_property
    def _has_oauth_field(self) -> bool:
        return any(compile_pattern(names.OAUTH_FIELD).search(str(key)) for key in self._fields)

    @cached_property
    def _describes_page(self) -> bool:
        for key, value in self._fields.items():
            if compile_pattern(_PAGING_FIELD).search(str(key)):
                return True
            if isinstance(value, list) and key not in ("roles", "scopes", "permissions", "groups", "errors"):
                return True  # The items of a page.
        return bool(compile_pattern(_PAGING_NAME).search(self._name)) and not self._describes_login

    @cached_property
    def _describes_login(self) -> bool:
        keys = [str(key) for key in self._fields]
        for location in map(self._fields.get, ("url", "path", "endpoint")):
            if isinstance(location, str) and compile_pattern(credentials.AUTH_PATH).search(location):
                return True
        if compile_pattern(_AUTH_NAME).search(self._name) or "user" in self._fields:
            return True
        return self._has_account_field or any(map(compile_pattern(_EXPIRY_FIELD).match, keys))

    @cached_property
    def _has_account_field(self) -> bool:
        return any(
            str(key).lower() in _ACCOUNT_FIELDS and isinstance(value, str)
            for key, value in self._fields.items()
        )

    @cached_property
    def _has_only_numbers(self) -> bool:
        return all(type(value) in (int, float) for value in self._fields.values())


def _get_column_name(column: Any) -> str:
    if isinstance(column, Mapping):
        return str(column.get("name") or column.get("ColumnName"))
    return str(column)


def _is_opaque(value: str) -> bool:
    return bool(compile_pattern(names.OPAQUE_VALUE).fullmatch(value)) and not names.is_placeholder(value)


def _encodes_position(token: str) -> bool:
    """Whether `token` is Base64 of a text such as {"offset": 20}."""
    if not compile_pattern(r"[\w+/-]++=*+", re.ASCII).fullmatch(token):
        return False
    encoded = token.rstrip("=").replace("-", "+").replace("_", "/")
    decoded = b64decode(encoded[: len(encoded) // 4 * 4])
    return bool(compile_pattern(rb"(?i)offset|cursor|page|skip|after|last_?(?:id|key)").search(decoded))


def is_field_name(value: Any) -> bool:
    """Whether `value` is the second name in a list of fields, such as ["password", "email"]."""
    return isinstance(value, str) and value.lower() in (*_ACCOUNT_FIELDS, "id", "name", "client_id")


def _is_message_text(value: Any) -> bool:
    if not isinstance(value, str) or names.has_random_word(value):
        return False
    return " " in value or not value.isascii() or bool(compile_pattern(_ERROR_CODE).fullmatch(value))
