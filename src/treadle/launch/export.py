"""A checkpoint as a Hugging Face model or a peft adapter. A checkpoint of adapters needs its base for the first."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from treadle.checkpoint import export as files
from treadle.checkpoint.description import HAS_TEMPLATE, tokenizer_files, with_template
from treadle.checkpoint.store import Checkpoint
from treadle.checkpoint.tensors import Stored
from treadle.config.roles import LoraConfig
from treadle.errors import InputError
from treadle.model import lora
from treadle.model.loading import find_model, load_model
from treadle.model.names import checkpoint_parts, stored_tensors
from treadle.system.files import write_files

log = logging.getLogger(__name__)


def export(run: Path, step: int | None, to: Path, adapter: bool = False) -> int:
    """Returns the step."""
    return files.export(run, step, to, _write_adapter if adapter else _write_model)


def _write_adapter(checkpoint: Checkpoint, folder: Path) -> None:
    if not (config := _lora(checkpoint)):
        raise InputError(f"--adapter needs a run with train.lora, and {checkpoint.path} trained all its weights.")
    specs, get = files.weights_of(Stored(checkpoint.path))
    write_files(folder, tokenizer_files(_description(checkpoint)))
    write_files(folder, lora.adapter_config(checkpoint.run["base"], config, specs))
    files.write_adapter(folder, specs, get)


def _write_model(checkpoint: Checkpoint, folder: Path) -> None:
    write_files(folder, _description(checkpoint))
    specs, get = files.weights_of(Stored(checkpoint.path))
    if not (config := _lora(checkpoint)):
        return files.write_weights(folder, specs, get)
    try:
        source = find_model(checkpoint.run["base"], checkpoint.run["config"]["trust_remote_code"])
    except InputError as error:
        raise InputError(f"Merging needs the base model, and --adapter does not. {error}") from None
    model = load_model(source, "auto", mapped=True)
    tensors = stored_tensors(model)
    parts = {part.name: (name, part) for name, group in checkpoint_parts(model).items() for part in group}
    if strays := set(specs) - {factor for name in tensors for factor in lora.factor_names(name)}:
        raise InputError(f"{source.name} is not this checkpoint's base: it has no layer for {min(strays)}.")

    def merged(stored: str) -> Tensor:
        name, part = parts[stored]
        weight, (down, up) = tensors[name].detach(), lora.factor_names(name)
        weight = lora.merged(model, name, weight, get(down), get(up), config) if down in specs else weight
        return part.of(weight.contiguous())

    dtypes = {name: torch.float32 if it.is_floating_point() else it.dtype for name, it in tensors.items()}
    return files.write_weights(
        folder, {k: (part.geometry[0], dtypes[name]) for k, (name, part) in parts.items()}, merged
    )


def _description(checkpoint: Checkpoint) -> dict[str, bytes]:
    """A checkpoint of version 0.1 has the base model's template, and only the name of the run's."""
    stored = checkpoint.description()
    if checkpoint.run.get(HAS_TEMPLATE):
        return stored
    settings = checkpoint.run["config"]["data"]["template"]
    try:
        described = with_template(stored, settings)
    except InputError as error:
        log.warning(f"The export has the base model's chat template, not the one that the run trained with. {error}")
        return stored
    if file := settings.get("chat_template"):
        log.warning(f"This checkpoint does not hold the run's chat template, so that is read from {file} as it is now.")
    return described


def _lora(checkpoint: Checkpoint) -> LoraConfig | None:
    settings = checkpoint.run["config"]["train"]["lora"]
    return None if settings is None else LoraConfig(**settings)
