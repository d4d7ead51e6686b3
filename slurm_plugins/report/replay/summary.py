"""A replay's report as a short table, and as JSON."""

from dataclasses import asdict
from typing import Any

from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.report.figures import share
from slurm_plugins.report.replay.report import ReplayReport
from slurm_plugins.report.replay.scoring import Score
from slurm_plugins.report.wording import amount, counted, dates, percent

HEADINGS = ("Every job, rerun", "Default rules")
LABELS = {
    Reason.SEVERAL_NODES: "on several nodes, without --requeue",
    Reason.INTERACTIVE: "srun or salloc",
    Reason.HETEROGENEOUS: "heterogeneous",
    Reason.EXCLUSIVE: "--exclusive",
    Reason.ALL_MEMORY: "--mem=0",
    Reason.DEADLINE: "--deadline",
    Reason.RESERVATION: "--reservation",
    Reason.MEM_UPDATE: "--mem-update",
    Reason.OPTED_OUT: "#SFIT off",
}


def figures(score: Score) -> dict[str, str]:
    return {
        "GB-hours asked": amount(score.asked),
        "GB-hours given": amount(score.given),
        "GB-hours used": amount(score.used),
        "Waste removed": f"{score.waste_removed:.1%}",
        "Jobs cut": f"{score.cut:,} ({score.cut_share:.0%})",
        "Jobs killed and rerun": f"{score.killed:,} ({score.oom_rate:.2%})",
    }


def as_text(report: ReplayReport) -> str:
    every_job, by_default = figures(report.every_job), figures(report.default_rules)
    rows = [("", *HEADINGS), *((name, every_job[name], by_default[name]) for name in every_job)]
    lines = [
        f"{counted(len(report.workload.jobs), 'job')}, {dates(*report.period)}. "
        f"Scored: the {report.every_job.jobs:,} that completed and were measured.",
        f"Sized at {report.at}, from no history, "
        f"with an OOM budget of {percent(report.settings.oom_budget)} of jobs.",
        "",
        *(f"{name:22}{first:>18}{second:>18}" for name, first, second in rows),
        "",
    ]
    if not report.left_alone:
        return "\n".join([*lines, "The file shows no job that the default rules leave alone."])
    lines.append("The default rules leave alone:")
    for reason, alone in report.left_alone:
        of_asked = share(alone.asked, report.every_job.asked)
        lines.append(
            f"  {label(reason)}: {counted(alone.jobs, 'job')}, {of_asked:.0%} of GB-hours asked"
        )
    return "\n".join(lines)


def as_json(report: ReplayReport) -> dict[str, Any]:
    first_start, last_end = report.period
    return {
        "jobs": len(report.workload.jobs),
        "scored": report.every_job.jobs,
        "first_start": first_start,
        "last_end": last_end,
        "at": report.at,
        "oom_budget": report.settings.oom_budget,
        "every_job": _score_as_json(report.every_job),
        "default_rules": _score_as_json(report.default_rules),
        "left_alone": {reason.name.lower(): alone.jobs for reason, alone in report.left_alone},
        "cut_from": dict(report.cut_from),
        "reading": asdict(report.workload.remarks),
    }


def _score_as_json(score: Score) -> dict[str, float]:
    return {
        "asked_gb_hours": score.asked,
        "given_gb_hours": score.given,
        "used_gb_hours": score.used,
        "cut": score.cut,
        "killed": score.killed,
        "waste_removed": score.waste_removed,
        "oom_rate": score.oom_rate,
        "oom_rate_of_cut": share(score.killed, score.cut),
        "cut_share": score.cut_share,
        "slack": 1 - share(score.used, score.given),
    }


def label(reason: Reason) -> str:
    return LABELS.get(reason, reason.value)
