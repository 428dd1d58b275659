"""Episodes to the batch of one update, with the columns that every loss is given."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.records import Batch, Episode, Group, Prompt, Scores, Turn


class ScoredEpisode(NamedTuple):
    prompt: Prompt
    episode: Episode
    advantage: float


def split(
    groups: Sequence[Group], advantages: Sequence[Sequence[float | None]], parts: int
) -> list[list[ScoredEpisode]]:
    """Runs of episodes of equal size, each less those that have no advantage."""
    episodes = [
        None if advantage is None else ScoredEpisode(group.prompt, episode, float(advantage))
        for group, values in zip(groups, advantages, strict=True)
        for episode, advantage in zip(group.episodes, values, strict=True)
    ]
    ends = [len(episodes) * part // parts for part in range(parts + 1)]
    return [[scored for scored in episodes[start:end] if scored] for start, end in itertools.pairwise(ends)]


def batch_of(live: Sequence[ScoredEpisode], counted: Sequence[ScoredEpisode], average: str, max_tokens: int) -> Batch:
    """Only the `live` episodes are computed, but all that are `counted` are in the denominator."""
    lengths = np.array([scored.episode.length for scored in live], np.int64)
    denominators = {
        "token": np.full(len(live), sum(scored.episode.length for scored in counted)),
        "sequence": len(counted) * lengths,
        "constant": np.full(len(live), len(counted) * max_tokens),
    }
    turns = tuple(turn for scored in live for turn in scored.episode.turns if turn.ids)
    columns = {
        "weight": (1 / np.repeat(denominators[average], lengths)).astype(np.float32),
        "advantage": np.repeat(np.array([scored.advantage for scored in live], np.float32), lengths),
        "turn": np.repeat(np.arange(len(turns)), [len(turn.ids) for turn in turns]),
    }
    batch = Batch(turns, columns)
    return adding(batch, sampled=sampled_logprobs(turns)) if all(turn.sampled for turn in turns) else batch


def adding(batch: Batch, **columns: NDArray[Any]) -> Batch:
    return replace(batch, columns={**batch.columns, **columns})


def sampled_logprobs(turns: Sequence[Turn]) -> NDArray[np.float32]:
    return np.array([logprob for turn in turns for logprob in turn.logprobs], np.float32)


def as_in_a_loss(batch: Batch, scores: Scores[NDArray[Any]]) -> tuple[Scores[Tensor], dict[str, Tensor]]:
    """So that a metric can use the same functions that the loss did."""
    tensors: dict[str, Any] = {name: torch.tensor(values) for name, values in scores.columns().items()}
    return Scores(**tensors), {"old": tensors["logprob"]} | {k: torch.tensor(v) for k, v in batch.columns.items()}
