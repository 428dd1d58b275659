"""The peak resident memory of each of four trainer ranks while they start, against its shard (Linux, on a CPU).

The process itself is what a rank holds once it has started a tiny model, and so has imported all that it needs,
with the real model's tokenizer.
"""

import argparse
import functools
import multiprocessing
import os
import re
import tempfile
from datetime import timedelta
from pathlib import Path

import torch

from treadle.accelerator.device import release_memory
from treadle.accelerator.transfers import local
from treadle.compat.transformers import declared_layers
from treadle.config import load_config
from treadle.doctor.models import tiny_model
from treadle.launch.specs import trainer_spec
from treadle.model.loading import empty_model, find_model
from treadle.runtime.process_groups import World, host_store, use_interface_of
from treadle.trainer.torch import rank as torch_rank
from treadle.trainer.torch import sharding
from treadle.trainer.torch.rank import start_rank

RANKS, HOST, TIMEOUT = 4, "127.0.0.1", timedelta(minutes=10)


def peak():
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(number, port, tiny, spec):
    """The peak and the shard: once the weights are read, and at the end of the start, with Adam's moments."""
    place = {"RANK": number, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS, "MASTER_ADDR": HOST, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()}, TORCHELASTIC_USE_AGENT_STORE="True")
    use_interface_of(HOST)
    World(torch.device("cpu"), TIMEOUT, "tcp", None)
    torch_rank.find_model = functools.cache(find_model)
    torch_rank.find_model(spec.model.name, spec.model.trust_remote_code)
    start_rank(tiny)
    release_memory()
    Path("/proc/self/clear_refs").write_text("5")
    process, probe, read = peak(), sharding.probe, []
    sharding.probe = lambda *args, **kwargs: read.append(peak()) or probe(*args, **kwargs)
    rank = start_rank(spec)
    weights, moments = (
        sum(local(it).nbytes for it in some) for some in (rank.backend.parameters(), rank.optimizer.state())
    )
    return process, read[0] - process, weights, peak() - process, weights + moments


def spec_of(model):
    config = {"model": model, "precision": "fp32", "data": {"train": "-"}, "rewards": ["f1"]}
    return trainer_spec(load_config(config, [f"train.devices={RANKS}"]), 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    model = empty_model(find_model(name), torch.float32)
    whole, layer = (
        sum(it.nbytes for it in module.parameters()) / 1e6 for module in (model, declared_layers(model)[-1])
    )
    print(f"The model has {whole:.0f} MB in fp32, and a layer {layer:.0f} MB. Peaks are above the process itself.")
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(RANKS) as pool:
        store, specs = host_store(HOST, TIMEOUT), (spec_of(tiny_model(Path(folder), "qwen3")), spec_of(name))
        rows = pool.starmap(measure, [(rank, store.port, *specs) for rank in range(RANKS)], chunksize=1)
    for rank, row in enumerate(rows):
        process, read, weights, started, state = (f"{size / 1e6:.0f} MB" for size in row)
        print(f"rank {rank}: process {process}; reading {read} for a shard of {weights}; in all {started} for {state}")


if __name__ == "__main__":
    main()
