"""Why a job is left alone. The names are stored with decisions; the sentences are for its owner."""

from enum import Enum


class Reason(Enum):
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
