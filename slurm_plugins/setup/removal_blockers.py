"""Finds the jobs and the unsaved files that still need slurmfit, and so delay an uninstall."""

import os
import subprocess
from collections.abc import Iterator

from slurm_plugins.controller import restore_request
from slurm_plugins.errors import SfitError
from slurm_plugins.node.growth.notes import jobs_here
from slurm_plugins.node.spool import Spool
from slurm_plugins.setup.host import Host, HostRole, own_program
from slurm_plugins.setup.install_plan import some_of
from slurm_plugins.setup.manifest import Manifest
from slurm_plugins.slurm import holders, local, queue


def stop_cutting(host: Host) -> None:
    command = [str(own_program("sfit")), "--config", str(host.config), "mode", "off"]
    done = subprocess.run(
        [*command, "--reason=sfit uninstall"], capture_output=True, errors="replace"
    )
    if done.returncode:
        raise SfitError(f"sfit mode off failed: {done.stderr.strip().removeprefix('sfit: ')}")


def restore_jobs() -> tuple[list[str], list[str]]:
    """Gives pending jobs their request back, and sweeps, since the service may be down.

    Returns what was done, and what failed.
    """
    from slurm_plugins.controller import rerun

    rescued, restored = rerun.sweep(queue.jobs()), restore_request.restore_pending(queue.jobs())
    return rescued[0] + restored[0], rescued[1] + restored[1]


def reasons_to_wait(host: Host) -> list[str]:
    waits: dict[str, list[str]] = {}
    if HostRole.CONTROLLER in host.roles:
        waits |= _on_the_cluster(host)
    if HostRole.NODE in host.roles:
        waits |= {"cut jobs on this node": _cut_here() or growing_here(host)} if not waits else {}
        if unsaved := unsaved_here(host):
            is_down = Spool(str(host.spool)).tiers_shared_with_agent() is None
            remark = ", for which you must start the agent" * is_down
            waits[f"staged jobs whose files are not saved yet{remark}"] = unsaved
    return [f"{what} ({some_of(jobs)})" for what, jobs in waits.items() if jobs]


def growing_here(host: Host) -> list[str]:
    return list(map(str, jobs_here(host.spool)))


def growing_on_the_cluster() -> list[str]:
    """A job that was cut to be rerun grows too where it can, and then may have a holder."""
    has_holders = bool(holders.all_holders())
    running = (job for job in _changed_jobs() if not job.is_pending)
    return [job.job_id for job in running if job.token.grows or has_holders]


def cut_before_the_upgrade(manifest: Manifest) -> list[str]:
    """The queued jobs that slurmfit 0.1.0 cut. A decision's id starts with its time in ms."""
    first_id = f"{int(manifest.upgraded_at * 1000):011x}"
    jobs = _changed_jobs()
    return [job.job_id for job in jobs if manifest.format == 1 or job.token.decision_id < first_id]


def unsaved_here(host: Host) -> list[str]:
    spool = Spool(str(host.spool))
    notes = [note for folder in (spool.running, spool.ended) for note in folder.glob("*")]
    notes += filter(os.path.ismount, spool.volumes.glob("*"))  # a reboot may have taken its note
    return sorted({note.name.removeprefix("job").partition(".")[0] for note in notes})


def _changed_jobs() -> list[queue.QueuedJob]:
    return [job for job in queue.jobs() if restore_request.is_changed(job)]


def _on_the_cluster(host: Host) -> dict[str, list[str]]:
    changed = _changed_jobs()
    return {
        "pending jobs to be restored": [job.job_id for job in changed if job.is_pending],
        "running jobs that are cut": [job.job_id for job in changed if not job.is_pending],
        "running jobs that are staged": list(_staged(host)),
    }


def _staged(host: Host) -> Iterator[str]:
    """Running staged jobs. Their next steps need the plugin, whose line may come from this host."""
    from slurm_plugins.store.staging_reports import StagingReports

    if host.staging.is_on and (host.state_dir / "staging.db").exists():
        reports = StagingReports(host.state_dir)
        for job_id, user in local.running_on([]).items():
            if any(row["tier"] or not row["unstaged"] for row in reports.of(user, job_id, 0, 100)):
                yield job_id


def _cut_here() -> list[str]:
    here = local.running_on(local.node_names())
    return [job.job_id for job in _changed_jobs() if job.job_id in here]
