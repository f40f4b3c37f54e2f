"""How a parameter declares that the server fills it. The model neither sees nor chooses such a value."""

from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn

from toolcrib.errors import DefinitionError


class ServerValue:
    """The base of types that are injected wherever a parameter is declared with one."""

    __slots__ = ()

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> NoReturn:
        # Inside a model or a union it would be published, and a client could forge one.
        raise DefinitionError(f"{cls.__name__} can only be the whole type of a parameter. Declare it so.")


@dataclass(frozen=True)
class Injected:
    """`Annotated[T, Injected(provider)]` fills a parameter with the value of `provider`.

    A provider that returns runs once per call. A provider that yields, or a `contextmanager` or
    `asynccontextmanager`, is entered before each function that takes it, and cleaned up after that
    function has ended. A clean-up that raises fails the call, and leaves a write's outcome unknown.

    Args:
        provider: A plain or async function. Its own parameters are injected too.
        scope: True if the value selects the data, as a tenant does. It then becomes part of the action, the
            approval, the cache key and read receipts, and approvers see it. False for a clock, a request id
            or a secret. Plain data must say which on a write, an approved or a cached tool.
    """

    provider: Callable[..., Any]
    _: KW_ONLY
    scope: bool | None = None

    def __post_init__(self) -> None:
        if not (callable(self.provider) and isinstance(self.provider, Hashable)):
            raise DefinitionError(
                f"Injected takes a function or a hashable callable, such as a frozen dataclass; "
                f"got {self.provider!r}."
            )
        if not isinstance(self.scope, bool | None):
            raise DefinitionError(f"scope= takes True or False; got {self.scope!r}.")

    def __get_pydantic_core_schema__(self, *_: Any) -> NoReturn:
        raise DefinitionError("Injected must mark a whole parameter: Annotated[T | None, Injected(...)].")
