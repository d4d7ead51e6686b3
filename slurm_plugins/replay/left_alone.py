"""Which past jobs the default rules would not have cut, as far as their records show."""

import re

from slurm_plugins.controller.reasons import Reason
from slurm_plugins.controller.script_rules import reason_in_script
from slurm_plugins.slurm.accounting import Attempt, parse_submit_line

DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)
NO_MEMORY = re.compile(r"0+[KMGT]?B?", re.IGNORECASE)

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
OPTIONS = {
    "--exclusive": Reason.EXCLUSIVE,
    "--deadline": Reason.DEADLINE,
    "--reservation": Reason.RESERVATION,
    "--mem-update": Reason.MEM_UPDATE,
}


def label(reason: Reason) -> str:
    return LABELS.get(reason, reason.value)


def reason_in_record(attempt: Attempt) -> Reason | None:
    job = attempt.job
    options = _options(attempt)
    if "+" in job.job_id:
        return Reason.HETEROGENEOUS
    if not attempt.is_batch:
        return Reason.INTERACTIVE
    if NO_MEMORY.fullmatch(options.get("--mem", "")):
        return Reason.ALL_MEMORY
    if named := OPTIONS.keys() & options:
        return OPTIONS[min(named)]
    if reason := reason_in_script(job.script or attempt.submit_line.partition(" --wrap")[2]):
        return reason
    may_rerun = "--requeue" in options and "--no-requeue" not in options
    return Reason.SEVERAL_NODES if (job.nodes or 1) > 1 and not may_rerun else None


def _options(attempt: Attempt) -> dict[str, str]:
    """The script's #SBATCH lines, overruled by the command line."""
    directives = " ".join(DIRECTIVE.findall(attempt.job.script or "")).split()
    in_script = parse_submit_line(" ".join(["sbatch", *directives])).options
    return {**in_script, **parse_submit_line(attempt.submit_line).options}
