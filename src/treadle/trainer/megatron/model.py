"""megatron-core's GPT model, built from a Hugging Face config, with our attention and with LoRA adapters."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_mlp_module_spec_for_backend
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn

from treadle.config.roles import LoraConfig, TrainConfig
from treadle.model.attention import Layer, Plan
from treadle.model.lora import factor_names
from treadle.model.routing import Choices, Routing
from treadle.trainer.megatron.families import family_of, head_width
from treadle.trainer.megatron.layout import Block, LocalParameter


@dataclass(frozen=True)
class MicroBatchState:
    """What one micro-batch's layers need. It travels in the place of the attention mask."""

    plan: Plan
    windows: list[int | None]  # By layer.
    sharpening: float  # What RoPE scales queries and keys by.
    routing: Routing | None
    choices: Choices


class TreeAttention(nn.Module):
    def __init__(self, layer_number: int, **_: Any) -> None:
        super().__init__()
        self._index = layer_number - 1

    def forward(self, query: Tensor, key: Tensor, value: Tensor, current: MicroBatchState, **_: Any) -> Tensor:
        """[T, 1, heads, width] each."""
        if current.routing:  # A pipeline has several micro-batches under way, and this layer's router comes next.
            current.routing.choices = current.choices
        layer = Layer(query.shape[-1] ** -0.5 * current.sharpening**2, current.windows[self._index])
        return current.plan.attend(query[:, 0], key[:, 0], value[:, 0], layer).flatten(1)[:, None]


