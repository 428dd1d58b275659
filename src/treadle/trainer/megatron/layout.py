"""Maps the rows of each of Megatron's local parameters to slices of Hugging Face's tensors."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from megatron.core import parallel_state
from torch import Tensor

from treadle.checkpoint.tensors import Shape, Shard
from treadle.model.names import Box, Part, checkpoint_parts, stored_tensors
from treadle.trainer.megatron.families import head_width


@dataclass(frozen=True)
class StockTensor:
    """A whole tensor of transformers' model."""

    name: str
    shape: Shape
    parts: Sequence[Part]  # The checkpoint's tensors within it.

    @property
    def rows(self) -> range:
        return range(self.shape[0])


def stock_tensors(skeleton: Any) -> dict[str, StockTensor]:
    parts = checkpoint_parts(skeleton)
    return {name: StockTensor(name, tuple(it.shape), parts[name]) for name, it in stored_tensors(skeleton).items()}


@dataclass(frozen=True)
class Block:
    rows: range  # Of the local parameter.
    whole: StockTensor
    row: int = 0  # Where the block starts in that.
    column: int = 0
    expert: int | None = None  # Which matrix, of a tensor that has every expert's.

    def box(self, matrix: Tensor, row: int, column: int) -> Box:
        """A matrix that starts at that row and column of the local parameter, as a box of the whole tensor."""
        row, column = self.row + row - self.rows.start, self.column + column
        if self.expert is not None:
            return (self.expert, row, column), matrix[None]
        if len(self.whole.shape) == 3:  # A depthwise convolution.
            return (row, 0, column), matrix[:, None]
        return ((row,), matrix[:, 0]) if len(self.whole.shape) == 1 else ((row, column), matrix)


