"""The record that everything here reads: one attempt at running one job."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple, Self

# A job that was cancelled, preempted or lost with its node has not failed.
FAILED_STATES = ("FAILED", "OUT_OF_MEMORY", "TIMEOUT")
# A wait for memory delays a job if it is longer than both of these.
DELAY_S, DELAY_SHARE = 60, 0.1


class ResourceUse(NamedTuple):
    """One resource of one attempt."""

    asked: float | None
    given: float | None
    """Where that was not what it asked for."""
    peak: float | None
    exceeded: bool
    source: str | None
    """Who measured the peak."""


class Resource(Enum):
    """What can be sized. Each names the fields of `Job` that make up its `ResourceUse`."""

    RAM = ("req_mem_mb", "given_mem_mb", "peak_mem_mb", "out_of_memory", "peak_source")
    VRAM = ("req_vram_mb", "given_vram_mb", "peak_vram_mb", "out_of_vram", "vram_source")


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """A job as it was asked for and, once it has ended, how it went.

    None is unknown, never zero. Times are Unix seconds. RAM is in MiB a node, VRAM in MiB a GPU.
    A requeued job is one record an attempt: they share `job_id` and differ in `submit`.
    """

    job_id: str = ""
    submit: int | None = None
    start: int | None = None
    end: int | None = None
    user: str | None = None
    account: str | None = None
    partition: str | None = None
    name: str | None = None
    workdir: str | None = None
    script: str | None = None
    arguments: str = ""
    """The script's arguments, joined by spaces."""
    called: str | None = None
    """The files that its script calls, as they were at submit. See past/called_files.py."""
    task: str | None = None
    """`KIND (SAMPLE)`, if a workflow manager made up its script. It replaces script and name."""
    is_worker: bool = False
    """It serves another program until that stops it, so to be cancelled is its normal end."""
    cpus: int | None = None
    """As requested, over all nodes."""
    nodes: int | None = None
    gpus: int | None = None
    req_mem_mb: float | None = None
    """What the user asked for, before any cut."""
    time_limit_s: int | None = None
    input_bytes: int | None = None
    decision_id: str | None = None
    """Ties an attempt to the decision made at submit, when it had no `job_id` yet."""

    given_mem_mb: float | None = None
    """What was booked for it, where that was not `req_mem_mb`."""
    could_grow: bool = False
    """It was cut, but only its request was a limit: it could use more than was booked."""
    grown_mem_mb: float | None = None
    """The most that it was given, where that was more than was booked."""
    waited_s: float | None = None
    """How long it waited for memory to grow into. This is part of its run time."""
    state: str | None = None
    out_of_memory: bool = False
    """Some process was killed at the limit, whatever `state` says."""
    peak_mem_mb: float | None = None
    needed_mem_mb: float | None = None
    """The least request that would have held it, where that is more than its peak.

    A step on one of a job's four CPUs gets a quarter of a per-CPU request, so a 1 GB step needs 4.
    A job that keeps reading the same files needs room for them in the page cache.
    """
    peak_source: str | None = None
    """Who measured `peak_mem_mb`. A name that ends in `+cache` says that page cache is in it."""
    slowed: bool = False
    """It lived on its page cache, and a cut left too little of that."""
    rescued_late: bool = False
    """It was requeued only after it had ended, so some will have seen it fail."""

    given_cpus: int | None = None
    """As allocated. Whole cores or whole nodes make it more than `cpus`."""
    cpu_s: float | None = None
    """The CPU time of all its steps."""
    gpu_busy_s: float | None = None
    """How long its GPUs computed, summed over them."""

    req_vram_mb: float | None = None
    """The memory of the GPU that the user asked for."""
    given_vram_mb: float | None = None
    out_of_vram: bool = False
    peak_vram_mb: float | None = None
    vram_source: str | None = None
    reserves_vram: bool = False
    """Its framework takes a share of whatever card it gets, so its peak says nothing of need."""

    @property
    def was_cut(self) -> bool:
        return 0 < (self.given_mem_mb or 0) < (self.req_mem_mb or 0)

    @property
    def was_delayed(self) -> bool:
        """Whether its wait for memory counts against the site's `delay_budget`."""
        waited_s = self.waited_s or 0
        ran_s = self.end - self.start - waited_s if self.start and self.end else 0
        return waited_s > max(DELAY_S, DELAY_SHARE * ran_s)

    @property
    def limit_mb(self) -> float | None:
        """What it could not use more than."""
        return self.req_mem_mb if self.could_grow else self.given_mem_mb or self.req_mem_mb

    @property
    def has_failed(self) -> bool:
        return self.state in FAILED_STATES

    @property
    def was_killed(self) -> bool:
        return self.out_of_memory or self.state == "OUT_OF_MEMORY"

    @property
    def is_complete(self) -> bool:
        is_done = self.state == "COMPLETED" or (self.is_worker and self.state == "CANCELLED")
        return is_done and not self.out_of_memory

    def use(self, resource: Resource) -> ResourceUse:
        return ResourceUse(*(getattr(self, name) for name in resource.value))

    def with_use(self, resource: Resource, **changes: object) -> Self:
        """`changes` are named as in `ResourceUse`."""
        names = dict(zip(ResourceUse._fields, resource.value, strict=True))
        return replace(self, **{names[key]: value for key, value in changes.items()})  # type: ignore[arg-type]

    def as_ram(self, resource: Resource, assumed_request: float) -> Self:
        """The job with another resource in the place of its RAM, for the same code to size."""
        use = self.use(resource)
        is_reserved = resource is Resource.VRAM and self.reserves_vram
        return replace(
            self,
            req_mem_mb=use.asked or assumed_request,
            given_mem_mb=use.given,
            peak_mem_mb=None if is_reserved else use.peak,
            out_of_memory=use.exceeded,
            peak_source=use.source,
            state="FAILED" if self.was_killed else self.state,
            could_grow=False,
            grown_mem_mb=None,
            needed_mem_mb=None,
            slowed=False,
        )
