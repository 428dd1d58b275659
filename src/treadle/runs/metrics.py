"""The metrics and transcripts of a step's groups, as lines for the run's logs."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.rollout import EvalConfig
from treadle.records import Group, Turn


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return statistics.fmean(present) if present else None


def describe(groups: Sequence[Group]) -> dict[str, Any]:
    """Means are over the episodes that have a value, and shares are of all of them."""
    episodes = [episode for group in groups for episode in group.episodes]
    labels = list(dict.fromkeys(label for episode in episodes for label in episode.scores))
    return {
        "reward": _mean(episode.reward for episode in episodes),
        **{f"rewards/{label}": _mean(episode.scores.get(label) for episode in episodes) for label in labels},
        **{
            f"failures/{label}": _mean(label in episode.failures for episode in episodes)
            for label in labels
            if "/" not in label
        },
        "unscored": _mean(episode.reward is None for episode in episodes),
        "completion_tokens": sum(episode.length for episode in episodes),
        "length": _mean(episode.length for episode in episodes),
        "truncated": _mean(episode.truncated for episode in episodes),
        **({"turns": _mean(len(episode.turns) for episode in episodes)} if "agent" in labels else {}),
    }


def describe_eval(
    step: int, name: str, groups: Sequence[Group], config: EvalConfig, divergence: float | None = None
) -> dict[str, Any]:
    line = {"step": step, "set": name, "count": len(groups), **describe(groups)}
    if divergence is not None:
        line["divergence"] = divergence
    samples = config.samples
    if samples > 1 and groups[0].episodes[0].scores:
        first = "agent" if line.get("rewards/agent") is not None else next(iter(groups[0].episodes[0].scores))
        scores = [[episode.scores.get(first) for episode in group.episodes] for group in groups]
        passes = [sum(score is not None and score >= config.pass_score for score in group) for group in scores]
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
            line[f"pass@{k}"] = _mean(pass_at(k, samples, passed) for passed in passes)
    return line


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed. It is unbiased."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def transcripts(
    groups: Sequence[Group], codec: ChatTokenizer, advantages: Sequence[Sequence[float | None]] | None = None
) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(groups):
        for sample, episode in enumerate(group.episodes):
            turns = [_transcript(turn, codec) for turn in episode.turns or [Turn((), (), (), (), "abort")]]
            yield {
                "group": group.draw,
                "sample": sample,
                "answer": group.prompt.answer,
                "reward": episode.reward,
                "rewards": episode.scores,
                **({"advantage": advantages[index][sample]} if advantages else {}),
                **({"failures": episode.failures} if episode.failures else {}),
                **turns[-1],
                **({"turns": turns[: len(episode.turns)]} if "agent" in episode.scores else {}),
            }


def _transcript(turn: Turn, codec: ChatTokenizer) -> dict[str, Any]:
    return {
        "prompt": codec.verbatim(turn.context),
        "completion": codec.text(turn.ids),
        "finish_reason": turn.finish_reason,
        "prompt_ids": turn.context,
        "completion_ids": turn.ids,
        "logprobs": turn.logprobs,
        "versions": turn.versions,
    }
