"""What a node's agent reports about one job."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

Amount = Annotated[float, Field(ge=0, lt=2**50)]
NodeName = Annotated[str, Field(pattern=r"^[\w.-]{1,64}$")]


class PeakReport(BaseModel):
    """What one job used on one node; see JobUsage in node/agent/meter.py."""

    job_id: int = Field(ge=0, lt=2**32)
    uid: int = Field(ge=0, lt=2**32)
    node: NodeName
    began: int = Field(ge=0, lt=2**40)
    steps: int = Field(ge=1)
    is_whole: bool = True
    source: Literal["kernel", "sampled", "proc"]
    peak_mb: Amount
    needed_mb: Amount = 0
    refaulted_mb: Amount = 0
    stalled_s: Amount = 0
    vram_mb: list[Amount] = []
    reserves_vram: bool = False
    gpu_busy_s: Amount | None = None


class GrowthReport(BaseModel):
    """What a job that can grow has been given on its node so far."""

    kind: Literal["growth"]
    job_id: int = Field(ge=0, lt=2**32)
    uid: int = Field(ge=0, lt=2**32)
    node: NodeName
    began: int = Field(ge=0, lt=2**40)
    booked_mb: Amount
    backed_mb: Amount
    """The most that it was given."""
    used_mb: Amount = 0
    waited_s: Amount = 0
    repaid_minutes: int = Field(default=0, ge=0, lt=2**32)
    is_waiting: bool = False
    failed: bool = False
    """Its batch script has ended, and not with status 0."""
