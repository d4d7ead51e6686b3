"""What a job used on this node, from the start of a step until none of its steps is left."""

from dataclasses import dataclass, field
from typing import Any

from slurm_plugins.node.gauges import Reading

# With no more cache than this, or than this share, the kernel's peak is taken whole.
LITTLE_CACHE_MB, LITTLE_CACHE_SHARE = 16, 0.05


@dataclass(kw_only=True)
class Stay:
    job_id: int
    uid: int
    node: str
    began: int
    cgroup: str = ""
    stepds: set[int] = field(default_factory=set)
    steps: int = 0
    is_whole: bool = True
    """It was watched from its start."""
    by_cgroup: bool = False
    last: Reading = field(default_factory=lambda: Reading(0))
    held_mb: float = 0
    needed_mb: float = 0
    cache_mb: float = 0
    vram_mb: dict[str, float] = field(default_factory=dict)
    """The peak on each GPU or MIG instance, by its UUID."""
    reserves_vram: bool = False

    def take(self, reading: Reading) -> None:
        held_mb, last = reading.held_mb, self.last
        if reading.kernel_peak_mb > last.kernel_peak_mb:
            # The new peak came since the last reading. What the cache cannot explain was a spike.
            held_mb = max(held_mb, reading.kernel_peak_mb - max(last.cache_mb, reading.cache_mb))
        self.held_mb = max(self.held_mb, held_mb)
        self.needed_mb = max(self.needed_mb, self.held_mb, reading.held_mb + reading.working_mb)
        self.cache_mb = max(self.cache_mb, reading.cache_mb)
        self.last = reading

    def take_largest_process(self, resident_mb: float) -> None:
        """The kernel's figure at a step's end, which also knows those that were never seen."""
        self.held_mb = max(self.held_mb, resident_mb - self.cache_mb)

    def report(self) -> dict[str, Any]:
        peak_mb, source = self.held_mb, "sampled" if self.by_cgroup else "proc"
        kernel_mb = self.last.kernel_peak_mb if self.by_cgroup else 0
        if kernel_mb and self.cache_mb <= max(LITTLE_CACHE_MB, LITTLE_CACHE_SHARE * kernel_mb):
            peak_mb, source = max(peak_mb, kernel_mb), "kernel"
        return {
            "job_id": self.job_id,
            "uid": self.uid,
            "node": self.node,
            "began": self.began,
            "steps": self.steps,
            "is_whole": self.is_whole,
            "source": source,
            "peak_mb": round(peak_mb, 1),
            "needed_mb": round(max(peak_mb, self.needed_mb), 1),
            "refaulted_mb": round(self.last.refaulted_mb),
            "stalled_s": round(self.last.stalled_s, 1),
            "vram_mb": [round(mb) for _, mb in sorted(self.vram_mb.items())],
            "reserves_vram": self.reserves_vram,
        }
