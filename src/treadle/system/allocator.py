"""Has glibc keep tensors in a heap of huge pages. With another C library, as on macOS, these functions do nothing.

By default glibc hands large blocks back to the kernel, so each new tensor pays a page fault for every 4 KiB of it.
"""

import ctypes
import mmap
import platform

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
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
