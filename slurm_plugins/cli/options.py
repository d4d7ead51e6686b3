"""The options that commands share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import typer

from slurm_plugins.config import Config, load_config

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


@dataclass
class Globals:
    """`--config` and `--state`, which come before the command. It is each command's `ctx.obj`."""

    config_path: Path | None
    state_override: Path | None

    @cached_property
    def config(self) -> Config:
        return load_config(self.config_path)

    @property
    def state_dir(self) -> Path:
        return self.state_override or self.config.state_dir
