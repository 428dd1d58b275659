"""A simulation of one GRPO step of Qwen3-235B-A22B on 512 GPUs, from the driver's cost with a few light workers.

The driver's code is real. A light worker answers at once, with data of the real size, and stands for both the
trainer's rank and the server's worker on one GPU. The batch grows with the workers, so a straight line through the
measurements gives the cost at 512. The GPUs' times are arithmetic on the assumptions below, and are not measured.
"""

import argparse
import asyncio
import copy
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from treadle.algorithms.grpo import Algorithm
from treadle.algorithms.models import Models
from treadle.compat.glibc import keep_freed_memory
from treadle.config import load_config
from treadle.engines.router import ReplicaRouter
from treadle.records import Prompt, Scores, Turn, Update
from treadle.rollout.collector import Collector, SingleTurn
from treadle.runs.metrics import describe
from treadle.runtime import torchrun
from treadle.runtime.host import RankInfo
from treadle.runtime.workers import Pool, Restarts
from treadle.system.imports import pickled
from treadle.system.pool import _Server
from treadle.system.threads import Background
from treadle.trainer.client import RemoteTrainer
from treadle.weight_sync.buckets import Spec
from treadle.weight_sync.channels import Receipt, TransferSettings
from treadle.weight_sync.driver import RemoteSync, make_probe
from treadle.weight_sync.transfer import StagedTransfer

GPUS, SAMPLES, PROMPT, VOCABULARY = 512, 8, 256, 151_936  # With a prompt for each GPU.
TENSOR, PIPELINE, SERVER = 4, 2, 8
PARAMETERS, ACTIVE = 235e9, 22e9
FLOPS, PASS_SECONDS, LINK = 0.15 * 989e12, 0.025, 25e9  # Of one H100 in an update; of decoding; bytes a second.


class ForkedPool(Pool):
    """Workers as torchrun's launcher has them, but forked from this process, so that 32 fit on a laptop."""

    launcher = "torchrun"

    def __init__(self, size, stack):
        super().__init__(size, False, stack)
        gc.freeze()
        self._children = [Forked() for _ in range(size)]

    def spawn(self, spec, rank):
        place = RankInfo.among([(0, None)] * self.size, rank, self.host(rank), tempfile.gettempdir(), None, self.size)
        return torchrun._Worker(self._children[rank], (place, {}, {}, spec.timeout, pickled(spec.worker)))

    def host(self, rank):
        return "127.0.0.1"

    def can_respawn(self, ranks):
        return False


class Forked:
    def __init__(self):
        self.connection, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=_Server(theirs).run, args=[torchrun.__name__])
        with theirs:
            process.start()
        self.end = self.kill = process.kill


class LightWorker:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def answer(self, *_):
        pass

    def receipt(self, *_):
        return Receipt()

    def specs(self, merged):
        return [Spec("weight", (1,), torch.bfloat16)]

    pause = release = wake = sleep = release_gradients = wake_weights = resume = expect = answer
    offer = join = accept = lead = follow = answer
    send = receive = commit = receipt

    async def exchange(self, requests, aborts):
        await asyncio.sleep(0)
        return {request.id: self.turn(request) for request in requests}, 1

    def turn(self, request):
        ids, logprobs = self.rng.integers(VOCABULARY, size=request.max_tokens), -self.rng.random(request.max_tokens)
        return Turn(request.context, tuple(ids.tolist()), tuple(logprobs.tolist()), (0,) * len(ids), "stop")

    def score(self, turns, *_):
        count = sum(len(turn.ids) for turn in turns)
        return Scores(np.zeros(count, np.float32), np.zeros(count, np.float32))

    def update(self, batch, loss, step):
        return Update(0.0, 1.0, 1e-6, self.score(() if int(os.environ["RANK"]) % TENSOR else batch.turns))


class LightGrader:
    async def __call__(self, prompt, episode):
        reward = float(episode.turns[0].ids[0])
        return replace(episode, reward=reward, scores={"reward": reward})

    async def together(self, group, evaluating):
        return group

    def finish(self, groups, evaluating):
        return groups


def as_role(workers, size, role, span, stages=1):
    group = copy.copy(workers)
    group.size, group.role, group.span, group.stages = size, role, span, stages
    return group


def cpu_seconds(work):
    """Of all this process's threads."""
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def measure(workers, size, options):
    """The median seconds of: sampling, the update with the step's metrics, and sleep, wake and the sync."""
    settings = {"model": "-", "data": {"train": "-"}, "rewards": ["f1"], "sampling": {"max_tokens": options.tokens}}
    config = load_config(settings, [f"batch.prompts={size}", f"batch.samples={SAMPLES}"])
    ranks, servers = as_role(workers, size, "train", TENSOR, PIPELINE), as_role(workers, size, "rollout", SERVER)
    rng, trainer, algorithm = np.random.default_rng(0), RemoteTrainer(ranks), Algorithm(config)
    prompts = [(n, light_prompt(n, rng)) for n in range(size)]
    route, probe = TransferSettings("shared", 512 << 20, Path(), 600), make_probe(trainer, prompts[0][1].ids)
    sync = RemoteSync(servers, lambda: StagedTransfer(ranks, servers, route, probe), ranks, 1, Restarts(0), list)
    engine, grader, rows = ReplicaRouter(servers, sync.recover), LightGrader(), []
    with closing(Background()) as background:
        collector = Collector(engine, {"": SingleTurn(engine, grader)}, grader, background, 0, frozenset())

        def step():
            sampling, groups = cpu_seconds(lambda: collector.start("train", prompts, SAMPLES, config.sampling)())
            release = cpu_seconds(sync.release)[0]
            update = cpu_seconds(lambda: (algorithm.step(groups, Models(trainer, {}, None), 1), describe(groups)))[0]
            return sampling, update, release + cpu_seconds(lambda: sync.publish(0))[0]

        sync.publish(0)
        rows = [step() for _ in range(options.steps + 1)]
    return [statistics.median(column) for column in zip(*rows[1:], strict=True)]


def light_prompt(number, rng):
    return Prompt(tuple(rng.integers(VOCABULARY, size=PROMPT).tolist()), [], None, {}, "-", number)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 16, 32], help="multiples of 8")
    parser.add_argument("--tokens", type=int, default=4096, help="in each completion")
    parser.add_argument("--steps", type=int, default=7)
    options = parser.parse_args()
    with ExitStack() as stack:
        workers = ForkedPool(max(options.workers), stack).start(LightWorker, backend=None)
        keep_freed_memory()  # As the driver of so many devices does.
        costs = {size: measure(workers, size, options) for size in options.workers}
    slope, intercept = np.polyfit(list(costs), list(costs.values()), 1)
    costs[GPUS] = _, update, sync = slope * GPUS + intercept
    print("workers  while sampling  around the update  sleep, wake and sync   (the driver's CPU seconds)")
    for size, row in costs.items():
        print(f"{size:>7}" + "".join(f"{seconds:>18.3f}" for seconds in row) + "   extrapolated" * (size == GPUS))
    tokens = GPUS * (PROMPT + SAMPLES * options.tokens)
    assumed = {
        "sampling": options.tokens * PASS_SECONDS,
        "the update": 6 * ACTIVE * tokens / (GPUS * FLOPS),
        "a whole sync": 2 * PARAMETERS / LINK,
    }
    print("Simulated: " + ", ".join(f"{name} {seconds:.0f} s" for name, seconds in assumed.items()), end=", ")
    step = sum(assumed.values()) + update + sync
    print(f"and the GPUs wait for the driver for {update + sync:.1f} s of {step:.0f}.")


if __name__ == "__main__":
    main()
