"""A job as job_submit.lua describes it, with Slurm's "unset" numbers turned into None."""

import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from slurm_plugins.slurm import gres
from slurm_plugins.slurm.queue import count_tasks
from slurm_plugins.slurm.site import Memory, user_name
from slurm_plugins.slurm.token import Per

NO_VAL16 = 0xFFFE
NO_VAL = 0xFFFFFFFE
INFINITE = NO_VAL + 1
# Looking a name up may ask a directory server.
NAMES_KEPT_S = 600
SHARED_OK = 1  # --oversubscribe. The other values of `shared` are the kinds of --exclusive.
GRES_FIELDS = tuple(f"tres_per_{per}" for per in gres.PERS)
# These would mean nothing on shards.
GPU_OPTIONS = ("cpus_per_tres", "mem_per_tres", "ntasks_per_tres", "tres_bind", "tres_freq")
# These rule nodes out in ways that we do not follow.
NODE_OPTIONS = (
    "batch_features", "contiguous", "core_spec", "cores_per_socket", "ntasks_per_core",
    "ntasks_per_socket", "pn_min_tmp_disk", "sockets_per_node", "threads_per_core",
)  # fmt: skip
# The jobs of a loop or a workflow differ in these. All the other fields are a job's form.
TEXT_FIELDS = frozenset({
    "arguments", "name", "path", "script", "work_dir", "called", "SLURM_SFIT_INPUT",
    "SLURM_SFIT_PREDICT",
})  # fmt: skip
FORMS_KEPT = 256

Form = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class PartitionSettings:
    """A partition's limits and defaults. job_submit.lua reads them at each submission."""

    default_memory: Memory | None = None
    max_memory: Memory | None = None
    whole_nodes: bool = False
    default_minutes: int | None = None
    most_minutes: int | None = None
    """These two are read only for a job with generic resources."""


@dataclass(frozen=True, kw_only=True)
class Submission:
    """One job, as it is being submitted."""

    uid: int = 0
    user: str = ""
    account: str = ""
    qos: str | None = None
    name: str | None = None
    workdir: str | None = None
    script: str | None = None
    path: str = ""
    """Of the script, as sbatch found it."""
    arguments: str = ""
    called: str | None = None
    input_bytes: int | None = None
    """Of an array, the most of any task."""
    task_inputs: str = ""
    """Of an array whose tasks have their own inputs: `TASK:BYTES` for each, joined by spaces."""
    oversized: bool = False
    partitions: Mapping[str, PartitionSettings | None] = field(default_factory=dict)
    """None for one that does not exist, or that this user may not use."""
    memory: Memory | None = None
    cpus: int = 1
    least_cpus_a_node: int = 1
    least_nodes: int = 1
    nodes_are_fixed: bool = True
    wants_several_nodes: bool = False
    gpus: int = 0
    gres: frozenset[str] = frozenset()
    gres_fields: Mapping[str, str] = field(default_factory=dict)
    """As Slurm spells them, by `gres.PERS`."""
    has_gpu_options: bool = False
    has_tasks_per_gpu: bool = False
    has_node_options: bool = False
    discards_errors: bool = False
    """These four are known only of a job with generic resources."""
    has_deadline: bool | None = None
    """On its command line. None if it did not come through our plugin in sbatch."""
    has_mem_update: bool = False
    has_reservation: bool = False
    constraint: str = ""
    names_nodes: bool = False
    time_limit_s: int | None = None
    has_no_time_limit: bool = False
    array_tasks: int = 1
    requeue: bool | None = None
    """None if its owner gave neither --requeue nor --no-requeue."""
    exclusive: bool = False
    heterogeneous: bool = False
    scrontab: bool = False
    opted_out: bool = False
    hides_called: bool = False
    """Its owner does not want the files that it calls to be kept."""
    at_terminal: bool = False
    staging: str = ""
    """Its --stage options, as `StagingRequest` reads them."""
    ticket: str | None = None
    """Set when `sfit predict` is asking, and no job will follow."""
    form: Form = ()
    """Equal for jobs that differ only in their text."""


def submission_from(fields: Mapping[str, str]) -> Submission:
    form = tuple([pair for pair in fields.items() if pair[0] not in TEXT_FIELDS])
    size, _, task_inputs = fields.get("SLURM_SFIT_INPUT", "").partition(" ")
    submission = object.__new__(Submission)  # `replace` would take a tenth of the service's time
    vars(submission).update(
        vars(_without_text(form, naming_period())),
        name=fields.get("name"),
        workdir=fields.get("work_dir"),
        script=fields.get("script"),
        arguments=fields.get("arguments", ""),
        path=fields.get("path", ""),
        called=fields.get("called") or None,
        input_bytes=bytes_in(size),
        task_inputs=task_inputs,
        ticket=fields.get("SLURM_SFIT_PREDICT"),
    )
    return submission


def naming_period() -> int:
    """A user's name is looked up again when this changes."""
    return int(time.monotonic() / NAMES_KEPT_S)


def bytes_in(size: str) -> int | None:
    """Users can forge the figure."""
    return int(size) if size.isascii() and size.isdecimal() and len(size) < 19 else None


