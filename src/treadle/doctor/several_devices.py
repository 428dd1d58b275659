"""The checks that need several processes: on one GPU, or across all of them."""

import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from treadle.accelerator.device import gpu_count, pick_device
from treadle.doctor.models import tiny_run
from treadle.doctor.one_device import gpu
from treadle.doctor.runner import Failed, Skipped, within
from treadle.launch import train
from treadle.runtime.ray import Cluster
from treadle.weight_sync.channels import Shared, TransferSettings

SECONDS = 120  # For one collective or call.
_READER = """
import pickle, sys
rebuild, arguments = pickle.load(sys.stdin.buffer)
print(rebuild(*arguments).sum().item())
"""


def cuda_ipc(folder: Path) -> str:
    """As a colocated engine reads the trainer's buckets."""
    channel = Shared(TransferSettings("shared", 1 << 20, folder, SECONDS), gpu())
    ticket = pickle.dumps(channel.offer())
    channel.buffer(0).fill_(1)
    channel.buffer(1).fill_(2)
    channel.send(1, 1 << 20)
    read = subprocess.run([sys.executable, "-c", _READER], input=ticket, capture_output=True, timeout=SECONDS)
    if read.stdout.split() != [b"%d" % (3 << 20)]:
        raise Failed(f"another process could not read the buffer\n{(read.stdout + read.stderr).decode()[-1000:]}")
    return "another process read the buffer"


def split_engine(folder: Path) -> str:
    """Its graphs hold NCCL's kernels too."""
    _devices(2)
    return _run_on_ray(folder, "split", 2, ["rollout.tensor=2"])


def megatron_pipeline(folder: Path) -> str:
    _devices(2)
    if importlib.util.find_spec("megatron") is None:
        raise Skipped("it needs Treadle's `megatron` extra")
    layout = ["train.backend=megatron", "train.pipeline=2", "train.micro_batch_tokens=64", "train.offload=true"]
    return _run_on_ray(folder, "megatron", 2, layout)


def _devices(least: int) -> int:
    if (count := gpu_count()) < least:
        raise Skipped(f"it needs {least} GPUs, and there {'is 1' if count == 1 else f'are {count}'}")
    if importlib.util.find_spec("ray") is None:
        raise Skipped("it needs Treadle's `ray` extra")
    return count


def _exchange(_: None) -> list[float]:
    """A sum over all ranks, then a pipeline's exchange, in which each rank sends before it receives."""
    rank, size, device = dist.get_rank(), dist.get_world_size(), pick_device()
    total, sent, received = (torch.full((1 << 22,), float(rank), device=device) for _ in range(3))
    dist.all_reduce(total)
    both = [dist.P2POp(dist.isend, sent, (rank + 1) % size), dist.P2POp(dist.irecv, received, (rank - 1) % size)]
    for work in dist.batch_isend_irecv(both):
        work.wait()
    return [total[-1].item(), received[-1].item()]


def collectives(folder: Path) -> str:
    size = _devices(2)
    expected = [[sum(range(size)), (rank - 1) % size] for rank in range(size)]
    with Cluster("local") as cluster:
        group = cluster.reserve(size).start(type(None), timeout=SECONDS)
        before = group.run(_exchange)
        group.sleep()
        group.wake()
        if not before == (after := group.run(_exchange)) == expected:
            raise Failed(f"the ranks got {before} before they slept and {after} after, in place of {expected}")
    return f"{size} ranks agree, before and after their communicators sleep"


def weight_sync(colocated: bool, folder: Path) -> str:
    size = min(_devices(2), 4)
    if colocated:
        return _run_on_ray(folder, "colocated", size, ["train.offload=true", "rollout.sleep_level=2"])
    return _run_on_ray(folder, "apart", size // 2, ["colocate=[]"])


def _run_on_ray(folder: Path, name: str, each: int, layout: list[str]) -> str:
    """Every sync is checksummed. An engine with stale weights would also show in the gap."""
    layout = [
        *layout,
        f"train.devices={each}",
        f"rollout.devices={each}",
        "ray.address=local",
        f"ray.timeout={SECONDS}",
    ]
    lines = train(tiny_run(folder, name), [*layout, "steps=3", "precision=fp32", "recovery.restarts=0"]).metrics
    return within("the gap between engines and trainer", max(line["logprob_gap"] for line in lines), 1e-3)
