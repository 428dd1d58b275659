"""Turns an attempt into a scored episode: what each reward is told, and how their answers add up."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.chat.codec import Codec
from treadle.config.schema import RewardConfig
from treadle.errors import InputError, RunError, suggest
from treadle.records import Episode, Prompt, Turn
from treadle.rewards.functions import Signature
from treadle.rewards.pool import RewardPool
from treadle.rewards.text import reply_of

log = logging.getLogger(__name__)


class RewardGrader:
    def __init__(self, rewards: Sequence[RewardConfig], codec: Codec, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._codec = codec
        self._rewards = dict(zip(_labels(rewards), rewards, strict=True))
        self._pools: dict[str, RewardPool] = {}
        self._signatures: dict[str, Signature] = {}
        self._warned: set[str] = set()

    def start(self) -> None:
        for label, reward in self._rewards.items():
            self._pools[label] = RewardPool(reward)
            self._signatures[label] = self._pools[label].start()

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for pool in self._pools.values():
                stack.callback(pool.close)

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Refuse a file that cannot give some reward what it needs. A column that only some rows lack is None."""
        file = prompts[0].file
        columns = {column for prompt in prompts for column in prompt.row}
        offered = columns | set(self._values(prompts[0], [Turn((), (), (), (), "stop")]))
        unanswered = [prompt.line for prompt in prompts if prompt.answer is None]
        for label, signature in self._signatures.items():
            if missing := signature.required - offered:
                raise InputError(
                    f"The reward `{label}` takes `{min(missing)}`, which is not in its `args`, not a column of {file} "
                    f"and not a value that Treadle passes. {suggest(min(missing), offered)} "
                    "A reward is called once for each completion."
                )
            if unanswered and signature.required & {"answer", "ground_truth"}:
                if len(unanswered) == len(prompts):
                    raise InputError(
                        f"{file}: the reward `{label}` needs a gold answer, but no row has one. The columns are: "
                        f"{', '.join(sorted(columns))}. Call one of them answer, or name it in data.columns.answer."
                    )
                log.warning(
                    f"{file}: {len(unanswered)} rows have no gold answer, from line {unanswered[0]} on. "
                    f"The reward `{label}` is given None for them."
                )

    async def __call__(self, prompt: Prompt, turns: Sequence[Turn]) -> Episode:
        values = self._values(prompt, turns)
        calls = [pool.call(_select(values, self._signatures[label])) for label, pool in self._pools.items()]
        scores, failures, skipped = {}, {}, False
        for (label, reward), (score, failure) in zip(self._rewards.items(), await asyncio.gather(*calls), strict=True):
            if failure:
                self._report(label, prompt, failure)
                failures[label] = failure
                skipped |= reward.on_failure == "skip"
                score = None if isinstance(reward.on_failure, str) else reward.on_failure
            scores[label] = score
        parts = [self._rewards[label].weight * score for label, score in scores.items() if score is not None]
        return Episode(tuple(turns), sum(parts) if parts and not skipped else None, scores, failures)

    def _report(self, label: str, prompt: Prompt, failure: str) -> None:
        event, policy = f"The reward `{label}` failed on {prompt.file}:{prompt.line}", self._rewards[label].on_failure
        if policy == "stop":
            raise RunError(f"{event}, and its on_failure is stop.\n{failure}")
        if label not in self._warned:
            self._warned.add(label)
            log.warning(f"{event} (on_failure: {policy}). More failures are only counted.\n{failure}")

    def _values(self, prompt: Prompt, turns: Sequence[Turn]) -> dict[str, Any]:
        """All that a reward can ask for: the row's columns, and over them our own names and verl's."""
        last = turns[-1]
        rendered, completion = self._codec.verbatim(last.context), self._codec.text(last.ids)
        return {
            "data_source": Path(prompt.file).stem,
            **prompt.row,
            "row": prompt.row,
            "messages": prompt.messages,
            "prompt": rendered,
            "prompt_ids": list(last.context),
            "completion": completion,
            "completion_ids": list(last.ids),
            "reply": reply_of(rendered, completion),
            "max_tokens": self._max_tokens,
            "finish_reason": last.finish_reason,
            "answer": prompt.answer,
            "solution_str": completion,
            "ground_truth": prompt.answer,
            "extra_info": prompt.row.get("extra_info") or {},
        }


def _select(values: Mapping[str, Any], signature: Signature) -> dict[str, Any]:
    wanted = values.keys() if signature.accepted is None else signature.accepted & values.keys()
    return {name: values.get(name) for name in {*wanted, *signature.required}}


def _labels(rewards: Iterable[RewardConfig]) -> list[str]:
    """Each reward's name in the metrics. Namesakes are numbered."""
    labels: list[str] = []
    for reward in rewards:
        label = name = reward.label or reward.reference.rpartition(":")[2].strip("<>")
        number = 1
        while label in labels:
            number += 1
            label = f"{name}_{number}"
        labels.append(label)
    return labels
