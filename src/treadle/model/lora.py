"""Low-rank adapters, through peft. This is the only file that knows how peft lays them out."""

import contextlib
import importlib.util
import json
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from treadle.compat.transformers import routers, text_modules
from treadle.config.roles import LoraConfig
from treadle.errors import InputError, suggest
from treadle.model.original import split_revision

_NAME = "default"
_PREFIX = "base_model.model."


def check_installed() -> None:
    if importlib.util.find_spec("peft") is None:
        raise InputError("train.lora needs peft, which is not installed. Install Treadle with its `lora` extra.")


def targets(model: Any, config: LoraConfig, tower: bool = False) -> list[str]:
    """The full names of the layers to adapt, which are a vision tower's too if that trains."""
    spared = {model.get_output_embeddings(), *(inner for router in routers(model) for inner in router.modules())}
    spared |= set() if tower else set(model.modules()).difference(text_modules(model))
    names = [name for name, it in model.named_modules() if type(it) in (nn.Linear, Conv1D) and it not in spared]
    found = {end: [name for name in names if f".{name}".endswith(f".{end}")] for end in config.targets}
    for end in config.targets:
        if not found[end] and end != "all-linear":
            choices = {name.rpartition(".")[2] for name in names}
            raise InputError(
                f"train.lora.targets has `{end}`, but no such layer can be adapted. {suggest(end, choices)}"
            )
    return [name for name in names if "all-linear" in found or any(name in some for some in found.values())]


def adapt(model: Any, config: LoraConfig, seed: int, tower: bool = False) -> None:
    """Freeze a model that is on the CPU or the meta device, and add fp32 adapters that change nothing yet."""
    names, initial = targets(model, config, tower), initial_factors(model, config, seed, tower)
    import peft

    transposed = isinstance(model.get_submodule(names[0]), Conv1D)
    options = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=names, fan_in_fan_out=transposed)
    peft.inject_adapter_in_model(options, model, _NAME)
    model.eval()
    for layer in adapted(model).values():
        layer.lora_A.float()
        layer.lora_B.float()
    for name, tensor in adapter_tensors(model).items():
        tensor.detach().copy_(initial[name])


def initial_factors(model: Any, config: LoraConfig, seed: int, tower: bool = False) -> dict[str, Tensor]:
    """Drawn as peft draws them, but the same for every precision, layout and back end."""
    generator = torch.Generator().manual_seed(seed % 2**63)
    factors = {}
    for name in targets(model, config, tower):
        layer = model.get_submodule(name)
        down, up = factor_names(f"{name}.weight")
        outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
        factors[down] = nn.init.kaiming_uniform_(torch.empty(config.rank, inputs), a=5**0.5, generator=generator)
        factors[up] = torch.zeros(outputs, config.rank)
    return factors


def adapted(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


def tensor_parallel_parts(layer: Any, style: str) -> list[nn.Module]:
    """What takes a layer's style: its base, and the factor on the side that is split. The other is replicated."""
    if not hasattr(layer, "lora_A"):
        return [layer]
    base, down, up = layer.base_layer, layer.lora_A[_NAME], layer.lora_B[_NAME]
    parts = {"colwise": [base, up], "rowwise": [base, down], "replicated": [base, down, up]}
    return parts.get(style.partition("_")[0], [layer])


def adapter_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The adapters' tensors, under the names that they have in peft's files."""
    return {stored_name(name): tensor for name, tensor in model.named_parameters() if is_adapter(name)}


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def stored_name(name: str) -> str:
    """A parameter's name as the model had it without adapters, or an adapter's as peft stores it."""
    return _PREFIX + name.replace(f".{_NAME}.", ".") if is_adapter(name) else name.replace(".base_layer.", ".")


def factor_names(weight: str) -> tuple[str, str]:
    """The names of the A and B matrices that a weight's adapter would have."""
    layer = _PREFIX + weight.removesuffix(".weight")
    return f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"


def merged(model: Any, name: str, weight: Tensor, down: Tensor, up: Tensor, config: LoraConfig) -> Tensor:
    """The weight with its adapter merged, as a new fp32 tensor. Merging in place and back would lose bits in bf16."""
    layer = model.get_submodule(name.removesuffix(".weight"))
    change = up.float() @ down.float() * (config.alpha / config.rank)
    return weight.float() + (change.T if isinstance(getattr(layer, "base_layer", layer), Conv1D) else change)


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Disable the adapters by a scale of 0. peft's own switch changes `requires_grad`, which FSDP does not expect."""
    layers = adapted(model).values()
    for layer in layers:
        layer.set_scale(_NAME, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_NAME, 1)


def exported_name(name: str, decoder: str) -> str:
    """An adapter's tensor, as the base's own class would name it. `decoder` is its `decoder_path`."""
    return name.replace(f"{_PREFIX}model.", f"{_PREFIX}{decoder}.", 1)


def adapter_config(base: str, config: LoraConfig, tensors: Iterable[str]) -> dict[str, bytes]:
    """The file that makes these tensors an adapter that peft loads."""
    layers = sorted({name.removeprefix(_PREFIX).rpartition(".lora_")[0] for name in tensors})
    name, revision = split_revision(base)
    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": name, "revision": revision}
    settings = {"r": config.rank, "lora_alpha": config.alpha, "target_modules": layers}
    return {"adapter_config.json": json.dumps(fields | settings, indent=2).encode()}
