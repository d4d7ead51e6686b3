"""A job's steps, and what they say about its memory. Slurm records none for the job itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from slurm_plugins.slurm.accounting import cells
from slurm_plugins.slurm.accounting.cells import ReadTime, Row

# Below this the extern step holds only Slurm's placeholder process, and no ssh session's work.
IDLE_EXTERN_MB = 16
# Two of Slurm's default samples. A shorter step may well have no figure; a longer one lost it.
LONGEST_UNSAMPLED_S = 60
# `sacct --units` rounds, so a peak this near to the limit is at it.
AT_THE_LIMIT = 0.98
# The steps on several nodes are added to each node's own. This bounds that work for one job.
MOST_STEPS_ADDED = 100_000
OOM_EXIT_CODE = "0:125"
UNENDED_STATES = ("PENDING", "RUNNING", "SUSPENDED")
GPU_MEMORY = ",gres/gpumem="
# Signal 9. A spreadsheet takes 0:9 for a time of day, and saves it as 0:09.
KILLED = (":9", ":09")


@dataclass(slots=True)
class Step:
    """One step of a job, as accounting shows it."""

    name: str
    """`batch`, `extern`, `interactive`, or srun's number."""
    state: str
    exit_code: str
    start: int | None
    end: int | None
    node_list: str
    nodes: int
    tasks: int
    cpus: int | None
    limit_mb: float | None
    """Over all its nodes."""
    largest_task_mb: float | None
    all_tasks_mb: float | None
    """The sum of each task's own peak, over all its nodes."""
    all_gpus_mb: float | None = None
    """The same for GPU memory. Each task's figure is a sum over its GPUs."""
    largest_gpu_task_mb: float | None = None
    lost_its_gpu_peak: bool = False

    @property
    def lost_its_peak(self) -> bool:
        if self.largest_task_mb or self.name == "extern" or not (self.start and self.end):
            return False
        return self.end - self.start > LONGEST_UNSAMPLED_S


def step_from(row: Row, name: str, read_time: ReadTime) -> Step:
    """A large file has millions of steps, so this makes few calls and names no argument."""
    cell = row.get
    nodes, cpus, limit_mb = _held(cell("AllocTRES", ""))
    nodes = nodes or cells.first_count(row, "NNodes", "AllocNodes") or 1
    totals = cell("TRESUsageInTot", "").lower()
    step = Step(
        name.lower(),
        cell("State", "").upper(),
        cell("ExitCode", ""),
        read_time(cell("Start", "")),
        read_time(cell("End", "")),
        cell("NodeList", ""),
        nodes,
        cells.count(cell("NTasks", "")) or nodes,
        cpus or cells.first_count(row, "AllocCPUS", "NCPUS"),
        limit_mb,
        cells.used_mb(cell("MaxRSS", "")) or cells.tres_used_mb(cell("TRESUsageInMax", "").lower()),
        cells.tres_used_mb(totals),
    )
    if "gpumem" in totals:  # Slurm has it from 23.02, and records 0 on MIG
        try:
            step.all_gpus_mb = cells.tres_used_mb(totals, GPU_MEMORY)
            largest = cell("TRESUsageInMax", "").lower()
            step.largest_gpu_task_mb = cells.tres_used_mb(largest, GPU_MEMORY)
        except ValueError:  # where the driver has no figure, Slurm stores "infinite"
            step.lost_its_gpu_peak = True
    return step


@lru_cache(maxsize=4096)
def _held(alloc_tres: str) -> tuple[int | None, int | None, float | None]:
    """Nodes, CPUs and memory."""
    held = cells.tres(alloc_tres)
    nodes, cpus = cells.count(held.get("node", "")), cells.count(held.get("cpu", ""))
    return nodes, cpus, cells.limit_mb(held.get("mem", ""))


