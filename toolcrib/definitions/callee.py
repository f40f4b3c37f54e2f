"""An author's function: a tool, a hook or a provider, with its parameters sorted by what fills them."""

import dataclasses
import inspect
import sys
import typing
from annotationlib import Format, ForwardRef, call_evaluate_function
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from copy import copy
from functools import cached_property, partial
from importlib import import_module
from types import SimpleNamespace
from typing import Annotated, Any, TypeAliasType, get_args, get_origin

from pydantic import BaseModel

from toolcrib.errors import DefinitionError
from toolcrib.injection import Injected, ServerValue
from toolcrib.thread_pool import OnStart, ReservedThread, ThreadPool, run_function

type Source = Injected | type[ServerValue]

_SCALARS = frozenset({str, int, float, bool, type(None)})
_SERVER_VALUE_NAMES = frozenset({"Attempt", "CallContext", "Caller", "Progress", "Records", "Server"})
_MAX_ALIAS_DEPTH = 32


class Callee:
    """Analyses the signature of `function`, and runs it.

    Args:
        function: Any callable, including a partial, a class and an instance with `__call__`.
        local_names: The scope that string annotations are evaluated in, if that is not the module.

    Attributes:
        declared: The parameters that are filled by name, from the call's arguments.
        injected: The source of each parameter that the server fills.
        hints: The resolved type of each annotated parameter, and of "return".
    """

    def __init__(self, function: Callable[..., Any], local_names: Mapping[str, Any] | None = None) -> None:
        self.function = function
        self.name = get_function_name(function)
        self.local_names = local_names
        self.declared: dict[str, inspect.Parameter] = {}
        self.injected: dict[str, Source] = {}
        self.hints: dict[str, Any] = {}
        self._unresolved: dict[str, NameError] = {}
        self._global_names = _get_global_names(function)

        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
        self._resolve_hint("return", signature.return_annotation)
        bound_names = _get_bound_names(function)
        for name, parameter in signature.parameters.items():
            if name not in bound_names:
                self._add_parameter(parameter)

    @classmethod
    def from_parameters(
        cls, function: Callable[..., Any], declared: dict[str, inspect.Parameter], injected: dict[str, Source]
    ) -> Callee:
        """Describe a function of `**arguments`, whose signature has no information."""
        callee = cls.__new__(cls)
        callee.function, callee.name, callee.local_names = function, "the tool", None
        callee.declared, callee.injected, callee.hints, callee._unresolved = declared, injected, {}, {}
        return callee

    def require_hints(self) -> None:
        """Raise DefinitionError if a type that a schema is made from cannot be resolved."""
        for name in (*self.declared, "return"):
            if error := self._unresolved.get(name):
                raise DefinitionError(
                    f"The type hint of `{name}` cannot be resolved: {error}. "
                    "Import it outside `if TYPE_CHECKING`."
                ) from error

    @cached_property
    def providers(self) -> dict[str, Callee]:
        return {
            name: Callee(source.provider, self.local_names)
            for name, source in self.injected.items()
            if isinstance(source, Injected)
        }

    @cached_property
    def yields(self) -> bool:
        """Whether it is a generator function, or a context manager that is made from one."""
        code = _get_implementation(self.function)
        return inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code)

    @cached_property
    def needs_cleanup(self) -> bool:
        """Whether it, or a provider at any depth, yields."""
        return self.yields or any(provider.needs_cleanup for provider in self.providers.values())

    @cached_property
    def thread_pool(self) -> ThreadPool:
        """Each function has its own threads, so that one that hangs cannot starve the others."""
        return ThreadPool()

    @cached_property
    def _is_async(self) -> bool:
        if inspect.isasyncgenfunction(_get_implementation(self.function)):
            return True
        candidates = (self.function, type(self.function).__call__)
        return any(map(inspect.iscoroutinefunction, candidates))

    def run(
        self, values: Mapping[str, Any], on_start: OnStart = None, thread: ReservedThread | None = None
    ) -> Awaitable[Any]:
        """Call the function with keyword `values`. A plain one runs on `thread`, or else on its own pool."""
        # Each run gets its own arguments, so that no check, retry or fallback sees what it does to them.
        if not _SCALARS.issuperset(map(type, values.values())):
            values = {
                name: value if name in self.injected else _copy_containers(value)
                for name, value in values.items()
            }
        if self._is_async:
            return run_function(self.function, values, None, on_start)
        return run_function(self.function, values, thread or self.thread_pool, on_start)

    def depends_on(self, value_type: type[ServerValue]) -> bool:
        if value_type in self.injected.values():
            return True
        return any(provider.depends_on(value_type) for provider in self.providers.values())

    def validate_parameters(self, available: Collection[str]) -> None:
        """Raise DefinitionError unless every parameter can be filled, from `available` or by injection."""
        for name, parameter in self.declared.items():
            # A hook's `**arguments` is refused, since it would silently stay empty.
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            is_optional = parameter.default is not parameter.empty or (is_variadic and not available)
            if name not in available and not is_optional:
                expected = f"one of {', '.join(available)} or " if available else ""
                raise DefinitionError(
                    f"Cannot resolve parameter `{name}` of {self.name}(): "
                    f"expected {expected}an injected value."
                )
        for provider in self.providers.values():
            provider.validate_parameters(())

    def _add_parameter(self, parameter: inspect.Parameter) -> None:
        name = parameter.name
        self._resolve_hint(name, parameter.annotation)
        hint = self.hints.get(name)
        if name in self._unresolved:
            hint = self._resolve_partially(parameter.annotation)
        base, markers = _split_annotation(hint)
        source = _find_source(base, [*markers, parameter.default])
        if source is None:
            _reject_foreign_context(name, base)
            self.declared[name] = parameter
            return
        self.injected[name] = source
        # No schema needs an injected type, so it may be imported under TYPE_CHECKING.
        self.hints[name] = base
        if hint is None or any(isinstance(part, ForwardRef) for part in _iter_type_parts(base)):
            self.hints[name] = Any

    def _resolve_hint(self, name: str, annotation: Any) -> None:
        if annotation is inspect.Parameter.empty:
            return
        if isinstance(annotation, type):  # The usual case, with nothing to evaluate.
            self.hints[name] = annotation
            return
        holder = SimpleNamespace(__annotations__={name: annotation})
        try:
            self.hints |= typing.get_type_hints(
                holder, self._global_names, self.local_names, include_extras=True
            )
        except NameError as error:
            self._unresolved[name] = error

    def _resolve_partially(self, annotation: Any) -> Any:
        """Evaluate `annotation`, leaving a ForwardRef for each undefined name."""
        if isinstance(annotation, str):
            annotation = ForwardRef(annotation)
        if not isinstance(annotation, ForwardRef):
            return annotation
        return annotation.evaluate(
            globals=self._global_names, locals=self.local_names, format=Format.FORWARDREF
        )


