"""Which past jobs the default rules would not have cut, as far as their records show."""

import re

from slurm_plugins.controller.reasons import Reason
from slurm_plugins.controller.script_rules import reason_in_script
from slurm_plugins.slurm.accounting import Attempt, parse_submit_line

NEXTFLOW_NAME = re.compile(r"nf-|NFCORE_")
NEXTFLOW_WORKDIR = re.compile(r"/[0-9a-f]{2}/[0-9a-f]{30}/?$")
NEXTFLOW_SCRIPT = re.compile(r"NEXTFLOW TASK|\bnxf_main\b|\.command\.run\b")
DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)
NO_MEMORY = re.compile(r"0+[KMGT]?B?", re.IGNORECASE)

LABELS = {
    Reason.NO_REQUEUE: "cannot be requeued (Nextflow, --no-requeue)",
    Reason.INTERACTIVE: "srun or salloc",
    Reason.HETEROGENEOUS: "heterogeneous",
    Reason.EXCLUSIVE: "--exclusive",
    Reason.ALL_MEMORY: "--mem=0",
    Reason.MEM_PER_GPU: "--mem-per-gpu",
    Reason.STEP_MEMORY: "steps name their own memory",
    Reason.SUBMITS_JOBS: "the script calls sbatch",
    Reason.TRUNCATES_OUTPUT: "--open-mode=truncate",
    Reason.OPTED_OUT: "#SFIT off",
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
    if "--no-requeue" in options or _is_from_nextflow(attempt):
        return Reason.NO_REQUEUE
    if options.get("--exclusive") == "":  # =user and =mcs share a node's memory as usual
        return Reason.EXCLUSIVE
    if NO_MEMORY.fullmatch(options.get("--mem", "")):
        return Reason.ALL_MEMORY
    if "--mem-per-gpu" in options:
        return Reason.MEM_PER_GPU
    if options.get("--open-mode", "").startswith("t"):
        return Reason.TRUNCATES_OUTPUT
    return reason_in_script(job.script or attempt.submit_line.partition(" --wrap")[2])


def _options(attempt: Attempt) -> dict[str, str]:
    """The script's #SBATCH lines, overruled by the command line."""
    directives = " ".join(DIRECTIVE.findall(attempt.job.script or "")).split()
    in_script = parse_submit_line(" ".join(["sbatch", *directives])).options
    return {**in_script, **parse_submit_line(attempt.submit_line).options}


def _is_from_nextflow(attempt: Attempt) -> bool:
    """Its --no-requeue is in a wrapper script, which few records have."""
    job = attempt.job
    return bool(
        NEXTFLOW_NAME.match(job.name or "")
        or NEXTFLOW_WORKDIR.search(job.workdir or "")
        or NEXTFLOW_SCRIPT.search(f"{attempt.submit_line}\n{job.script or ''}")
    )
