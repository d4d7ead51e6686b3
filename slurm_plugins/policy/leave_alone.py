"""Every rule that leaves a job as it was submitted. The service and replay both use them.

A job may be cut if it can grow in place, or if we may rerun it.
"""

import math
import re
from collections.abc import Collection
from enum import Enum
from functools import lru_cache

from slurm_plugins.config import Mode
from slurm_plugins.policy.node_fit import could_run, may_get_one_node
from slurm_plugins.policy.overrides import Terms
from slurm_plugins.policy.script_text import OPT_OUT
from slurm_plugins.policy.submission import Submission
from slurm_plugins.slurm.gres import GpuRequest
from slurm_plugins.slurm.limits import Limit
from slurm_plugins.slurm.site import Memory, Site
from slurm_plugins.slurm.token import Per

# Slurm shows neither option to job_submit.lua. Our plugin in sbatch reads the command line.
DEADLINE = re.compile(r"^#SBATCH\b.*--dea", re.MULTILINE)
MEM_UPDATE = re.compile(r"^#SBATCH\b.*--mem-u", re.MULTILINE)


class Reason(Enum):
    """Why a job is left alone. Its name is stored, and its sentence is for the job's owner."""

    OPTED_OUT = "you opted out, with `#SFIT off` or SFIT=off"
    INTERACTIVE = "srun and salloc jobs are not sized"
    HETEROGENEOUS = "heterogeneous jobs are not sized"
    SCRONTAB = "a scrontab job's request cannot be restored"
    EXCLUSIVE = "it asks for whole nodes (--exclusive)"
    ALL_MEMORY = "it takes all of a node's memory (--mem=0, or no request and no default)"
    DEADLINE = "it has a --deadline, which a wait for memory or a rerun could make it miss"
    RESERVATION = "it runs in a reservation, which could end during a wait for memory or a rerun"
    MEM_UPDATE = "it has --mem-update, so Slurm will lower its memory while it runs"
    OVERSIZED = "its script or arguments are over 64 KiB, too long to read during sbatch"
    NEVER_FITS = "no nodes or limits that apply to it allow this request"
    ABOVE_MAX_MEM_PER_CPU = "it is above MaxMemPerCPU, so a cut would also take CPUs away"
    WHOLE_NODE_PARTITION = "its partition hands out whole nodes, or does not schedule memory"
    UNCLEAR_GPUS = "it has --mem-per-gpu with GPUs of several types, or by socket or task count"
    DEFAULT_PER_GPU = "its memory comes from DefMemPerGPU"
    SEVERAL_DEFAULTS = "it names several partitions and no memory, so its default is not yet known"
    VSIZE_FACTOR = "this cluster has VSizeFactor, so a cut would also limit its virtual memory"
    FEDERATION = "this cluster is in a federation, where a cut could not always be undone"
    UNGUARDED = "a node of its partition has not shown a working plugin, which a cut job needs"
    OFF = "the admin has turned slurmfit off"
    EXEMPT = "the admin has exempted it"
    PAUSED = "cutting is paused, after too many rescues"
    UNKNOWN_PARTITION = "slurmfit has not read its partition's settings yet"

    # The job could not grow, and may not be rerun.
    SEVERAL_NODES = "a job on several nodes cannot grow; add --requeue if it is safe to rerun"
    CANNOT_GROW = "jobs cannot grow on its partition's nodes; add --requeue if it is safe to rerun"
    NO_CONSENT = "too small a GPU would mean a rerun; add --requeue if that is safe"
    NO_REQUEUE = "it may need a rerun, and has --no-requeue or JobRequeue=0; --requeue allows one"
    KILLS_UNSEEN = "it cannot grow, and Slurm here would not stop it at a cut, or not say so"
    RETRY = "it may be the retry of a job that we cut"

    # Found only in stored decisions.
    MEM_PER_GPU = "it asks for memory by the GPU (--mem-per-gpu)"
    STEP_MEMORY = "its steps name their own memory, and srun refuses a step larger than its job"
    SUBMITS_JOBS = "it calls sbatch, so a rerun would submit those jobs twice"
    TRUNCATES_OUTPUT = "a rerun would erase its output (--open-mode=truncate, or JobFileAppend=0)"
    NOT_ENFORCED = "this cluster does not enforce memory limits, so a cut could harm other jobs"


def request_of(job: Submission, site: Site) -> Memory | None:
    """What the job would get from stock Slurm, in the form in which it would get it."""
    if job.memory or len(job.partitions) != 1:
        return job.memory
    (settings,) = job.partitions.values()
    return (settings.default_memory or site.default_memory) if settings else None


def reason_to_leave_alone(job: Submission, site: Site) -> Reason | None:
    """What rules out any cut, whether the job would grow or be rerun."""
    return reason_not_to_change(job, site) or _reason_not_to_cut(job, site)


def reason_not_to_change(job: Submission, site: Site) -> Reason | None:
    """What rules out a smaller GPU too."""
    if job.opted_out:
        return Reason.OPTED_OUT
    if job.scrontab:  # first, since Slurm describes one as a heterogeneous job's first component
        return Reason.SCRONTAB
    if job.heterogeneous:  # before the script: only the first component has one
        return Reason.HETEROGENEOUS
    if job.script is None:
        return Reason.INTERACTIVE
    if job.oversized:
        return Reason.OVERSIZED
    if job.exclusive:
        return Reason.EXCLUSIVE
    if (reason := reason_in_script(job.script)) not in (None, Reason.MEM_UPDATE):
        return reason
    if job.has_deadline:
        return Reason.DEADLINE
    if job.has_reservation:
        return Reason.RESERVATION
    if site.is_federated:
        return Reason.FEDERATION
    return _reason_in_partitions(job, site)


