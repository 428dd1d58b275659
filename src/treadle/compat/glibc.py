"""Keeps a connection on loopback from asking a name server anything.

torch's store looks up the name of the address that it connects to, only for its log. Few hosts files have 127.0.0.1 in
the IPv6 form that it asks for, so the question would leave the machine. After one failure it never asks again.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from treadle.system.allocator import glibc


class _ResolverState(ctypes.Structure):
    """The start of resolv.h's `_res`. Each thread has its own."""

    _fields_ = [("retrans", ctypes.c_int), ("retry", ctypes.c_int)]


@contextlib.contextmanager
def without_name_servers(host: str) -> Iterator[None]:
    """For this thread. It does nothing for an address beyond this machine, or with another C library."""
    libc = glibc()
    if libc is None or not (host.startswith("127.") or host == "::1"):
        yield
        return
    libc["__res_init"]()
    state = libc["__res_state"]
    state.restype = ctypes.POINTER(_ResolverState)
    resolver = state().contents
    stderr = os.dup(2)
    attempts, resolver.retry = resolver.retry, 0
    try:
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)  # torch would warn that it got no answer.
        yield
    finally:
        resolver.retry = attempts
        os.dup2(stderr, 2)
        os.close(stderr)
