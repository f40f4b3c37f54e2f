"""Compiles infra/main.bicep, and simulates which resources Resource Manager would deploy, in which order."""

import json
import os
import re
import shutil
import subprocess
import uuid
from dataclasses import dataclass, field
from functools import cache, reduce
from graphlib import TopologicalSorter
from pathlib import Path

from tests.support import ROOT, skip_unless

INSTALL_PREFIX = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "toolcrib", "bicep")
TENANT = "77777777-7777-7777-7777-777777777777"
SUBSCRIPTION = "/subscriptions/55555555-5555-5555-5555-555555555555"
IDENTITY_CLIENT = "11111111-1111-1111-1111-111111111111"
IDENTITY_PRINCIPAL = "22222222-2222-2222-2222-222222222222"
MODULE_TYPE = "Microsoft.Resources/deployments"


def find_program(name):
    path = shutil.which(name, path=INSTALL_PREFIX / "bin") or shutil.which(name)
    skip_unless(path, f"{name} is neither on PATH nor in {INSTALL_PREFIX}, where .ci/run installs it.")
    return path


@cache
def compile_template():
    """Return the template and the compiler's diagnostics."""
    bicep = find_program("bicep")
    environment = os.environ | {"DOTNET_CLI_TELEMETRY_OPTOUT": "1", "AZURE_CORE_COLLECT_TELEMETRY": "0"}
    if Path(bicep).is_relative_to(INSTALL_PREFIX):  # Its launcher expects an activated environment.
        environment |= {
            "CONDA_PREFIX": str(INSTALL_PREFIX),
            "DOTNET_ROOT": str(INSTALL_PREFIX / "lib" / "dotnet"),
        }
    command = [bicep, "build", "--no-restore", "--stdout", ROOT / "infra" / "main.bicep"]
    process = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=100)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout), process.stderr


class InvalidParameterError(Exception):
    """A template rejected a parameter. `deployment` has the resources deployed before that."""

    def __init__(self, message, deployment):
        super().__init__(message)
        self.deployment = deployment


@dataclass
class Resource:
    id: str
    body: dict
    dependencies: frozenset
    """The ids of the resources that must succeed before this one starts."""

    @property
    def properties(self):
        return self.body["properties"]


@dataclass
class Deployment:
    resources: list = field(default_factory=list)
    outputs: dict = field(default_factory=dict)

    def find_all(self, resource_type):
        return [item for item in self.resources if item.body["type"].endswith("/" + resource_type)]

    def find_one(self, resource_type, id_suffix=""):
        [match] = [item for item in self.find_all(resource_type) if item.id.endswith(id_suffix)]
        return match


def simulate_deployment(**parameters):
    deployment = Deployment()
    arguments = {"environmentName": "shop", "location": "westeurope"} | parameters
    template, _diagnostics = compile_template()
    deployment.outputs = _Template(template, arguments, SUBSCRIPTION, deployment, frozenset()).run()
    return deployment


def _build_resource_id(scope, resource_type, *names):
    if resource_type == "Microsoft.Resources/resourceGroups":
        return f"{scope}/resourceGroups/{names[0]}"
    provider, *type_names = resource_type.split("/")
    parts = [part for pair in zip(type_names, "/".join(names).split("/"), strict=True) for part in pair]
    return "/".join([scope, "providers", provider, *parts])


def _build_runtime_properties(name):
    """Return the properties that Azure assigns at run time, for all resource types."""
    return {
        "clientId": IDENTITY_CLIENT,
        "principalId": IDENTITY_PRINCIPAL,
        "defaultHostName": f"{name}.azurewebsites.net",
        "gatewayUrl": f"https://{name}.azure-api.net",
        "ConnectionString": f"InstrumentationKey={name}",
        "primaryEndpoints": {s: f"https://{name}.{s}.core.windows.net/" for s in ("blob", "queue", "table")},
    }


def _union(*parts):
    if isinstance(parts[0], dict):
        return reduce(dict.__or__, parts)
    return list(dict.fromkeys(item for part in parts for item in part))


def _compute_guid(*parts):
    return uuid.uuid5(uuid.NAMESPACE_URL, repr(parts))


_FUNCTIONS = {
    "concat": lambda *lists: [item for items in lists for item in items],
    "contains": lambda container, part: part in container,
    "createArray": lambda *items: list(items),
    "createObject": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "empty": lambda value: not value,
    "environment": lambda: {
        "authentication": {"loginEndpoint": "https://login.microsoftonline.com/"},
        "suffixes": {"storage": "core.windows.net"},
    },
    "equals": lambda left, right: left == right,
    "extensionResourceId": _build_resource_id,
    "filter": lambda items, predicate: list(filter(predicate, items)),
    "format": str.format,
    "greater": lambda left, right: left > right,
    "guid": lambda *parts: str(_compute_guid(*parts)),
    "items": lambda mapping: [{"key": key, "value": mapping[key]} for key in sorted(mapping)],
    "join": lambda items, separator: separator.join(items),
    "last": lambda items: items[-1],
    "length": len,
    "map": lambda items, function: list(map(function, items)),
    "not": lambda value: not value,
    "null": lambda: None,
    "reduce": lambda items, initial, function: reduce(function, items, initial),
    "replace": str.replace,
    "split": str.split,
    "string": lambda value: value if isinstance(value, str) else json.dumps(value),
    "subscription": lambda: {"id": SUBSCRIPTION, "subscriptionId": SUBSCRIPTION.rpartition("/")[2]},
    "subscriptionResourceId": lambda *parts: _build_resource_id(SUBSCRIPTION, *parts),
    "take": lambda items, count: items[:count],
    "tenant": lambda: {"tenantId": TENANT},
    "toLower": str.lower,
    "toObject": lambda items, key, value: {key(item): value(item) for item in items},
    "true": lambda: True,
    "union": _union,
    "uniqueString": lambda *parts: _compute_guid(*parts).hex[:13],
}
_CONSTRAINTS = {
    "allowedValues": lambda value, allowed: value in allowed,
    "minLength": lambda value, limit: len(value) >= limit,
    "maxLength": lambda value, limit: len(value) <= limit,
    "minValue": lambda value, limit: value >= limit,
    "maxValue": lambda value, limit: value <= limit,
}


