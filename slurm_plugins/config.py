"""slurmfit.toml: every key, its default and its limits."""

import difflib
import pwd
import tomllib
from enum import StrEnum
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from predictor import Settings
from slurm_plugins.errors import SfitError

DEFAULT_PATH = Path("/etc/slurmfit/slurmfit.toml")


class Mode(StrEnum):
    OBSERVE = "observe"
    ADVISE = "advise"
    ENFORCE = "enforce"


class Config(BaseModel):
    """The keys are explained in etc/slurmfit.toml."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1] = 1
    mode: Mode = Mode.OBSERVE
    floor_mb: int = Field(default=Settings.floor_mb, ge=1, strict=True)
    oom_budget: float = Field(default=Settings.oom_budget, gt=0, le=0.2, strict=True)
    encoder: str = Field(default=Settings.encoder, min_length=1)
    raise_failing: bool = Field(default=Settings.raise_failing, strict=True)
    resize_calls_per_minute: int = Field(default=300, ge=0, strict=True)
    state_dir: Path = Path("/var/lib/slurmfit")
    api_host: str = "127.0.0.1"
    api_port: int = Field(default=6840, ge=1, le=65535, strict=True)
    slurm_user: str = "slurm"
    submit_socket: Path = Path("/run/slurmfit/submit.sock")
    munge_socket: Path | None = None

    @property
    def admin_uids(self) -> frozenset[int]:
        """Root and, if this host knows it, SlurmUser."""
        try:
            return frozenset({0, pwd.getpwnam(self.slurm_user).pw_uid})
        except KeyError:
            return frozenset({0})

    @property
    def sizing(self) -> Settings:
        return Settings(
            oom_budget=self.oom_budget,
            floor_mb=self.floor_mb,
            encoder=self.encoder,
            raise_failing=self.raise_failing,
        )


def load_config(path: Path | None) -> Config:
    """The named file; or else the default one, if there is one; or else the defaults."""
    if path is None and not DEFAULT_PATH.exists():
        return Config()
    path = path or DEFAULT_PATH
    try:
        return Config.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise SfitError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SfitError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SfitError(f"{path}: not valid TOML: {error}") from None
    except ValidationError as error:
        raise SfitError(f"{path}: {_first_mistake(error)}") from None


def _first_mistake(error: ValidationError) -> str:
    mistake = error.errors()[0]
    key = str(mistake["loc"][0])
    if mistake["type"] != "extra_forbidden":
        return f"{key} = {mistake['input']!r}: {mistake['msg'][0].lower()}{mistake['msg'][1:]}"
    near = difflib.get_close_matches(key.lower(), Config.model_fields, n=1)
    way_out = f"did you mean {near[0]}?" if near else f"keys: {', '.join(Config.model_fields)}"
    return f"unknown key {key!r}; {way_out}"
