"""A checkpoint as a Hugging Face model or a peft adapter. A checkpoint of adapters needs its base for the first."""

import functools
import logging
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from treadle.accelerator.device import PRECISIONS
from treadle.checkpoint import export as files
from treadle.checkpoint.description import HAS_TEMPLATE, tokenizer_files, with_dtype, with_template
from treadle.checkpoint.manager import CheckpointManager
from treadle.checkpoint.plugin import open_tensors
from treadle.checkpoint.store import Checkpoint, Corrupt, open_checkpoint
from treadle.checkpoint.tensors import short_name
from treadle.config.roles import LoraConfig
from treadle.errors import InputError, RunError
from treadle.launch.stores import store_of
from treadle.model import lora, quantize
from treadle.model.loading import find_model, load_model
from treadle.model.names import checkpoint_parts, stored_tensors
from treadle.model.original import Getter, Specs, completed, never_loaded
from treadle.model.score_head import SCORE
from treadle.runs.logs import Logs
from treadle.runs.pinned import relocated
from treadle.system.files import write_files

log = logging.getLogger(__name__)


def export(
    run: Path, step: int | None, to: Path, adapter: bool = False, dtype: str = "fp32", storage: bytes | None = None
) -> int:
    """Returns the step."""
    return files.export(run, store_of(run), step, to, functools.partial(_write, run, adapter, dtype, storage))


def export_last(run: Path, checkpoints: CheckpointManager, dtype: str, folder: Path, adapter: bool) -> None:
    """A run's `model/` or `adapter/`, where the trainer's node cannot write it."""
    if checkpoints.failed:
        raise RunError("The model is made from the last step's checkpoint, which failed. The same command carries on.")
    path = checkpoints.store.path(checkpoints.saved)
    try:
        _write(run, adapter, "fp32" if adapter else dtype, checkpoints.storage, open_checkpoint(path), folder)
    except Corrupt as problem:
        raise RunError(f"The checkpoint {path} is corrupt: {problem}. The same command carries on.") from None


def _write(run: Path, adapter: bool, dtype: str, storage: bytes | None, checkpoint: Checkpoint, folder: Path) -> None:
    if isinstance(checkpoint.path, Path):
        run = checkpoint.path.resolve().parent.parent
    if "base" in checkpoint.run:  # One that the run has pinned goes where the run goes.
        checkpoint = replace(checkpoint, run={**checkpoint.run, "base": relocated(checkpoint.run["base"], run)})
    weights = files.weights_of(open_tensors(checkpoint.path, storage))
    (_write_adapter if adapter else _write_model)(checkpoint, *weights, folder, dtype)


def best_step(run: Path) -> int:
    """Of the checkpoints that the run has kept, the one that did best in evaluation."""
    rewards = Logs(run).held_out()
    best = store_of(run).best(rewards)
    if best is None:
        raise InputError(f"--best needs a run's folder with a checkpoint that was evaluated, and {run} has none.")
    if (better := max(rewards, key=rewards.__getitem__)) and rewards[better] > rewards[best]:
        log.warning(f"Step {better} did better, but has no checkpoint. checkpoint.best would have kept it.")
    return best


def _write_adapter(checkpoint: Checkpoint, specs: Specs, get: Getter, folder: Path, dtype: str) -> None:
    if not (config := _lora(checkpoint)):
        raise InputError(f"--adapter needs a run with train.lora, and {checkpoint.path} trained all its weights.")
    decoder = checkpoint.run.get("decoder", "model")
    names = {exported: name for name, exported in lora.exported_names(specs, decoder).items()}
    write_files(folder, tokenizer_files(_description(checkpoint)))
    write_files(folder, lora.adapter_config(checkpoint.run["base"], config, specs, decoder))
    renamed = files.in_dtype({name: specs[stored] for name, stored in names.items()}, dtype)
    files.write_adapter(folder, renamed, lambda name: get(names[name]))


def _write_model(checkpoint: Checkpoint, specs: Specs, get: Getter, folder: Path, dtype: str) -> None:
    write_files(folder, with_dtype(_description(checkpoint), dtype))
    if config := _lora(checkpoint):
        specs, get = _merged(checkpoint, config, specs, get)
    if count := checkpoint.run.get("never_loaded"):
        base = checkpoint.run["base"]
        if len(never_loaded(base, specs)) == count:
            specs, get = completed(base, specs, get)
        else:
            log.warning(f"The export lacks {count} tensors that do not train, since {base} no longer has them.")
    files.write_weights(folder, files.in_dtype(specs, dtype), get)


def _merged(checkpoint: Checkpoint, config: LoraConfig, factors: Specs, get: Getter) -> tuple[Specs, Getter]:
    try:
        source = find_model(checkpoint.run["base"], checkpoint.run["config"]["trust_remote_code"])
    except InputError as error:
        raise InputError(f"Merging needs the base model, and --adapter does not. {error}") from None
    bits = checkpoint.run["config"]["train"].get("quantize")
    if bits:
        quantize.check_installed()
    # Where the run's base was not the stored one, it depends on the run's precision.
    dtype = PRECISIONS[checkpoint.run["precision"]] if bits or source.quantization else "auto"
    model = load_model(replace(source, scalar=SCORE in factors), dtype, mapped=True)
    tensors, quantized = stored_tensors(model), quantize.quantizable(model) if bits else {}
    parts = {part.name: (name, part) for name, group in checkpoint_parts(model).items() for part in group}
    found = {short_name(factor): factor for factor in factors if factor != SCORE}
    if strays := found.keys() - {short_name(factor) for name in tensors for factor in lora.factor_names(name)}:
        raise InputError(f"{source.name} is not this checkpoint's base: it has no layer for {found[min(strays)]}.")

    @functools.lru_cache(maxsize=1)  # Fused experts are asked for one at a time.
    def whole(name: str) -> Tensor:
        weight, (down, up) = tensors[name].detach(), map(short_name, lora.factor_names(name))
        if name in quantized:
            weight = quantize.rounded(weight, bits)
        if down in found:
            weight = lora.merged(model, name, weight, get(found[down]), get(found[up]), config)
        return weight.contiguous()

    def merged(stored: str) -> Tensor:
        name, part = parts[stored]
        return get(SCORE) if name == SCORE else part.of(whole(name))

    return {stored: (part.geometry[0], tensors[name].dtype) for stored, (name, part) in parts.items()}, merged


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
