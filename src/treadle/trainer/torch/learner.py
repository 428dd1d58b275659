"""The model in training: a batch and a loss go in, and the weights move."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.config.schema import OptimizerConfig, TrainConfig
from treadle.devices.accelerator import repeatable
from treadle.model.loading import load_model
from treadle.model.policy import Policy
from treadle.model.source import ModelSource
from treadle.protocols import Loss
from treadle.records import Batch, Scores, Turn, Update
from treadle.trainer.schedule import learning_rate
from treadle.trainer.torch.activations import checkpoint_layers, micro_batch_tokens
from treadle.trainer.torch.optimizer import Optimizer
from treadle.trainer.torch.scorer import TorchScorer, as_arrays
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
        parameters = dict(policy.model.named_parameters())
        self.optimizer = Optimizer(parameters, _masters(source, policy), optimizer, ranks)
        self.state = NamedState(policy.model, self.optimizer, ranks)

    def score(self, turns: Sequence[Turn]) -> Scores[NDArray[np.float32]]:
        return self.scorer.score(turns)

    def update(self, batch: Batch, loss: Loss, step: int) -> Update:
        value, scores = self.backward(batch, loss)
        lr = learning_rate(self._schedule, step, self._steps)
        return Update(value, self.optimizer.step(lr), lr, scores)

    def backward(self, batch: Batch, loss: Loss) -> tuple[float, Scores[NDArray[np.float32]]]:
        """Add the batch's gradient to the master weights' own. Returns the loss and the scores."""
        device = self._policy.device
        forests = self.scorer.forests(batch.turns)
        total, scores = torch.zeros((), dtype=torch.float64, device=device), []
        with torch.enable_grad(), repeatable(device):
            for forest in forests:
                columns = {name: torch.from_numpy(all[forest.places]).to(device) for name, all in batch.columns.items()}
                part = self._policy(forest, self.scorer.temperature)
                value = (loss(part, columns) * columns["weight"]).sum()
                (value * self._ranks.size).backward()  # FSDP averages over the ranks, and we want their sum.
                total += value.detach()
                scores.append(Scores(part.logprob.detach(), part.entropy))
        return total.item(), as_arrays(forests, scores)

    def export(self, folder: Path) -> None:
        self.state.export(folder)


def _masters(source: ModelSource, policy: Policy) -> dict[str, Tensor]:
    """The parameters that are not fp32, read again from the checkpoint so that none of its digits are lost."""
    names = [name for name, parameter in policy.model.named_parameters() if parameter.dtype != torch.float32]
    exact = dict(load_model(source, torch.float32).named_parameters()) if names else {}
    return {name: exact[name].detach().to(policy.device) for name in names}
