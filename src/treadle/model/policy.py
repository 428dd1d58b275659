"""A causal language model as the engine and the trainer both use it: hidden states first, and the head apart."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from treadle.model.attention import Plan, TreePlan
from treadle.model.head import Head
from treadle.model.routing import Routes, Routing
from treadle.records import Forest


@dataclass(frozen=True)
class Abilities:
    """Which shortcuts give this model's stock results. `probe` finds out."""

    head: tuple[float, float | None] | None = None  # The scale and soft cap of a head that is one linear layer.
    cache_shapes: tuple[tuple[torch.Size, torch.Size], ...] = ()  # One token's key and value, in each layer.
    stock_cache: bool = False  # On the plain path: whether transformers' cache can serve a batch that changes.

    @property
    def packs(self) -> bool:
        """Whether the model is on the fast path, where our attention function is all that mixes tokens."""
        return bool(self.cache_shapes)


class Policy(nn.Module):
    def __init__(self, model: Any, abilities: Abilities, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model
        self.abilities = abilities
        self.dtype = dtype  # Of the computation. A sharded model stores its parameters in another.
        self.routing: Routing | None = None  # Only for router replay.

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def head(self) -> Head:
        if self.abilities.head is None:
            return Head(None)
        linear = self.model.get_output_embeddings()
        return Head(linear.weight, linear.bias, *self.abilities.head)

    def forward(self, forest: Forest) -> Tensor:
        """The hidden state that predicts each target. Off the fast path, no branch of the forest may have ancestors."""
        tokens, positions = (torch.from_numpy(array).to(self.device) for array in (forest.tokens, forest.positions))
        if self.abilities.packs:
            hidden = self.packed(tokens, positions, TreePlan(forest.branches, self.device))
        else:
            hidden = self.run(self._rows(tokens, forest), use_cache=False)[0].flatten(0, 1)
        return hidden.index_select(0, self._places(forest, forest.sources))

    @contextlib.contextmanager
    def routed(self, forest: Forest) -> Iterator[Routes | None]:
        """Inside it, the forest's tokens go to its experts, if it has any."""
        if self.routing is None:
            yield None
            return
        given = None if forest.experts is None else torch.from_numpy(forest.experts).to(self.device, torch.long)
        if given is not None and not self.abilities.packs:
            given = self._rows(given, forest).flatten(0, 1)
        with self.routing.watching(given) as choices:
            yield Routes(choices, forest, self._places(forest, np.arange(len(forest.tokens))))

    def _rows(self, values: Tensor, forest: Forest) -> Tensor:
        """A row for each branch. Padding on the right needs no mask, since no token looks ahead."""
        return pad_sequence(list(values.split([branch.length for branch in forest.branches])), batch_first=True)

    def _places(self, forest: Forest, tokens: NDArray[np.int64]) -> Tensor:
        """Where some of the forest's tokens are among all that the model is given."""
        if not self.abilities.packs:
            lengths = [branch.length for branch in forest.branches]
            tokens = (np.repeat(np.arange(len(lengths)) * max(lengths), lengths) + forest.positions)[tokens]
        return torch.from_numpy(tokens).to(self.device)

    def packed(self, tokens: Tensor, positions: Tensor, plan: Plan) -> Tensor:
        """The hidden states of a flat pack of tokens."""
        return self.run(tokens[None], position_ids=positions[None], use_cache=False, plan=plan)[0].squeeze(0)

    def run(self, tokens: Tensor, **options: Any) -> tuple[Tensor, Any]:
        """The stock forward pass. Returns what it would have given its head, and its cache."""
        if self.abilities.head is None:
            output = self.model(input_ids=tokens, **options)
            return output.logits, output.get("cache")
        taken: list[Tensor] = []

        def take(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            taken.append(inputs[0])
            return inputs[0][:, :0]  # The head then runs on no tokens.

        with self.model.get_output_embeddings().register_forward_pre_hook(take):
            output = self.model(input_ids=tokens, **options)
        return taken[0], output.get("cache")
