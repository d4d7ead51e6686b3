"""The spool: root's folder on a node, where the plugin and the epilog hand jobs to the agent.

steps/, slurmd/, outbox/     see `StepNote`, agent/plugin_check.py and agent/outbox.py
growth/                      see growth/notes.py
pulse                        touched by the agent; the plugin notes steps only while it is fresh
running/JOB.ATTEMPT.NODE     a `StagedJobNote`, made when the job is staged
ended/JOB.ATTEMPT.NODE       moved here by the epilog, and removed once all is saved
written/JOB.ATTEMPT.NODE     says whose unsaved copy is here, even if its tier is wiped
completing/JOB.ATTEMPT.NODE  the job is being kept COMPLETING: by the epilog if this is empty, or
                             else by the controller
full/JOB.ATTEMPT.NODE        when each tier filled, unless the job wrote nothing while it was full
epilog_s                     the longest that the epilog may wait, as the service last said
volumes/                     see volumes.py
views/JOB.NODE               see staged/joining.py
ready/KEY                    empty; the service may have directories to stage for that script
stages                       empty; staging is on
"""

import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from slurm_plugins.errors import SfitError
from slurm_plugins.node_config import Staging
from staging import linux
from staging.descriptors import opened, try_lock

FORMAT = 1
RUN = re.compile(r"job([0-9]{1,10})\.([0-9]{1,5})\.([\w.-]{1,64})")
ENDED = ".ended"


@dataclass(frozen=True)
class StagedAttempt:
    """One run of a staged job on one node. `number` is the job's restart count."""

    job_id: int
    number: int
    node: str

    @classmethod
    def of(cls, run: str) -> "StagedAttempt":
        if not (found := RUN.fullmatch(run)):
            raise SfitError(f"{run!r} does not name an attempt")
        return cls(int(found[1]), int(found[2]), found[3])

    @property
    def run(self) -> str:
        return f"job{self.job_id}.{self.number}.{self.node}"


@dataclass(frozen=True)
class StagedJobNote:
    """Who runs a staged job and on which tiers: all that the agent needs to save its files."""

    uid: int
    gid: int
    groups: list[int]
    tiers: list[str]
    boot: str = field(default_factory=linux.boot_id)
    format: int = FORMAT

    @classmethod
    def read(cls, path: Path) -> "StagedJobNote":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            raise SfitError(f"{path} is damaged; its user can run sfit stage recover") from None


