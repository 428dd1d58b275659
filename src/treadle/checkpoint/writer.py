"""The worker process that writes one rank's staged shards, while training goes on.

The ranks' writers plan together through torch's distributed checkpoint, which writes a replicated shard once and checks
that the shards tile each tensor. Only its storage is ours, to stream, to checksum, and to keep pickles off the disk.
"""

import contextlib
import gc
import json
import math
import mmap
import os
import signal
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.storage import WriteResult

from treadle.checkpoint import plugin
from treadle.checkpoint.saver import WriteJob
from treadle.checkpoint.store import INDEX
from treadle.checkpoint.tensors import CODES, Shard, header
from treadle.runtime.process_groups import reach_store
from treadle.system.files import flush
from treadle.system.urls import Location

_BLOCK = 4 << 20


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, job: WriteJob) -> None:
        super().__init__(flatten_state_dict=False)
        self._job = job

    def create_local_plan(self) -> dcp.SavePlan:
        staged = self._job.staged
        return dcp.SavePlan([plugin.write_item(it.name, it.shape, it.offsets, it.sizes, it.dtype) for it in staged])


class _Storage(dcp.StorageWriter):
    def __init__(self, job: WriteJob, buffer: int) -> None:
        self._job = job
        self._buffer = buffer

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        results = []
        path = self._job.folder / f"rank-{self._job.rank:05}.safetensors"
        by_place = {MetadataIndex(it.name, it.offsets): it for it in self._job.staged}
        ours = [(item.index, by_place[item.index]) for item in plan.items]
        uses = Counter(staged.name for _, staged in ours)
        with path.open("wb") as file:
            file.write(header((it.name + f"@{it.offsets}" * (uses[it.name] > 1), it.sizes, it.dtype) for _, it in ours))
            for index, staged in ours:
                start = file.tell()
                crc = 0
                for at in range(staged.start, staged.end, _BLOCK):
                    block = os.pread(self._buffer, min(_BLOCK, staged.end - at), at)
                    file.write(block)
                    crc = zlib.crc32(block, crc)
                place = {"offsets": staged.offsets, "sizes": staged.sizes, "file": path.name, "start": start}
                results.append(WriteResult(index, staged.end - staged.start, place | {"crc32": crc}))
        _flush(path)
        done = torch.futures.Future[list[WriteResult]]()
        done.set_result(results)
        return done

    def finish(self, metadata: Any, results: list[list[WriteResult]]) -> None:
        index: dict[str, Any] = {
            name: {"shape": list(tensor.size), "dtype": CODES[tensor.properties.dtype], "chunks": []}
            for name, tensor in sorted(metadata.state_dict_metadata.items())
        }
        for result in (result for of_rank in results for result in of_rank):
            index[result.index.fqn]["chunks"].append(result.storage_data)
        (self._job.folder / INDEX).write_bytes(json.dumps(index, separators=(",", ":")).encode())
        _flush(self._job.folder / INDEX)

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True


def _flush(file: Location) -> None:
    if isinstance(file, Path):  # Here, since another node's cache is out of the driver's reach.
        flush(file)


def _mapped(job: WriteJob, buffer: int) -> list[Shard]:
    """Each has a storage of its own, or `torch.save` would write the whole buffer for it."""
    pages = mmap.mmap(buffer, 0)
    shards = []
    for it in job.staged:
        count = math.prod(it.sizes)
        values = (
            torch.frombuffer(pages, dtype=it.dtype, count=count, offset=it.start)
            if count
            else torch.empty(0, dtype=it.dtype)
        )
        shards.append(Shard(it.name, it.shape, it.offsets, values.view(it.sizes)))
    return shards


@contextlib.contextmanager
def _group(job: WriteJob) -> Iterator[None]:
    """A CPU group of the writers alone, on the trainer's store. It is new for each save, since a writer may be too."""
    timeout = timedelta(seconds=job.seconds)
    store = reach_store(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout)
    dist.init_process_group("gloo", None, timeout, job.size, job.rank, dist.PrefixStore(str(job.folder), store))
    try:
        yield
    finally:
        dist.destroy_process_group()


def _save(job: WriteJob, buffer: int) -> str:
    """Returns what went wrong, or nothing."""
    try:
        with _group(job) if job.size > 1 else contextlib.nullcontext():
            if job.storage:
                plugin.save(job.storage, job.folder, _mapped(job, buffer), job.rank == 0)
            else:
                dcp.save({}, storage_writer=_Storage(job, buffer), planner=_Planner(job))
    except (Exception, dcp.CheckpointException) as error:
        return plugin.first_failure(error)
    finally:
        gc.collect()
    return ""


def load(buffer: int) -> tuple[Callable[[WriteJob], str], None]:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Sent to every process of a job, it means that we are needed.
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    return partial(_save, buffer=buffer), None
