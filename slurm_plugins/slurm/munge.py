"""MUNGE credentials, through the library that every Slurm host already has."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from slurm_plugins.errors import SfitError

# From munge.h.
OPTION_SOCKET = 8
OPTION_UID_RESTRICTION = 9


def seal(payload: bytes, for_uid: int, socket: Path | None) -> bytes:
    """A credential that proves who we are, and that only `for_uid` can open, once."""
    credential = ctypes.c_char_p()
    with _context(socket) as context:
        _check(_munge().munge_ctx_set(context, OPTION_UID_RESTRICTION, ctypes.c_uint(for_uid)))
        _check(_munge().munge_encode(ctypes.byref(credential), context, payload, len(payload)))
    try:
        return credential.value or b""
    finally:
        _free(credential)


def unseal(credential: bytes, socket: Path | None) -> tuple[int, bytes]:
    """The uid of whoever sealed it, and what they sealed."""
    payload, length, uid = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_uint()
    outputs = [ctypes.byref(output) for output in (payload, length, uid)]
    try:
        with _context(socket) as context:
            _check(_munge().munge_decode(credential, context, *outputs, None))
        return uid.value, ctypes.string_at(payload, length.value) if payload else b""
    finally:
        _free(payload)  # an expired or replayed credential still yields its payload


@contextmanager
def _context(socket: Path | None) -> Iterator[ctypes.c_void_p]:
    context = ctypes.c_void_p(_munge().munge_ctx_create())
    try:
        if socket:
            _check(_munge().munge_ctx_set(context, OPTION_SOCKET, os.fsencode(socket)))
        yield context
    finally:
        _munge().munge_ctx_destroy(context)


def _check(status: int) -> None:
    if status:
        raise SfitError(f"MUNGE refused: {_munge().munge_strerror(status).decode()}")


def _free(pointer: ctypes.c_void_p | ctypes.c_char_p) -> None:
    ctypes.CDLL(None).free(pointer)


@cache
def _munge() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("libmunge.so.2")
    except OSError:
        raise SfitError("libmunge.so.2 is missing; run this on a host of the cluster") from None
    library.munge_ctx_create.restype = ctypes.c_void_p
    library.munge_strerror.restype = ctypes.c_char_p
    return library
