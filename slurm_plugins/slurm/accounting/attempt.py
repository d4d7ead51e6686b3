"""Turns a job's row and its steps into one attempt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from predictor import Job
from predictor.quick_records import quick
from slurm_plugins.slurm import holders
from slurm_plugins.slurm.accounting import cells
from slurm_plugins.slurm.accounting.cells import ReadTime, Row
from slurm_plugins.slurm.accounting.steps import OOM_EXIT_CODE, UNENDED_STATES, Allocation, Step
from slurm_plugins.slurm.accounting.submit_line import SubmitLine, parse_submit_line
from slurm_plugins.slurm.token import Token
from slurm_plugins.slurm.workflows import with_task

ENDED_STATES = (
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "REQUEUED", "RESIZING", "REVOKED", "TIMEOUT",
)  # fmt: skip
STATES = (*ENDED_STATES, *UNENDED_STATES)


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """One run of one job, as accounting shows it."""

    job: Job
    """Its `req_mem_mb` is what was booked for it, whoever set that."""
    admin_comment: str = ""
    mem_per_cpu: bool | None = None
    """Whether memory was asked for by the CPU, where the record shows it."""
    alloc_cpus: int | None = None
    peak_per_cpu_mb: float | None = None
    """The least --mem-per-cpu that would have held it."""
    fewest_cpus_a_node: float | None = None
    raw_id: int | None = None
    """The number by which nodes know it, which an array's task has besides its name."""
    node_list: str = ""
    """The job's hosts, in Slurm's short form."""
    step_nodes: tuple[str, ...] = ()
    """The host list of each step that runs something."""
    oom_is_inferred: bool = False
    """The only sign that it ran out of memory is a kill while it used all that was booked."""
    is_batch: bool = True
    submit_line: str = ""
    settled: bool = True
    """It has ended, and so have its steps, whose rows reach slurmdbd after the job's."""

    @property
    def has_ended(self) -> bool:
        return self.job.state in ENDED_STATES

    @property
    def is_holder(self) -> bool:
        """It is one of our own jobs, which keep memory booked for cut jobs that have grown."""
        job = self.job
        return job.user in ("root", "0") and (job.partition or job.name) == holders.PARTITION


class _Request(NamedTuple):
    """What a job asked for, and what was booked for it."""

    nodes: int | None
    cpus: int | None
    asked_cpus: int | None
    limit_mb: float | None
    gpus: int | None
    time_limit_s: int | None


_REQUEST_COLUMNS = (
    "AllocTRES", "ReqTRES", "ReqMem", "ReqCPUS", "AllocCPUS", "NCPUS", "NNodes", "AllocNodes",
    "ReqNodes", "TimelimitRaw", "Timelimit",
)  # fmt: skip
_quick_job, _quick_attempt = quick(Job), quick(Attempt)


@lru_cache(maxsize=4096)  # a site has few distinct requests
def _request(node_list: str, *texts: str | None) -> _Request:
    row = {column: text or "" for column, text in zip(_REQUEST_COLUMNS, texts, strict=True)}
    held, asked = cells.tres(row["AllocTRES"]), cells.tres(row["ReqTRES"])
    nodes = _nodes(row, held, asked) or cells.host_count(node_list)
    if nodes and nodes > cells.LARGEST_COUNT:
        raise ValueError(f"{node_list!r} names more nodes than a job can have")
    cpus = cells.count(held.get("cpu", "")) or cells.first_count(row, "AllocCPUS", "NCPUS")
    asked_cpus = cells.first_count(row, "ReqCPUS") or cells.count(asked.get("cpu", "")) or cpus
    limit_mb = _limit_mb(row, held, asked, nodes or 1, cpus or asked_cpus)
    return _Request(nodes, cpus, asked_cpus, limit_mb, _gpus(held or asked), _time_limit_s(row))


