"""Show or set whether slurmfit changes jobs.

The modes are:
  off       Change no job, and give pending jobs their own requests back.
  observe   Record what slurmfit would do, and change no job.
  advise    Also tell users what they could ask for.
  enforce   Book less memory for jobs that need less than they ask for.
  default   Go back to the mode in slurmfit.toml.
"""

import time

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError

MODES = ("off", "observe", "advise", "enforce", "default")
# After this long the service has stopped cutting, and the last job that it cut is in the queue.
SERVICE_LAG_S = 0.6


def define(parser: Parser) -> None:
    parser.option("mode", "MODE", "Without it, the mode is only shown.", nargs="?", choices=MODES)
    parser.option("--reason", "TEXT", "Why, for the audit log.", default="")


def run(args: CommandLine) -> None:
    answer = args.as_admin(action="mode", mode=args.mode, reason=args.reason)
    lines, failed = [f"The mode is {answer['mode']}."], list[str]()
    if answer["mode"] != answer["configured"]:
        lines.append(f"slurmfit.toml says {answer['configured']}; sfit mode default returns to it.")
    elif args.mode not in (None, "default", answer["mode"]):
        lines.append("slurmfit.toml says off, and only an edit of that file can change that.")
    if args.mode == "off":
        answer["running"], failed = _restore()
        lines.append(
            "Pending jobs have their own requests back. Running jobs that slurmfit changed, "
            f"which can still grow or be rescued: {answer['running']}."
        )
    if failed:
        raise SfitError(f"the mode is off, but {'; '.join(failed[:3])}")
    args.show(answer, lines)


def _restore() -> tuple[int, list[str]]:
    """Restores pending jobs, in case the service is down.

    Returns how many changed jobs are running, and the failures for jobs that are still pending.
    """
    from slurm_plugins.controller import restore_request
    from slurm_plugins.slurm import queue

    time.sleep(SERVICE_LAG_S)
    restore_request.restore_pending(queue.jobs())
    jobs = [job for job in queue.jobs() if restore_request.is_changed(job)]
    return sum(not job.is_pending for job in jobs), restore_request.restore_pending(jobs)[1]