@lru_cache(FORMS_KEPT)
def _without_text(form: Form, period: int) -> Submission:
    fields = dict(form)
    uid = int(fields["user_id"])
    tasks = _count(fields, "num_tasks")
    tasks_a_node = _count(fields, "ntasks_per_node", NO_VAL16)
    cpus_a_task = _count(fields, "cpus_per_task", NO_VAL16) or 1
    nodes = _count(fields, "min_nodes") or 1
    if tasks and tasks_a_node:
        nodes = max(nodes, math.ceil(tasks / tasks_a_node))
    tasks = tasks or nodes * (tasks_a_node or 1)
    gpus = _gpus(fields, nodes, tasks)
    cpus = max(tasks * cpus_a_task, gpus * gres.gpu_count(fields.get("cpus_per_tres", "")))
    minutes = _count(fields, "time_limit")
    gres_fields = {per: text for per in gres.PERS if (text := fields.get(f"tres_per_{per}"))}
    per_gpu = fields.get("mem_per_tres")
    memory = _memory(fields, "min_mem_per_{}")
    if per_gpu:  # Slurm then ignores any other size
        memory = Memory(Per.GPU, gres.gpu_count(per_gpu))
    # Of `-N 1-4`, Slurm gives as many as it can.
    most_nodes = _count(fields, "max_nodes") or 1
    names_several = re.search(r",|\[\d+-", fields.get("req_nodes", "")) is not None
    choice = fields.get("SFIT", fields.get("SLURM_SFIT", "")).strip().lower()
    return Submission(
        form=form,
        uid=uid,
        user=_user_name(uid, period),
        account=fields.get("account") or fields.get("default_account", ""),
        qos=fields.get("qos") or fields.get("default_qos"),
        oversized=fields.get("oversized") == "true",
        partitions={n: _partition(fields, n) for n in fields.get("partition", "").split(",")},
        memory=memory,
        cpus=max(cpus, _count(fields, "min_cpus") or 1),
        least_cpus_a_node=max(cpus_a_task, _count(fields, "pn_min_cpus", NO_VAL16) or 1),
        least_nodes=nodes,
        nodes_are_fixed=tasks <= nodes or _count(fields, "max_nodes") == nodes,
        wants_several_nodes=max(nodes, most_nodes) > 1 or names_several,
        gpus=gpus,
        gres=frozenset(gres.names_in(",".join(gres_fields.values()))),
        gres_fields=gres_fields,
        has_gpu_options=_has_any(fields, GPU_OPTIONS),
        has_tasks_per_gpu=_has_any(fields, ("ntasks_per_tres",)),
        has_node_options=_has_any(fields, NODE_OPTIONS),
        discards_errors=(fields.get("std_err") or fields.get("std_out")) in ("/dev/null", "none"),
        has_deadline={"0": False, "1": True}.get(fields.get("SLURM_SFIT_DEADLINE", "")),
        has_mem_update=fields.get("SLURM_SFIT_MEM_UPDATE") == "1",
        has_reservation=bool(fields.get("reservation")),
        constraint=fields.get("features", ""),
        names_nodes=any(fields.get(key) for key in ("req_nodes", "exc_nodes")),
        time_limit_s=minutes and minutes * 60,
        has_no_time_limit=int(fields.get("time_limit", 0)) == INFINITE,
        array_tasks=count_tasks(fields.get("array_inx", "")),
        requeue={"0": False, "1": True}.get(fields.get("requeue", "")),
        exclusive=int(fields.get("shared", NO_VAL16)) not in (NO_VAL16, SHARED_OK),
        heterogeneous=int(fields.get("het_job_offset", NO_VAL)) != NO_VAL,
        scrontab=fields.get("cron_job") in ("true", "1"),
        opted_out=choice == "off",
        hides_called=choice in ("off", "script-only"),
        at_terminal=fields.get("SLURM_SFIT_TERMINAL") == "1",
        staging=fields.get("SLURM_SFIT_STAGE", ""),
    )


@lru_cache(maxsize=4096)
def _user_name(uid: int, period: int) -> str:
    return user_name(uid)


def _count(fields: Mapping[str, str], key: str, unset: int = NO_VAL) -> int | None:
    """None also for zero, and for INFINITE, which is one more than "unset"."""
    count = int(fields.get(key, 0))
    return count if 0 < count < unset else None


def _has_any(fields: Mapping[str, str], keys: tuple[str, ...]) -> bool:
    unset = ("", "0", str(NO_VAL16), str(NO_VAL16 + 1))
    return any(fields[key] not in unset for key in fields.keys() & keys)


def _memory(fields: Mapping[str, str], key: str) -> Memory | None:
    for per in (Per.NODE, Per.CPU):
        if (mb := fields.get(key.format(per))) is not None:
            return Memory(per, int(mb))
    return None


def _partition(fields: Mapping[str, str], name: str) -> PartitionSettings | None:
    if f"max_share:{name}" not in fields:
        return None

    def context(prefix: str) -> Memory | None:
        sizes = {per: _count(fields, f"{prefix}{per}:{name}") for per in (Per.NODE, Per.CPU)}
        return next((Memory(per, mb) for per, mb in sizes.items() if mb), None)

    return PartitionSettings(
        default_memory=context("def_mem_per_"),
        max_memory=context("max_mem_per_"),
        whole_nodes=fields[f"max_share:{name}"] == "0",
        default_minutes=_count(fields, f"default_time:{name}"),
        most_minutes=_count(fields, f"max_time:{name}"),
    )


def _gpus(fields: Mapping[str, str], nodes: int, tasks: int) -> int:
    if fields.keys().isdisjoint(GRES_FIELDS):
        return 0
    times = zip(GRES_FIELDS, (1, nodes, nodes, tasks), strict=True)
    return max(gres.gpu_count(fields.get(key, "")) * multiple for key, multiple in times)
