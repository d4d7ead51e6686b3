import ctypes
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest

from slurm_plugins.node.agent import gauges, gpu_meter
from slurm_plugins.node.agent.gauges import MemoryReading
from slurm_plugins.node.agent.gpu_meter import GpuMeter, GpuProcess
from slurm_plugins.node.agent.meter import JobUsage

MIB = 1 << 20


def usage_after(*readings, **fields):
    usage = JobUsage(job_id=1, uid=0, node="n1", began=0, by_cgroup=True, **fields)
    for reading in readings:
        usage.take(reading)
    return usage


def stat(prefix="", **megabytes):
    return "".join(f"{prefix}{key} {mb * MIB}\n" for key, mb in megabytes.items())


SIZES = {"active_anon": 60, "inactive_anon": 40, "active_file": 300, "inactive_file": 700}
V2 = {"memory.stat": stat(**SIZES), "memory.peak": f"{1200 * MIB}\n"}
V1 = {
    "memory.stat": stat(active_anon=1) + stat("total_", rss=100, **SIZES),
    "memory.max_usage_in_bytes": f"{1200 * MIB}\n",
}


@pytest.mark.parametrize("files", [V2, V1])
def test_both_hierarchies_read_alike(files):
    assert gauges.from_cgroup(lambda name: files.get(name, "")) == MemoryReading(
        100, 1000, 300, 1200
    )


@pytest.mark.parametrize(("limit_hits", "refaulted"), [(0, False), (3, True)])
def test_refaults_count_only_once_the_job_has_met_its_limit(limit_hits, refaulted):
    files = {"memory.stat": "workingset_refault_file 9\n", "memory.events": f"max {limit_hits}\n"}
    assert bool(gauges.from_cgroup(lambda name: files.get(name, "")).refaulted_mb) == refaulted


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ([MemoryReading(50, 2, 0, 52), MemoryReading(50, 2, 0, 400)], (400, 400, "kernel")),
        ([MemoryReading(100, 0, 0, 100), MemoryReading(100, 1000, 0, 1100)], (100, 100, "sampled")),
        (
            [MemoryReading(100, 1000, 0, 1100), MemoryReading(100, 1000, 0, 1500)],
            (500, 500, "sampled"),
        ),
        ([MemoryReading(10, 1000, 1000, 1010)], (10, 1010, "sampled")),
        (
            [MemoryReading(70), MemoryReading(30)],
            (70, 70, "sampled"),
        ),  # Linux before 5.19 has no peak
    ],
)
def test_what_a_stay_reports(readings, expected):
    report = usage_after(*readings).report()
    assert (report["peak_mb"], report["needed_mb"], report["source"]) == expected


@pytest.mark.parametrize(
    ("library", "variables", "used_mb", "reserves"),
    [
        ("torch/libtorch.so", {}, 70_000, False),
        ("jaxlib/xla.so", {}, 60_000, True),
        ("jaxlib/xla.so", {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, 60_000, False),
        ("vllm/_C.so", {}, 20_000, True),
        ("tensorflow/libtensorflow.so", {}, 78_000, True),
        ("tensorflow/libtensorflow.so", {}, 9000, False),
    ],
)
def test_a_reservation_is_told_from_need(
    tmp_path, monkeypatch, library, variables, used_mb, reserves
):
    (path := tmp_path / library).parent.mkdir()
    path.write_bytes(b"x")
    program = "import mmap, os, sys; m = mmap.mmap(os.open(sys.argv[1], 2), 0); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", program, path], env=variables, **pipes) as job:
        job.stdout.readline()
        monkeypatch.setattr(
            GpuMeter, "uses", lambda _: [GpuProcess("GPU-0", job.pid, used_mb, 80_000)]
        )
        GpuMeter().look([usage := usage_after(stepds={os.getpid()})])
        job.communicate(b"\n")
    assert (usage.vram_mb, usage.reserves_vram) == ({"GPU-0": used_mb}, reserves)


@pytest.fixture
def load_nvml(tmp_path, monkeypatch):
    """The real nvidia-ml-py, over a stand-in for the driver's library."""

    def load(*options):
        source, built = Path(__file__).parents[2] / "cluster/nvml.c", tmp_path / "nvml.so"
        flags = "-shared", "-fPIC", f'-DUSES="{tmp_path}"', *options
        subprocess.run(["cc", *flags, source, "-o", built], check=True)
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(built))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        return pynvml.nvmlLib

    return load


@pytest.mark.parametrize("options", [[], ["-DLONG_RECORDS"]])
@pytest.mark.parametrize("count", [1, 2, 3, 20])
def test_every_process_of_a_card_is_read_with_either_length_of_record(
    tmp_path, load_nvml, options, count
):
    load_nvml(*options)
    jobs = [subprocess.Popen(["cat"], stdin=subprocess.PIPE) for _ in range(count)]
    expected = {job.pid: 1000 * number for number, job in enumerate(jobs, 1)}
    for pid, used_mb in expected.items():
        (tmp_path / f"1.{pid}").write_text(f"{pid} {used_mb}\n")
    uses = GpuMeter().uses()
    for job in jobs:
        job.communicate()
    assert {use.pid: use.used_mb for use in uses} == expected


def test_nvml_is_closed_while_no_job_runs_and_is_opened_again_after_a_reset(
    tmp_path, load_nvml, monkeypatch
):
    library = load_nvml()
    clients, is_resetting = (ctypes.c_int.in_dll(library, n) for n in ("clients", "is_resetting"))
    monkeypatch.setattr(gpu_meter, "RETRY_SOON_S", 0)
    (tmp_path / "1.job").write_text(f"{os.getpid()} 700\n")
    meter, first, second = GpuMeter(), *(usage_after(stepds={os.getpid()}) for _ in range(2))
    meter.look([first])
    meter.look([first])
    assert (clients.value, first.vram_mb) == (1, {"GPU-1": 700})
    meter.look([])
    assert clients.value == 0
    is_resetting.value = 1
    meter.look([second])
    assert second.vram_mb == {}
    is_resetting.value = 0
    meter.look([second])
    assert (clients.value, second.vram_mb) == (1, {"GPU-1": 700})


@pytest.mark.parametrize(("device", "busy_s"), [(1, 4), (3, None), (None, 0)])
def test_a_gpus_busy_time_is_zero_if_unused_and_unknown_under_mig(
    tmp_path, load_nvml, monkeypatch, device, busy_s
):
    load_nvml()
    (tmp_path / f"{device}.job").write_text(f"{os.getpid()} 700\n")
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(gpu_meter, "time", clock)
    meter, usage = GpuMeter(), usage_after(stepds={os.getpid()})
    assert usage.report()["gpu_busy_s"] is None
    clock.monotonic = lambda: 110
    meter.look([usage])
    meter.look([])
    assert usage.report()["gpu_busy_s"] == busy_s


@pytest.mark.gpu
@pytest.mark.slow
def test_our_reading_follows_a_real_pytorch_allocation():
    """NVML gives the host's process ids, so this needs the host's pid namespace."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    meter, usage = GpuMeter(), usage_after(stepds={os.getppid()})
    tensors = [torch.ones(1, device="cuda")]
    meter.look([usage])
    (context_mb,) = usage.vram_mb.values()
    tensors.append(torch.ones(2048 * MIB, dtype=torch.uint8, device="cuda"))
    meter.look([usage])
    assert max(usage.vram_mb.values()) - context_mb == pytest.approx(2048, abs=128)
