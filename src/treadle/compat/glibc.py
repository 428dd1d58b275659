"""glibc's allocator and resolver. With another C library, as on macOS, these functions do nothing.

By default glibc hands large blocks back to the kernel, so each new tensor pays a page fault for every 4 KiB of it.
torch's store looks up the name of the address that it connects to, only for its log. Few hosts files have 127.0.0.1 in
the IPv6 form that it asks for, so the question would leave the machine. After one failure it never asks again.
"""

import contextlib
import ctypes
import mmap
import os
import platform
from collections.abc import Iterator

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_MADV_HUGEPAGE = 14
# A thread keeps the arena that it first used. A process that has threads before `keep_freed_memory` starts with this.
ONE_ARENA = {"MALLOC_ARENA_MAX": "1"}


def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> bool:
    """Applies to the whole process, for the rest of its life. Returns whether it had any effect."""
    if (libc := glibc()) is None:
        return False
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never.
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_ARENA_MAX, 1)  # Other arenas cannot hold a large block.
    # Only addresses that exist can be advised, so grow the heap ahead of need. Untouched, that takes no memory.
    size = psutil.virtual_memory().total // 2
    libc.malloc.restype = ctypes.c_void_p
    if start := libc.malloc(ctypes.c_size_t(size)):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), ctypes.c_size_t(size), _MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
    return True


def return_freed_memory() -> None:
    if libc := glibc():
        libc.malloc_trim(0)


@contextlib.contextmanager
def unmapping_large_blocks() -> Iterator[None]:
    """A pause in `keep_freed_memory`, during which each large block goes back to the kernel once it is freed."""
    if libc := glibc():
        libc.malloc_trim(0)  # Blocks are mapped only when the heap has no room.
        libc.mallopt(_M_MMAP_MAX, 1 << 16)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 18)
    try:
        yield
    finally:
        keep_freed_memory()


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