class Allocation:
    """One attempt's nodes and CPUs, and the steps that ran on them."""

    def __init__(self, nodes: int, cpus: int | None, steps: Sequence[Step]) -> None:
        self.nodes, self.cpus, self.steps = nodes, cpus, steps
        self.batch: Step | None = None
        self.step_nodes: list[str] = []
        """The host list of each step that runs something."""
        self.fewest_cpus_a_node: float | None = None
        """The fewest of any step. Under --mem-per-cpu, that step has the least memory."""
        self.has_running_step = self.ran_out_of_memory = self._lost_a_peak = False
        self._measured: list[Step] = []
        for step in steps:
            if step.name != "extern":
                self.step_nodes.append(step.node_list)
                if step.cpus and step.cpus / step.nodes < (self.fewest_cpus_a_node or math.inf):
                    self.fewest_cpus_a_node = step.cpus / step.nodes
            if step.name == "batch" and not self.batch:
                self.batch = step
            # Its End cannot tell: sacct prints the job's End for a step that has none yet.
            self.has_running_step |= step.state in UNENDED_STATES
            if step.exit_code == OOM_EXIT_CODE or step.state.startswith("OUT_OF_ME"):
                self.ran_out_of_memory = True
            if not step.largest_task_mb:
                self._lost_a_peak |= step.lost_its_peak
            elif step.name != "extern" or step.largest_task_mb > IDLE_EXTERN_MB:
                self._measured.append(step)

    def peak_mb(self) -> float | None:
        """The most that one node can have held at once. Steps that overlap in time are added."""
        if self._lost_a_peak:
            return None
        if self.nodes == 1:
            return self._most_at_once(self._measured, self._node_mb) or None
        by_node: dict[str, list[Step]] = defaultdict(list)
        for step in self._measured:
            by_node[step.node_list if step.nodes == 1 else ""].append(step)
        everywhere = by_node.pop("", [])
        nodes = [[], *by_node.values()]
        if len(nodes) * len(everywhere) > MOST_STEPS_ADDED:  # take their peaks to coincide
            most_mb = max(self._most_at_once(own, self._node_mb) for own in nodes)
            return most_mb + self._most_at_once(everywhere, self._node_mb)
        return max(self._most_at_once(everywhere + own, self._node_mb) for own in nodes) or None

    def peak_per_cpu_mb(self, peak_mb: float | None) -> float | None:
        """The least --mem-per-cpu that holds the fullest node, and each step on its own CPUs."""
        if not peak_mb or not self.cpus:
            return None
        needs = [peak_mb * self.nodes / self.cpus]
        for step in self._measured:
            if step.cpus:
                # On several nodes, any one of them may have got nothing but the largest tasks.
                spread_mb = (step.largest_task_mb or 0) * step.tasks
                needs.append((self._node_mb(step) if step.nodes == 1 else spread_mb) / step.cpus)
        return max(needs)

    def peak_vram_mb(self, gpus: int | None) -> float | None:
        """The most that one GPU can have held. A task with several may have filled just one."""
        if not gpus or any(step.lost_its_gpu_peak for step in self.steps):
            return None

        def on_one_gpu(step: Step) -> float:
            sharers = math.ceil(step.tasks / gpus)
            largest_mb = step.largest_gpu_task_mb or math.inf
            return min(step.all_gpus_mb or 0, largest_mb * sharers)

        used = [step for step in self.steps if step.all_gpus_mb]
        return self._most_at_once(used, on_one_gpu) or None

    def was_killed_when_full(self, peak_mb: float | None, limit_mb: float | None) -> bool:
        """OverMemoryKill leaves no trace but a SIGKILL from root."""
        for step in self.steps:
            if step.state == "CANCELLED BY 0" and step.exit_code.endswith(KILLED):
                step_was_full = _is_at(self._node_mb(step) * step.nodes, step.limit_mb)
                if step_was_full or _is_at(peak_mb, limit_mb):
                    return True
        return False

    def _most_at_once(self, steps: Sequence[Step], size_of: Callable[[Step], float]) -> float:
        if len(steps) == 1:
            return size_of(steps[0])
        held = 0.0
        changes = []
        for step in steps:
            size = size_of(step)
            if not step.name[:1].isdigit() or not step.start or not step.end:
                held += size
            elif step.start < step.end:
                # Times are whole seconds: within one, ends come first and starts last.
                changes += [(step.start, 2, size, size), (step.end, 0, 0.0, -size)]
            else:
                changes.append((step.start, 1, size, 0.0))
        most = held
        for _, _, added, kept in sorted(changes):
            most = max(most, held + added)
            held += kept
        return most

    def _node_mb(self, step: Step) -> float:
        """An upper bound on what the step held on any one node."""
        tasks = step.tasks if step.nodes == 1 else self._most_tasks_on_a_node(step)
        bound = (step.largest_task_mb or 0) * tasks
        return step.all_tasks_mb if step.all_tasks_mb and step.all_tasks_mb < bound else bound

    def _most_tasks_on_a_node(self, step: Step) -> int:
        """Accounting has no task layout, but the batch step's CPUs show if it was uneven."""
        even = math.ceil(step.tasks / step.nodes)
        first = self.batch.cpus if self.batch else None
        if not (first and self.cpus and step.cpus) or first * self.nodes == self.cpus:
            return even
        most_cpus = max(first, self.cpus - first - (self.nodes - 2))
        fitting = math.ceil(most_cpus * step.tasks / step.cpus)
        return max(even, min(fitting, step.tasks - (step.nodes - 1)))


def _is_at(peak_mb: float | None, limit_mb: float | None) -> bool:
    return bool(peak_mb and limit_mb and peak_mb >= AT_THE_LIMIT * limit_mb)
