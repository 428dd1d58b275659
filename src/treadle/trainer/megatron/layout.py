"""Maps the rows of each of Megatron's local parameters to slices of Hugging Face's tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from treadle.checkpoint.tensors import Shape, Shard
from treadle.trainer.megatron.families import head_width


@dataclass(frozen=True)
class Block:
    rows: range  # Of the local parameter.
    name: str
    shape: Shape  # Of the whole tensor.
    row: int = 0  # Where the block starts in that.
    column: int = 0


@dataclass(frozen=True)
class LocalParameter:
    parameter: Tensor
    blocks: Sequence[Block]
    repeated: bool = False  # Another rank of the same model replica holds it too, and saves it.
    expert: bool = False

    def shards(self, flat: Tensor, start: int = 0, prefix: str = "", saved: bool = True) -> Iterator[Shard]:
        """`flat` stands for the parameter's elements from `start` on, as the distributed optimizer cuts it."""
        width = self.parameter[0].numel()
        for block in self.blocks:
            at = max(start, block.rows.start * width)
            end = min(start + len(flat), block.rows.stop * width)
            while at < end:  # At most three boxes: the end of a row, whole rows, and the start of one.
                row, column = divmod(at, width)
                sizes = (
                    (1, min(width - column, end - at)) if column or end - at < width else ((end - at) // width, width)
                )
                offsets = block.row + row - block.rows.start, block.column + column
                view = flat[at - start :][: sizes[0] * sizes[1]]
                dims = len(block.shape)
                yield Shard(
                    prefix + block.name,
                    block.shape,
                    offsets[:dims],
                    view.view(sizes[:dims]),
                    saved and not self.repeated,
                )
                at += len(view)


def layout(model: Any, shape: Any) -> list[LocalParameter]:
    """The mapping of every parameter of this rank's pipeline stage."""
    held = list(_embeddings_and_head(model, shape))
    for layer in model.decoder.layers:
        name, attention = f"model.layers.{layer.layer_number - 1}", layer.self_attention
        norms = {
            "input_layernorm": layer.input_layernorm,
            "post_attention_layernorm": layer.pre_mlp_layernorm,
            "self_attn.q_norm": attention.q_layernorm,
            "self_attn.k_norm": attention.k_layernorm,
        }
        held += [_whole(it.weight, f"{name}.{own}.weight") for own, it in norms.items() if hasattr(it, "weight")]
        held += [
            _qkv(it, f"{name}.self_attn.{{}}.{kind}", shape)
            for kind, it in attention.linear_qkv.named_parameters()
            if it.numel()
        ]
        held.append(_columns(attention.linear_proj.weight, f"{name}.self_attn.o_proj.weight", *_tp_rank_and_size()))
        if hasattr(layer.mlp, "router"):
            held += [
                _whole(layer.mlp.router.weight, f"{name}.mlp.gate.weight"),
                *_experts(layer.mlp, f"{name}.mlp.experts"),
            ]
        else:
            held += _mlp(layer.mlp.linear_fc1.weight, layer.mlp.linear_fc2.weight, f"{name}.mlp", *_tp_rank_and_size())
    assert {id(it.parameter) for it in held} == {id(it) for it in model.parameters() if it.numel()}
    return held


def _tp_rank_and_size() -> tuple[int, int]:
    return parallel_state.get_tensor_model_parallel_rank(), parallel_state.get_tensor_model_parallel_world_size()


def _whole(parameter: Tensor, name: str) -> LocalParameter:
    return LocalParameter(
        parameter, [Block(range(len(parameter)), name, tuple(parameter.shape))], repeated=_tp_rank_and_size()[0] > 0
    )


def _columns(parameter: Tensor, name: str, rank: int, size: int, expert: bool = False) -> LocalParameter:
    rows, columns = parameter.shape
    return LocalParameter(
        parameter, [Block(range(rows), name, (rows, columns * size), column=rank * columns)], expert=expert
    )


def _embeddings_and_head(model: Any, shape: Any) -> Iterator[LocalParameter]:
    def vocabulary(parameter: Tensor, name: str, repeated: bool = False) -> LocalParameter:
        start = _tp_rank_and_size()[0] * len(parameter)
        rows = range(min(len(parameter), shape.vocab_size - start))  # The rest is padding.
        return LocalParameter(parameter, [Block(rows, name, (shape.vocab_size, shape.hidden_size), start)], repeated)

    embeddings, tied = "model.embed_tokens.weight", shape.tie_word_embeddings
    if model.pre_process:
        yield vocabulary(model.embedding.word_embeddings.weight, embeddings)
    if model.post_process:
        yield _whole(model.decoder.final_layernorm.weight, "model.norm.weight")
        if not (tied and model.pre_process):
            yield vocabulary(model.output_layer.weight, embeddings if tied else "lm_head.weight", repeated=tied)


def _qkv(parameter: Tensor, name: str, shape: Any) -> LocalParameter:
    """Megatron's fused QKV holds, for each KV head in turn, its queries, its keys and its values."""
    rank, size = _tp_rank_and_size()
    width, groups = head_width(shape), shape.num_key_value_heads
    heights = {"q_proj": shape.num_attention_heads // groups * width, "k_proj": width, "v_proj": width}
    blocks, at = [], 0
    for group in range(rank * groups // size, (rank + 1) * groups // size):
        for kind, height in heights.items():
            whole = (groups * height, *parameter.shape[1:])
            blocks.append(Block(range(at, at + height), name.format(kind), whole, group * height))
            at += height
    return LocalParameter(parameter, blocks)


def _mlp(first: Tensor, second: Tensor, name: str, rank: int, size: int, expert: bool = False) -> list[LocalParameter]:
    height = len(first) // 2
    whole = (height * size, first.shape[1])
    blocks = [
        Block(range(at * height, (at + 1) * height), f"{name}.{kind}.weight", whole, rank * height)
        for at, kind in enumerate(("gate_proj", "up_proj"))
    ]
    return [
        LocalParameter(first, blocks, expert=expert),
        _columns(second, f"{name}.down_proj.weight", rank, size, expert),
    ]


def _experts(mlp: Any, name: str) -> Iterator[LocalParameter]:
    for at, number in enumerate(mlp.local_expert_indices):
        if hasattr(mlp.experts, "local_experts"):
            expert = mlp.experts.local_experts[at]
            first, second = expert.linear_fc1.weight, expert.linear_fc2.weight
        else:  # Transformer Engine's grouped layers.
            first, second = (getattr(it, f"weight{at}") for it in (mlp.experts.linear_fc1, mlp.experts.linear_fc2))
        yield from _mlp(first, second, f"{name}.{number}", 0, 1, expert=True)
