"""slurmfit.toml: every key, its default and its limits."""

from dataclasses import fields
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, PlainValidator, ValidationError

from predictor import Settings
from slurm_plugins.api import Endpoint
from slurm_plugins.errors import SfitError
from slurm_plugins.node_config import DEFAULT_PATH, Staging, read_table, staging_from, unknown_key


class Mode(StrEnum):
    """How far slurmfit acts: not at all, by learning only, by advising users, or by cutting."""

    OFF = "off"
    OBSERVE = "observe"
    ADVISE = "advise"
    ENFORCE = "enforce"


def _absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError("it must start with /")
    return path


Absolute = Annotated[Path, AfterValidator(_absolute)]


class GpuType(BaseModel, extra="forbid", frozen=True, strict=True):
    """One kind of GPU, as the admin declares it."""

    name: str = Field(pattern=r"^[\w.+-]+$")
    memory_mb: int = Field(ge=1)
    group: str = ""
    slowdown: float = Field(default=1, gt=0, le=100)
    mig: bool = False
    shards: int = Field(default=0, ge=0)
    shard_slowdown: float = Field(default=1, ge=1, le=100)


class Gpus(BaseModel, extra="forbid", frozen=True):
    """The table [gpus]."""

    rewrite: bool = Field(default=False, strict=True)
    types: tuple[GpuType, ...] = ()


class Config(BaseModel, extra="forbid", frozen=True):
    """The keys are explained in etc/slurmfit.toml."""

    version: Literal[1] = 1
    mode: Mode = Mode.OBSERVE
    floor_mb: int = Field(default=Settings.floor_mb, ge=1, strict=True)
    delay_budget: float = Field(default=Settings.delay_budget, gt=0, le=0.2, strict=True)
    oom_budget: float = Field(default=Settings.oom_budget, gt=0, le=0.2, strict=True)
    encoder: str = Field(default=Settings.encoder, min_length=1)
    raise_failing: bool = Field(default=Settings.raise_failing, strict=True)
    resize_calls_per_minute: int = Field(default=300, ge=0, strict=True)
    keep_jobs_days: int = Field(default=730, ge=0, le=36_500, strict=True)
    keep_scripts_days: int = Field(default=365, ge=0, le=36_500, strict=True)
    backup_dir: Absolute | None = None
    keep_backups: int = Field(default=7, ge=1, strict=True)
    train_by_sbatch: bool = Field(default=False, strict=True)
    train_dir: Absolute | None = None
    train_options: tuple[str, ...] = ()
    train_sfit: Absolute | None = None
    pause_after_rescues: int = Field(default=10, ge=0, strict=True)
    pause_hours: float = Field(default=24, gt=0, le=8760, strict=True)
    trust_nodes: bool = Field(default=False, strict=True)
    state_dir: Absolute = Path("/var/lib/slurmfit")
    metrics_host: str = "127.0.0.1"
    metrics_port: int = Field(default=0, ge=0, le=65535, strict=True)
    api_host: str = Endpoint.api_host
    api_port: int = Field(default=Endpoint.api_port, ge=1, le=65535, strict=True)
    slurm_user: str = Endpoint.slurm_user
    submit_socket: Path = Path("/run/slurmfit/submit.sock")
    munge_socket: Path | None = None
    gpus: Gpus = Gpus()
    staging: Annotated[Staging, PlainValidator(staging_from)] = Staging()

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.api_host, self.api_port, self.slurm_user, self.munge_socket)

    @property
    def sizing(self) -> Settings:
        return Settings(
            delay_budget=self.delay_budget,
            oom_budget=self.oom_budget,
            floor_mb=self.floor_mb,
            encoder=self.encoder,
            raise_failing=self.raise_failing,
        )


def load_config(path: Path | None) -> Config:
    """The named file; or else the default one, if there is one; or else the defaults."""
    table = read_table(path)
    try:
        _refuse_misplaced_keys(table)
        return Config.model_validate(table)
    except ValidationError as error:
        raise SfitError(f"{path or DEFAULT_PATH}: {_first_mistake(error)}") from None
    except SfitError as error:
        raise SfitError(f"{path or DEFAULT_PATH}: {error}") from None


def _refuse_misplaced_keys(table: dict[str, Any]) -> None:
    """A line that is added at the end of a file falls into its last table."""
    homes = {"staging": {key.name for key in fields(Staging)}, "gpus": set(Gpus.model_fields)}
    for name, keys in homes.items():
        if strays := keys & table.keys():
            raise SfitError(f"{min(strays)} belongs under [{name}]")
        if isinstance(inner := table.get(name), dict) and (
            strays := inner.keys() & Config.model_fields.keys()
        ):
            raise SfitError(f"{min(strays)} belongs at the top, above [{name}]")


def _first_mistake(error: ValidationError) -> str:
    mistake = error.errors()[0]
    *tables, key = (part for part in mistake["loc"] if isinstance(part, str))
    name = ".".join([*tables, key])
    if mistake["type"] == "missing":
        return f"{name} is missing"
    if mistake["type"] != "extra_forbidden":
        problem = mistake["msg"].removeprefix("Value error, ")
        return f"{name} = {mistake['input']!r}: {problem[0].lower()}{problem[1:]}"
    models: tuple[type[BaseModel], ...] = (Config, Gpus, GpuType)
    where = f"{'.'.join(tables)}: " if tables else ""
    return where + unknown_key(key, models[len(tables)].model_fields)
