"""The page of `sfit replay --html`."""

from collections.abc import Callable
from operator import attrgetter
from pathlib import PurePath

from predictor import Job
from slurm_plugins.printable import printable
from slurm_plugins.report import charts, replay
from slurm_plugins.report.html import TEMPLATES
from slurm_plugins.report.replay import BudgetCurve, ReplayReport

REPLAY_NAMES_SHOWN, LONGEST_NAME = 8, 50
TIME_SLICES = 240


def replay_page(report: ReplayReport, curve: BudgetCurve) -> str:
    totals = {name: report.running_total(name, TIME_SLICES) for name in ("asked", "given", "used")}
    outcomes = {budget: (one.waste_removed, one.oom_rate) for budget, one in curve.scores.items()}
    groupings: dict[str, Callable[[Job], str | None]] = {
        "User": attrgetter("user"),
        "Account": attrgetter("account"),
        "Job name": replay.name_family,
    }
    return TEMPLATES.get_template("replay.html").render(
        report=report,
        total=report.default_rules,
        curve=curve,
        replay=replay,
        file=printable(PurePath(report.workload.name).name),
        timeline=charts.timeline(totals, *report.period),
        budget_bars=charts.budget_bars(outcomes, report.settings.oom_budget),
        savers={by: report.best_savers(name, REPLAY_NAMES_SHOWN) for by, name in groupings.items()},
        shortened=_shortened,
    )


def _shortened(name: str) -> str:
    """Workflows' names differ at the end, so a long one loses its start."""
    tail = name[-LONGEST_NAME:]
    return name if tail == name else f"…{tail[max(tail.find(':'), 0) :]}"
