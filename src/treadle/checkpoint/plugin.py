"""`checkpoint.storage`: the user's writer, reader and planners of torch's distributed checkpoint, in place of ours.

The manifest still commits the folder, and `tensors.json` still has each tensor's shape, but no chunks.
"""

import json
import pickle
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from treadle.checkpoint.store import INDEX, PLUGIN
from treadle.checkpoint.tensors import CODES, Shard, Stored
from treadle.errors import InputError, RunError, summary
from treadle.system.imports import find, pickled, send_with_its_code
from treadle.system.urls import Location, is_url

_PARTS = {
    "writer": dcp.StorageWriter,
    "reader": dcp.StorageReader,
    "save_planner": dcp.SavePlanner,
    "load_planner": dcp.LoadPlanner,
}


def find_storage(reference: str | None, example: Location) -> bytes | None:
    """The factory, pickled with its code for any node. It is tried on the `example` of a checkpoint's folder."""
    if reference is None:
        return None
    try:
        if ":" not in reference:
            raise InputError("it must be written as file.py:factory or module:factory.")
        factory = find(reference)
        _parts(factory, example)
        send_with_its_code(factory)
        return pickled(factory)
    except Exception as error:
        cause = error if isinstance(error, InputError) else f"{summary(error)}."
        raise InputError(f"checkpoint.storage: {reference}: {cause}") from None


def _parts(factory: Callable[[str], Any], folder: Location) -> Mapping[str, Any]:
    parts = factory(place := str(folder / PLUGIN).removeprefix("file://"))
    if not (isinstance(parts, Mapping) and {"writer", "reader"} <= parts.keys() <= _PARTS.keys()):
        raise InputError(
            f"it must return a dict with a writer, a reader, and any save_planner and load_planner, not {parts!r:.80}."
        )
    for key, part in parts.items():
        if not isinstance(part, _PARTS[key]):
            raise InputError(f"its {key} must be an instance of torch's {_PARTS[key].__name__}, not {part!r:.80}.")
        if is_url(place) and getattr(part, "path", None) == Path(place):  # It would use a folder here called `s3:`.
            raise InputError(f"its {key} takes {place} for a path on this machine. Use one that knows URLs.")
    return parts


def write_item(name: str, shape: Sequence[int], offsets: Sequence[int], sizes: Sequence[int], dtype: Any) -> Any:
    chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
    data = TensorWriteData(chunk, TensorProperties(dtype), torch.Size(shape))
    return dcp.WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data)


class _Sharded(Tensor):
    """The shape of a whole tensor, and one rank's boxes of it. These are the methods that planners ask of a DTensor."""

    shards: Sequence[Shard]

    def __create_write_items__(self, name: str, _: object) -> list[dcp.WriteItem]:
        return [write_item(name, it.shape, it.offsets, it.tensor.shape, it.tensor.dtype) for it in self.shards]

    def __create_chunk_list__(self) -> list[dcp.ChunkStorageMetadata]:
        return [dcp.ChunkStorageMetadata(torch.Size(it.offsets), it.tensor.shape) for it in self.shards]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return next(it.tensor for it in self.shards if torch.Size(it.offsets) == index.offset)


def _state_dict(shards: Sequence[Shard]) -> dict[str, Tensor]:
    by_name = defaultdict(list)
    for shard in shards:
        by_name[shard.name].append(shard)
    state = {}
    for name, (first, *others) in by_name.items():
        state[name] = first.tensor
        if others or first.tensor.shape != first.shape:
            sharded = state[name] = torch.empty((), dtype=first.tensor.dtype).expand(first.shape).as_subclass(_Sharded)
            sharded.shards = [first, *others]
    return state


def save(storage: bytes, folder: Location, shards: Sequence[Shard], first: bool) -> None:
    """Every rank's writer calls it, and the `first` then writes the index."""
    parts = _parts(pickle.loads(storage), folder)
    dcp.save(_state_dict(shards), storage_writer=parts["writer"], planner=parts.get("save_planner"))
    specs = [{it.name: {"shape": it.shape, "dtype": CODES[it.tensor.dtype]} for it in shards}]
    if torch.distributed.is_initialized():
        own, specs = specs[0], [{}] * torch.distributed.get_world_size()
        torch.distributed.gather_object(own, specs if first else None)
    if first:
        (folder / INDEX).write_bytes(json.dumps({name: it for some in specs for name, it in some.items()}).encode())


class StoredByPlugin(Stored):
    def __init__(self, folder: Location, storage: bytes) -> None:
        super().__init__(folder)
        self._factory = pickle.loads(storage)

    @torch.no_grad()
    def fill(self, *shards: Shard) -> None:
        for shard in shards:
            self.check_shape(shard)
        try:
            parts = _parts(self._factory, self.folder)
            state = _state_dict(shards)
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # That each rank loads by itself.
                dcp.load(state, storage_reader=parts["reader"], planner=parts.get("load_planner"), no_dist=True)
        except (Exception, dcp.CheckpointException) as error:  # Nothing says that it is corrupt: do not pass it over.
            raise RunError(f"checkpoint.storage cannot read {self.folder}: {first_failure(error)}.") from None


def first_failure(error: BaseException) -> str:
    return summary(next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error)


def open_tensors(folder: Location, storage: bytes | None) -> Stored:
    """Whoever wrote them. A checkpoint never chooses the code that reads it."""
    stored = Stored(folder)
    if stored.has_chunks:
        return stored
    if storage is None:
        raise InputError(
            f"{folder} was written by a checkpoint.storage, and needs it to be read. "
            "Set that key, or make a model of it with `treadle export --storage`."
        )
    return StoredByPlugin(folder, storage)