@dataclass(frozen=True)
class LocalParameter:
    parameter: Tensor
    blocks: Sequence[Block]
    repeated: bool = False  # Another rank of the same model replica holds it too, and saves it.
    expert: bool = False

    def shards(self, flat: Tensor, start: int = 0, prefix: str = "", saved: bool = True) -> Iterator[Shard]:
        """`flat` stands for the parameter's elements from `start` on, as the distributed optimizer cuts it."""
        for block in self.blocks:
            for offsets, view in self._boxes(block, flat, start):
                for part in block.whole.parts:
                    if box := part.within(view, offsets, block.whole.shape):
                        yield Shard(prefix + part.name, part.geometry[0], *box, saved and not self.repeated)

    def _boxes(self, block: Block, flat: Tensor, start: int) -> Iterator[Box]:
        """At most three: the end of a row, whole rows, and the start of one."""
        width = self.parameter[0].numel()
        at = max(start, block.rows.start * width)
        end = min(start + len(flat), block.rows.stop * width)
        while at < end:
            row, column = divmod(at, width)
            sizes = (1, min(width - column, end - at)) if column or end - at < width else ((end - at) // width, width)
            yield block.box(flat[at - start :][: math.prod(sizes)].view(sizes), row, column)
            at += math.prod(sizes)


def parameter_shards(held: Iterable[LocalParameter]) -> list[Shard]:
    """The parameters as shards. Those of the first data-parallel rank count as saved."""
    dense = parallel_state.get_data_parallel_rank(with_context_parallel=True)
    expert = parallel_state.get_expert_data_parallel_rank()
    return [
        it
        for one in held
        for it in one.shards(one.parameter.detach().view(-1), saved=not (expert if one.expert else dense))
    ]


Tensors = Mapping[str, StockTensor]
Rows = tuple[StockTensor, range]


def layout(model: Any, skeleton: Any, tensors: Tensors) -> list[LocalParameter]:
    """The mapping of every parameter of this rank's pipeline stage."""
    decoder = skeleton.get_decoder()
    text = _under(tensors, next(name for name, module in skeleton.named_modules() if module is decoder))
    held = list(_embeddings_and_head(model, text, tensors))
    for layer in model.decoder.layers:
        own = _under(text, f"layers.{layer.layer_number - 1}")
        held.append(_repeated(layer.input_layernorm.weight, own["input_layernorm.weight"]))
        held.append(_repeated(layer.pre_mlp_layernorm.weight, own["post_attention_layernorm.weight"]))
        if linear := _under(own, "linear_attn"):
            held += _linear_attention(layer.self_attention.stock, linear, decoder.config)
        else:
            held += _attention(layer.self_attention, _under(own, "self_attn"), decoder.config)
        held += (_mixture if hasattr(layer.mlp, "router") else _mlp)(layer.mlp, _under(own, "mlp"))
    assert {id(it.parameter) for it in held} == {id(it) for it in model.parameters() if it.numel()}
    return held


def _under(tensors: Tensors, module: str) -> Tensors:
    return {name.removeprefix(f"{module}."): it for name, it in tensors.items() if name.startswith(f"{module}.")}


def _share(whole: range) -> range:
    """This tensor-parallel rank's."""
    each = len(whole) // parallel_state.get_tensor_model_parallel_world_size()
    return whole[parallel_state.get_tensor_model_parallel_rank() * each :][:each]


def _repeated(parameter: Tensor, whole: StockTensor) -> LocalParameter:
    return LocalParameter(parameter, [Block(whole.rows, whole)], parallel_state.get_tensor_model_parallel_rank() > 0)


def _stacked(parameter: Tensor, pieces: Iterable[Rows]) -> LocalParameter:
    blocks, at = [], 0
    for whole, rows in pieces:
        blocks.append(Block(range(at, at + len(rows)), whole, rows.start))
        at += len(rows)
    assert at == len(parameter)
    return LocalParameter(parameter, blocks)


def _rows(parameter: Tensor, *wholes: StockTensor) -> LocalParameter:
    return _stacked(parameter, [(whole, _share(whole.rows)) for whole in wholes])


def _columns(parameter: Tensor, whole: StockTensor) -> LocalParameter:
    return LocalParameter(parameter, [Block(whole.rows, whole, column=_share(range(whole.shape[1])).start)])


def _embeddings_and_head(model: Any, text: Tensors, tensors: Tensors) -> Iterator[LocalParameter]:
    def vocabulary(parameter: Tensor, whole: StockTensor, repeated: bool = False) -> LocalParameter:
        start = parallel_state.get_tensor_model_parallel_rank() * len(parameter)
        rows = range(min(len(parameter), whole.shape[0] - start))  # The rest is padding.
        return LocalParameter(parameter, [Block(rows, whole, start)], repeated)

    embeddings, tied = text["embed_tokens.weight"], model.share_embeddings_and_output_weights
    if model.pre_process:
        yield vocabulary(model.embedding.word_embeddings.weight, embeddings)
    if model.post_process:
        yield _repeated(model.decoder.final_layernorm.weight, text["norm.weight"])
        if not (tied and model.pre_process):
            yield vocabulary(model.output_layer.weight, embeddings if tied else tensors["lm_head.weight"], tied)


def _attention(attention: Any, tensors: Tensors, shape: Any) -> Iterator[LocalParameter]:
    for name, norm in {"q_norm": attention.q_layernorm, "k_norm": attention.k_layernorm}.items():
        if hasattr(norm, "weight"):
            yield _repeated(norm.weight, tensors[f"{name}.weight"])
    for kind, parameter in attention.linear_qkv.named_parameters():
        if parameter.numel():
            query, key, value = (tensors[f"{letter}_proj.{kind}"] for letter in "qkv")
            yield _stacked(parameter, _qkv(query, key, value, shape, attention.config.attention_output_gate))
    yield _columns(attention.linear_proj.weight, tensors["o_proj.weight"])


def _qkv(query: StockTensor, key: StockTensor, value: StockTensor, shape: Any, gated: bool) -> Iterator[Rows]:
    """Megatron's fused QKV holds, for each KV head in turn, its queries, any gates, its keys and its values."""
    width, groups = head_width(shape), shape.num_key_value_heads
    for group in _share(range(groups)):
        queries, keys = (it.rows[group * len(it.rows) // groups :][: len(it.rows) // groups] for it in (query, key))
        if gated:  # In transformers, each head's gate follows its query.
            heads = [queries[at : at + width] for at in range(0, len(queries), width)]
            yield from ((query, rows) for rows in heads[::2] + heads[1::2])
        else:
            yield query, queries
        yield from ((key, keys), (value, keys))


def _linear_attention(layer: Any, tensors: Tensors, shape: Any) -> Iterator[LocalParameter]:
    """It is transformers' own layer, with this rank's heads."""
    keys = shape.linear_num_key_heads * shape.linear_key_head_dim
    for name, parameter in layer.named_parameters():
        whole = tensors[name]
        if name == "norm.weight":
            yield _repeated(parameter, whole)
        elif name == "out_proj.weight":
            yield _columns(parameter, whole)
        elif name in ("in_proj_qkv.weight", "conv1d.weight"):  # All the queries, all the keys, all the values.
            sections = whole.rows[:keys], whole.rows[keys : 2 * keys], whole.rows[2 * keys :]
            yield _stacked(parameter, [(whole, _share(rows)) for rows in sections])
        else:
            yield _rows(parameter, whole)


def _mlp(mlp: Any, tensors: Tensors) -> Iterator[LocalParameter]:
    yield _rows(mlp.linear_fc1.weight, tensors["gate_proj.weight"], tensors["up_proj.weight"])
    yield _columns(mlp.linear_fc2.weight, tensors["down_proj.weight"])


def _mixture(mlp: Any, tensors: Tensors) -> Iterator[LocalParameter]:
    yield _repeated(mlp.router.weight, tensors["gate.weight"])
    if mlp.shared_experts:
        yield from _mlp(mlp.shared_experts, _under(tensors, "shared_expert"))
        yield _repeated(mlp.shared_experts.gate.weight, tensors["shared_expert_gate.weight"])
    for ours, theirs in {"linear_fc1": "experts.gate_up_proj", "linear_fc2": "experts.down_proj"}.items():
        wholes = _by_expert(tensors[theirs])
        for at, number in enumerate(mlp.local_expert_indices):
            if hasattr(mlp.experts, "local_experts"):
                weight = getattr(mlp.experts.local_experts[at], ours).weight
            else:  # Transformer Engine's grouped layers.
                weight = getattr(getattr(mlp.experts, ours), f"weight{at}")
            yield LocalParameter(weight, [Block(range(len(weight)), wholes[number], expert=number)], expert=True)


def _by_expert(fused: StockTensor) -> list[StockTensor]:
    """For each expert, the tensor with only the parts that it lies in. A checkpoint may have hundreds."""
    own = defaultdict(list)
    for part in fused.parts:
        shape, _, offset = part.geometry
        for expert in fused.rows if len(shape) == 3 else [offset // math.prod(fused.shape[1:])]:
            own[expert].append(part)
    return [replace(fused, parts=own[expert]) for expert in fused.rows]
