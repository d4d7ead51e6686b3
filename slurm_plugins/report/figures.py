"""What a report holds. docs/reports.md defines each figure."""

from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, Literal, Self

from slurm_plugins.report.question import Question

MB_SECONDS_A_GB_HOUR = 1024 * 3600
GROUPINGS = ("user", "account", "partition")
UNKNOWN, OTHERS = "(unknown)", "(others)"
DECIMALS = 6
DERIVED = ("saved_gb_hours", "waste_removed", "killed", "oom_rate", "would_oom_rate")

Step = Literal["hour", "day", "week", "month", "year"]


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


@dataclass(frozen=True, slots=True)
class Tally:
    """Sums over some jobs. Amounts of memory are over all of a job's nodes."""

    jobs: int = 0
    unmeasured: int = 0
    asked_gb_hours: float = 0.0
    given_gb_hours: float = 0.0
    """With what jobs grew into, and the attempts that a cut killed."""
    used_gb_hours: float = 0.0

    enforced: int = 0
    cut: int = 0
    raised: int = 0
    rescued: int = 0
    rescued_late: int = 0
    not_rerun: int = 0
    lost_gb_hours: float = 0.0
    lost_cpu_hours: float = 0.0
    lost_hours: float = 0.0

    observed: int = 0
    would_cut: int = 0
    would_kill: int = 0
    would_save_gb_hours: float = 0.0

    gpu_moved: int = 0
    gpu_killed: int = 0
    gpu_moved_hours: float = 0.0
    vram_saved_gb_hours: float = 0.0

    staged: int = 0
    staged_in_gb: float = 0.0
    cached_gb: float = 0.0
    staged_out_gb: float = 0.0
    staging_hours: float = 0.0
    unstaged_directories: int = 0
    unsaved_directories: int = 0

    grew: int = 0
    grown_gb_hours: float = 0.0
    waited: int = 0
    waited_hours: float = 0.0
    would_grow: int = 0
    rerun_failed: int = 0

    staging_saved_hours: float = 0.0
    would_stage: int = 0
    would_stage_saving_hours: float = 0.0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def saved_gb_hours(self) -> float:
        return self.asked_gb_hours - self.given_gb_hours

    @property
    def waste_gb_hours(self) -> float:
        return max(self.asked_gb_hours - self.used_gb_hours, 0)

    @property
    def waste_removed(self) -> float:
        return share(self.saved_gb_hours, self.waste_gb_hours)

    @property
    def killed(self) -> int:
        return self.rescued + self.rescued_late + self.rerun_failed + self.not_rerun

    @property
    def oom_rate(self) -> float:
        """A rescued job is counted in `enforced` only once its rerun has ended."""
        return share(self.killed, max(self.enforced, self.killed))

    @property
    def would_oom_rate(self) -> float:
        return share(self.would_kill, self.observed)

    def as_json(self) -> dict[str, float]:
        return asdict(self) | {name: round(getattr(self, name), DECIMALS) for name in DERIVED}


@dataclass(frozen=True, kw_only=True)
class SavingsReport:
    question: Question
    oom_budget: float
    total: Tally
    groups: dict[str, dict[str, Tally]]
    """For each of GROUPINGS, each name's tally, the largest saving first."""
    left_alone: dict[str, Tally]
    """By the reason's name, as `sfit explain --json` gives it."""
    step: Step
    course: dict[int, Tally]
    """By the start of each `step`, from the first with a job to the last."""
    peaks: dict[str, list[int]]
    """Jobs `cut` and that we `would_cut`, by the tenth of that size that they used, or over it."""
    ends: tuple[int, int] | None
    """Of the first job and the last. If the period has none, of those outside it."""

    def shortened(self, most: int) -> Self:
        """With at most so many names in each grouping, and the rest summed as one."""

        def fold(tallies: dict[str, Tally]) -> dict[str, Tally]:
            rows = list(tallies.items())
            if len(rows) <= most + 1:
                return tallies
            return dict(rows[:most]) | {OTHERS: sum((row[1] for row in rows[most:]), Tally())}

        return replace(self, groups={by: fold(tallies) for by, tallies in self.groups.items()})

    def as_json(self) -> dict[str, Any]:
        def rows(key: str, tallies: dict[Any, Tally]) -> list[dict[str, Any]]:
            return [{key: name, **tally.as_json()} for name, tally in tallies.items()]

        return {
            **self.question.model_dump(),
            "oom_budget": self.oom_budget,
            "total": self.total.as_json(),
            **{f"by_{by}": rows(by, tallies) for by, tallies in self.groups.items()},
            "left_alone": rows("reason", self.left_alone),
            "step": self.step,
            "by_step": rows("start", self.course),
            "peaks": self.peaks,
        }
