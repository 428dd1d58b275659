"""The bytes of a delta sync to an engine, after each step of a real GRPO run in bf16 at a learning rate of 1e-6.

A run's fp32 masters start on bf16's own values, as far as can be from changing them. So halfway, each is moved to a
random place among those that round to the same value, which is where a long run would have left it.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

import torch

import treadle
from treadle.config import load_config
from treadle.engines.replica import BuiltinReplica
from treadle.launch.inputs import Lengths
from treadle.launch.specs import engine_spec
from treadle.weight_sync.channels import Receipt, TransferSettings


@torch.no_grad()
def scatter_masters(rank):
    for parameter, master in rank.optimizer._copies:
        bits = master.copy_(parameter).view(torch.int32)
        bits += torch.randint_like(bits, 1 - 2**15, 2**15) * (parameter != 0)


async def sync(rank, replica, everything):
    """Both ends are in this process. Returns the bytes, once the checksums have agreed."""
    sent, received = await asyncio.gather(asyncio.to_thread(rank.send, everything), replica.receive())
    assert received == Receipt()
    return sent.sent


def measure(config):
    with treadle.Run(config) as run:
        (rank,) = run._training.roles.trainer.ranks.run(lambda rank: rank)
        replica = BuiltinReplica(engine_spec(config, "rollout", Lengths(64, 64), True))
        settings = TransferSettings("disk", 64 << 20, Path(config.output_dir) / "sync", 600, delta=True)
        replica.accept(rank.specs(), settings, rank.offer(settings, 1), 1, 2)
        whole = asyncio.run(sync(rank, replica, True))
        for step in run.steps():
            if step.number == config.steps // 2 + 1:
                scatter_masters(rank)
            step.learn(step.sample())
            size = asyncio.run(sync(rank, replica, False))
            masters = "scattered" if step.number > config.steps // 2 else "as they start"
            print(f"Masters {masters}: {size / 1e6:.2f} of {whole / 1e6:.0f} MB, {size / whole:.2%}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = {
            "model": options.model,
            "output_dir": folder,
            "precision": "bf16",
            "steps": options.steps,
            "data": {"train": [{"question": f"Say something about the number {n}."} for n in range(64)]},
            "rewards": [lambda completion: len(completion) / 50],
            "batch": {"prompts": 2, "samples": 4},
            "sampling": {"max_tokens": 8},
            "optimizer": {"lr": 1e-6, "schedule": "constant", "warmup": 0},
            "checkpoint": {"keep": 0},
        }
        measure(load_config(config))


if __name__ == "__main__":
    main()
