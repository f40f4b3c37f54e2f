"""Regular expression matching in bounded time.

Python's `re` can backtrack for hours on a short string. A schema's pattern runs on the linear-time engine of
jsonschema-rs if that can compile it. Any other, such as one with a lookahead, runs on `regex` with a timeout.
Both libraries are slow to import, so they load on first use.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from time import thread_time
from typing import Any

from pydantic_core import SchemaValidator

TIMEOUT_SECONDS = 0.1
# Each search extends the timeout by more than a linear match takes, so that large valid calls pass.
_SECONDS_PER_SEARCH = 2e-5
_SECONDS_PER_CHARACTER = 2e-7

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\\\]])*+\]|\$", re.DOTALL)


class PatternError(ValueError):
    """A pattern could not be evaluated. The message never quotes the text."""


class _TimeBudget:
    seconds = TIMEOUT_SECONDS


_time_budget: ContextVar[_TimeBudget | None] = ContextVar("toolcrib_pattern_budget", default=None)


def compile_matcher(pattern: str) -> Callable[[str | bytes], bool]:
    """Return a function that tests whether `pattern`, in Rust's syntax, matches anywhere in a text.

    It uses pydantic's linear-time engine, which is already loaded and searches for many alternatives in one
    pass. Text that is not valid UTF-8, such as a string with an unpaired surrogate, never matches.

    Raises:
        pydantic_core.SchemaError: The engine cannot compile `pattern`.
    """
    return SchemaValidator({"type": "str", "pattern": pattern}).isinstance_python


@contextmanager
def share_timeout() -> Iterator[None]:
    """Give all searches in the block one timeout, so that many slow strings cost no more than one."""
    with _time_budget.set(_time_budget.get() or _TimeBudget()):
        yield


def is_linear(pattern: str) -> bool:
    return _compile_linear(pattern) is not None


def search_pattern(pattern: str, text: str) -> bool:
    """Return whether `pattern` matches anywhere in `text`. Raises PatternError."""
    if (validator := _compile_linear(pattern)) is not None:
        try:
            return bool(validator.is_valid(text))
        except UnicodeEncodeError:
            raise PatternError("the text contains an unpaired surrogate") from None
    compiled = _compile_backtracking(pattern)
    if compiled is None:
        raise PatternError(f"the schema's pattern {pattern} is not a valid regular expression")
    budget = _time_budget.get() or _TimeBudget()
    if budget.seconds > 0:
        budget.seconds += _SECONDS_PER_SEARCH + _SECONDS_PER_CHARACTER * len(text)
        start_time = thread_time()
        try:
            match = compiled.search(text, timeout=budget.seconds)
        except TimeoutError, MemoryError:
            budget.seconds = 0
        else:
            budget.seconds -= thread_time() - start_time
            return match is not None
    raise PatternError(f"matching the schema's pattern {pattern} timed out")


@lru_cache(maxsize=2048)
def _compile_linear(pattern: str) -> Any:
    import jsonschema_rs

    options = jsonschema_rs.RegexOptions()
    try:
        return jsonschema_rs.validator_for({"pattern": pattern}, pattern_options=options, offline=True)
    except ValueError:
        return None


@lru_cache(maxsize=2048)
def _compile_backtracking(pattern: str) -> Any:
    import regex

    # As in JavaScript, $ matches no line break, and \d and \w are ASCII. That flag would restrict \p too.
    translated = _TOKEN.sub(lambda token: r"\Z" if token[0] == "$" else token[0], pattern)
    flags = regex.UNICODE if r"\p" in pattern.lower() else regex.ASCII
    try:
        return regex.compile(translated, flags)
    except regex.error, ValueError:
        return None
