"""Scope values: injected values, such as a tenant, that say which data a call acts on."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from toolcrib.context import Attempt
from toolcrib.definitions.callee import Callee
from toolcrib.errors import DefinitionError
from toolcrib.injection import Injected
from toolcrib.schema.canonical import compute_digest


@dataclass(frozen=True)
class Dependency:
    """One parameter that a provider fills."""

    owner: Callee
    name: str
    marker: Injected

    @property
    def provider(self) -> Callee:
        return self.owner.providers[self.name]

    @cached_property
    def hint(self) -> Any:
        return self.owner.hints.get(self.name, Any)

    @cached_property
    def adapter(self) -> TypeAdapter[Any] | None:
        """None unless the type is plain data, which JSON can represent: a client or a session is not."""
        if self.hint is object:
            return None
        try:
            adapter: TypeAdapter[Any] = TypeAdapter(self.hint)
            adapter.json_schema()
        except PydanticUserError, DefinitionError:
            return None
        return adapter


def find_scope(callees: Iterable[Callee]) -> dict[str, Dependency]:
    """The dependencies with `scope=True`, at any depth, by the name that is stored and shown."""
    scope: dict[str, Dependency] = {}
    providers = set()
    for dependency in _iter_dependencies(callees):
        if not dependency.marker.scope or dependency.marker.provider in providers:
            continue
        providers.add(dependency.marker.provider)
        name = dependency.name
        while name in scope:
            name = f"{dependency.owner.name}.{name}"
        scope[name] = dependency
    return scope


def digest_scope_types(scope: Iterable[Dependency]) -> str:
    """Changes with the structure of a scope value, which gives stored claims another scope."""
    return compute_digest([_strip_annotations(each.adapter.json_schema()) for each in scope if each.adapter])[
        :16
    ]


def _strip_annotations(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_strip_annotations, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        keyword: _strip_annotations(value)
        for keyword, value in schema.items()
        if not (keyword in ("title", "description") and isinstance(value, str))
    }


def validate_scope(scope: Iterable[Dependency]) -> None:
    for dependency in scope:
        if dependency.adapter is None:
            raise DefinitionError(
                f"`{dependency.name}` has scope=True, but its type is not plain data. Put scope=True on the "
                "value that its provider depends on, such as the tenant's id."
            )
        if dependency.provider.depends_on(Attempt):
            raise DefinitionError(
                f"`{dependency.name}` has scope=True, so its provider runs before there is an Attempt. "
                "Remove that parameter, or use scope=False."
            )


def require_scope_declarations(callees: Iterable[Callee]) -> None:
    """Raise DefinitionError for a plain-data dependency without `scope=`, since neither default is safe."""
    for dependency in _iter_dependencies(callees):
        if dependency.marker.scope is None and dependency.adapter is not None:
            provider = dependency.provider.name
            raise DefinitionError(
                f"The injected value `{dependency.name}` of {dependency.owner.name} needs scope=. Write "
                f"Injected({provider}, scope=True) if it selects the data, as a tenant does. "
                f"Write Injected({provider}, scope=False) for a clock, a request id, a secret, or a "
                "client whose type is missing or imported under TYPE_CHECKING."
            )


def _iter_dependencies(callees: Iterable[Callee]) -> Iterator[Dependency]:
    """Breadth first, so that a value is named after the tool's own parameter if it has one."""
    pending = list(callees)
    for callee in pending:
        for name, source in callee.injected.items():
            if isinstance(source, Injected):
                pending.append(callee.providers[name])
                yield Dependency(callee, name, source)
