"""Reads, through NVML, each job's memory on each GPU or MIG instance, and their busy time."""

import ctypes
import logging
import re
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from slurm_plugins.node.agent import gauges
from slurm_plugins.node.agent.meter import JobUsage

log = logging.getLogger(__name__)

# When to retry after NVML fails to start. The short wait applies if it has worked before, as during
# a GPU reset.
RETRY_S, RETRY_SOON_S = 600, 5
PROCESS_LISTS = (
    "nvmlDeviceGetComputeRunningProcesses_v3",
    "nvmlDeviceGetGraphicsRunningProcesses_v3",
)
# A process record begins with its pid and its bytes. Some R535 drivers write longer records than
# all others, under the same function name, and nvidia-ml-py then garbles all but the first.
RECORD_START, RECORD_BYTES, LONG_RECORD_BYTES = struct.Struct("IQ"), 24, 32
UNWRITTEN = b"\xa5"
WITHHELD = 2**64 - 1
# Each time a process grows by this factor, we check whether its framework reserves GPU memory.
GROWTH = 1.5
# By default TensorFlow takes nearly all of the card. A process that holds less than this share may
# have loaded it only to write logs.
TENSORFLOW_SHARE = 0.7
ALWAYS_RESERVES = re.compile(rb"/(vllm|sgl_kernel)/")
JAX = b"/jaxlib/"
JAX_GROWS = re.compile(rb"XLA_PYTHON_CLIENT_(PREALLOCATE=(false|0)|ALLOCATOR=platform)")


class GpuProcess(NamedTuple):
    """The memory that one process holds on one GPU or MIG instance."""

    device: str
    pid: int
    used_mb: float
    card_mb: float
    busy: float | None = None
    """The share of the time that the whole device computes."""