@lru_cache(maxsize=256)
def reason_in_script(script: str) -> Reason | None:
    """A false alarm only costs a saving."""
    if OPT_OUT.search(script):
        return Reason.OPTED_OUT
    if DEADLINE.search(script):
        return Reason.DEADLINE
    return Reason.MEM_UPDATE if MEM_UPDATE.search(script) else None


def reason_to_hold_back(terms: Terms, partitions: Collection[str], site: Site) -> Reason | None:
    """What may change while a job waits."""
    if terms.mode is Mode.OFF:
        return Reason.OFF
    if terms.exempt:
        return Reason.EXEMPT
    if terms.paused:
        return Reason.PAUSED
    return None if site.unguarded_partitions.isdisjoint(partitions) else Reason.UNGUARDED


def reason_not_to_grow(job: Submission, site: Site) -> Reason | None:
    """For a job with no reason to be left alone.

    Slurm may put `-n 4` on one node or on several. We count on one if a node is large enough:
    otherwise the job is given back before its script begins, and gets its own request.
    """
    if not may_get_one_node(job, site):
        return Reason.SEVERAL_NODES
    # A job that is given back gets its memory from an admin, and so is exempt from limits on it.
    if not job.nodes_are_fixed and limit_on(job, site).shared_mb < math.inf:
        return Reason.SEVERAL_NODES
    return None if can_grow_in(job.partitions, site) else Reason.CANNOT_GROW


def can_grow_in(partitions: Collection[str], site: Site) -> bool:
    return not site.polls_memory and site.no_growth_partitions.isdisjoint(partitions)


def reason_not_to_risk_a_kill(
    job: Submission, site: Site, terms: Terms, no_growth: Reason, is_retried: bool
) -> Reason | None:
    """For a job that cannot grow, for the reason `no_growth`."""
    refusal = None if is_retried else reason_not_to_rerun(job, site, terms.allow_rerun)
    if refusal is Reason.NO_REQUEUE and no_growth is Reason.CANNOT_GROW:
        return refusal
    if refusal:
        return no_growth
    return None if site.enforces_memory and site.kills_leave_a_sign else Reason.KILLS_UNSEEN


def reason_not_to_rerun(job: Submission, site: Site, admin_allows: bool) -> Reason | None:
    """JobRequeue=1 is no consent: it is Slurm's default, and says nothing about the script."""
    if not may_requeue(job, site):
        return Reason.NO_REQUEUE
    return None if job.requeue or admin_allows else Reason.NO_CONSENT


def may_requeue(job: Submission, site: Site) -> bool:
    return site.requeues if job.requeue is None else job.requeue


def limit_on(job: Submission, site: Site) -> Limit:
    qos_names = [job.qos, *(site.partitions[name].qos for name in job.partitions)]
    return site.limits.tightest(job.user, job.account, qos_names)


def obstacle_to(request: Memory, job: Submission, site: Site) -> Reason | None:
    """Why Slurm would not run this job at this size, just as it is, in all of its partitions."""
    gpus_a_node = math.ceil(job.gpus / job.least_nodes)
    shares = {Per.NODE: 1, Per.CPU: job.least_cpus_a_node, Per.GPU: gpus_a_node}
    node_mb = request.mb * shares[request.per]
    job_mb = request.mb * {Per.CPU: job.cpus, Per.GPU: job.gpus}.get(request.per, job.least_nodes)
    if job.nodes_are_fixed:
        node_mb = max(node_mb, math.ceil(job_mb / job.least_nodes))
    cpu_mb = request.mb if request.per is Per.CPU else node_mb / job.least_cpus_a_node
    limit = limit_on(job, site)
    if node_mb > limit.node_mb or job_mb > min(limit.job_mb, limit.shared_mb):
        return Reason.NEVER_FITS
    for name, settings in job.partitions.items():
        most = (settings and settings.max_memory) or site.max_memory
        if most and most.per is Per.CPU and cpu_mb > most.mb:
            return Reason.ABOVE_MAX_MEM_PER_CPU
        if most and most.per is Per.NODE and node_mb > most.mb:
            return Reason.NEVER_FITS
        placed = Memory(Per.NODE, node_mb) if request.per is Per.GPU else request
        if not could_run(job, placed, site.partitions[name].nodes):
            return Reason.NEVER_FITS
    return None


def _reason_in_partitions(job: Submission, site: Site) -> Reason | None:
    for name, settings in job.partitions.items():
        if settings and settings.whole_nodes:
            return Reason.WHOLE_NODE_PARTITION
        if settings is None or name not in site.partitions:
            return Reason.UNKNOWN_PARTITION
        if not site.partitions[name].schedules_memory:
            return Reason.WHOLE_NODE_PARTITION
    return None


def _reason_not_to_cut(job: Submission, site: Site) -> Reason | None:
    if site.limits_virtual_memory:
        return Reason.VSIZE_FACTOR
    if job.has_mem_update or reason_in_script(job.script or "") is Reason.MEM_UPDATE:
        return Reason.MEM_UPDATE
    if job.memory is None:
        if len(job.partitions) > 1:
            return Reason.SEVERAL_DEFAULTS
        if job.gpus and any(site.partitions[name].memory_per_gpu for name in job.partitions):
            return Reason.DEFAULT_PER_GPU
    request = request_of(job, site)
    if request is None or request.mb == 0:
        return Reason.ALL_MEMORY
    if request.per is Per.GPU and (job.has_tasks_per_gpu or not GpuRequest.find(job.gres_fields)):
        return Reason.UNCLEAR_GPUS
    return obstacle_to(request, job, site)
