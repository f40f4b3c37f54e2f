"""Routes requests to HTTP triggers, and converts their responses."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote

from azure.functions.meta import Datum

from toolcrib.emulator.app import LoadedApp
from toolcrib.emulator.errors import FunctionError
from toolcrib.emulator.function import Function
from toolcrib.emulator.http import RawHeaders, Request, RequestGuard

logger = logging.getLogger("toolcrib.host")

_PLAIN_TEXT_HEADERS = ((b"content-type", b"text/plain; charset=utf-8"),)
_FRAMING_HEADERS = ("content-length", "transfer-encoding")

_PARAMETER = re.compile(r"\{((?:[^{}]|\{\{|\}\})+)\}")
_TOKEN = re.compile(rf"{_PARAMETER.pattern}|[^{{}}/]+|.")
_CONSTRAINT = re.compile(r":(\w+)(?:\((.*?)\)(?=:|$))?")
_DECLARATION = re.compile(r"(\*{0,2})([\w-]+)((?::\w+(?:\(.*\))?)*)(?:(\?)|=(.*))?")
_NUMBER = r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?"
_CONSTRAINT_PATTERNS = {
    "alpha": "[a-z]*",
    "bool": "true|false",
    "guid": "[0-9a-f]{32}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "required": ".+",
    **dict.fromkeys(["decimal", "double", "float"], _NUMBER),
}

type _Constraint = Callable[[str], object]


@dataclass(frozen=True)
class _Route:
    function: Function
    template: RouteTemplate
    methods: set[str]
    requires_key: bool


class HttpTriggers:
    """An app's HTTP triggers. A function with an invalid route is logged and skipped."""

    def __init__(self, loaded: LoadedApp) -> None:
        self._prefix = loaded.host.route_prefix
        self._routes: list[_Route] = []
        # Where routes overlap, the real host takes the first function by name, not the most specific route.
        for function in sorted(loaded.functions, key=lambda function: function.name.lower()):
            if function.trigger["type"] == "httpTrigger":
                try:
                    self._routes.append(self._build_route(function))
                except ValueError as error:
                    logger.warning("Function '%s' is skipped: %s.", function.name, error)

    async def handle(self, request: Request, guard: RequestGuard) -> bool:
        """Send the response, or return False if no trigger matches the request's path and method."""
        # An escaped slash stays escaped, as in ASP.NET Core.
        escaped = re.sub("(?i)%(?=2f)", "%25", request.scope["raw_path"].decode("latin-1"))
        path = unquote(escaped).split("/")[1:]
        for route in self._routes:
            if route.methods and request.method not in route.methods:
                continue
            if (parameters := route.template.match(path)) is not None:
                if route.requires_key:
                    guard.check_key(request)
                datum = await _build_request_datum(request, parameters)
                status, body, headers = await _invoke_function(route.function, datum)
                await request.respond(status, body, headers)
                return True
        return False

    def _build_route(self, function: Function) -> _Route:
        trigger = function.trigger
        route = function.name if trigger.get("route") is None else trigger["route"]
        return _Route(
            function,
            RouteTemplate(f"{self._prefix}/{route}"),
            {str(method).upper() for method in trigger.get("methods") or ()},
            requires_key=str(trigger.get("authLevel")).lower() != "anonymous",
        )


async def _build_request_datum(request: Request, parameters: dict[str, str]) -> Datum:
    def wrap_values(values: dict[str, str]) -> dict[str, Datum]:
        return {name: Datum(value, "string") for name, value in values.items()}

    query = request.scope["query_string"].decode("latin-1")
    url = f"http://{request.headers['Host']}{request.scope['raw_path'].decode('latin-1')}"
    fields = {
        "method": Datum(request.method, "string"),
        "url": Datum(f"{url}?{query}" if query else url, "string"),
        "headers": wrap_values(request.headers),
        "query": wrap_values(dict(parse_qsl(query, keep_blank_values=True))),
        "params": wrap_values(parameters),
        "body": Datum(await request.read_body(), "bytes"),
    }
    return Datum(fields, "http")


async def _invoke_function(function: Function, request: Datum) -> tuple[int, bytes, RawHeaders]:
    try:
        result = await function.invoke(request)
        if result is None:
            return 204, b"", ()
        if result.type == "string":
            return 200, result.value.encode(), _PLAIN_TEXT_HEADERS
        status = int(result.value["status_code"].value)
        if not 200 <= status <= 599:
            raise ValueError(f"{status} is not a valid HTTP status code")
        body = b"" if status in (204, 304) else result.value["body"].value
        return status, body, _encode_headers(result.value)
    except ValueError as error:
        logger.error("Function '%s' returned an invalid HTTP response: %s.", function.name, error)
    except FunctionError:
        pass
    return 500, b"", ()


