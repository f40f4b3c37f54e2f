"""Inspection of type hints through type aliases and `Annotated`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import (
    Annotated,
    Any,
    NewType,
    NotRequired,
    ReadOnly,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import BaseModel
from pydantic_core import MISSING


def is_type_alias(hint: Any) -> bool:
    # typing_extensions may have its own class of this name.
    return type(hint).__name__ == "TypeAliasType"


def resolve_alias(hint: Any) -> Any:
    """Replace an outermost type alias, unless it is subscripted, with its value. May raise NameError."""
    if is_type_alias(hint):
        return resolve_alias(hint.__value__)
    if get_origin(hint) is Annotated:
        return Annotated[resolve_alias(hint.__origin__), *hint.__metadata__]
    return hint


def iter_leaf_types(hint: Any, enclosing_aliases: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yield the types in `hint`: `list[int | None]` gives `int` and `NoneType`. May raise NameError."""
    origin = get_origin(hint)
    alias = origin or hint
    members = get_args(hint)
    if is_type_alias(alias):
        if alias not in enclosing_aliases:
            leaves = iter_leaf_types(alias.__value__, (*enclosing_aliases, alias))
            yield from (leaf for leaf in leaves if not isinstance(leaf, TypeVar))
    elif origin is Annotated:
        members = members[:1]
    elif isinstance(hint, NewType):
        members = (hint.__supertype__,)
    elif not members and hint is not Ellipsis:
        yield hint
    for member in members:
        yield from iter_leaf_types(member, enclosing_aliases)


def find_description(hint: Any, metadata: Sequence[Any] = ()) -> str | None:
    """Return the description in `Annotated[T, "text"]` or `Annotated[T, Doc("text")]`, even if optional."""
    for item in reversed(metadata):
        text = getattr(item, "documentation", item)
        if isinstance(text, str):
            return text
    origin = get_origin(hint)
    alias = origin or hint
    if is_type_alias(alias):
        with suppress(NameError):  # Pydantic reports it, with the parameter's name.
            return find_description(alias.__value__)
    if origin is Annotated:
        return find_description(hint.__origin__, hint.__metadata__)
    if origin in (Union, Required, NotRequired, ReadOnly):
        members = [member for member in get_args(hint) if member not in (type(None), MISSING)]
        if len(members) == 1:
            return find_description(members[0])
    return None


def find_field_descriptions(cls: type | None) -> dict[str, str]:
    """Apply `find_description` to each field of a model, dataclass or TypedDict."""
    descriptions = {}
    if cls is not None and issubclass(cls, BaseModel):
        for name, field in cls.model_fields.items():
            descriptions[name] = find_description(field.annotation, field.metadata)
    elif cls is not None:
        with suppress(NameError):  # Pydantic can resolve local names that `typing` cannot.
            for name, hint in get_type_hints(cls, include_extras=True).items():
                descriptions[name] = find_description(hint)
    return {name: description for name, description in descriptions.items() if description}