class GpuMeter:
    """Records each job's peak GPU memory. NVML is open only while the node runs jobs."""

    def __init__(self) -> None:
        self._nvml: Any = None
        self._has_worked = False
        self._retry_at = -float("inf")
        self._looked_at_mb: dict[int, float] = {}
        self._last_look = time.monotonic()

    def look(self, usages: Iterable[JobUsage]) -> None:
        usages = list(usages)
        before, self._last_look = self._last_look, time.monotonic()
        if not usages:
            self._close()
            return
        uses = self.uses()
        for usage in usages if self._nvml else ():
            usage.gpu_busy_s = usage.gpu_busy_s or 0
        users: dict[str, dict[int, JobUsage]] = defaultdict(dict)
        by_stepd = {stepd: usage for usage in usages for stepd in tuple(usage.stepds)}
        totals_mb = Counter[tuple[int, str]]()
        self._looked_at_mb = {use.pid: self._looked_at_mb.get(use.pid, 0) for use in uses}
        for use in uses:
            if not (owner := _owner(use.pid, by_stepd, usages)):
                continue
            usage = users[use.device][id(owner)] = owner
            totals_mb[key := (id(usage), use.device)] += round(use.used_mb)
            peak_mb = max(usage.vram_mb.get(use.device, 0), totals_mb[key])
            # A new dict, since another thread may be reading the old one.
            usage.vram_mb = usage.vram_mb | {use.device: peak_mb}
            if use.used_mb > GROWTH * self._looked_at_mb[use.pid]:
                self._looked_at_mb[use.pid] = use.used_mb
                usage.reserves_vram |= _reserves(use)
        for device, busy in {use.device: use.busy for use in uses}.items():
            for usage in users[device].values():
                usage.lost_gpu_time |= busy is None or len(users[device]) > 1
                usage.gpu_busy_s = (usage.gpu_busy_s or 0) + (busy or 0) * (
                    self._last_look - before
                )

    def uses(self) -> list[GpuProcess]:
        """All processes on all GPUs, except those whose memory NVML does not report."""
        if not self._is_ready():
            return []
        nvml, uses = self._nvml, []
        for device in self._devices():
            with suppress(nvml.NVMLError):  # a card that has failed must not hide the others
                used = dict(one for name in PROCESS_LISTS for one in self._processes(name, device))
                if used := {pid: size for pid, size in used.items() if 0 < size < WITHHELD}:
                    uuid = nvml.nvmlDeviceGetUUID(device)
                    card_mb = nvml.nvmlDeviceGetMemoryInfo(device).total / gauges.MIB
                    busy = self._busy(device)
                    uses += [
                        GpuProcess(uuid, pid, size / gauges.MIB, card_mb, busy)
                        for pid, size in used.items()
                    ]
        return uses

    def _busy(self, device: object) -> float | None:
        with suppress(self._nvml.NVMLError):  # a MIG instance has no such figure
            return float(self._nvml.nvmlDeviceGetUtilizationRates(device).gpu) / 100
        return None

    def _processes(self, function: str, device: object) -> list[tuple[int, int]]:
        """The pid and bytes of each process. How much the driver writes shows its record length."""
        nvml, count = self._nvml, ctypes.c_uint(0)
        fill = getattr(nvml.nvmlLib, function, None)
        if not fill or fill(device, ctypes.byref(count), None) != nvml.NVML_ERROR_INSUFFICIENT_SIZE:
            return []
        count.value = 2 * count.value + 8  # more may start before the next call
        records = ctypes.create_string_buffer(UNWRITTEN * LONG_RECORD_BYTES * count.value)
        if fill(device, ctypes.byref(count), records) != nvml.NVML_SUCCESS:
            return []
        beyond = records.raw[RECORD_BYTES * count.value : LONG_RECORD_BYTES * count.value]
        length = LONG_RECORD_BYTES if beyond.strip(UNWRITTEN) else RECORD_BYTES
        return [RECORD_START.unpack_from(records, index * length) for index in range(count.value)]

    def _devices(self) -> Iterator[object]:
        nvml = self._nvml
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):
                card = nvml.nvmlDeviceGetHandleByIndex(index)
                yield from self._instances(card) or [card]

    def _instances(self, card: object) -> list[object]:
        nvml, instances = self._nvml, []
        with suppress(nvml.NVMLError):  # a card that has no MIG
            if nvml.nvmlDeviceGetMigMode(card)[0]:
                for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                    with suppress(nvml.NVMLError):  # an empty slot
                        instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
        return instances

    def _is_ready(self) -> bool:
        if not self._nvml and time.monotonic() > self._retry_at:
            try:
                nvml = import_module("pynvml")
                nvml.nvmlInit()
                self._nvml, self._has_worked = nvml, True
            except Exception as error:  # NVML's error classes exist only if the import worked
                if self._retry_at < 0:
                    log.info("GPU memory is not measured: %s", error)
                self._retry_at = time.monotonic() + (RETRY_SOON_S if self._has_worked else RETRY_S)
        return self._nvml is not None

    def _close(self) -> None:
        """While any program has NVML open, no GPU can be reset, nor an A100's MIG mode changed."""
        nvml, self._nvml = self._nvml, None
        if nvml:
            with suppress(nvml.NVMLError):
                nvml.nvmlShutdown()


def _owner(pid: int, by_stepd: Mapping[int, JobUsage], usages: list[JobUsage]) -> JobUsage | None:
    ancestor = pid
    while ancestor > 1 and ancestor not in by_stepd:
        ancestor = gauges.parent_of(ancestor)
    if ancestor > 1:
        return by_stepd[ancestor]
    cgroups = gauges.text_of(f"/proc/{pid}/cgroup")  # a daemon, or an adopted ssh session
    own = (
        usage for usage in usages if usage.cgroup and f"/{Path(usage.cgroup).name}/step_" in cgroups
    )
    return next(own, None)


def _reserves(use: GpuProcess) -> bool:
    try:
        libraries = Path(f"/proc/{use.pid}/maps").read_bytes()
        variables = Path(f"/proc/{use.pid}/environ").read_bytes()
    except OSError:
        return False
    return bool(
        ALWAYS_RESERVES.search(libraries)
        or (JAX in libraries and not JAX_GROWS.search(variables))
        or (b"libtensorflow" in libraries and use.used_mb > TENSORFLOW_SHARE * use.card_mb)
    )
