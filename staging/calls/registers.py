"""The registers of a thread that ptrace has stopped. Only on x86-64."""

import ctypes
import os

from staging import linux

IS_POSSIBLE = os.uname().machine == "x86_64"
# Positions in `struct user_regs_struct`.
_R10, _R9, _R8, RAX, RCX, RDX, RSI, RDI, ORIG_RAX, RIP, _CS = range(7, 18)
ARGUMENTS = RDI, RSI, RDX, _R10, _R8, _R9
Registers = ctypes.c_long * 27
_GET, _SET, _CS_OF_64_BITS = 12, 13, 0x33
# The kernel makes a call again that has one of these results: ERESTARTSYS and ERESTARTNOHAND.
UNLESS_HANDLER_FORBIDS, UNLESS_HANDLER_RUNS = -512, -514


def read(thread: int) -> "ctypes.Array[ctypes.c_long]":
    linux.ptrace(_GET, thread, 0, ctypes.addressof(found := Registers()))
    return found


def write(thread: int, registers: "ctypes.Array[ctypes.c_long]") -> None:
    linux.ptrace(_SET, thread, 0, ctypes.addressof(registers))


def call_of(thread: int) -> tuple[int, list[int], int] | None:
    """The number, arguments and result of its system call. None unless it is 64-bit."""
    if not IS_POSSIBLE or (found := read(thread))[_CS] != _CS_OF_64_BITS:
        return None
    # Once the kernel has moved it back to make a call again, RAX holds no result.
    number = found[ORIG_RAX] if found[RIP] == found[RCX] else -1
    return number, [found[one] for one in ARGUMENTS], found[RAX]


def set_result(thread: int, result: int) -> None:
    (found := read(thread))[RAX] = result
    write(thread, found)
