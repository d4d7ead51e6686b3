"""The page of `sfit replay --html`."""

from pathlib import PurePath

from slurm_plugins.printable import printable
from slurm_plugins.report import charts, replay_text
from slurm_plugins.report.html import TEMPLATES
from slurm_plugins.report.replay import ReplayReport
from slurm_plugins.report.replay_verdict import duration, is_in_doubt, saving, verdict_on

NAMES_SHOWN, LONGEST_NAME = 8, 50
GROUPINGS = {"User": "user", "Account": "account", "Job name": "family"}


def replay_page(report: ReplayReport) -> str:
    queue = report.queue
    totals = {name: report.running_total(name) for name in ("asked", "given", "used")}
    waiting = {
        ("recorded", "recorded"): queue.recorded.waiting,
        ("asked", "simulated, as asked"): queue.stock.waiting,
        ("given", "simulated, with slurmfit"): queue.ours.waiting,
    }
    return TEMPLATES.get_template("replay.html").render(
        report=report,
        queue=queue,
        total=report.default_rules,
        verdict=verdict_on(report),
        is_in_doubt=is_in_doubt(report),
        saving=saving(report),
        words=replay_text,
        duration=duration,
        file=printable(PurePath(report.workload.name).name),
        waiting=charts.courses(waiting, *queue.period),
        timeline=charts.timeline(totals, *report.period),
        savers={by: report.best_savers(column, NAMES_SHOWN) for by, column in GROUPINGS.items()},
        shortened=_shortened,
    )


def _shortened(name: str) -> str:
    """Workflows' names differ at the end, so a long one loses its start."""
    tail = name[-LONGEST_NAME:]
    return name if tail == name else f"…{tail[max(tail.find(':'), 0) :]}"
