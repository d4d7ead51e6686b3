"""Which jobs may be cut: those that can grow in place, and those that we may rerun."""

import math
from collections.abc import Collection

from slurm_plugins.controller.placement import could_run, may_get_one_node
from slurm_plugins.controller.reasons import Reason
from slurm_plugins.controller.script_rules import reason_in_script
from slurm_plugins.controller.submission import Submission
from slurm_plugins.slurm.gres import GpuRequest
from slurm_plugins.slurm.limits import Limit
from slurm_plugins.slurm.site import Memory, Site
from slurm_plugins.slurm.token import Per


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
    node_mb = request.mb * {Per.CPU: job.least_cpus_a_node, Per.GPU: gpus_a_node}.get(
        request.per, 1
    )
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
