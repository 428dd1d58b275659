"""Low-rank adapters, through peft. This is the only file that knows how peft lays them out.

Fused experts get the factors that peft's `target_parameters` gives them, on a weight that is computed at each use.
Shapes: E experts, R the rank, I inputs, O outputs.
"""

import contextlib
import importlib.util
import json
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from treadle.compat.bitsandbytes import import_offline
from treadle.compat.transformers import routers, text_modules
from treadle.config.roles import LoraConfig
from treadle.errors import InputError, suggest
from treadle.model.computed import compute_with, plain_name
from treadle.model.original import split_revision
from treadle.model.score_head import SCORE, has_score_layer

TENSORS = "adapter_model.safetensors"
_NAME = "default"
_PREFIX = "base_model.model."
_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|up_proj|down_proj)")


def check_installed(user: str = "train.lora") -> None:
    if importlib.util.find_spec("peft") is None:
        raise InputError(f"{user} needs peft, which is not installed. Install Treadle with its `lora` extra.")


def linear_weights(model: Any, tower: bool = False) -> list[str]:
    """Of each linear layer but the head, routers and adapters. A vision tower's are left out unless it trains."""
    spared = {model.get_output_embeddings(), *(inner for router in routers(model) for inner in router.modules())}
    spared |= set() if tower else set(model.modules()).difference(text_modules(model))
    names = [name for name, it in model.named_modules() if type(it) in (nn.Linear, Conv1D) and it not in spared]
    return [f"{name}.weight" for name in names if not is_adapter(name)]


def expert_weights(model: nn.Module) -> list[str]:
    """Each holds one matrix of all a layer's experts."""
    return [plain_name(name) for name, it in model.named_parameters() if it.ndim == 3 and is_fused(plain_name(name))]


def is_fused(weight: str) -> bool:
    return bool(_FUSED.fullmatch(weight))


def targets(model: Any, config: LoraConfig, tower: bool = False) -> list[str]:
    """The full names of the weights to adapt."""
    linear, experts = linear_weights(model, tower), expert_weights(model)

    def matching(end: str) -> list[str]:
        if end == "all-linear":
            return linear
        layers = [name for name in linear if f".{name}".endswith(f".{end}.weight")]
        # A bare `down_proj` means linear layers alone.
        named = experts if "experts" in end.split(".") else []
        return layers + [name for name in named if _ends_with(name, end)]

    chosen = set()
    for end in config.targets:
        if not (found := matching(end)) and end != "all-linear":
            choices = {name.split(".")[-2] for name in linear}
            choices |= {it for name in experts for it in ("experts", f"experts.{name.rpartition('.')[2]}")}
            raise InputError(
                f"train.lora.targets has `{end}`, but no such layer can be adapted. {suggest(end, choices)}"
            )
        chosen.update(found)
    return [name for name in (*linear, *experts) if name in chosen]


def _ends_with(weight: str, end: str) -> bool:
    """Whether it, or the module that holds it, has a name that ends so."""
    return any(f".{name}".endswith(f".{end}") for name in (weight, _owner(weight)))


def _owner(weight: str) -> str:
    return weight.rpartition(".")[0]


def adapt(model: Any, config: LoraConfig, seed: int, tower: bool = False) -> dict[str, Tensor]:
    """Freeze a model that is on the CPU or the meta device, and add fp32 adapters. Returns their first values."""
    weights, initial = targets(model, config, tower), initial_factors(model, config, seed, tower)
    model.requires_grad_(False)
    if layers := [_owner(name) for name in weights if not is_fused(name)]:
        _inject(model, layers, config)
    for name in filter(is_fused, weights):
        experts, device = model.get_submodule(_owner(name)), model.get_parameter(name).device
        down, up = (torch.empty_like(initial[factor], device=device) for factor in factor_names(name))
        adapter = ExpertAdapter(down, up, config, _is_transposed(experts))
        compute_with(experts, name.rpartition(".")[2], adapter)
    model.eval()
    for name, tensor in adapter_tensors(model).items():
        tensor.detach().copy_(initial.get(name, tensor))
        tensor.requires_grad_()
    return initial


def _inject(model: Any, layers: list[str], config: LoraConfig) -> None:
    import_offline()
    import peft

    transposed = _is_transposed(model.get_submodule(layers[0]))
    options = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=layers, fan_in_fan_out=transposed)
    peft.inject_adapter_in_model(options, model, _NAME)
    for layer in adapted(model).values():
        layer.lora_A.float()
        layer.lora_B.float()


class ExpertAdapter(nn.Module):
    """Adds each expert's own product to its matrix."""

    def __init__(self, down: Tensor, up: Tensor, config: LoraConfig, transposed: bool) -> None:
        super().__init__()
        self.lora_A = nn.ParameterDict({"weight": down})
        self.lora_B = nn.ParameterDict({"weight": up})
        self._full_scale = self._scale = config.alpha / config.rank
        self._transposed = transposed

    def set_scale(self, _: str, share: float) -> None:
        """As peft's layers have it."""
        self._scale = share * self._full_scale

    def forward(self, weight: Tensor) -> Tensor:
        if not self._scale:
            return weight
        return _with_products(weight, self.lora_A["weight"], self.lora_B["weight"], self._scale, self._transposed)


def _with_products(weight: Tensor, down: Tensor, up: Tensor, scale: float, transposed: bool) -> Tensor:
    down_ERI = down.to(weight.dtype).unflatten(0, (len(weight), -1))
    up_EOR = up.to(weight.dtype).unflatten(1, (-1, len(weight))).permute(2, 0, 1)
    left, right = (down_ERI.mT, up_EOR.mT) if transposed else (up_EOR, down_ERI)
    return torch.baddbmm(weight, left, right, alpha=scale)


