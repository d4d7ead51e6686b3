"""Checks of the cluster's own settings, as slurmctld now runs with them."""

import math
from collections.abc import Iterator

from slurm_plugins.errors import SlurmError
from slurm_plugins.setup import wiring
from slurm_plugins.setup.doctor.probes import RECONFIGURE, Finding, HostProbes, note, ok, problem
from slurm_plugins.setup.install_plan import some_of
from slurm_plugins.setup.installing import Install, InstallOptions
from slurm_plugins.slurm import commands
from slurm_plugins.slurm.site import Counted

# cron sweeps each minute, and can rescue only a job that slurmctld still remembers.
LEAST_JOB_AGE_S = 120
ONLY_BY_CONSENT = "so only jobs with --requeue, or an override's --allow-rerun, are cut"


def accounting(probes: HostProbes) -> Iterator[Finding]:
    running = probes.running
    if "slurmdbd" not in running.value("AccountingStorageType"):
        fix = "Run slurmdbd, and set AccountingStorageType=accounting_storage/slurmdbd."
        yield problem("Jobs are not stored by slurmdbd, so there is nothing to learn from.", fix)
        return
    try:
        commands.run("sacct", "--allusers", "--allocations", "--starttime=now", "--format=JobID")
    except SlurmError as error:
        yield problem(f"{error}.", "Start slurmdbd, and see its log.")
        return
    if running.value("JobAcctGatherType", "none").endswith("none"):
        fix = "Set JobAcctGatherType=jobacct_gather/cgroup, and restart Slurm's daemons."
        yield problem("Slurm does not measure jobs, so accounting has no peaks.", fix)
    elif "job_script" not in running.value("AccountingStoreFlags"):
        says = "Slurm stores no scripts, so a job that the service missed is matched by name only."
        yield note(says, f"Add job_script to AccountingStoreFlags, and {RECONFIGURE}.")
    else:
        yield ok("slurmdbd answers, and stores peaks and scripts.")


def peaks(probes: HostProbes) -> Iterator[Finding]:
    counted = probes.site.counted
    if probes.running.value("JobAcctGatherType", "none").endswith("none"):
        return
    says = f"A job's MaxRSS is {counted.value}."
    status = probes.service if isinstance(probes.service, dict) else {}
    if status.get("agents") and status["agents"] == status["nodes"]:
        yield ok(f"{says} Each node's agent measures its jobs too.")
    elif counted is Counted.CACHE:
        fix = "Keep the agent on every node: it measures peaks without the cache."
        yield note(f"{says} That includes the page cache, so jobs that read much look full.", fix)
    else:
        every = probes.running.value("JobAcctGatherFrequency")
        yield ok(f"{says} It is sampled (JobAcctGatherFrequency={every}), so spikes can be missed.")


def enforcement(probes: HostProbes) -> Iterator[Finding]:
    site = probes.site
    unscheduled = [name for name, one in site.partitions.items() if not one.schedules_memory]
    if site.polls_memory and not site.kills_leave_a_sign:
        says = "OverMemoryKill's kills show only in slurmd's log, which is off, so no job is cut."
        yield problem(says, "Set SlurmdLogFile, and restart slurmd.")
    elif site.polls_memory:
        fix = "To let jobs grow, enforce memory by cgroup v2 in place of OverMemoryKill."
        yield note(f"OverMemoryKill ends a job at its booking, {ONLY_BY_CONSENT}.", fix)
    elif not site.enforces_memory:
        yield ok("Slurm does not enforce memory, so cut jobs grow by polling. None is rerun.")
    elif probes.running.value("CgroupPlugin") == "cgroup/v1":
        fix = "To let jobs grow, move the nodes to cgroup v2."
        yield note(f"cgroup v1 cannot pause a job that outgrows its cut, {ONLY_BY_CONSENT}.", fix)
    else:
        yield ok("Cgroups enforce memory. Cut jobs grow on each node that passes the kernel probe.")
    if site.limits_virtual_memory:
        says = "With VSizeFactor a cut would also limit a job's virtual memory, so no job is cut."
        yield problem(says, f"Set VSizeFactor=0, and {RECONFIGURE}.")
    if site.is_federated:
        says = "This cluster is in a federation, where a cut could not be undone, so no job is cut."
        yield problem(says, "Keep slurmfit in observe mode on a federated cluster.")
    if unscheduled:
        level = problem if len(unscheduled) == len(site.partitions) else note
        says = f"Memory is not scheduled in {some_of(unscheduled)}, so no job is cut there."
        yield level(says, "Use select/cons_tres, with SelectTypeParameters=CR_Core_Memory.")


def requeue(probes: HostProbes) -> Iterator[Finding]:
    age_s = int(probes.running.value("MinJobAge", "0").split()[0])
    if 0 < age_s < LEAST_JOB_AGE_S:
        says = f"slurmctld forgets an ended job after {age_s} s, before `sfit sweep` can rerun it."
        yield note(says, f"Set MinJobAge={LEAST_JOB_AGE_S} or more, and {RECONFIGURE}.")
    else:
        yield ok("slurmctld remembers an ended job long enough for `sfit sweep` to rerun it.")


def output(probes: HostProbes) -> Iterator[Finding]:
    host = probes.host
    if not wiring.sets_append(host.conf) or host.manifest.append_output:
        yield ok("slurmfit needs no setting of JobFileAppend.")
        return
    says = "slurm.conf has our JobFileAppend=1, which new jobs do not need"
    if why := Install(host, InstallOptions()).why_append_stays:
        yield note(f"{says}. It stays, as {why}.", "Run `sfit install` here later.")
    else:
        yield note(f"{says}.", f"Run `sfit install` here, and {RECONFIGURE}.")


def billing(probes: HostProbes) -> Iterator[Finding]:
    limits = probes.site.limits
    every = [*limits.by_qos.values(), *limits.by_association.values()]
    findings = []
    weights = {name: one.get("TRESBillingWeights", "") for name, one in probes.partitions.items()}
    if billed := [name for name, text in weights.items() if "mem=" in text.lower()]:
        says = f"Memory is billed in {some_of(billed)}: a job that grows pays only its booking."
        findings.append(note(says, "Tell whoever keeps the accounts, or exempt those partitions."))
    if any(limit.shared_mb < math.inf for limit in every):
        says = "Limits on a user's or group's memory count bookings, so growing jobs can pass them."
        findings.append(note(says, "If a limit must never be passed, exempt its QOS or account."))
    yield from findings or [ok("Memory is not billed, and no limit adds up several jobs' memory.")]
