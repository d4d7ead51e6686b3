"""Has the kernel count a job's writes that fail for lack of space. It needs root.

Polling a tier misses one that fills and is freed between two looks. A counter does not. But it
slows every system call on the node, so it is open only while a copy's tier has little room.
"""

import fcntl
import os
import struct
from contextlib import suppress
from functools import cache

from staging import linux, processes
from staging.calls.job import Job
from staging.calls.requests import Action, Need
from staging.calls.stage_link import StageLink
from staging.descriptors import opened
from staging.plan import Role
from staging.tiers import could_fill_unseen

# Counting stops at this many times the room at which it starts.
STOP_MARGINS = 2
# Each thread takes one descriptor of the process that saves the files.
MOST_COUNTERS = 256
_IS_X86 = os.uname().machine == "x86_64"
# write, pwrite64, writev, pwritev, pwritev2, sendfile, splice and copy_file_range
_WRITES = (1, 18, 20, 296, 328, 40, 275, 326) if _IS_X86 else (64, 68, 66, 70, 287, 71, 76, 285)
_FILTER = f"ret == -28 && ({' || '.join(f'id == {number}' for number in _WRITES)})"
_PERF_EVENT_OPEN, _FSOPEN, _FSCONFIG, _FSMOUNT = 298 if _IS_X86 else 241, 430, 431, 432
_TRACEPOINT, _DISABLED_AND_INHERITED, _CLOSE_ON_EXEC, _CREATE = 2, 3, 8, 6
_ENABLE, _SET_FILTER = 0x2400, 0x40082406
_ATTRIBUTES = struct.Struct("=IIQ24xQ16x")


def counter(pid: int) -> int | None:
    """A descriptor that counts for this thread and its future children, if the kernel allows."""
    with suppress(OSError), linux.with_only(linux.CAP_SYS_ADMIN, linux.CAP_SYS_PTRACE):
        event = _TRACEPOINT, _ATTRIBUTES.size, _end_of_a_call(), _DISABLED_AND_INHERITED
        made = linux.syscall(
            _PERF_EVENT_OPEN, _ATTRIBUTES.pack(*event), pid, -1, -1, _CLOSE_ON_EXEC
        )
        try:
            fcntl.ioctl(made, _SET_FILTER, f"{_FILTER}\0".encode())
            fcntl.ioctl(made, _ENABLE)
            return made
        except OSError:
            os.close(made)
    return None


class Counting:
    """In the listener: opens counters while they can matter, and passes them to the `Stage`."""

    def __init__(self, job: Job, stage: StageLink) -> None:
        self._job, self._stage, self._is_on = job, stage, False

    def start(self) -> None:
        if not self._is_on and os.geteuid() == 0:
            self._is_on, counted = True, set[int]()
            for _ in range(2):  # the second pass finds what was started during the first
                pids = self._job.pids()
                threads = dict.fromkeys(pids + [t for pid in pids for t in processes.threads(pid)])
                new = [one for one in threads if one not in counted]
                for thread in new[: MOST_COUNTERS - len(counted)]:
                    counted.add(thread)
                    self._count(thread, until_end_of=os.getpid())  # its children may outlive it

    def add_task(self, pid: int) -> None:
        for one in processes.with_descendants([pid]) if self._is_on else ():
            self._count(one, until_end_of=pid)

    def follow_tiers(self) -> None:
        written = [one.path for one in self._stage.places if one.is_mounted and one.role != Role.IN]
        with suppress(OSError):
            if any(map(could_fill_unseen, written)):
                self.start()
            elif self._is_on and not any(could_fill_unseen(one, STOP_MARGINS) for one in written):
                self._is_on = False
                self._stage.tell(Need(Action.STOP_COUNTING, ""))

    def _count(self, thread: int, until_end_of: int) -> None:
        if (made := counter(thread)) is not None:
            self._stage.tell(Need(Action.COUNTER, "", other=str(until_end_of)), [made])
            os.close(made)


class FailedWrites:
    """In the `Stage`: reads the counters."""

    def __init__(self) -> None:
        self._counters: dict[int, tuple[int, int]] = {}
        """The process with which each one ends, and its last reading."""
        self.are_expected = False
        """The job has opened /dev/full."""

    def add(self, descriptor: int, pid: int) -> None:
        os.set_inheritable(descriptor, False)
        self._counters[descriptor] = pid, 0

    def have_risen(self, is_last: bool) -> bool:
        """Whether a write has failed since the last call. The last call closes the counters."""
        have_risen = False
        for descriptor, (pid, before) in list(self._counters.items()):
            has_ended = is_last or not os.path.exists(f"/proc/{pid}")
            self._counters[descriptor] = pid, (count := int.from_bytes(os.read(descriptor, 8)))
            have_risen |= count != before
            if has_ended:
                del self._counters[descriptor]
                os.close(descriptor)
        return have_risen and not self.are_expected


@cache
def _end_of_a_call() -> int:
    """The tracepoint's number. tracefs may not be mounted, so we open it without a mount point."""
    context = linux.syscall(_FSOPEN, b"tracefs", 0)
    try:
        linux.syscall(_FSCONFIG, context, _CREATE, 0, 0, 0)
        top = linux.syscall(_FSMOUNT, context, 0, 0)
    finally:
        os.close(context)
    try:
        with (
            linux.with_only(linux.CAP_DAC_OVERRIDE),
            opened("events/raw_syscalls/sys_exit/id", os.O_RDONLY, top) as number,
        ):
            return int(os.read(number, 32))
    finally:
        os.close(top)