@cache
def _parse_expression(text):
    """Return a literal, or a tuple of a function's name and its arguments. Indexing is the function `at`."""
    tokens = re.findall(r"'(?:[^']|'')*'|\w+|\S", text)[::-1]

    def parse_node():
        token = tokens.pop()
        if token.startswith("'"):
            return token[1:-1].replace("''", "'")
        if token.isdigit():
            return int(token)
        node = (token,)
        while tokens.pop() != ")":
            if tokens[-1] != ")":
                node += (parse_node(),)
        while tokens and tokens[-1] in (".", "["):
            if tokens.pop() == ".":
                node = ("at", node, tokens.pop())
            else:
                node = ("at", node, parse_node())
                tokens.pop()
        return node

    return parse_node()


class _Template:
    def __init__(self, template, arguments, scope, deployment, dependencies):
        self.template, self.scope = template, scope
        self.deployment, self.dependencies = deployment, dependencies
        self.module_outputs = {}
        self.index = None
        self.get_variable = cache(lambda name: self.resolve(template["variables"][name]))
        declared = template["parameters"]
        assert arguments.keys() <= declared.keys()
        defaults = {name: declared[name]["defaultValue"] for name in declared if name not in arguments}
        self.parameters = defaults | arguments
        for name, value in self.parameters.items():
            for constraint in _CONSTRAINTS.keys() & declared[name]:
                if not _CONSTRAINTS[constraint](value, declared[name][constraint]):
                    raise InvalidParameterError(f"{name} may not be {value!r}", deployment)

    def run(self):
        steps, depends_on = {}, {}
        for resource in self.template["resources"]:
            loop = resource.get("copy", {"name": "", "count": 1})
            members = depends_on.setdefault(loop["name"], [])  # `dependsOn` may name a whole loop.
            for index in range(self.resolve(loop["count"])):
                self.index = index
                scope = self.get_scope(resource)
                identifier = _build_resource_id(scope, resource["type"], self.resolve(resource["name"]))
                members.append(identifier)
                # Resource Manager drops a resource whose condition is false, and its dependencies with it.
                depends_on.setdefault(identifier, [])
                if self.resolve(resource.get("condition", True)):
                    steps[identifier] = resource, scope, index
                    depends_on[identifier] = self.resolve(resource.get("dependsOn", []))

        completed = {}  # Each step's resources and transitive dependencies.
        for name in TopologicalSorter(depends_on).static_order():
            completed[name] = self.dependencies.union(*(completed[item] for item in depends_on[name]))
            if name in steps:
                resource, scope, self.index = steps[name]
                completed[name] |= self.create_resource(name, resource, scope, completed[name])
        return {name: self.resolve(item["value"]) for name, item in self.template.get("outputs", {}).items()}

    def get_scope(self, resource):
        if "resourceGroup" not in resource:
            return self.scope
        subscription = self.resolve(resource.get("subscriptionId", "[subscription().subscriptionId]"))
        return f"/subscriptions/{subscription}/resourceGroups/{self.resolve(resource['resourceGroup'])}"

    def create_resource(self, identifier, resource, scope, dependencies):
        start = len(self.deployment.resources)
        if resource["type"] == MODULE_TYPE:
            parameters = self.resolve(resource["properties"]["parameters"])
            arguments = {name: parameter["value"] for name, parameter in parameters.items()}
            module = _Template(
                resource["properties"]["template"], arguments, scope, self.deployment, dependencies
            )
            outputs = {name: {"value": value} for name, value in module.run().items()}
            self.module_outputs[identifier] = {"outputs": outputs}
        else:
            self.deployment.resources.append(Resource(identifier, self.resolve(resource), dependencies))
        return {item.id for item in self.deployment.resources[start:]}

    def resolve(self, node):
        if isinstance(node, dict):
            return {self.resolve(key): self.resolve(item) for key, item in node.items()}
        if isinstance(node, list):
            return [self.resolve(item) for item in node]
        if isinstance(node, str) and node.startswith("[") and node.endswith("]"):
            return self.evaluate(_parse_expression(node[1:-1]), {})
        return node

    def evaluate(self, node, bindings):
        if not isinstance(node, tuple):
            return node
        name, *arguments = node
        if name == "if":
            return self.evaluate(arguments[1 if self.evaluate(arguments[0], bindings) else 2], bindings)
        if name == "lambda":
            *names, body = arguments
            return lambda *values: self.evaluate(body, bindings | dict(zip(names, values, strict=True)))
        function = (
            _FUNCTIONS.get(name)
            or {
                "at": lambda container, key: container[key],
                "copyIndex": lambda: self.index,
                "lambdaVariables": bindings.__getitem__,
                "parameters": self.parameters.__getitem__,
                "reference": self.get_reference,
                "resourceGroup": lambda: {"id": self.scope},
                "resourceId": lambda *parts: _build_resource_id(self.scope, *parts),
                "variables": self.get_variable,
            }[name]
        )
        return function(*(self.evaluate(argument, bindings) for argument in arguments))

    def get_reference(self, identifier, _version):
        if MODULE_TYPE in identifier:
            return self.module_outputs[identifier]
        assert any(item.id == identifier for item in self.deployment.resources), identifier
        return _build_runtime_properties(identifier.rpartition("/")[2])
