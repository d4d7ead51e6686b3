"""What a report holds. docs/design/formats.md defines each figure."""

from dataclasses import asdict, astuple, dataclass, replace
from typing import Any, Literal, NamedTuple, Self

from slurm_plugins.report.query import Question

MB_SECONDS_A_GB_HOUR = 1024 * 3600
GROUPINGS = ("user", "account", "partition")
UNKNOWN, OTHERS = "(unknown)", "(others)"
DECIMALS = 6
# A shorter wait for memory is not counted as one.
NOTICED_WAIT_S = 1
DERIVED = ("saved_gb_hours", "waste_removed", "killed", "oom_rate", "would_oom_rate", "delay_rate")

Step = Literal["hour", "day", "week", "month", "year"]


def share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


class Budgets(NamedTuple):
    """The shares of jobs that a cut may kill, and that a wait for memory may delay."""

    oom: float
    delay: float


@dataclass(frozen=True, slots=True)
class QueueFigures:
    """Waits in the queue, and stranded cores. None is unknown."""

    median_wait_s: float | None = None
    p95_wait_s: float | None = None
    core_hours: float | None = None
    """Of the nodes in service, while sfit serve was counting."""
    stranded_core_hours: float | None = None


@dataclass(frozen=True, slots=True)
class Totals:
    """The sums over a set of jobs. Amounts of memory cover all of a job's nodes."""

    jobs: int = 0
    unmeasured: int = 0
    asked_gb_hours: float = 0.0
    given_gb_hours: float = 0.0
    """Includes the memory that jobs grew into, and the runs that a cut killed."""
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

    delayed: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def saved_gb_hours(self) -> float:
        return self.asked_gb_hours - self.given_gb_hours

    @property
    def possible_gb_hours(self) -> float:
        """What would have been given if the observed jobs had been in enforce mode too."""
        return self.given_gb_hours - self.would_save_gb_hours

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
    def delay_rate(self) -> float:
        return share(self.delayed, max(self.enforced, self.delayed))

    @property
    def would_oom_rate(self) -> float:
        return share(self.would_kill, self.observed)

    @property
    def is_only_observed(self) -> bool:
        """No job was changed, so the report can only say what enforce mode would have done."""
        return bool(self.observed) and not (self.cut or self.raised or self.gpu_moved)

    def as_json(self) -> dict[str, float]:
        return asdict(self) | {name: round(getattr(self, name), DECIMALS) for name in DERIVED}


@dataclass(frozen=True, kw_only=True)
class SavingsReport:
    """All the figures of `sfit report`, from which its text, CSV, JSON and page are made."""

    question: Question
    budgets: Budgets
    total: Totals
    queue: QueueFigures
    groups: dict[str, dict[str, Totals]]
    """For each of GROUPINGS, the totals of each name, with the largest saving first."""
    left_alone: dict[str, Totals]
    """By the reason's name, as `sfit explain --json` gives it."""
    step: Step
    course: dict[int, Totals]
    """The totals of each `step`, by its start in Unix seconds. Steps with no job are included."""
    queue_course: dict[int, QueueFigures]
    peaks: dict[str, list[int]]
    """For `cut` and `would_cut`: the jobs whose peak was in each tenth of the cut, or above it."""
    ends: tuple[int, int] | None
    """When the first and the last job ended. If the period has no jobs, any stored ones count."""

    def shortened(self, most: int) -> Self:
        """Keeps the first `most` names of each grouping, and sums the rest as OTHERS."""

        def shorten(by_name: dict[str, Totals]) -> dict[str, Totals]:
            rows = list(by_name.items())
            if len(rows) <= most + 1:
                return by_name
            return dict(rows[:most]) | {OTHERS: sum((row[1] for row in rows[most:]), Totals())}

        return replace(self, groups={by: shorten(by_name) for by, by_name in self.groups.items()})

    def as_json(self) -> dict[str, Any]:
        def rows(key: str, by_name: dict[Any, Totals]) -> list[dict[str, Any]]:
            return [{key: name, **totals.as_json()} for name, totals in by_name.items()]

        return {
            **self.question.model_dump(),
            "oom_budget": self.budgets.oom,
            "delay_budget": self.budgets.delay,
            "total": self.total.as_json(),
            "queue": asdict(self.queue),
            **{f"by_{by}": rows(by, by_name) for by, by_name in self.groups.items()},
            "left_alone": rows("reason", self.left_alone),
            "step": self.step,
            "by_step": [
                row | asdict(self.queue_course[row["start"]]) for row in rows("start", self.course)
            ],
            "peaks": self.peaks,
        }
