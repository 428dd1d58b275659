"""The host's time for one decoding pass of the GPU's runner, the model aside. It needs no GPU.

Everything runs, from the engine's event loop to the upload and back, but for the call that would replay the graph.
"""

import asyncio
import os
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TREADLE_KERNELS": "triton", "TRITON_INTERPRET": "1"}

import numpy as np
import torch

from treadle.config.roles import RolloutConfig
from treadle.doctor.models import tiny_model
from treadle.engines.builtin.engine import BuiltinEngine
from treadle.model.loading import find_model, load_policy
from treadle.records import Request
from treadle.system.threads import Background

SAMPLES, GROUP, PROMPT, TIMED, RUNS = 256, 8, 200, 100, 9
MARKS = (500, 2000, 8000)


def main():
    with tempfile.TemporaryDirectory() as folder:
        policy = load_policy(find_model(tiny_model(Path(folder), "qwen3")), torch.float32, torch.device("cpu"))
    longest, launches = MARKS[-1] + 2 * TIMED, []
    drawn = torch.stack([torch.full([SAMPLES], 300.0), -torch.rand(SAMPLES)]).double()

    def replay(function, inputs):
        launches.append(time.perf_counter())
        return None, drawn

    async def sample():
        first = Request("", (), 0, longest - PROMPT, stop_ids=frozenset({0}))
        await asyncio.gather(
            *(engine.generate(replace(first, id=str(n), context=(1 + n // GROUP,) * PROMPT)) for n in range(SAMPLES))
        )

    def one_run():
        launches.clear()
        background.run(sample())
        return [np.median(np.diff(launches)[length - PROMPT :][:TIMED]) for length in MARKS]

    with closing(Background()) as background:
        engine = BuiltinEngine(policy, str, RolloutConfig(cache_tokens=SAMPLES * longest), longest, background)
        engine.runner._prefill, engine.runner.graphs.call = lambda _: None, replay
        medians = np.median([one_run() for _ in range(RUNS)], axis=0)
    for length, seconds in zip(MARKS, medians, strict=True):
        print(f"{SAMPLES} x {length:>5,} tokens: {seconds * 1e3:.2f} ms, {seconds / medians[0]:.2f} times the first")


if __name__ == "__main__":
    main()
