"""One weight sync of SmolLM2-135M in fp32 (538 MB), between a real trainer and a real engine, against a plain copy.

Each figure is a median, and the three are measured in turn. The copy is made by the trainer's process, into memory that
it has already touched. Extra memory is how far a worker's peak rises over all its syncs (Linux only).
"""

import argparse
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch

import treadle
from treadle.accelerator.device import release_memory, synchronize
from treadle.config import load_config
from treadle.engines.replica import BuiltinReplica
from treadle.launch.inputs import Lengths
from treadle.launch.specs import engine_spec, trainer_spec
from treadle.trainer.torch.rank import start_rank
from treadle.weight_sync import buckets, receiver, sender
from treadle.weight_sync.channels import TransferSettings
from treadle.weight_sync.transfer import BucketTransfer


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def make_buffers(rank):
    size = sum(parameter.nbytes for parameter in rank.policy.parameters())
    rank.buffers = torch.ones(2, size, dtype=torch.uint8, device=rank.device)
    return size


def plain_copy(rank):
    return seconds(lambda: (rank.buffers[0].copy_(rank.buffers[1]), synchronize(rank.device)))


def use_checksums(_, on):
    nothing = lambda tensor: torch.zeros((), dtype=torch.int64, device=tensor.device)  # noqa: E731
    sender.checksum = receiver.checksum = buckets.checksum if on else nothing


def peak(worker, reset=False):
    if reset:
        release_memory()
    if worker.device.type == "cuda":
        if reset:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated()
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(channel, options, folder):
    config = load_config({"model": options.model, "precision": "fp32", "data": {"train": "-"}, "rewards": ["f1"]})
    bucket = int(options.bucket_mb * 2**20)
    with treadle.Cluster() as cluster:
        pools = [cluster.reserve(1)] * 2 if channel == "shared" else [cluster.reserve(1), cluster.reserve(1)]
        groups = trainer, engine = (
            pools[0].start(start_rank, trainer_spec(config, 1)),
            pools[1].start(BuiltinReplica, engine_spec(config, "rollout", Lengths(64, 64), True)),
        )
        size = trainer.run(make_buffers)[0]
        before = [group.run(peak, reset=True)[0] for group in groups]
        sync = BucketTransfer(trainer, engine, TransferSettings(channel, bucket, Path(folder), 600))

        def one_sync(checksums):
            for group in groups:
                group.run(use_checksums, checksums)
            return seconds(lambda: sync.run(1))

        rounds = [(trainer.run(plain_copy)[0], one_sync(False), one_sync(True)) for _ in range(options.rounds + 1)]
        extra = [(group.run(peak)[0] - start) / bucket for group, start in zip(groups, before, strict=True)]
    copy, bare, checked = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    print(
        f"{channel:<10}{size / 1e6:>5.0f} MB  copy {copy * 1e3:.0f} ms  sync {bare * 1e3:.0f} ms ({bare / copy:.1f}x)  "
        f"with checksums {checked * 1e3:.0f} ms ({checked / copy:.1f}x)  "
        f"extra buckets: trainer {extra[0]:.2f}, engine {extra[1]:.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--bucket-mb", type=float, default=64)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--channels", nargs="+", default=["shared", "broadcast", "disk"])
    options = parser.parse_args()
    for channel in options.channels:
        with tempfile.TemporaryDirectory() as folder:
            measure(channel, options, folder)


if __name__ == "__main__":
    main()