class RmsNorm(nn.Module):
    """megatron-core's own refuses sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel
        self._eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        return F.rms_norm(hidden, self.weight.shape, self.weight, self._eps)


class PackedGpt(GPTModel):  # type: ignore[misc]
    """One stage. The last gives hidden states, since the head is ours."""

    def forward(self, tokens: Tensor, angles: Tensor, current: MicroBatchState) -> Tensor:
        embedded = None
        if self.pre_process:
            embedded = self.embedding(input_ids=tokens[None], position_ids=None)
            # As in transformers, the padding token's embedding gets no gradient.
            own = tokens.split(len(embedded))[parallel_state.get_tensor_model_parallel_rank()]
            embedded = torch.where((own == self.padding_id)[:, None, None], embedded.detach(), embedded)
        return self.decoder(hidden_states=embedded, attention_mask=current, rotary_pos_emb=angles[:, None, None])


def build(shape: Any, train: TrainConfig, dtype: torch.dtype, device: torch.device) -> Any:
    """This rank's pipeline stage, with uninitialised weights."""
    config, layers = _config(shape, train, dtype, device), shape.num_hidden_layers
    provider = _provider(device)
    norm = provider.layer_norm(rms_norm=True) if _uses_te(device) else RmsNorm
    spec = get_gpt_layer_local_spec()
    parts, attention = spec.submodules, spec.submodules.self_attention.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = norm
    parts.mlp = get_mlp_module_spec_for_backend(provider, config.num_moe_experts, config.moe_grouped_gemm)
    attention.linear_qkv, attention.linear_proj = provider.column_parallel_linear(), provider.row_parallel_linear()
    attention.core_attention = TreeAttention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = norm
    model = PackedGpt(
        config,
        TransformerBlockSubmodules([spec] * (layers // train.pipeline), layer_norm=norm),
        vocab_size=-(-shape.vocab_size // train.tensor) * train.tensor,
        max_sequence_length=shape.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=shape.tie_word_embeddings,
        position_embedding_type="none",
    )
    model.padding_id = -1 if shape.pad_token_id is None else shape.pad_token_id
    return model.to(device, dtype)


def _uses_te(device: torch.device) -> bool:
    return HAVE_TE and device.type == "cuda"


def _provider(device: torch.device) -> Any:
    if not _uses_te(device):
        return LocalSpecProvider()
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    class Unfused(TESpecProvider):  # type: ignore[misc]
        def fuse_layernorm_and_linear(self) -> bool:
            return False  # An adapter needs the norm's output.

    return Unfused()


def _config(shape: Any, train: TrainConfig, dtype: torch.dtype, device: torch.device) -> Any:
    family, experts = family_of(shape), {}
    if family.experts:
        experts = {
            "num_moe_experts": shape.num_experts,
            "moe_ffn_hidden_size": shape.moe_intermediate_size,
            "moe_router_topk": shape.num_experts_per_tok,
            "moe_router_pre_softmax": not shape.norm_topk_prob,
            "moe_router_load_balancing_type": "none",
            "moe_router_dtype": "fp32",
            "moe_grouped_gemm": _uses_te(device),
        }
    return TransformerConfig(
        num_layers=shape.num_hidden_layers,
        hidden_size=shape.hidden_size,
        ffn_hidden_size=shape.intermediate_size,
        num_attention_heads=shape.num_attention_heads,
        num_query_groups=shape.num_key_value_heads,
        kv_channels=head_width(shape),
        normalization="RMSNorm",
        layernorm_epsilon=shape.rms_norm_eps,
        qk_layernorm=family.qk_norm,
        add_qkv_bias=family.qkv_bias,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=F.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=train.tensor,
        sequence_parallel=train.tensor > 1,
        pipeline_model_parallel_size=train.pipeline,
        context_parallel_size=train.context,
        expert_model_parallel_size=train.expert if experts else 1,  # A teacher may be dense.
        expert_tensor_parallel_size=1,
        moe_token_dispatcher_type="alltoall",
        variable_seq_lengths=True,
        calculate_per_token_loss=True,  # Then nothing is averaged, and our weights alone decide the scale.
        perform_initialization=False,
        use_cpu_initialization=device.type == "cpu",
        **experts,
    )


class Adapter(nn.Module):
    """The adapter of one Hugging Face layer. The factor on the sharded side is sharded, and the other replicated."""

    def __init__(self, weight: Tensor, blocks: Sequence[Block], by_rows: bool, config: LoraConfig) -> None:
        super().__init__()
        self.scale, self._by_rows = config.alpha / config.rank, by_rows
        self._split = parallel_state.get_tensor_model_parallel_world_size() > 1
        self._rows = torch.tensor([row for block in blocks for row in block.rows], device=weight.device)
        self.down = nn.Parameter(weight.new_zeros(config.rank, weight.shape[1]))
        self.up = nn.Parameter(weight.new_zeros(len(self._rows), config.rank))
        vars(self.down if by_rows else self.up)["sequence_parallel"] = self._split  # Then its gradient is summed.
        first = blocks[0]
        repeated = parallel_state.get_tensor_model_parallel_rank() > 0
        down, up = factor_names(first.name)
        outputs, inputs = first.shape
        down_block = Block(range(config.rank), down, (config.rank, inputs), 0, first.column)
        up_block = Block(range(len(self._rows)), up, (outputs, config.rank), first.row)
        self.held = [
            LocalParameter(self.down, [down_block], repeated and by_rows),
            LocalParameter(self.up, [up_block], repeated and not by_rows),
        ]

    def add_to(self, _: nn.Module, inputs: tuple[Tensor, ...], outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if not self.scale:
            return outputs
        low = F.linear(inputs[0], self.down)
        if self._split:
            gather = tensor_parallel.gather_from_sequence_parallel_region
            scatter = tensor_parallel.reduce_scatter_to_sequence_parallel_region
            low = gather(low) if self._by_rows else scatter(low)
        return outputs[0].index_add(-1, self._rows, F.linear(low, self.up), alpha=self.scale), outputs[1]


def adapt(
    model: nn.Module, held: Sequence[LocalParameter], wanted: Mapping[str, Tensor], config: LoraConfig
) -> list[LocalParameter]:
    """Freezes the model, and gives an adapter to each layer that has a factor in `wanted`."""
    model.requires_grad_(False)
    owners = {
        id(weight): (name, it)
        for name, it in model.named_modules()
        if (weight := getattr(it, "weight", None)) is not None
    }
    adapters = nn.ModuleList()
    for it in held:
        by_name = defaultdict(list)
        for block in it.blocks:
            by_name[block.name].append(block)
        for blocks in (blocks for name, blocks in by_name.items() if factor_names(name)[0] in wanted):
            name, layer = owners[id(it.parameter)]
            adapter = Adapter(it.parameter, blocks, name.endswith(("linear_qkv", "linear_fc1")), config)
            adapters.append(adapter)
            layer.register_forward_hook(adapter.add_to)
    model.adapters = adapters
    return [it for adapter in model.modules() if isinstance(adapter, Adapter) for it in adapter.held]


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    scales = {adapter: adapter.scale for adapter in model.modules() if isinstance(adapter, Adapter)}
    for adapter in scales:
        adapter.scale = 0
    try:
        yield
    finally:
        for adapter, scale in scales.items():
            adapter.scale = scale
