"""The schema of operations.toml, and its loader."""

import os
from collections.abc import Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from toolcrib import Injected, ToolError
from tools.data_files import build_configuration_error
from tools.operations.fields import JobResourceId, MinuteOfDay, Name, ResourceId, Url, Weekday, Zone
from tools.operations.windows import MINUTES_PER_DAY, Schedule

# restart_job's timeout is derived from this, and must stay below host.json's functionTimeout.
MAX_JOB_SECONDS = 540

_ADVICE_BY_ERROR_TYPE = {
    "missing": "add this key",
    "list_type": 'write a list, such as ["one", "two"]',
    "string_too_short": "write a value between the quotes",
    "string_type": "write text in quotes",
    "bool_parsing": "write true or false",
    "dict_type": "write a table, with its name in single [brackets]",
    "model_type": "write a table of keys and values",
}


class Table(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, table: Any) -> Any:
        # A misspelt `days` would otherwise open a window on every day.
        if isinstance(table, dict) and (unknown := table.keys() - cls.model_fields.keys()):
            raise ValueError(f"`{min(unknown)}` is not a key here; use {', '.join(cls.model_fields)}")
        return table

    def _require_one_of(self, *keys: str) -> Self:
        if sum(getattr(self, key) is not None for key in keys) != 1:
            raise ValueError(f"give either `{'` or `'.join(keys)}`")
        return self


class AzureSearch(Table):
    endpoint: Url
    index: str
    key_field: str = "id"
    title_field: str = "title"
    content_field: str = "content"
    api_key_setting: str | None = None


class RunbookSource(Table):
    folder: str | None = Field(default=None, min_length=1)
    azure_search: AzureSearch | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        return self._require_one_of("folder", "azure_search")


class Service(Table):
    health_url: Url | None = None
    resource_id: ResourceId | None = None
    own_path: str | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.own_path is not None and not self.own_path.startswith("/"):
            raise ValueError('write `own_path` as a path of this app, such as "/api/health"')
        return self._require_one_of("health_url", "resource_id", "own_path")


class Job(Table):
    resource_id: JobResourceId | None = None
    command: list[str] | None = Field(default=None, min_length=1)
    timeout_seconds: float = Field(default=300, gt=0, le=MAX_JOB_SECONDS)
    pass_settings: list[str] = []

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        return self._require_one_of("command", "resource_id")


class Window(Table):
    days: list[Weekday] = Field(default=[0, 1, 2, 3, 4, 5, 6], min_length=1)
    start: MinuteOfDay
    end: MinuteOfDay

    @model_validator(mode="after")
    def _check_duration(self) -> Self:
        if self.start in (self.end, MINUTES_PER_DAY):
            raise ValueError('`start` must be before "24:00" and differ from `end`; a day is 00:00 to 24:00')
        return self


class Environment(Table):
    sample: bool = False
    allow_restarts: bool = False
    time_zone: Zone
    windows: list[Window] = []
    jobs: dict[Name, Job] = {}

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(
            ((day, window.start, window.end) for window in self.windows for day in window.days),
            self.time_zone,
        )


class Operations(Table):
    runbooks: RunbookSource | None = None
    services: dict[Name, Service] = {}
    environments: dict[Name, Environment] = {}
    _directory: Path = Path()

    @property
    def directory(self) -> Path:
        """The directory that contains the file."""
        return self._directory

    def get_service(self, name: str) -> Service:
        return _get_entry(self.services, name, "service")

    def get_environment(self, name: str) -> Environment:
        return _get_entry(self.environments, name, "environment")

    def get_job(self, environment: str, job_id: str) -> Job:
        return _get_entry(self.get_environment(environment).jobs, job_id, f"{environment} job")


async def load_config() -> Operations:
    return read_config(Path(os.environ.get("OPERATIONS_FILE") or Path(__file__).with_name("operations.toml")))


Config = Annotated[Operations, Injected(load_config, scope=False)]


@cache
def read_config(path: Path) -> Operations:
    import tomllib

    try:
        config = Operations.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise build_configuration_error(
            f"{path.name} cannot be read: {error.strerror}. Check OPERATIONS_FILE."
        ) from None
    except UnicodeDecodeError:
        raise build_configuration_error(f"{path.name} is not UTF-8. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise build_configuration_error(f"{path.name} is not valid TOML: {error}.") from None
    except ValidationError as error:
        raise build_configuration_error(
            f"{path.name}: {' '.join(map(_describe_error, error.errors()[:5]))}"
        ) from None
    config._directory = path.absolute().parent
    return config


def _describe_error(problem: Mapping[str, Any]) -> str:
    """Name the key and the fix, but never the value, which may be a secret."""
    steps = [step for step in problem["loc"] if step != "[key]"]
    key = "".join(f" (item {step + 1})" if isinstance(step, int) else f".{step}" for step in steps)
    advice = _ADVICE_BY_ERROR_TYPE.get(problem["type"]) or problem["msg"].removeprefix("Value error, ")
    return f"At {key[1:] or 'the top'}, {advice[0].lower()}{advice[1:]}."


def _get_entry[T](entries: Mapping[str, T], name: str, kind: str) -> T:
    if name not in entries:
        hint = f"Choose from: {', '.join(entries)}." if entries else "None is listed yet. Tell the user so."
        raise ToolError("NOT_FOUND", f"The operations file lists no {kind} named {name}.", hint=hint)
    return entries[name]
