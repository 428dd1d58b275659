"""Has one reward score replies that no model wrote, through the run's own tokenizer and workers."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.audit.findings import example
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.rollout import RewardConfig
from treadle.records import Episode, Group, Prompt, Turn
from treadle.rewards.grader import RewardGrader
from treadle.system.threads import Background


@dataclass(frozen=True)
class Probe:
    prompt: Prompt
    reply: str
    cut_off: bool = False
    score: float | None = None  # Higher is better, whatever the sign of the reward's weight.
    failure: str | None = None

    def example(self, **more: Any) -> dict[str, Any]:
        result = {"error": self.failure.strip().splitlines()[-1]} if self.failure else {"score": self.score}
        return example(self.prompt, reply=self.reply, **result, **more)


class RewardHangs(Exception):
    """It has used up its timeout on some probe, and may on hundreds more."""


class Prober:
    def __init__(
        self,
        label: str,
        reward: RewardConfig,
        grader: RewardGrader,
        codec: ChatTokenizer,
        stop_ids: frozenset[int],
        background: Background,
    ) -> None:
        self.label, self.reward = label, reward
        self.signature = grader.signature_of(label)
        self.seen: list[Probe] = []
        self._grader = grader.only(label)
        self._codec, self._stop_ids, self._background = codec, stop_ids, background

    def __call__(self, rows: Sequence[Mapping[str, Probe]]) -> list[dict[str, Probe]]:
        """Each row's probes are of one prompt, and make a group."""
        scored: list[dict[str, Probe]] = []
        size = max(self.reward.workers, 2)
        for start in range(0, len(rows), size):
            began, some = time.monotonic(), rows[start : start + size]
            groups = self._background.run(self._all([list(row.values()) for row in some]))
            probes = [probe for group in groups for probe in group]
            self.seen += probes
            if time.monotonic() - began > self.reward.timeout and any(probe.failure for probe in probes):
                raise RewardHangs
            scored += [dict(zip(row, group, strict=True)) for row, group in zip(some, groups, strict=True)]
        return scored

    def scores(self, prompt: Prompt, replies: Sequence[str]) -> list[float | None]:
        (row,) = self([{reply: Probe(prompt, reply) for reply in replies}])
        return [row[reply].score for reply in replies]

    async def _all(self, groups: Sequence[Sequence[Probe]]) -> list[list[Probe]]:
        return await asyncio.gather(*map(self._group, groups))

    async def _group(self, probes: Sequence[Probe]) -> list[Probe]:
        prompt = probes[0].prompt
        episodes = await asyncio.gather(*(self._grader(prompt, self._episode(probe)) for probe in probes))
        group = await self._grader.together(Group(prompt.line, prompt, tuple(episodes)), evaluating=True)
        if len(probes) > 1 and self.signature and self.signature.batch and group.episodes[0].failures:
            return [probe for (probe,) in await self._all([[it] for it in probes])]  # One of them fails them all.
        return [self._with_score(probe, episode) for probe, episode in zip(probes, group.episodes, strict=True)]

    def _with_score(self, probe: Probe, episode: Episode) -> Probe:
        """A failure for which `on_failure` has a score is one that the user expects."""
        if (score := episode.scores.get(self.label)) is None:
            return replace(probe, score=None, failure=episode.failures.get(self.label))
        return replace(probe, score=0 - score if self.reward.weight < 0 else score)

    def _episode(self, probe: Probe) -> Episode:
        prompt, text = probe.prompt, probe.reply

        def turn(text: str) -> Turn:
            ids = self._codec.response(text, frozenset() if probe.cut_off else self._stop_ids)
            return Turn(prompt.ids, ids, (), (), "length" if probe.cut_off else "stop")

        if prompt.prefill and text.startswith(prompt.prefill):
            text = text.removeprefix(prompt.prefill)
        elif not self._codec.completion(turn("a"), self._codec.verbatim(prompt.ids), prompt.prefill).reply:
            # The template has opened the reasoning.
            text = text.removeprefix("<think>") if text.startswith("<think>") else f"Well.\n</think>\n{text}"
        return Episode((turn(text),))
