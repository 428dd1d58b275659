"""How long a checkpoint of SmolLM2-135M stalls training, against a plain copy of its state and a synchronous save.

Each figure is a median, and they are measured in turn. The plain copy goes tensor by tensor into host memory that has
already been touched. The synchronous save is torch's own distributed checkpoint, flushed to the disk. Before the
first save comes one update on 1,024 tokens, which is less than any real step.
"""

import argparse
import shutil
import statistics
import tempfile
import threading
import time
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from treadle.checkpoint.manager import CheckpointManager, Contents
from treadle.checkpoint.store import CheckpointStore
from treadle.config import load_config
from treadle.launch.specs import trainer_spec
from treadle.model.loading import describe, find_model
from treadle.records import Batch, Progress, Turn
from treadle.runs.logs import Logs
from treadle.trainer.torch.rank import TrainerRank

TURNS = tuple(Turn((100 + n,), tuple(range(200, 328)), (0.0,) * 128, (0,) * 128, "stop") for n in range(8))
BATCH = Batch(TURNS, {"weight": np.ones(8 * 128, np.float32)})


def rounds(trainer, manager, folder, count, clock):
    state = {shard.name: shard.tensor for shard in trainer.shards()}
    copies = [torch.ones(t.shape, dtype=t.dtype, pin_memory=t.is_cuda) for t in state.values()]
    print(f"{sum(copy.nbytes for copy in copies) / 1e6:.0f} MB in {len(copies)} tensors")
    start = time.perf_counter()
    trainer.prepare()  # As a run does when it starts.
    print(f"The start takes {(time.perf_counter() - start) * 1e3:.0f} ms longer.")
    trainer.update(BATCH, lambda scores, _: scores.logprob, 1)
    if any(thread.name == "treadle-pages" for thread in threading.enumerate()):
        print("The buffer is not ready after one update, so the first save waits for it. CPU time does not show that.")
    for step in range(1, count + 2):
        start = clock()
        for copy, tensor in zip(copies, state.values(), strict=True):
            copy.copy_(tensor)
        copied = clock()
        manager.stage(Progress(step))
        manager.write()
        stalled = clock()
        manager.finish()
        durable = clock()
        assert manager.saved == step
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "synchronous", sync_files=True))
        yield copied - start, stalled - copied, clock() - durable, durable - copied
        shutil.rmtree(folder / "synchronous")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument(
        "--cpu-time", action="store_true", help="of the training thread, for the stalls on a busy machine"
    )
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    config = load_config({"model": options.model, "data": {"train": "-"}, "rewards": ["f1"]})
    source = find_model(config.model)
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as name,
        closing(TrainerRank(trainer_spec(config, 1))) as trainer,
    ):
        folder = Path(name).absolute()
        manager = CheckpointManager(
            config.checkpoint, 120, CheckpointStore(folder), trainer, Contents({}, describe(source)), Logs(folder)
        )
        first, *later = rounds(
            trainer, manager, folder, options.rounds, time.thread_time if options.cpu_time else time.perf_counter
        )
    medians = [statistics.median(column) for column in zip(*later, strict=True)]
    labels = ["plain copy", "stall", "synchronous save", "durable, in the background", "stall of the first save"]
    for label, seconds in zip(labels, [*medians, first[1]], strict=True):
        print(f"{label:<28}{seconds * 1e3:>8.0f} ms{seconds / medians[0]:>8.2f}x")


if __name__ == "__main__":
    main()
