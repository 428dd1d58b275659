"""megatron-core's GPT model, built to match transformers' and with our own attention."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_mlp_module_spec_for_backend
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor

from treadle.compat.transformers import gated_delta_layers
from treadle.config.roles import TrainConfig
from treadle.trainer.megatron.families import family_of, head_width, window
from treadle.trainer.megatron.layers import GatedSharedExpert, LinearAttention, MicroBatchState, RmsNorm, TreeAttention


class PackedGpt(GPTModel):  # type: ignore[misc]
    """One stage. The last gives hidden states, since the head is ours."""

    def forward(self, tokens: Tensor, current: MicroBatchState) -> Tensor:
        embedded = None
        if self.pre_process:
            embedded = self.embedding(input_ids=tokens[None], position_ids=None)
            # As in transformers, the padding token's embedding gets no gradient.
            own = tokens.split(len(embedded))[parallel_state.get_tensor_model_parallel_rank()]
            embedded = torch.where((own == self.padding_id)[:, None, None], embedded.detach(), embedded)
            if current.images:
                embedded = embedded.index_copy(0, current.images.places, current.images.levels[0])
        return self.decoder(hidden_states=embedded, attention_mask=current)


def _add_deepstack(layer: Any, _: Any, inputs: dict[str, Any], outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    images = inputs["attention_mask"].images
    if not images or layer.layer_number >= len(images.levels):
        return outputs
    return outputs[0].index_add(0, images.places, images.levels[layer.layer_number]), outputs[1]


def stage_layers(shape: Any, train: TrainConfig) -> range:
    """The indices of this rank's."""
    each = shape.num_hidden_layers // train.pipeline
    return range(shape.num_hidden_layers)[parallel_state.get_pipeline_model_parallel_rank() * each :][:each]


def build(skeleton: Any, train: TrainConfig, dtype: torch.dtype, device: torch.device) -> Any:
    """This rank's pipeline stage of transformers' model, with uninitialised weights."""
    decoder, embeddings = skeleton.get_decoder(), skeleton.get_input_embeddings()
    shape = decoder.config
    config, provider = _config(shape, train, dtype, device), _provider(device)
    norm = provider.layer_norm(rms_norm=True) if _uses_te(device) else RmsNorm
    specs = [_layer_spec(decoder, index, config, provider, norm) for index in stage_layers(shape, train)]
    model = PackedGpt(
        config,
        TransformerBlockSubmodules(specs, layer_norm=norm),
        vocab_size=-(-shape.vocab_size // train.tensor) * train.tensor,
        max_sequence_length=shape.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=skeleton.get_output_embeddings().weight is embeddings.weight,
        position_embedding_type="none",
    )
    model.padding_id = -1 if embeddings.padding_idx is None else embeddings.padding_idx
    for layer in model.decoder.layers:
        layer.register_forward_hook(_add_deepstack, with_kwargs=True)
    return model.to(device, dtype)


def _layer_spec(decoder: Any, index: int, config: Any, provider: Any, norm: Any) -> Any:
    spec = get_gpt_layer_local_spec()
    parts, attention = spec.submodules, spec.submodules.self_attention.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = norm
    parts.mlp = get_mlp_module_spec_for_backend(provider, config.num_moe_experts, config.moe_grouped_gemm)
    if config.moe_shared_expert_intermediate_size:
        parts.mlp.submodules.shared_experts.module = GatedSharedExpert
    if linear := gated_delta_layers(decoder.layers[index]):
        parts.self_attention = ModuleSpec(LinearAttention, {"kind": type(linear[0]), "shape": decoder.config})
        return spec
    attention.linear_qkv, attention.linear_proj = provider.column_parallel_linear(), provider.row_parallel_linear()
    attention.core_attention = ModuleSpec(TreeAttention, {"window": window(decoder.config, index)})
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = norm
    return spec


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
            "moe_shared_expert_intermediate_size": shape.shared_expert_intermediate_size if family.hybrid else None,
            "moe_router_topk": shape.num_experts_per_tok,
            "moe_router_pre_softmax": not getattr(shape, "norm_topk_prob", True),
            "moe_router_load_balancing_type": "none",
            "moe_router_dtype": "fp32",
            "moe_grouped_gemm": _uses_te(device),
        }
    return TransformerConfig(
        num_layers=shape.num_hidden_layers,
        hidden_size=shape.hidden_size,
        ffn_hidden_size=shape.moe_intermediate_size if experts else shape.intermediate_size,
        num_attention_heads=shape.num_attention_heads,
        num_query_groups=shape.num_key_value_heads,
        kv_channels=head_width(shape),
        normalization="RMSNorm",
        layernorm_epsilon=shape.rms_norm_eps,
        layernorm_zero_centered_gamma=family.hybrid,
        attention_output_gate=family.hybrid,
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
        fp16=dtype == torch.float16,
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
