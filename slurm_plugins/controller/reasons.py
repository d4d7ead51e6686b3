"""Why a job is left alone. The names are stored with decisions; the sentences are for its owner."""

from enum import Enum


class Reason(Enum):
    OPTED_OUT = "you opted out, with `#SFIT off` or SFIT=off"
    INTERACTIVE = "srun and salloc jobs cannot be rerun"
    HETEROGENEOUS = "heterogeneous jobs are not sized"
    SCRONTAB = "a scrontab job's request cannot be restored"
    NO_REQUEUE = "it cannot be requeued (--no-requeue, or JobRequeue=0), so it could not be rerun"
    EXCLUSIVE = "it asks for whole nodes (--exclusive)"
    ALL_MEMORY = "it takes all of a node's memory (--mem=0, or no request and no default)"
    MEM_PER_GPU = "it asks for memory by the GPU (--mem-per-gpu)"
    STEP_MEMORY = "its steps name their own memory, and srun refuses a step larger than its job"
    SUBMITS_JOBS = "it calls sbatch, so a rerun would submit those jobs twice"
    OVERSIZED = "its script or arguments are over 64 KiB, too long to read during sbatch"
    TRUNCATES_OUTPUT = "a rerun would erase its output (--open-mode=truncate, or JobFileAppend=0)"
    NEVER_FITS = "no nodes or limits that apply to it allow this request, so it could not be rerun"
    ABOVE_MAX_MEM_PER_CPU = "it is above MaxMemPerCPU, so a cut would also take CPUs away"
    WHOLE_NODE_PARTITION = "its partition hands out whole nodes, or does not schedule memory"
    DEFAULT_PER_GPU = "its memory comes from DefMemPerGPU"
    SEVERAL_DEFAULTS = "it names several partitions and no memory, so its default is not yet known"
    NOT_ENFORCED = "this cluster does not enforce memory limits, so a cut could harm other jobs"
    KILLS_UNSEEN = "OverMemoryKill without a SlurmdLogFile leaves no sign of a kill to rescue it by"
    UNKNOWN_PARTITION = "slurmfit has not read its partition's settings yet"
