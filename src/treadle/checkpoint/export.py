"""A Hugging Face folder, written one tensor at a time."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from treadle.accelerator.device import PRECISIONS
from treadle.accelerator.rehearsal import rehearsing
from treadle.checkpoint.store import BaseStore, Checkpoint, use_checkpoint
from treadle.checkpoint.tensors import Shape, Stored, as_bytes, header
from treadle.errors import InputError, RunError
from treadle.system.files import replacing

WEIGHTS = "weights/"  # How the names of the model's own tensors start, in a checkpoint.
MOMENTS = ("exp_avg", "exp_avg_sq")
_ROUTER_BIAS = ("e_score_correction_bias", "expert_bias")
FILE_BYTES = 5 * 10**9
Specs = Mapping[str, tuple[Shape, torch.dtype]]
Write = Callable[[Checkpoint, Path], None]


def in_dtype(specs: Specs, precision: str) -> Specs:
    """Integers stay as they are. So does a router's bias, whose small differences choose the experts."""
    dtype = PRECISIONS[precision]
    return {
        name: (shape, (torch.float32 if name.endswith(_ROUTER_BIAS) else dtype) if kind.is_floating_point else kind)
        for name, (shape, kind) in specs.items()
    }


def write_weights(folder: Path, specs: Specs, get: Callable[[str], Tensor]) -> None:
    """`get` is asked for each name once, in order."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in specs.items()}
    files: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if used and used + size > FILE_BYTES:
            files.append([])
            used = 0
        files[-1].append(name)
        used += size
    places: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        path = folder / (f"model-{number:05}-of-{len(files):05}.safetensors" if files[1:] else "model.safetensors")
        places |= dict.fromkeys(names, path.name)
        _write_file(path, {name: specs[name] for name in names}, get)
    if files[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def write_adapter(folder: Path, specs: Specs, get: Callable[[str], Tensor]) -> None:
    _write_file(folder / "adapter_model.safetensors", specs, get)


def _write_file(path: Path, specs: Specs, get: Callable[[str], Tensor]) -> None:
    with path.open("wb") as file:
        file.write(header((name, *spec) for name, spec in specs.items()))
        for name, (_, dtype) in specs.items():
            # A rehearsal copies, as a GPU would: memory that NumPy has seen can never be offloaded.
            file.write(as_bytes(get(name).to(dtype, copy=rehearsing())))


def weights_of(stored: Stored) -> tuple[Specs, Callable[[str], Tensor]]:
    specs = {name.removeprefix(WEIGHTS): spec for name, spec in stored.specs.items() if name.startswith(WEIGHTS)}
    return specs, lambda name: stored.whole(WEIGHTS + name)


def export(run: Path, store: BaseStore, step: int | None, to: Path, write: Write) -> int:
    """Export a checkpoint, given a run's folder or one checkpoint's. Returns the step."""
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise InputError(f"{to} already exists, and is never overwritten. Choose another with --to.")
    return use_checkpoint(run, store, step, lambda checkpoint: _export(checkpoint, to, write))


def _export(checkpoint: Checkpoint, to: Path, write: Write) -> int:
    try:
        with replacing(to.resolve()) as draft:
            write(checkpoint, draft)
    except OSError as error:
        raise RunError(f"The export to {to} failed: {error}.") from None
    return checkpoint.step
