"""Groups, boiled down to the lines of a run's logs, and the watch that is kept on those numbers."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.rollout import EvalConfig
from treadle.errors import RunError
from treadle.images import Image, images_in, with_placeholders
from treadle.records import Episode, Group, Turn, source_of
from treadle.runs.scores import mean_of

log = logging.getLogger(__name__)


def describe(groups: Sequence[Group]) -> dict[str, Any]:
    """Means are over the episodes that have a value, and shares are of all of them."""
    episodes = [episode for group in groups for episode in group.episodes]
    labels = list(dict.fromkeys(label for episode in episodes for label in episode.scores))
    counted = dict.fromkeys(name for episode in episodes for name in episode.counts)
    reported = dict.fromkeys(name for episode in episodes for name in episode.metrics)
    return {
        "reward": mean_of(episode.reward for episode in episodes),
        **{f"rewards/{label}": mean_of(episode.scores.get(label) for episode in episodes) for label in labels},
        **{
            f"failures/{label}": mean_of(label in episode.failures for episode in episodes)
            for label in labels
            if "/" not in label
        },
        "unscored": mean_of(episode.reward is None for episode in episodes),
        "completion_tokens": sum(episode.length for episode in episodes),
        "length": mean_of(episode.length for episode in episodes),
        "truncated": mean_of(episode.truncated for episode in episodes),
        **({"turns": mean_of(len(episode.turns) for episode in episodes)} if "agent" in labels else {}),
        **{name: mean_of(episode.counts.get(name, 0) for episode in episodes) for name in counted},
        **{f"environment/{name}": mean_of(episode.metrics.get(name) for episode in episodes) for name in reported},
    }


def by_source(groups: Iterable[Group]) -> dict[str, list[Group]]:
    """Outside a mixture, the one name is empty."""
    sources = defaultdict(list)
    for group in groups:
        sources[source_of(group.prompt)].append(group)
    return dict(sorted(sources.items()))


def describe_sources(groups: Sequence[Group]) -> dict[str, Any]:
    line: dict[str, Any] = {}
    for name, own in by_source(groups).items():
        values = {"prompts": len(own), **describe(own), "flat_groups": mean_of(group.flat for group in own)}
        line |= {f"sources/{name}/{key}": value for key, value in values.items() if name}
    return line


def describe_eval(
    step: int, name: str, groups: Sequence[Group], config: EvalConfig, measured: Mapping[str, Any] = {}
) -> dict[str, Any]:
    line = {"step": step, "set": name, "count": len(groups), **describe(groups), **measured}
    samples = config.samples
    if samples > 1 and groups[0].episodes[0].scores:
        first = "agent" if line.get("rewards/agent") is not None else next(iter(groups[0].episodes[0].scores))
        scores = [[episode.scores.get(first) for episode in group.episodes] for group in groups]
        passes = [sum(score is not None and score >= config.pass_score for score in group) for group in scores]
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
            line[f"pass@{k}"] = mean_of(pass_at(k, samples, passed) for passed in passes)
    return line


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that k of the samples, drawn without replacement, include one that passed. It is unbiased."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def transcripts(
    groups: Sequence[Group],
    codec: ChatTokenizer,
    advantages: Sequence[Sequence[float | None]] | None = None,
    turn_advantages: Sequence[Sequence[Sequence[float] | None]] = (),
) -> Iterator[dict[str, Any]]:
    for index, group in enumerate(groups):
        for sample, episode in enumerate(group.episodes):
            played = episode.turns or [Turn((), (), (), (), "abort")]
            turns = [_transcript(turn, group.prompt.prefill, codec) for turn in played]
            credit = turn_advantages[index][sample] if turn_advantages and turn_advantages[index] else None
            images = list(images_of(episode))
            yield {
                "group": group.draw,
                "sample": sample,
                **({"source": group.prompt.source} if group.prompt.source else {}),
                "answer": group.prompt.answer,
                "reward": episode.reward,
                "rewards": episode.scores,
                **({"advantage": advantages[index][sample]} if advantages else {}),
                **({"failures": episode.failures} if episode.failures else {}),
                **({"images": images} if images else {}),
                **episode.counts,
                **({"environment": episode.metrics} if episode.metrics else {}),
                **turns[-1],
                **({} if episode.answered else {"reply": ""}),
                **({"turns": _with_credit(turns, episode, credit)} if "agent" in episode.scores else {}),
            }


def images_of(episode: Episode) -> dict[str, Image]:
    """By the names that its transcript has."""
    return {image.name: image for turn in episode.turns for _, image in images_in(turn.context)}


def _with_credit(
    turns: list[dict[str, Any]], episode: Episode, advantages: Sequence[float] | None
) -> list[dict[str, Any]]:
    """Each turn with the reward that the environment gave for it, and its own advantage, where it has those."""
    columns = {"reward": episode.turn_rewards, "advantage": advantages or ()}
    return [
        turn | {name: values[at] for name, values in columns.items() if at < len(values)}
        for at, turn in enumerate(turns[: len(episode.turns)])
    ]


def _transcript(turn: Turn, prefill: str, codec: ChatTokenizer) -> dict[str, Any]:
    prompt = codec.verbatim(turn.context)
    completion = codec.completion(turn, prompt, prefill)
    return {
        "prompt": prompt,
        "completion": completion.text,
        "reply": completion.reply,
        "finish_reason": turn.finish_reason,
        "prompt_ids": with_placeholders(turn.context),
        "completion_ids": turn.ids,
        "logprobs": turn.logprobs,
        "versions": turn.versions,
    }


GAP_LIMITS = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.03}
PATIENCE = 3  # Steps in a row, for something that has never worked.
LATER_PATIENCE = 10  # For something that once did.


@dataclass
class Health:
    steps: int
    precision: str
    updates: int  # In a step.
    max_tokens: int
    rewarded: bool
    needs_rewards: bool  # Whether an episode without one is left out of the loss.
    needs_contrast: bool  # Whether a flat group teaches nothing.

    def __post_init__(self) -> None:
        self._said: set[str] = set()
        self._streaks: Counter[str] = Counter()
        self._worked: set[str] = set()

    def check(self, line: Mapping[str, Any], groups: Sequence[Group]) -> None:
        self._stop_if_hopeless(line, groups)
        for topic, advice in self._advice(line).items():
            if topic not in self._said:
                self._said.add(topic)
                log.warning(f"Step {line['step']}: {advice}")

    def _stop_if_hopeless(self, line: Mapping[str, Any], groups: Sequence[Group]) -> None:
        for source, own in by_source(groups).items():
            prefix, whose = (f"sources/{source}/", f" of `{source}`") if source else ("", "")
            for label in own[0].episodes[0].scores:
                if self._persists(f"{prefix}failures/{label}", line.get(f"{prefix}failures/{label}") == 1):
                    raise RunError(always_fails(label, own))
            needs_scores = own[0].episodes[0].scores and self.needs_rewards
            if needs_scores and self._persists(f"{prefix}unscored", line[f"{prefix}unscored"] == 1):
                raise RunError(
                    f"No episode{whose} has been scored for some steps: every reward returned None or NaN, or failed."
                )
        if self._persists("gradient", line.get("skipped_updates") == self.updates):
            raise RunError("The gradient keeps being NaN or infinite. None of those updates reached the weights.")

    def _persists(self, trouble: str, present: bool) -> bool:
        if not present:
            self._worked.add(trouble)
        self._streaks[trouble] = self._streaks[trouble] + 1 if present else 0
        return self._streaks[trouble] >= (LATER_PATIENCE if trouble in self._worked else min(PATIENCE, self.steps))

    def _advice(self, line: Mapping[str, Any]) -> dict[str, str]:
        advice = {}
        if line.get("tool_errors") and line["tool_errors"] == line["tool_calls"]:
            advice["tools"] = "every tool call raised an exception, so the model had no results to work with."
        elif line["flat_groups"] == 1 and line["reward"] is not None and self.needs_contrast:
            advice["flat"] = (
                f"all groups are flat: each prompt's samples got the same reward (mean {line['reward']:.3g}), so there "
                "was nothing to learn. If it lasts, the task is solved, too hard or misgraded: read samples.jsonl, "
                "then try other prompts, partial credit or more batch.samples."
            )
        if line["truncated"] > 0.5 and self.rewarded:
            advice["truncated"] = (
                f"{line['truncated']:.0%} of completions were cut off at sampling.max_tokens "
                f"({self.max_tokens}), so the reward saw unfinished text. "
                "Raise it, unless the model is meant to learn to be brief."
            )
        if line.get("episode_limit", 0) > 0.5 and line["tool_calls"]:
            advice["limit"] = (
                f"{line['episode_limit']:.0%} of episodes ran out of episode.turns, episode.tokens or context. "
                "One that ends with a tool call has no reply to grade."
            )
        limit = GAP_LIMITS[self.precision]
        if (line.get("logprob_gap") or 0) > limit:
            advice["gap"] = (
                f"logprob_gap is {line['logprob_gap']:.2g}, and rounding in {self.precision} explains at most "
                f"{limit:g}. The engine and the trainer disagree about the policy, which biases the gradient."
                + (" See whether precision: fp32 closes it." if self.precision != "fp32" else "")
            )
        if line.get("skipped_updates"):
            advice["gradient"] = "a gradient was not finite, so its update was skipped. See skipped_updates."
        return advice


def always_fails(label: str, groups: Sequence[Group]) -> str:
    what = "Every episode fails" if label == "agent" else f"The reward `{label}` fails on every call"
    source = source_of(groups[-1].prompt)
    where = f" for the source `{source}`" if source else ""
    return f"{what}{where}. The last failure:\n{groups[-1].episodes[-1].failures[label]}"
