"""Has the kernel count a job's writes that fail for lack of space. It needs root.

Polling a tier misses one that fills and is freed between two looks. This counter does not.
"""

import fcntl
import os
import struct
from contextlib import suppress
from functools import cache

from staging import linux
from staging.linux import opened

_IS_X86 = os.uname().machine == "x86_64"
# write, pwrite64, writev, pwritev, pwritev2, sendfile, splice and copy_file_range
_WRITES = (1, 18, 20, 296, 328, 40, 275, 326) if _IS_X86 else (64, 68, 66, 70, 287, 71, 76, 285)
_FILTER = f"ret == -28 && ({' || '.join(f'id == {number}' for number in _WRITES)})"
_PERF_EVENT_OPEN, _FSOPEN, _FSCONFIG, _FSMOUNT = 298 if _IS_X86 else 241, 430, 431, 432
_TRACEPOINT, _DISABLED_AND_INHERITED, _CLOSE_ON_EXEC, _CREATE = 2, 3, 8, 6
_ENABLE, _SET_FILTER = 0x2400, 0x40082406
_ATTRIBUTES = struct.Struct("=IIQ24xQ16x")


def counter(pid: int) -> int | None:
    """A descriptor that counts for this process and its future children, if the kernel allows."""
    with suppress(OSError), linux.with_only(linux.CAP_SYS_ADMIN):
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


class FailedWrites:
    """The counters of a job's tasks."""

    def __init__(self) -> None:
        self._counters: dict[int, tuple[int, int]] = {}
        """Each one's process, and its last reading."""
        self.are_expected = False
        """The job has opened /dev/full."""

    def add(self, descriptor: int, pid: int) -> None:
        os.set_inheritable(descriptor, False)
        self._counters[descriptor] = pid, 0

    def have_risen(self) -> bool:
        """Whether a write has failed since the last call."""
        have_risen = False
        for descriptor, (pid, before) in list(self._counters.items()):
            has_ended = not os.path.exists(f"/proc/{pid}")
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
