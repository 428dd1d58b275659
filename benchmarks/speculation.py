"""What speculation saves the built-in engine, with the requests of `step.py`'s generation workload.

The two sides take turns on one engine's weights, and must give the same samples. A step's tail runs from when nine
tenths of its samples have ended.
"""

import argparse
import asyncio
import math
import time
from contextlib import closing

import torch
import workloads

from treadle.accelerator.device import pick_dtype, prepare_device
from treadle.config.roles import RolloutConfig
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.model.loading import find_model, load_policy
from treadle.records import Request
from treadle.system.threads import Background


async def sample(engine, requests):
    """The samples, and the seconds and passes of the whole step and of its tail."""
    await engine.flush()
    marks = [(time.perf_counter(), engine.passes)]

    async def generate(request):
        turn = await engine.generate(request)
        marks.append((time.perf_counter(), engine.passes))
        return turn.ids

    ids = await asyncio.gather(*map(generate, requests))
    start, tail, end = (torch.tensor(marks[at], dtype=torch.float64) for at in (0, math.ceil(0.9 * len(ids)), -1))
    return ids, torch.cat([end - start, end - tail])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a file of them")
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--longer", type=int, default=1, help="times the workload's lengths")
    parser.add_argument("--temperature", type=float, default=1.0)
    options = parser.parse_args()
    source, device = find_model(options.model), prepare_device()
    policy = load_policy(source, pick_dtype("auto", device), device)
    rows = workloads.rows_of("generate", options.prompts, options.steps, source.tokenizer)
    totals, same = torch.zeros(2, 4, dtype=torch.float64), []
    with closing(Background()) as background:
        configs = [RolloutConfig(speculate=it, cache_tokens=1 << 16) for it in (False, True)]
        engines = [BuiltinEngine(policy, str, config, source.context, background) for config in configs]
        for step in range(options.steps):
            requests = [
                Request(str(n), tuple(ids), n, options.longer * size, options.temperature)
                for n, (ids, size) in enumerate(workloads.requests(rows, step, source.tokenizer))
            ]
            samples, figures = zip(*(background.run(sample(engine, requests)) for engine in engines), strict=True)
            totals += torch.stack(figures)
            same += [off == on for off, on in zip(*samples, strict=True)]
    print(f"{'':<18}{'off':>8}{'on':>8}{'ratio':>8}")
    for name, (off, on) in zip(("seconds", "passes", "seconds of tails", "passes of tails"), totals.T, strict=True):
        print(f"{name:<18}{off:>8.1f}{on:>8.1f}{off / on:>8.2f}")
    print(f"{sum(same)} of {len(same)} samples are the same.")


if __name__ == "__main__":
    main()