def _encode_headers(response: dict[str, Any]) -> RawHeaders:
    pairs = [(name, str(datum.value)) for name, datum in response["headers"].items()]
    pairs += [
        ("set-cookie", morsel.OutputString()) for jar in response["cookies"] or () for morsel in jar.values()
    ]
    for name, value in pairs:
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) or not re.fullmatch(r"[\t -~]*", value):
            raise ValueError(f"the header {name!r} contains an invalid character")
    return [
        (name.encode(), value.strip().encode())
        for name, value in pairs
        if name.lower() not in _FRAMING_HEADERS
    ]


@dataclass(frozen=True)
class _Parameter:
    name: str
    constraints: list[_Constraint]
    is_catch_all: bool
    is_optional: bool
    default: str | None


type _Segment = list[str | _Parameter]


class RouteTemplate:
    """A route, matched as ASP.NET Core matches it. The constructor raises ValueError if it is invalid."""

    def __init__(self, template: str) -> None:
        self._segments: list[_Segment] = [[]]
        for token in _TOKEN.finditer(template.strip("/")):
            if token[0] == "/":
                self._segments.append([])
            elif token[0] in "{}":
                raise ValueError(f"its route '{template}' has an unmatched brace")
            elif token[1]:
                self._segments[-1].append(_parse_parameter(token[1]))
            else:
                self._segments[-1].append(token[0])
        self._segments = [segment for segment in self._segments if segment]

    def match(self, path: Sequence[str]) -> dict[str, str] | None:
        """Return the route parameters, or None if the segments in `path` do not match."""
        values: dict[str, str] = {}
        for index, segment in enumerate(self._segments):
            text = path[index] if index < len(path) else ""
            sole_part = segment[0] if len(segment) == 1 else None
            if isinstance(sole_part, _Parameter):
                if sole_part.is_catch_all:
                    text, path = "/".join(path[index:]), path[:index]
                if not text and sole_part.is_optional:
                    if sole_part.default is not None:
                        values[sole_part.name] = sole_part.default
                    continue
            if not _match_segment(segment, text, values):
                return None
        if any(path[len(self._segments) :]):
            return None
        return values


def _match_segment(segment: _Segment, text: str, values: dict[str, str]) -> bool:
    """Match from the right and without backtracking, so `{name}.{kind}` splits at the last dot."""
    for index, part in reversed(list(enumerate(segment))):
        if isinstance(part, str):
            if text[-len(part) :].lower() != part.lower():
                return False
            text = text[: -len(part)]
            continue
        start = 0
        if index:
            prefix_match = re.match(f"(?is).*{re.escape(str(segment[index - 1]))}(?=.)", text)
            if prefix_match is None:
                return False
            start = prefix_match.end()
        text, value = text[:start], text[start:]
        if not value or not all(constraint(value) for constraint in part.constraints):
            return False
        values[part.name] = value
    return not text


def _parse_parameter(text: str) -> _Parameter:
    declaration = _DECLARATION.fullmatch(text.replace("{{", "{").replace("}}", "}"))
    if declaration is None:
        raise ValueError(f"its route parameter {{{text}}} is not valid")
    stars, name, constraint_text, question_mark, default = declaration.groups()
    constraints = [
        _build_constraint(kind.lower(), argument) for kind, argument in _CONSTRAINT.findall(constraint_text)
    ]
    is_optional = bool(stars or question_mark) or default is not None
    return _Parameter(name, constraints, bool(stars), is_optional, default)


def _build_constraint(kind: str, argument: str) -> _Constraint:
    if kind in _CONSTRAINT_PATTERNS:
        return re.compile(_CONSTRAINT_PATTERNS[kind], re.IGNORECASE | re.ASCII).fullmatch
    if kind == "regex":
        try:
            return re.compile(argument, re.IGNORECASE).search
        except re.error as error:
            raise ValueError(f"the regex in its route is not valid ({error})") from None
    match kind, [int(number) for number in re.findall(r"-?\d+", argument)]:
        case "int", []:
            return _build_integer_constraint(-(2**31), 2**31 - 1)
        case "long", []:
            return _build_integer_constraint()
        case "min", [low]:
            return _build_integer_constraint(low=low)
        case "max", [high]:
            return _build_integer_constraint(high=high)
        case "range", [low, high]:
            return _build_integer_constraint(low, high)
        case "minlength", [low]:
            return lambda value: len(value) >= low
        case "maxlength", [high]:
            return lambda value: len(value) <= high
        case "length", [_] | [_, _] as bounds:
            return lambda value: bounds[0] <= len(value) <= bounds[-1]
    raise ValueError(f"this host does not support the route constraint '{kind}' with those arguments")


def _build_integer_constraint(low: int = -(2**63), high: int = 2**63 - 1) -> _Constraint:
    return lambda value: re.fullmatch(r"[+-]?[0-9]{1,19}", value) and low <= int(value) <= high
