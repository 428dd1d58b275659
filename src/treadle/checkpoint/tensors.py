"""A checkpoint's tensors: chunks in safetensors files, and an index of them. Any part of any tensor can be read."""

import json
import math
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from treadle.checkpoint.store import INDEX, Corrupt
from treadle.errors import InputError
from treadle.system.urls import Location, read_range

_BLOCK = 64 << 20
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Shard:
    """The slice of a tensor that one rank holds: a box, with an offset and a size in each dimension."""

    name: str
    shape: Shape  # Of the whole tensor.
    offsets: Shape
    tensor: Tensor  # A view of the rank's own memory.
    saved: bool = True  # False if other ranks save the same values, in boxes that may differ.

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.tensor.shape, strict=True))


def header(tensors: Iterable[tuple[str, Shape, torch.dtype]]) -> bytes:
    """The start of a safetensors file. The library's own writer would need all the tensors at once."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape, dtype in tensors:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": CODES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def short_name(name: str) -> str:
    """Without the path to the text model, which version 0.1 wrote otherwise for vision-language models."""
    return re.sub(r"\b(language_)?model\.", "", name)


class Stored:
    """Reads the tensors of a checkpoint that `open_checkpoint` has verified."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._index = json.loads((folder / INDEX).read_bytes())
        self.specs = {name: (tuple(it["shape"]), DTYPES[it["dtype"]]) for name, it in self._index.items()}
        self.has_chunks = all("chunks" in it for it in self._index.values())
        self._by_short_name = {short_name(name): name for name in self.specs}
        self._has_tower = any(".visual." in name for name in self.specs)

    def whole(self, name: str) -> Tensor:
        shape, dtype = self.specs[name]
        shard = Shard(name, shape, (0,) * len(shape), torch.empty(shape, dtype=dtype))
        self.fill(shard)
        return shard.tensor

    def check_shape(self, shard: Shard) -> None:
        shape, _ = self.specs.get(shard.name, (None, None))
        if shape != shard.shape:
            found = "has no such tensor" if shape is None else f"has one of {shape}"
            raise InputError(f"The model needs {shard.name} of {shard.shape}, but {self.folder} {found}.")

    @torch.no_grad()
    def fill(self, *shards: Shard) -> None:
        """Load each from the chunks that overlap it, however the ranks that saved them were laid out."""
        for shard in shards:
            self._fill(shard)

    def _fill(self, shard: Shard) -> None:
        if shard.name not in self.specs:
            if shard.name.startswith("weights/model.visual.") and not self._has_tower:
                return
            shard = replace(shard, name=self._by_short_name.get(short_name(shard.name), shard.name))
        self.check_shape(shard)
        _, dtype = self.specs[shard.name]
        chunks = self._index[shard.name]["chunks"]
        boxes = [ChunkStorageMetadata(torch.Size(chunk["offsets"]), torch.Size(chunk["sizes"])) for chunk in chunks]
        saved = TensorStorageMetadata(TensorProperties(dtype), torch.Size(shard.shape), boxes)
        wanted = ChunkStorageMetadata(torch.Size(shard.offsets), shard.tensor.shape)
        for item in create_read_items_for_chunk_list(shard.name, saved, [wanted]):
            values = self._read(shard.name, chunks[item.storage_index.index], dtype)
            _box(shard.tensor, item.dest_offsets, item.lengths).copy_(_box(values, item.storage_offsets, item.lengths))

    def _read(self, name: str, chunk: dict[str, Any], dtype: torch.dtype) -> Tensor:
        values = torch.empty(chunk["sizes"], dtype=dtype)
        data = as_bytes(values)
        count = _read_into(data, self.folder / Path(chunk["file"]).name, chunk["start"])
        if count != len(data) or zlib.crc32(data) != chunk["crc32"]:
            raise Corrupt(f"{name} in {chunk['file']} does not match its checksum")
        return values


def _read_into(data: memoryview, file: Location, start: int) -> int:
    if isinstance(file, Path):
        with file.open("rb") as opened:
            opened.seek(start)
            return opened.readinto(data)
    count = 0
    while block := read_range(file, start + count, min(_BLOCK, len(data) - count)):
        data[count : count + len(block)] = block
        count += len(block)
    return count


def _box(tensor: Tensor, offsets: Iterable[int], sizes: Iterable[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]