class Spool:
    """The paths in a node's spool folder, and the reading and writing of its files."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.running, self.ended = self.folder / "running", self.folder / "ended"
        self.anchor, self.written = self.folder / "anchor", self.folder / "written"
        self.steps, self.outbox = self.folder / "steps", self.folder / "outbox"
        self.views, self.ready = self.folder / "views", self.folder / "ready"
        self.completing, self._agent = self.folder / "completing", self.folder / "agent"
        self.full, self.volumes = self.folder / "full", self.folder / "volumes"
        self.on_post: Callable[[], None] = lambda: None

    def take(self) -> None:
        """Makes the folders, and locks out any other agent until this process ends."""
        for mode, folders in {
            0o755: (self.folder, self.anchor, self.volumes),
            0o711: (self.written, self.completing, self.full),
            0o700: (self.running, self.ended, self.steps, self.outbox, self.views, self.ready),
        }.items():
            for folder in folders:
                folder.mkdir(parents=True, exist_ok=True)
                folder.chmod(mode)
        if not try_lock(os.open(self._agent, os.O_CREAT | os.O_RDONLY, 0o600), patience_s=1):
            raise SfitError(f"another agent is using {self.folder}")

    def publish(self, staging: Staging) -> None:
        """Records whether staging is on, and which folder each tier is, for the plugin and jobs."""
        if (flag := self.folder / "stages").exists() != staging.is_on:
            flag.touch() if staging.is_on else flag.unlink()
        self.put("tiers", json.dumps({tier: _identity(tier) for tier in staging.tiers}))

    def put(self, name: str, text: str) -> None:
        if not (path := self.folder / name).exists() or path.read_text() != text:
            (draft := path.with_suffix(".new")).write_text(text)
            draft.replace(path)

    def post(self, report: dict[str, Any]) -> None:
        """Queues a report in the outbox, from which it is sent to the service."""
        name = f"{time.time_ns()}.{report['job_id']}"
        draft = self.folder / f"outbox.{report.get('kind', 'peak')}"  # one thread writes each kind
        draft.write_text(json.dumps({"format": FORMAT, "report": report}))
        draft.replace(self.outbox / name)
        self.on_post()

    def has_agent(self) -> bool:
        with suppress(FileNotFoundError), opened(self._agent, os.O_RDONLY) as lock:
            return not try_lock(lock, shared=True)
        return False

    def tiers_shared_with_agent(self) -> list[str] | None:
        """The tiers that are the same folder for us as for the agent. None if the agent is down.

        They can differ: job_container/tmpfs gives a job its own /tmp.
        """
        with suppress(FileNotFoundError):
            if self.has_agent():
                seen = json.loads((self.folder / "tiers").read_text())
                return [tier for tier, found in seen.items() if found and found == _identity(tier)]
        return None

    def tiers_noted(self, job_id: int, uid: int) -> list[str]:
        """The tiers that a job was given, if it is already staged here."""
        for path in self.running.glob(f"{job_id}.*"):
            if (note := StagedJobNote.read(path)).uid == uid and note.boot == linux.boot_id():
                return note.tiers
        return []

    def note(self, attempt: StagedAttempt, note: StagedJobNote) -> None:
        path = self.running / attempt.run.removeprefix("job")
        if not path.exists():
            with (draft := self.folder / f"draft-{os.getpid()}").open("w") as file:
                json.dump(asdict(note), file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)

    def unsaved_marker(self, attempt: StagedAttempt) -> Path:
        """The file that exists while this attempt has output that is not saved."""
        return self.written / attempt.run.removeprefix("job")

    def completing_marker(self, attempt: StagedAttempt) -> Path:
        """The file that exists while this attempt is kept COMPLETING."""
        return self.completing / attempt.run.removeprefix("job")

    def writing_with_no_script_here(self) -> dict[StagedAttempt, StagedJobNote]:
        """The running jobs that write to a copy here, and whose script is on another node."""
        found = {}
        for name in os.listdir(self.written):
            with suppress(FileNotFoundError, SfitError):
                attempt = StagedAttempt.of(f"job{name}")
                if not (self.views / f"{attempt.job_id}.{attempt.node}").exists():
                    found[attempt] = StagedJobNote.read(self.running / name)
        return found

    def note_full(self, attempt: StagedAttempt, tier: str, since_ns: int) -> int:
        """Returns the time that is noted. An earlier note stays."""
        self._put_full(attempt, noted := {tier: since_ns} | self.full_since_ns(attempt))
        return noted[tier]

    def forget_full(self, attempt: StagedAttempt, tier: str) -> None:
        self._put_full(attempt, {k: v for k, v in self.full_since_ns(attempt).items() if k != tier})

    def _put_full(self, attempt: StagedAttempt, since_ns: dict[str, int]) -> None:
        self.put(name := f"full/{attempt.run.removeprefix('job')}", json.dumps(since_ns))
        (self.folder / name).chmod(0o644)

    def full_since_ns(self, attempt: StagedAttempt) -> dict[str, int]:
        with suppress(FileNotFoundError):
            return dict(json.loads((self.full / attempt.run.removeprefix("job")).read_bytes()))
        return {}

    def unsaved(self) -> list[dict[str, Any]]:
        """The attempts with unsaved output. Jobs that depend on them have to wait."""
        found = []
        for path in sorted(self.written.iterdir()):
            with suppress(OSError, ValueError):
                found.append(json.loads(path.read_bytes()) | {"run": f"job{path.name}"})
        return found

    def waiting_epilogs(self) -> set[str]:
        """The runs whose epilog is keeping this node from taking jobs."""
        runs = set()
        for path in self.completing.iterdir():
            with suppress(FileNotFoundError):
                runs |= set() if path.stat().st_size else {f"job{path.name}"}
        return runs

    def release_epilog(self, attempt: StagedAttempt) -> None:
        with suppress(FileNotFoundError), self.completing_marker(attempt).open("r+") as marker:
            marker.write("the controller\n")

    def give_up(self, attempt: StagedAttempt) -> None:
        """Lets the job leave COMPLETING, although its files are still unsaved."""
        self.completing_marker(attempt).unlink(missing_ok=True)
        with suppress(FileNotFoundError, ValueError):
            whose = json.loads((marker := self.unsaved_marker(attempt)).read_bytes())
            marker.write_text(json.dumps(whose | {"is_given_up": True}))


def _identity(tier: str) -> list[int] | None:
    with suppress(OSError):
        return [(found := os.stat(tier)).st_dev, found.st_ino]
    return None


@dataclass(frozen=True, slots=True)
class StepNote:
    """The note that the SPANK plugin leaves for each step, in a folder that only root can write to.

    `JOB.PID` is made as the step starts, with a line each for the format, the uid, the node, the
    time, and the job's cgroup. Further parts each follow a form feed and their name: a batch step's
    `plan`, and at its `end` the cgroup's files. The note is then renamed to `JOB.PID.ended`.
    """

    job_id: int
    stepd: int
    uid: int
    node: str
    began: int
    cgroup: str
    last_readings: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "StepNote":
        """Raises ValueError for a note that is still being written."""
        job_id, stepd = path.name.split(".")[:2]
        head, *files = path.read_text().split("\f")
        version, uid, node, began, cgroup, _ = head.split("\n")
        if version != "1":
            raise ValueError(f"format {version}")
        readings = dict(file.partition("\n")[::2] for file in files)
        return cls(int(job_id), int(stepd), int(uid), node, int(began), cgroup, readings)
