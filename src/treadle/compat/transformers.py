"""What depends on transformers' private names and on how it lays its models out."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.distributed.tensor_parallel import apply_tensor_parallelism
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.modeling_layers import GradientCheckpointingLayer

# Styles of tensor parallelism. The others leave a rank with rows that are not in one piece.
_STYLES = {"colwise", "rowwise", "unit_colwise", "unit_rowwise", "replicated_with_grad_allreduce", "replicate"}
_STYLES |= {"colwise_gather_output", "colwise_rep", "rowwise_split_input", "rowwise_rep", "mla_kv_a_proj", "all_reduce"}
_PLAIN = {"unit_colwise": "colwise", "unit_rowwise": "rowwise"}  # The same, for heads that divide evenly.


def are_gated_experts(module: Any) -> bool:
    """Whether it computes down(gate(gate_up(x))) for each chosen expert, with all the experts on this device."""
    return getattr(module, "has_gate", False) and not (module.has_post_expert_norm or module._is_expert_parallel)


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_up)


def convert_as_if_loaded(model: Any, names: Iterable[str]) -> None:
    """Loading keeps the conversions that the checkpoint's names needed, and only those are undone on saving."""
    conversions = get_model_conversion_mapping(model)
    renamings, converters = (
        [it for it in conversions if isinstance(it, kind)] for kind in (WeightRenaming, WeightConverter)
    )
    for name in names:
        rename_source_key(name, renamings, converters)
    model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]