def attempt_from(row: Row, steps: Sequence[Step], read_time: ReadTime) -> Attempt:
    """Raises ValueError for a cell that makes no sense."""
    request = _request("", *map(row.get, _REQUEST_COLUMNS))
    if not request.nodes:
        request = _request(row.get("NodeList", ""), *map(row.get, _REQUEST_COLUMNS))
    nodes, cpus, asked_cpus, limit_mb, gpus, time_limit_s = request
    line = parse_submit_line(row.get("SubmitLine", ""))
    allocation = Allocation(nodes or 1, cpus, steps)
    peak_mb = allocation.peak_mb()
    peak_vram_mb = allocation.peak_vram_mb(gpus)
    state = _state(row.get("State", ""))
    is_oom = (
        state == "OUT_OF_MEMORY"
        or OOM_EXIT_CODE in (row.get("ExitCode"), row.get("DerivedExitCode"))
        or allocation.ran_out_of_memory
    )
    seems_oom = allocation.was_killed_when_full(peak_mb, limit_mb) and not _could_grow(row)
    job = _quick_job(
        job_id=row["JobID"],
        submit=read_time(row.get("Submit", "")),
        start=read_time(row.get("Start", "")),
        end=read_time(row.get("End", "")),
        user=row.get("User") or row.get("UID") or None,
        account=row.get("Account") or None,
        partition=row.get("Partition") or None,
        name=row.get("JobName") or None,
        workdir=row.get("WorkDir") or None,
        script=row.get("Script") or None,
        arguments=line.arguments,
        cpus=asked_cpus,
        nodes=nodes,
        gpus=gpus,
        req_mem_mb=limit_mb,
        time_limit_s=time_limit_s,
        state=state,
        out_of_memory=is_oom or seems_oom,
        peak_mem_mb=peak_mb,
        peak_source="sacct" if peak_mb else None,
        given_cpus=cpus,
        cpu_s=cells.cpu_s(row.get("TotalCPU", "")),
        peak_vram_mb=peak_vram_mb,
        vram_source="gpumem" if peak_vram_mb else None,
    )
    comment = row.get("Comment") or line.options.get("--comment", "")
    return _quick_attempt(
        job=with_task(job, row.get("SubmitLine", ""), comment),
        admin_comment=row.get("AdminComment", ""),
        mem_per_cpu=_is_per_cpu(row, line),
        alloc_cpus=cpus,
        peak_per_cpu_mb=allocation.peak_per_cpu_mb(peak_mb),
        fewest_cpus_a_node=allocation.fewest_cpus_a_node,
        raw_id=int(raw_id) if (raw_id := row.get("JobIDRaw", "")).isdecimal() else None,
        node_list=row.get("NodeList", ""),
        step_nodes=tuple(allocation.step_nodes),
        oom_is_inferred=seems_oom and not is_oom,
        is_batch=line.command == "sbatch" or allocation.batch is not None,
        submit_line=row.get("SubmitLine", ""),
        settled=_is_settled(job, line, allocation),
    )


def _could_grow(row: Row) -> bool:
    token = Token.find(row.get("AdminComment", ""))
    return token is not None and token.grows


@lru_cache(maxsize=1024)
def _state(text: str) -> str | None:
    """`CANCELLED by 1001` is CANCELLED; fixed-width output abridges to `OUT_OF_ME+`."""
    word = text.upper().partition(" ")[0].rstrip("+")
    if not word or word in STATES:
        return word or None
    meant = [state for state in STATES if state.startswith(word)]
    if len(meant) != 1 or not text.endswith("+"):
        raise ValueError(f"{text!r} is not a job state")
    return meant[0]


def _nodes(row: Row, held: Mapping[str, str], asked: Mapping[str, str]) -> int | None:
    return (
        cells.count(held.get("node", ""))
        or cells.first_count(row, "NNodes", "AllocNodes", "ReqNodes")
        or cells.count(asked.get("node", ""))
    )


def _limit_mb(
    row: Row, held: Mapping[str, str], asked: Mapping[str, str], nodes: int, cpus: int | None
) -> float | None:
    """The job's mean memory a node. AllocTRES comes first, as restoring a job overwrites ReqMem."""
    if total_mb := cells.limit_mb(held.get("mem", "")):
        return total_mb / nodes
    # Before 21.08, ReqMem ends in n (a node) or c (a CPU). Since then it is the job's total.
    request = row.get("ReqMem", "").lower()
    size_mb = cells.limit_mb(request.removesuffix("n").removesuffix("c"))
    if request.endswith("n"):
        return size_mb
    if request.endswith("c") and size_mb and cpus:
        return size_mb * cpus / nodes
    if request.endswith("c") or not size_mb:
        size_mb = cells.limit_mb(asked.get("mem", ""))
    asked_nodes = cells.count(asked.get("node", "")) or cells.first_count(row, "ReqNodes")
    return size_mb and size_mb / (asked_nodes or nodes)


def _is_per_cpu(row: Row, line: SubmitLine) -> bool | None:
    form = row.get("ReqMem", "")[-1:].lower()
    if form == "c" or "--mem-per-cpu" in line.options:
        return True
    return False if form == "n" or "--mem" in line.options else None


def _gpus(resources: Mapping[str, str]) -> int | None:
    if not resources:
        return None
    typed = (amount for name, amount in resources.items() if name.startswith("gres/gpu:"))
    return cells.count(resources.get("gres/gpu", "")) or sum(cells.count(n) or 0 for n in typed)


def _time_limit_s(row: Row) -> int | None:
    if minutes := cells.first_count(row, "TimelimitRaw"):
        return minutes * 60
    return cells.duration_s(row.get("Timelimit", ""))


def _is_settled(job: Job, line: SubmitLine, allocation: Allocation) -> bool:
    """Whether the record is final: the job has ended, and all its steps' rows have arrived."""
    if job.state not in ENDED_STATES or allocation.has_running_step:
        return False
    # When a short job's end overtakes its start, slurmdbd first writes a row with no name and
    # no script. That row may be in its owner's name or in root's.
    if job.name == "allocation" and not job.workdir:
        return False
    # Of a heterogeneous job's components, only the first runs the script.
    runs_script = line.command == "sbatch" and job.job_id.partition("+")[2] in ("", "0")
    return not (runs_script and job.start and allocation.batch is None)
