"""`treadle explain`: the detectors over a run's logs, with the episodes and phrases behind each finding."""

import contextlib
import itertools
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from treadle.config.rollout import RewardConfig, labels_of
from treadle.runs.explain.detectors import Trouble, in_order, troubles
from treadle.runs.explain.history import History, is_number
from treadle.runs.explain.phrases import risen_phrases
from treadle.runs.folder import ABANDONED, read_facts
from treadle.runs.logs import Line, read_lines
from treadle.runs.signals import INFLUENTIAL, repetition, reward_spread

PHRASE_EPISODES = 200  # At most, from each end of a run.
_MOST_CHECKS = 2000  # A longer run is looked at every few steps.
_SHOWN = ("step", "prompt", "completion", "answer", "reward", "advantage", "influence")


def explain(folder: Path) -> dict[str, Any]:
    facts = read_facts(folder)
    metrics = list(read_lines(folder / "metrics.jsonl"))
    if metrics and "repetition" not in metrics[0]:
        metrics = _with_signals(metrics, read_lines(folder / "samples.jsonl"))
    history = History(str(facts.get("precision", "fp32")), signs_of(_rewards_of(folder)))
    found = _replay(history, metrics, list(read_lines(folder / "eval.jsonl")))
    findings = [
        {
            "kind": it.kind,
            "step": it.step,
            "evidence": it.evidence,
            "advice": it.advice,
            "episodes": _behind(it, folder),
        }
        for it in found
    ]
    decisions = list(read_lines(folder / "guard.jsonl"))
    if decisions and decisions[-1].get("action") == "stop" and decisions[-1].get("to") == history.step:
        abandoned = folder / ABANDONED / str(len(decisions))  # The run's own logs end before the trouble.
        findings = explain(abandoned)["findings"] if (abandoned / "run.json").is_file() else findings
    guard = [{key: it.get(key) for key in ("step", "action", "to", "message")} for it in decisions]
    return {"steps": history.step, "findings": findings, "phrases": _phrases(folder, history.step), "guard": guard}


def signs_of(rewards: Iterable[Sequence[RewardConfig]]) -> dict[str, float]:
    return {label: -1 for own in rewards for label, it in zip(labels_of(own), own, strict=True) if it.weight < 0}


def _rewards_of(folder: Path) -> list[list[RewardConfig]]:
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError, AttributeError, yaml.YAMLError):
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        owners = [config, *(it for it in config["data"]["train"] if isinstance(it, dict))]
        return [list(map(RewardConfig.model_validate, it.get("rewards") or ())) for it in owners]
    return []


def _replay(history: History, metrics: Sequence[Line], evals: Sequence[Line]) -> list[Trouble]:
    """Each kind as it was first seen. A stall that the run got out of by itself is no finding."""
    first: dict[str, Trouble] = {}
    now: list[Trouble] = []
    by_step, stride = defaultdict(list), len(metrics) // _MOST_CHECKS + 1
    for line in evals:
        by_step[line["step"]].append(line)
    history.evals += by_step.pop(0, [])
    for left, line in zip(reversed(range(len(metrics))), metrics, strict=True):
        history.add(line)
        history.evals += by_step.get(line["step"], [])
        if left % stride == 0 or line["step"] in by_step:
            now = troubles(history)
            first = {it.kind: it for it in now} | first
    stalls = ("no_signal", "entropy_collapse")
    return in_order([*(it for it in first.values() if it.kind not in stalls), *(it for it in now if it.kind in stalls)])


def _with_signals(metrics: Sequence[Line], samples: Iterable[Line]) -> list[Line]:
    """A run of version 0.1 lacks some metrics, which the episodes that it kept can stand in for."""
    signals: dict[int, Mapping[str, Any]] = {}
    for step, own in itertools.groupby(samples, lambda line: line["step"]):
        rewards, repeats = defaultdict[str, list[float]](list), []
        for line in own:
            rewards[str(line.get("group"))] += [line["reward"]] if is_number(line.get("reward")) else []
            ids = line.get("completion_ids")
            repeats.append(
                repetition([*map(str, ids)] if isinstance(ids, list) else str(line.get("completion")).split())
            )
        spread = reward_spread(list(rewards.values()))
        signals[step] = {"repetition": statistics.fmean(repeats), **spread, "reward_error": None}
    return [{**signals.get(line["step"], {}), **line} for line in metrics]


def _behind(trouble: Trouble, folder: Path) -> list[Line]:
    """Those that weighed most in the last update before it showed. With no such update, that step's own episodes."""
    for name in ("influential", "samples"):
        lines = itertools.takewhile(lambda it: it["step"] < max(trouble.step, 2), read_lines(folder / f"{name}.jsonl"))
        last = deque((list(own) for _, own in itertools.groupby(lines, lambda it: it["step"])), 1)
        if last:
            ranked = sorted(last[0], key=lambda it: -abs(it["advantage"]) if is_number(it.get("advantage")) else 0)
            chosen = last[0] if name == "influential" else ranked
            return [{key: it[key] for key in _SHOWN if key in it} for it in chosen[:INFLUENTIAL]]
    return []


def _phrases(folder: Path, steps: int) -> list[dict[str, Any]]:
    early: list[Line] = []
    late: deque[Line] = deque(maxlen=PHRASE_EPISODES)
    for line in read_lines(folder / "samples.jsonl"):
        if is_number(line.get("reward")) and isinstance(line.get("completion"), str):
            if line["step"] <= max(steps / 10, 2) and len(early) < PHRASE_EPISODES:
                early.append(line)
            elif line["step"] > 0.75 * steps:
                late.append(line)
    return risen_phrases(early, late)
