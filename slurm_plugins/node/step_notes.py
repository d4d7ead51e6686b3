"""The notes that the SPANK plugin leaves for each step, in a folder that only root can write to.

`JOB.PID` is made as the step starts, with a line each for the format, the uid, the node, the time,
and the job's cgroup. Further parts each follow a form feed and their name: a batch step's `plan`,
and at its `end` the cgroup's files. The note is then renamed to `JOB.PID.ended`.
"""

from dataclasses import dataclass
from pathlib import Path

ENDED = ".ended"


@dataclass(frozen=True, slots=True)
class StepNote:
    job_id: int
    stepd: int
    uid: int
    node: str
    began: int
    cgroup: str
    last_readings: dict[str, str]

    @classmethod
    def read(cls, path: Path) -> "StepNote":
        """Raises ValueError for one that is still being written."""
        job_id, stepd = path.name.split(".")[:2]
        head, *files = path.read_text().split("\f")
        version, uid, node, began, cgroup, _ = head.split("\n")
        if version != "1":
            raise ValueError(f"format {version}")
        readings = dict(file.partition("\n")[::2] for file in files)
        return cls(int(job_id), int(stepd), int(uid), node, int(began), cgroup, readings)
