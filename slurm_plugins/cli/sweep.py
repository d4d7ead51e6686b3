"""Clean up after slurmfit, even while the service is down.

It gives jobs that slurmfit requeued their own requests back, and releases them.
It also removes holder jobs and node reservations that are no longer needed.
"""

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError, SlurmError


def define(parser: Parser) -> None:
    parser.option("--ending", "JOBID", "For EpilogSlurmctld: only this job, which is ending.")


def run(args: CommandLine) -> None:
    from slurm_plugins.controller import rerun
    from slurm_plugins.slurm import holders, queue

    if args.ending:
        for job in queue.jobs(args.ending):
            rerun.requeue_if_killed(job, rerun.ACCOUNTING_LAG_S)
        return
    done, failed = rerun.sweep(queue.jobs())
    try:
        done += holders.remove_leftovers()
    except SlurmError as error:
        failed.append(f"some holder jobs or node reservations may be left: {error}")
    args.show({"done": done, "failed": failed}, done)
    if failed:
        raise SfitError("; ".join(failed))
