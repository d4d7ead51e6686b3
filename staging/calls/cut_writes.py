"""Completes a write to a pipe or socket that was cut short only because we stopped its thread.

Some programs take no notice of a short write, as Python's `print` does not with `-u`. So the
thread writes the rest, and is then given the sum as the result of its one call.
"""

import errno
from typing import NamedTuple

from staging.calls import registers
from staging.calls.registers import (
    ORIG_RAX,
    RAX,
    RDX,
    RIP,
    RSI,
    UNLESS_HANDLER_FORBIDS,
    UNLESS_HANDLER_RUNS,
)

# write and sendto. Their second and third arguments are a buffer and its length.
_WRITES = (1, 44)


class _Write(NamedTuple):
    number: int
    returns_to: int
    buffer: int
    length: int
    written: int
    has_begun: bool = False
    """Whether the thread has made the call for the rest."""


class CutWrites:
    """The threads that are writing such a rest. Each must stop as that call begins and ends."""

    def __init__(self) -> None:
        self._writes: dict[int, _Write] = {}

    def __contains__(self, thread: int) -> bool:
        return thread in self._writes

    def carry_on(self, thread: int) -> None:
        """For a stopped thread that no handler is about to interrupt."""
        if (call := registers.call_of(thread)) and call[0] in _WRITES:
            found = registers.read(thread)
            buffer, length, written = found[RSI], found[RDX], found[RAX]
            if 0 < written < length:
                self._writes[thread] = _Write(call[0], found[RIP], buffer, length, written)
                found[RSI], found[RDX] = buffer + written, length - written
                found[RAX] = UNLESS_HANDLER_RUNS
                registers.write(thread, found)

    def note_stop(self, thread: int, is_at_a_call: bool) -> bool:
        """Unless the call begins, puts the thread back as if its own write had just returned.

        True if it may have been cut short again.
        """
        if not (write := self._writes.pop(thread, None)):
            return False
        if is_at_a_call and not write.has_begun:
            self._writes[thread] = write._replace(has_begun=True)
            return False
        found = registers.read(thread)
        if (found[RSI], found[RDX]) != (write.buffer + write.written, write.length - write.written):
            return False  # another thread has run a program, and taken this one's id
        found[ORIG_RAX], found[RIP] = write.number, write.returns_to  # it may have been moved back
        result = found[RAX] if write.has_begun else 0
        found[RSI], found[RDX] = write.buffer, write.length
        found[RAX] = write.written + max(result, 0)
        registers.write(thread, found)
        can_go_on = result > 0 or result in (UNLESS_HANDLER_FORBIDS, -errno.EINTR)
        return is_at_a_call and can_go_on and found[RAX] < write.length

    def forget(self, thread: int) -> None:
        self._writes.pop(thread, None)
