"""Has glibc reuse freed memory. With another C library, as on macOS, these functions do nothing.

By default glibc hands large blocks back to the kernel, so each new tensor pays a page fault for every 4 KiB of it.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> bool:
    """Applies to the whole process, for the rest of its life. Returns whether it had any effect."""
    if (libc := _glibc()) is None:
        return False
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The largest that glibc accepts.
    libc.mallopt(_M_ARENA_MAX, 1)  # The engine's thread reuses what the trainer's freed.
    return True


def return_freed_memory() -> None:
    if libc := _glibc():
        libc.malloc_trim(0)
