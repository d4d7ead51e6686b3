"""What several commands share: the parsed command line, common options and common output."""

import argparse
import json
import os
import pwd
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slurm_plugins.errors import SfitError
from slurm_plugins.exits import say

if TYPE_CHECKING:
    from slurm_plugins.cli.parser import Parser
    from slurm_plugins.config import Config
    from slurm_plugins.setup.install_plan import InstallPlan
    from slurm_plugins.slurm.accounting import SavedFile

# If the service does not answer, it finds the change in the store as soon as it runs again.
NOTIFY_TIMEOUT_S = 2
SKIPPED_ROWS_SHOWN = 5
ROLES = ("controller", "backup", "node", "login")


class CommandLine(argparse.Namespace):
    """The options that were given, and the configuration and the service that they point to.

    Loading the checks for the whole configuration takes longer than a short command's own work.
    So `state_path` and `ask` read only the keys that they need.
    """

    config_path: Path | None
    state_override: Path | None

    def __init__(self) -> None:
        self.names: list[str] = []  # as ["override", "add"]

    @cached_property
    def config(self) -> "Config":
        from slurm_plugins.config import load_config

        return load_config(self.config_path)

    @cached_property
    def state_path(self) -> Path:
        """The state directory, which this user may be unable to open."""
        from slurm_plugins.node_config import read_table

        if self.state_override:
            return self.state_override
        named = str(read_table(self.config_path).get("state_dir"))
        return Path(named) if named.startswith("/") else self.config.state_dir

    @cached_property
    def state_dir(self) -> Path:
        """The state directory, for a command that must open it or create it."""
        folder = self.state_path.absolute()
        nearest = next(filter(os.path.exists, (folder, *folder.parents)))
        if not os.access(nearest, os.X_OK if nearest == folder else os.W_OK):
            raise SfitError(
                f"{self.names[0]} is for admins, on the controller, and you may not use {folder}; "
                "to see your own jobs, run sfit report, sfit explain JOBID or sfit status"
            )
        return self.state_path

    def show(self, record: object, text: str | Iterable[str]) -> None:
        """Prints `record` if --json was given, and otherwise the text or its lines."""
        if self.json:
            text = json.dumps(record)
        for line in [text] if isinstance(text, str) else text:
            print(line, flush=True)

    def ask(self, question: dict[str, Any]) -> dict[str, Any]:
        from slurm_plugins import api, node_config

        try:
            return api.ask(api.Endpoint(**node_config.load(self.config_path).api), question)
        except Exception:
            _ = self.config  # if the cause is a mistake in the file, this names it
            raise

    def as_admin(self, **request: object) -> dict[str, Any]:
        """Reads or changes the overrides or the mode: in the store if we may, else by the API."""
        request["sudo_user"] = os.environ.get("SUDO_USER", "")[:64]
        if not os.access(self.state_path, os.W_OK):
            return self.ask({"order": request})

        from slurm_plugins import api
        from slurm_plugins.controller.admin_requests import carry_out
        from slurm_plugins.store.overrides import OverrideStore

        answer = carry_out(request, os.geteuid(), OverrideStore(self.state_dir), self.config.mode)
        if request["action"] in ("add", "remove") or request.get("mode"):
            # Any request makes the service read the store again, so the next job sees the change.
            with suppress(SfitError):
                api.ask(self.config.endpoint, {"order": {"action": "mode"}}, NOTIFY_TIMEOUT_S)
        return answer


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function to call with the work done and its total, which is 0 if unknown."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)


def warn_if_unknown(user: str | None) -> None:
    """It is no error, because a user may have left or may not have an account yet."""
    if user and not user.isdecimal():  # Slurm shows the uid of a user who has no name
        try:
            pwd.getpwnam(user)
        except KeyError:
            say(f"this host has no user {user!r}; check the spelling")


def add_jobs_file(parser: "Parser") -> None:
    about = "Saved sacct output or job records, gzipped or not. With -, standard input."
    parser.option("path", "FILE", about)
    parser.option("--columns", "LIST", "sacct's --format list, for a file without a header.")


def print_remarks(file: "SavedFile") -> None:
    remarks = file.remarks
    shown = sorted(remarks.located)[:SKIPPED_ROWS_SHOWN]
    for note in remarks.notes:
        say(f"{file.name}: {note}")
    for line, why in shown:
        say(f"{file.name} line {line}: skipped: {why}")
    if remarks.skipped > len(shown):
        say(f"{file.name}: {remarks.skipped:,} rows skipped in all")
    if remarks.bad_values > SKIPPED_ROWS_SHOWN:
        say(f"{file.name}: {remarks.bad_values:,} values taken as unknown in all")


def add_host_options(parser: "Parser", *, roles: bool = True, dry_run: bool = True) -> None:
    if roles:
        about = (
            f"What this host is: one or more of {', '.join(ROLES)}. "
            "By default, the same as at the last install, or else what slurm.conf says."
        )
        parser.option("roles", "[ROLE...]", about, nargs="*", type=_role, default=[])
    if dry_run:
        parser.switch("--dry-run", "Show each change, and make none.")
    about = "For a trial: use /etc, /opt, /usr and /var under DIR. Slurm's own files do not move."
    parser.option("--root", "DIR", about, type=Path)


def _role(name: str) -> str:
    if name not in ROLES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(ROLES)}")
    return name


def print_plan(plan: "InstallPlan", args: CommandLine) -> int:
    """Returns the exit status of `install` or `uninstall`."""
    print((plan.as_json if args.json else plan.as_text)(dry_run=args.dry_run))
    return int(bool(plan.obstacles) or not plan.is_finished)