def computed_buffers(empty: Any) -> dict[str, Tensor]:
    """Those that no checkpoint holds, such as RoPE's frequencies, as loading computes them. It changes the model."""
    for name, buffer in list(empty.named_non_persistent_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(empty.get_submodule(owner), attribute, torch.empty_like(buffer, device="cpu"))
    empty.initialize_weights()
    return dict(empty.named_non_persistent_buffers(remove_duplicate=False))


def keep_in_fp32(empty: Any, dtype: torch.dtype) -> None:
    """The tensors that loading in `dtype` would leave in fp32."""
    patterns = [pattern.replace("*", ".*") for pattern in empty._get_dtype_plan(dtype)]
    for name, tensor in empty.state_dict(keep_vars=True).items():
        if any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()


@dataclass(frozen=True)
class LazyTensor:
    """In the `state_dict` of `from_pretrained`, which reads it as it does a slice of a safetensors file."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def unpack_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """[experts, inputs, outputs] as gpt-oss has them. bf16 holds every such value exactly."""
    return convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)


def tensor_plan(model: Any) -> dict[str, str]:
    """The tensor-parallel plan of the layers, as our head reads the output matrix itself. Empty if unsupported."""
    plan = {
        name: _PLAIN.get(style, style)
        for name, style in (model.tp_plan or {}).items()
        if "*" in name and ".experts" not in name and ".visual." not in name and ".vision_" not in name
    }
    # A norm of heads sees only its rank's. Some plans, such as Qwen3-VL-MoE's, forget to sum its gradient.
    for name in [it for it, style in plan.items() if it.endswith((".q_proj", ".k_proj")) and style == "colwise"]:
        plan.setdefault(name.removesuffix("proj") + "norm", "replicated_with_grad_allreduce")
    return plan if set(plan.values()) <= _STYLES else {}


def expert_plan(model: Any) -> dict[str, str]:
    plan = model._ep_plan or {}
    return dict(plan) if "ep_dispatch_experts" in plan.values() else {}


Carriers = Callable[[nn.Module, str], Sequence[nn.Module]]  # Given a layer and its style: the modules that take it.


def parallelize(
    model: Any, tensor: DeviceMesh, expert: DeviceMesh | None, carriers: Carriers = lambda layer, _: [layer]
) -> list[nn.Module]:
    """Apply tensor and expert parallelism. Returns the modules whose experts are now split across ranks."""
    if tensor.size() > 1:
        model._mesh_manager = None
        apply_tensor_parallelism(model, tensor, _carried_plan(model, carriers))
    if expert is None or not (plan := model._expand_parallel_plan(expert_plan(model))):
        return []
    apply_expert_parallelism(model, expert, tensor, plan, ep_implementation="all_to_all")
    return [model.get_submodule(name) for name, style in plan.items() if style == "ep_dispatch_experts"]


def _carried_plan(model: Any, carriers: Carriers) -> dict[str, str]:
    """The style of each module, after that of its parameters."""
    modules = dict(model.named_modules())
    names = {module: name for name, module in modules.items()}
    plan = {}
    for name, style in model._expand_parallel_plan(tensor_plan(model)).items():
        if name not in modules or (inner := carriers(modules[name], style)) == [modules[name]]:
            plan[name] = style
            continue
        for module in inner:
            plan |= {key: style for key, _ in module.named_parameters(names[module])} | {names[module]: style}
    return plan


def attention_implementation(model: Any) -> str:
    return model.config._attn_implementation


def use_attention(model: Any, name: str) -> None:
    """In the text model. A vision tower keeps its own."""
    model.set_attn_implementation({"": name, "text_config": name} if vision_tower(model) else name)


def vision_tower(model: Any) -> list[nn.Module]:
    """The modules that turn pixels into the text model's inputs: the encoder and its projector. Most have none."""
    base = model.base_model
    if not hasattr(base, "get_image_features"):
        return []
    return [module for module in base.children() if module is not model.get_decoder()]


def text_modules(model: Any) -> list[nn.Module]:
    tower = set(nn.ModuleList(vision_tower(model)).modules())
    return [module for module in model.modules() if module not in tower]


def declared_layers(model: Any) -> list[nn.Module]:
    """The text model's layers that the model lists in `_no_split_modules`."""
    return [module for module in text_modules(model) if type(module).__name__ in (model._no_split_modules or ())]


def checkpointable_layers(model: Any, tower: bool = True) -> list[nn.Module]:
    """transformers' own switch for these works only in training mode, which would also turn dropout on."""
    modules = model.modules() if tower else text_modules(model)
    return [module for module in modules if isinstance(module, GradientCheckpointingLayer)]


def routers(model: nn.Module) -> list[Any]:
    named = (module for module in model.modules() if type(module).__name__.endswith(("Router", "Gating")))
    return [module for module in named if hasattr(module, "top_k")]


def gated_delta_layers(model: nn.Module) -> list[nn.Module]:
    """The linear attention of Qwen3.5 and Qwen3-Next."""
    return [module for module in model.modules() if type(module).__name__.endswith("GatedDeltaNet")]


@dataclass
class LinearState:
    """What such a layer takes for its cache. It writes nothing in place, so gradients flow through it."""

    convolution: Tensor | None = None  # [rows, channels, tokens] The last inputs.
    recurrent: Tensor | None = None  # [rows, heads, key width, value width]

    def repeated(self, rows: int) -> "LinearState":
        states = (self.convolution, self.recurrent)
        return LinearState(*(None if it is None else it.repeat_interleave(rows, 0) for it in states))

    def get_conv_state(self, *_: Any, **__: Any) -> None:
        """None, or the layer would update it in place for a single token."""

    def update_conv_state(self, inputs: Tensor, *_: Any, conv_kernel_size: int, **__: Any) -> Tensor:
        whole = inputs if self.convolution is None else torch.cat([self.convolution, inputs], dim=-1)
        self.convolution = whole[..., -conv_kernel_size:]
        return whole

    def get_recurrent_state(self, *_: Any, **__: Any) -> Tensor | None:
        return self.recurrent

    def get_recurrent_states_to_keep(self, *_: Any) -> int:
        return 0

    def update_recurrent_state(self, state: Tensor, *_: Any) -> None:
        self.recurrent = state
