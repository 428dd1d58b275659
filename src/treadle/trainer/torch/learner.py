"""The model in training: a batch and a loss go in, and the weights move."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.config.roles import TrainConfig
from treadle.config.schema import OptimizerConfig
from treadle.devices.accelerator import repeatable
from treadle.errors import InputError
from treadle.model.loading import load_model
from treadle.model.lora import stored_name
from treadle.model.policy import Policy
from treadle.model.source import ModelSource
from treadle.protocols import Loss
from treadle.records import NOTHING_MORE, Ask, Batch, Forest, Scores, Turn, Update
from treadle.trainer.schedule import learning_rate
from treadle.trainer.torch.activations import checkpoint_layers, micro_batch_tokens
from treadle.trainer.torch.optimizer import Optimizer
from treadle.trainer.torch.scorer import TorchScorer
from treadle.trainer.torch.sharding import ALONE, Ranks
from treadle.trainer.torch.state import NamedState


class TorchLearner:
    def __init__(
        self,
        source: ModelSource,
        policy: Policy,
        train: TrainConfig,
        optimizer: OptimizerConfig,
        temperature: float,
        steps: int,
        ranks: Ranks = ALONE,
    ) -> None:
        self._policy = policy
        self._schedule = optimizer
        self._steps = steps
        self._ranks = ranks
        self.scorer = TorchScorer(policy, temperature, micro_batch_tokens(train, policy, ranks.shards), ranks)
        if train.activation_checkpointing:
            checkpoint_layers(policy)
        trained = {stored_name(name): it for name, it in policy.model.named_parameters() if it.requires_grad}
        self.optimizer = Optimizer(trained, _masters(source, trained), optimizer, ranks)
        self.state = NamedState(policy.model, self.optimizer, ranks, train.lora)

    def score(self, turns: Sequence[Turn], ask: Ask = NOTHING_MORE) -> Scores[NDArray[Any]]:
        return self.scorer.score(turns, ask)

    def update(self, batch: Batch, loss: Loss, step: int) -> Update:
        value, scores = self.backward(batch, loss)
        lr = learning_rate(self._schedule, step, self._steps)
        return Update(value, self.optimizer.step(lr), lr, scores)

    def backward(self, batch: Batch, loss: Loss) -> tuple[float, Scores[NDArray[Any]]]:
        """Add the batch's gradient to the master weights' own. Returns the loss and the scores."""
        device = self._policy.device
        total = torch.zeros((), dtype=torch.float64, device=device)

        def learn(forest: Forest, scores: Scores[Tensor]) -> None:
            value = weighted_loss(loss, scores, batch, forest)
            (value * self._ranks.size).backward()  # FSDP averages over the ranks, and we want their sum.
            total.add_(value.detach())

        with torch.enable_grad(), repeatable(device):
            scores = self.scorer.run(batch.turns, batch.ask, learn)
        return total.item(), scores

    def export(self, folder: Path, adapter: bool = False) -> None:
        self.state.export(folder, adapter)


def weighted_loss(loss: Loss, scores: Scores[Tensor], batch: Batch, forest: Forest) -> Tensor:
    if not forest.members:  # Padding, which a user's loss need not expect.
        return scores.logprob.sum()
    device = scores.logprob.device
    columns = {name: torch.from_numpy(all[forest.places]).to(device) for name, all in batch.columns.items()}
    values = loss(scores, columns)
    if (shape := getattr(values, "shape", None)) != scores.logprob.shape:
        raise InputError(f"A loss returns a value for each token, but this one gave {shape} for {len(forest.places)}.")
    return (values * columns["weight"]).sum()


def _masters(source: ModelSource, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The parameters that are not fp32, read again from the checkpoint so that none of its digits are lost."""
    names = [name for name, parameter in trained.items() if parameter.dtype != torch.float32]
    exact = dict(load_model(source, torch.float32).named_parameters()) if names else {}
    return {name: exact[name].detach().to(trained[name].device) for name in names}
