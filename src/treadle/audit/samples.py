"""What a model's own samples say of a run to come: how many prompts can teach it, and how long its replies are."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from treadle.audit.findings import AuditFinding, example
from treadle.chat.tokenizer import ChatTokenizer
from treadle.records import Episode, Group

LEAST_TEACHING = 0.1
MOST_CUT_OFF = 0.25


def describe_samples(groups: Sequence[Group]) -> dict[str, Any]:
    """The lengths are of the turns that ended by themselves, so with many cut off the model needs more."""
    episodes = [episode for group in groups for episode in group.episodes]
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    lengths = sorted(len(turn.ids) for it in episodes for turn in it.turns if turn.finish_reason == "stop")
    shares = {"median": 0.5, "p95": 0.95, "longest": 1}
    return {
        "prompts": len(groups),
        "reward": statistics.fmean(rewards) if rewards else None,
        "teaching": statistics.fmean(not group.flat for group in groups),
        "truncated": statistics.fmean(episode.truncated for episode in episodes),
        "length": {name: lengths[math.ceil(it * len(lengths)) - 1] for name, it in shares.items()} if lengths else None,
    }


def audit_samples(groups: Sequence[Group], codec: ChatTokenizer, needs_contrast: bool) -> list[AuditFinding]:
    def shown(group: Group, episode: Episode) -> dict[str, Any]:
        reply = codec.verbatim(episode.turns[-1].ids) if episode.turns else ""
        return example(group.prompt, reply=reply, reward=episode.reward)

    summary, findings = describe_samples(groups), []
    episodes = [(group, episode) for group in groups for episode in group.episodes]
    for label in dict.fromkeys(label for _, episode in episodes for label in episode.failures):
        failed = [(group, it) for group, it in episodes if label in it.failures and it.reward is None]
        cases = [shown(group, it) | {"error": it.failures[label].strip().splitlines()[-1]} for group, it in failed]
        findings += AuditFinding.among(len(episodes), "reward_fails", f"On the model's samples, `{label}`", cases)
    if needs_contrast and summary["teaching"] < LEAST_TEACHING:
        flat = [shown(group, group.episodes[0]) for group in groups if group.flat]
        findings += AuditFinding.among(len(groups), "no_signal", "The model", flat)
    if summary["truncated"] > MOST_CUT_OFF:
        cut_off = [shown(group, episode) for group, episode in episodes if episode.truncated]
        findings += AuditFinding.among(len(episodes), "truncated", "The model", cut_off)
    return findings
