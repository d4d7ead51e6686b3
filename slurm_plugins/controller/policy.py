"""Which jobs may be cut: only those whose cut changes nothing else, and can be undone."""

import math

from slurm_plugins.controller.placement import could_run
from slurm_plugins.controller.reasons import Reason
from slurm_plugins.controller.script_rules import reason_in_script
from slurm_plugins.controller.submission import Submission
from slurm_plugins.slurm.limits import Limit
from slurm_plugins.slurm.site import Memory, Site
from slurm_plugins.slurm.token import Per


def request_of(job: Submission, site: Site) -> Memory | None:
    """What the job would get from stock Slurm, in the form in which it would get it."""
    if job.memory or job.memory_per_gpu or len(job.partitions) != 1:
        return job.memory
    (settings,) = job.partitions.values()
    return (settings.default_memory or site.default_memory) if settings else None


def reason_to_leave_alone(job: Submission, site: Site) -> Reason | None:
    return reason_not_to_rerun(job, site) or reason_not_to_cut(job, site)


def reason_not_to_rerun(job: Submission, site: Site) -> Reason | None:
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
    if (reason := reason_in_script(job.script, job.arguments)) not in (None, Reason.STEP_MEMORY):
        return reason
    if not may_requeue(job, site):
        return Reason.NO_REQUEUE
    if not (site.appends_output if job.appends_output is None else job.appends_output):
        return Reason.TRUNCATES_OUTPUT
    return _reason_in_partitions(job, site)


def reason_not_to_cut(job: Submission, site: Site) -> Reason | None:
    """For a job that could be rerun."""
    if job.memory_per_gpu:  # sbatch has stored SLURM_MEM_PER_GPU, so srun would refuse any other
        return Reason.MEM_PER_GPU
    if not site.enforces_memory:
        return Reason.NOT_ENFORCED
    if not site.kills_leave_a_sign:
        return Reason.KILLS_UNSEEN
    return reason_in_script(job.script or "", job.arguments) or _reason_in_request(job, site)


def may_requeue(job: Submission, site: Site) -> bool:
    return site.requeues if job.requeue is None else job.requeue


def limit_on(job: Submission, site: Site) -> Limit:
    qos_names = [job.qos, *(site.partitions[name].qos for name in job.partitions)]
    return site.limits.tightest(job.user, job.account, qos_names)


def obstacle_to(request: Memory, job: Submission, site: Site) -> Reason | None:
    """Why Slurm would not run this job at this size, just as it is, in all of its partitions."""
    node_mb = request.mb * (job.least_cpus_a_node if request.per is Per.CPU else 1)
    job_mb = request.mb * (job.cpus if request.per is Per.CPU else job.least_nodes)
    if job.nodes_are_fixed:
        node_mb = math.ceil(job_mb / job.least_nodes)
    cpu_mb = request.mb if request.per is Per.CPU else request.mb / job.least_cpus_a_node
    limit = limit_on(job, site)
    if node_mb > limit.node_mb or job_mb > min(limit.job_mb, limit.shared_mb):
        return Reason.NEVER_FITS
    for name, settings in job.partitions.items():
        most = (settings and settings.max_memory) or site.max_memory
        if most and most.per is Per.CPU and cpu_mb > most.mb:
            return Reason.ABOVE_MAX_MEM_PER_CPU
        if most and most.per is Per.NODE and node_mb > most.mb:
            return Reason.NEVER_FITS
        if not could_run(job, request, site.partitions[name].nodes):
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


def _reason_in_request(job: Submission, site: Site) -> Reason | None:
    if job.memory is None:
        if len(job.partitions) > 1:
            return Reason.SEVERAL_DEFAULTS
        if job.gpus and any(site.partitions[name].memory_per_gpu for name in job.partitions):
            return Reason.DEFAULT_PER_GPU
    request = request_of(job, site)
    if request is None or request.mb == 0:
        return Reason.ALL_MEMORY
    return obstacle_to(request, job, site)