def unwrap_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that has the name and docstring of a partial, unless it was given its own."""
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return function


def get_function_name(function: Callable[..., Any]) -> str:
    function = unwrap_partial(function)
    return getattr(function, "__name__", type(function).__name__)


def _get_implementation(function: Any) -> Any:
    """Return the plain function behind decorators, a partial, a class or a callable instance."""
    function = inspect.unwrap(function)
    while isinstance(function, partial):
        function = inspect.unwrap(function.func)
    if inspect.isclass(function):
        return function.__init__
    return function if inspect.isroutine(function) else inspect.unwrap(function.__call__)


def _get_global_names(function: Any) -> dict[str, Any]:
    names: dict[str, Any] | None = getattr(_get_implementation(function), "__globals__", None)
    if names is None:
        names = getattr(sys.modules.get(getattr(function, "__module__", "")), "__dict__", {})
    return names or {}


def _get_bound_names(function: Any) -> set[str]:
    """Return the keywords that a partial binds. Its signature would publish their values as defaults."""
    names: set[str] = set()
    while function is not None:
        if isinstance(function, partial):
            names.update(function.keywords)
            function = function.func
        else:
            function = getattr(function, "__wrapped__", None)
    return names


def _split_annotation(hint: Any) -> tuple[Any, list[Any]]:
    """Return the type and the `Annotated` metadata of `hint`, looking through `type` aliases."""
    markers: list[Any] = []
    for _ in range(_MAX_ALIAS_DEPTH):
        origin = get_origin(hint)
        if origin is Annotated:
            hint, *metadata = get_args(hint)
            markers += metadata
        elif isinstance(origin, TypeAliasType):
            hint = _evaluate_alias(origin)[get_args(hint)]
        elif isinstance(hint, TypeAliasType):
            hint = _evaluate_alias(hint)
        else:
            break
    return hint, markers


def _evaluate_alias(alias: TypeAliasType) -> Any:
    try:
        return alias.__value__
    except NameError:
        return call_evaluate_function(alias.evaluate_value, Format.FORWARDREF)


def _find_source(base: Any, markers: list[Any]) -> Source | None:
    for marker in markers:
        if isinstance(marker, Injected):
            return marker
    if isinstance(base, ForwardRef) and base.__forward_arg__ in _SERVER_VALUE_NAMES:
        base = getattr(import_module("toolcrib"), base.__forward_arg__)
    if inspect.isclass(base) and issubclass(base, ServerValue):
        return base
    return None


def _iter_type_parts(hint: Any) -> Iterator[Any]:
    yield get_origin(hint) or hint
    for argument in get_args(hint):
        yield from _iter_type_parts(argument)


def _reject_foreign_context(name: str, hint: Any) -> None:
    """Another framework's context type would be published as an argument for the model to fill."""
    for part in filter(inspect.isclass, _iter_type_parts(hint)):
        package = part.__module__.partition(".")[0]
        is_sdk_context = package in ("mcp", "fastmcp") and part.__name__.endswith("Context")
        if is_sdk_context or part.__module__.startswith("azure.functions"):
            raise DefinitionError(
                f"`{name}` has the type {part.__name__} of {package}, which toolcrib does not fill. Declare "
                "toolcrib's CallContext for the request, Caller for the identity, Progress for progress, or "
                "Annotated[T, Injected(provider)] for a client or a binding."
            )


def _copy_containers(value: Any) -> Any:
    """`deepcopy` is slower, and fails on some of what a validator may return."""
    value_type = type(value)
    if value_type in _SCALARS:
        return value
    if value_type is list or value_type is tuple:
        return value_type(map(_copy_containers, value))
    if isinstance(value, dict):
        copied = copy(value)
        for key, item in value.items():
            if type(item) not in _SCALARS:
                copied[key] = _copy_containers(item)
        return copied
    if isinstance(value, BaseModel):
        model = value.__copy__()
        vars(model).update(_copy_containers(vars(value)))
        if extra := model.model_extra:
            extra.update(_copy_containers(extra))
        return model
    if dataclasses.is_dataclass(value_type):
        record = copy(value)
        for field in dataclasses.fields(value_type):
            if hasattr(value, field.name):
                object.__setattr__(record, field.name, _copy_containers(getattr(value, field.name)))
        return record
    return copy(value) if isinstance(value, set | deque | bytearray) else value
