"""The files that the SPANK plugin and the agent share for growing jobs. Only root sees them.

growth/lock            locked by the agent or its stand-in, which writes its pid and the time there
growth/wake            a FIFO, for the name of a job's folder, or the pid of any job's last step
growth/probe           the id of the last boot in which the kernel passed its probe
growth/environment     the agent's PATH and SLURM_CONF, by which a stand-in finds Slurm
growth/booked.NODE     there while the node may have a gate or holders
growth/jobs/JOB.PID/   made by the job's batch step:
    job                a line each for the format and the fields of `JobNote`
    answers            locked while the batch step lives. The agent writes `start` or `refused`,
                       and once the job may end, a second line, for its stderr
    step.PID           one for each step
    ended, failed      the script has ended
    frozen             the agent or a guard has frozen a step
    state              the agent's `GrowthState`, as JSON
"""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from staging.descriptors import opened, try_lock

FOLDER = "growth"


@dataclass(frozen=True)
class JobNote:
    """What the plugin says of a job as it starts."""

    job_id: int
    booked_mb: int
    request_mb: int
    name: str
    """`12`, or `12_3`."""
    node: str
    uid: int
    began: int
    deadline: int
    """0 with no time limit."""
    cgroup: str
    """Empty unless cgroup v2 limits the job's memory."""
    swap_bytes: int
    """What the uncut job could swap, or -1 for any amount."""
    delay_s: int = 0
    """How long the job's start was delayed by waiting for slurmctld."""

    @classmethod
    def parse(cls, text: str) -> "JobNote":
        version, cut, name, node, uid, began, deadline, cgroup, swap, delay, _ = text.split("\n")
        if version != "1":
            raise ValueError(f"format {version}")
        job_id, asked, given, booked = map(int, cut.split(":")[:4])
        times = int(began), int(deadline)
        request = booked * asked // given
        return cls(
            job_id, booked, request, name, node, int(uid), *times, cgroup, int(swap), int(delay)
        )


@dataclass
class GrowthState:
    """What the agent knows of a job. It is kept on disk, for the next agent after a restart."""

    backed_mb: int = 0
    most_backed_mb: int = 0
    most_used_mb: int = 0
    waited_s: float = 0
    """Not counting the current wait."""
    waiting_since: float = 0
    repaid_minutes: int = 0
    stopped: list[int] = field(default_factory=list)
    """The processes that polling has sent SIGSTOP."""
    was_killed: bool = False
    """It got past its throttle, and the node ran out of memory."""
    is_dismissed: bool = False


class JobFolder:
    """One growing job's folder, growth/jobs/JOB.PID."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def note(self) -> JobNote:
        return JobNote.parse((self.path / "job").read_text())

    def state(self) -> GrowthState:
        with suppress(FileNotFoundError, ValueError):
            return GrowthState(**json.loads((self.path / "state").read_text()))
        return GrowthState(waited_s=self.note().delay_s)

    def save(self, state: GrowthState) -> None:
        """Errors are ignored: a full disk must not stop a job.

        Only a later agent misses the state.
        """
        with suppress(OSError):
            (draft := self.path / "state.new").write_text(json.dumps(asdict(state)))
            draft.replace(self.path / "state")

    def answer(self, *lines: str) -> None:
        with opened(self.path / "answers", os.O_WRONLY) as file:
            os.write(file, "".join(f"{line}\n" for line in lines).encode())

    def is_alive(self) -> bool:
        """Whether the job's batch step is still running."""
        with suppress(FileNotFoundError), opened(self.path / "answers", os.O_RDONLY) as file:
            return not try_lock(file, shared=True)
        return False

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def steps(self) -> list[int]:
        """The pid of each step's slurmstepd."""
        return [int(name[5:]) for name in os.listdir(self.path) if name.startswith("step.")]

    def forget_step(self, stepd: int) -> None:
        (self.path / f"step.{stepd}").unlink(missing_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def jobs_here(spool_dir: Path) -> list[int]:
    """The cut jobs that can grow on this host now."""
    folders = (spool_dir / FOLDER / "jobs").glob("*")
    return sorted(
        int(path.name.partition(".")[0]) for path in folders if JobFolder(path).is_alive()
    )
