"""Everything else that a user waits for, at its usual size and at ten times that."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

type Step = Callable[[], object]


@dataclass(frozen=True)
class Wait:
    name: str
    size: int
    unit: str
    """What `size` counts, such as "past records"."""
    prepare: Callable[[int], AbstractContextManager[Step]]
    """Sets up the given size and yields the step to time. The step verifies its own result."""
    repeats: int = 5


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with TemporaryDirectory() as directory:
        yield Path(directory)
