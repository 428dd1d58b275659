"""Host memory that a child process can read through a file descriptor. It has no name, so it cannot be left behind."""

import mmap
import os
import tempfile

import torch
from torch.cuda._pin_memory_utils import pin_memory, unpin_memory

_BLOCK = 1 << 20


class SharedBuffer:
    def __init__(self, size: int, source: torch.device) -> None:
        """It is pinned if `source`, the device that fills it, is a GPU."""
        self.descriptor = _in_memory(size) if hasattr(os, "memfd_create") else _on_disk(size)
        pages = mmap.mmap(self.descriptor, size, mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0))
        self.bytes = torch.frombuffer(pages, dtype=torch.uint8)
        self._pinned = source.type == "cuda"
        if self._pinned:
            pin_memory(self.bytes.data_ptr(), size)

    def close(self) -> None:
        """The memory goes with the last view of it."""
        if self._pinned:
            unpin_memory(self.bytes.data_ptr())
        os.close(self.descriptor)


def _in_memory(size: int) -> int:
    """Unlike a file in /dev/shm, which containers keep tiny."""
    os.ftruncate(descriptor := os.memfd_create("treadle"), size)
    return descriptor


def _on_disk(size: int) -> int:
    with tempfile.TemporaryFile() as file:
        for _ in range(0, size, _BLOCK):  # A full disk then raises here, and does not kill us at a page fault.
            file.write(bytes(_BLOCK))
        return os.dup(file.fileno())