def _is_transposed(layer: nn.Module) -> bool:
    """Whether its matrices are stored as [I, O]."""
    return isinstance(getattr(layer, "base_layer", layer), Conv1D) or getattr(layer, "is_transposed", False)


def factor_shapes(model: Any, weight: str, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """A is [E * R, I] and B is [O, R * E], where a linear layer is one expert."""
    *experts, outputs, inputs = model.get_parameter(weight).shape
    if _is_transposed(model.get_submodule(_owner(weight))):
        outputs, inputs = inputs, outputs
    return (rank * math.prod(experts), inputs), (outputs, rank * math.prod(experts))


def initial_factors(model: Any, config: LoraConfig, seed: int, tower: bool = False) -> dict[str, Tensor]:
    """Those of `init`, or else drawn as peft draws them, but the same for every precision, layout and back end."""
    if config.init:
        names = [factor for name in targets(model, config, tower) for factor in factor_names(name)]
        return read_factors(config.init, names + [SCORE] * has_score_layer(model))[0]
    generator = torch.Generator().manual_seed(seed % 2**63)
    factors = {}
    for name in targets(model, config, tower):
        (down, up), (down_shape, up_shape) = factor_names(name), factor_shapes(model, name, config.rank)
        factors[down] = nn.init.kaiming_uniform_(torch.empty(down_shape), a=5**0.5, generator=generator)
        factors[up] = torch.zeros(up_shape)
    return factors


def read_factors(folder: str, names: Collection[str]) -> tuple[dict[str, Tensor], list[str]]:
    """Those of the `names` that peft's file has, and the names of all else in it."""
    wanted = {without_decoder(theirs): ours for ours, theirs in exported_names(names, "model").items()}
    stored = load_file(Path(folder) / TENSORS)
    found = {wanted[short]: it.float() for name, it in stored.items() if (short := without_decoder(name)) in wanted}
    return found, [name for name in stored if without_decoder(name) not in wanted]


def without_decoder(name: str) -> str:
    """The same whichever class a vision-language model was loaded as."""
    return re.sub(r"\b(language_|text_)?model\.", "", name)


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
    """The adapters' tensors, under the names that they have in peft's files. A score head trains with them."""
    tensors: dict[str, Tensor] = {stored_name(name): it for name, it in model.named_parameters() if is_adapter(name)}
    return tensors | {SCORE: model.get_parameter(SCORE)} if tensors and has_score_layer(model) else tensors


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def stored_name(name: str) -> str:
    """A parameter's name as the model had it without adapters, or an adapter's as peft stores it."""
    name = plain_name(name)
    return _PREFIX + name.replace(f".{_NAME}.", ".") if is_adapter(name) else name.replace(".base_layer.", ".")


def factor_names(weight: str) -> tuple[str, str]:
    """The names of the A and B matrices that a weight's adapter would have."""
    layer = _PREFIX + weight.removesuffix(".weight")
    return f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"


def merged(model: Any, name: str, weight: Tensor, down: Tensor, up: Tensor, config: LoraConfig) -> Tensor:
    """The weight with its adapter merged, as a new fp32 tensor. Merging in place and back would lose bits in bf16."""
    scale, transposed = config.alpha / config.rank, _is_transposed(model.get_submodule(_owner(name)))
    if is_fused(name):
        return _with_products(weight.float(), down, up, scale, transposed)
    change = up.float() @ down.float() * scale
    return weight.float() + (change.T if transposed else change)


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


def _adapted_name(tensor: str) -> str:
    """The layer, or the weight of fused experts, that a factor belongs to."""
    return tensor.removeprefix(_PREFIX).rpartition(".lora_")[0]


def _in_own_class(name: str, decoder: str) -> str:
    """As the base's own class would name it. `decoder` is its `decoder_path`."""
    return name.replace(f"{_PREFIX}model.", f"{_PREFIX}{decoder}.", 1)


def exported_names(tensors: Collection[str], decoder: str) -> dict[str, str]:
    """The name of each in peft's file. peft wraps the experts once for each weight, with `down_proj` outermost."""
    names, owners = {}, set(map(_adapted_name, tensors))
    for name in tensors:
        exported = _PREFIX + name if name == SCORE else name
        if fused := _FUSED.fullmatch(_adapted_name(name)):
            inner = fused[2] != "down_proj" and f"{fused[1]}.down_proj" in owners
            exported = name.replace(f".{fused[2]}.lora_", ".base_layer.lora_" if inner else ".lora_")
        names[name] = _in_own_class(exported, decoder)
    return names


def adapter_config(base: str, config: LoraConfig, tensors: Collection[str], decoder: str) -> dict[str, bytes]:
    """The file that makes these tensors, under their `exported_names`, an adapter that peft loads."""
    owners = sorted({_adapted_name(_in_own_class(name, decoder)) for name in tensors if name != SCORE})
    name, revision = split_revision(base)
    fields = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": name, "revision": revision}
    layers = [it for it in owners if not is_fused(it)]
    settings = {"r": config.rank, "lora_alpha": config.alpha, "target_modules": layers}
    if experts := list(filter(is_fused, owners)):
        settings["target_parameters"] = experts
    if SCORE in tensors:
        fields["task_type"], settings["modules_to_save"] = "SEQ_CLS", [_owner(SCORE)]
    return {"adapter_config.json": json.dumps(fields | settings, indent=2).encode()}
