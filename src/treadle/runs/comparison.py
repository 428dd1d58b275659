"""`treadle compare`: the settings that differ, and each held-out difference from the first, with its interval.

Prompts are paired, which takes their own difficulty out of the noise. Runs that differ only in their seed are pooled,
and the spread between them then widens the interval.
"""

import json
import logging
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.config.serialize import settings_of
from treadle.runs.scores import Evaluated

log = logging.getLogger(__name__)

Arm = Sequence[Evaluated]  # One setting, under one seed or several.

_INCIDENTAL = re.compile(r"(output_dir|log|checkpoint\.(to|allow_changes))(\..*)?")
_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}  # Student's, for 95%, by degrees of freedom.


def compare(evaluated: Sequence[Evaluated]) -> dict[str, Any]:
    arms = _arms(evaluated)
    settings = [_settings(arm) for arm in arms]
    keys = dict.fromkeys(key for own in settings for key in own)
    differing = {key: values for key in keys if _varies(values := [own.get(key) for own in settings])}
    return {
        "runs": [{"name": _name(arm), "members": [it.name for it in arm]} for arm in arms],
        "settings": differing,
        "differences": [line for arm in arms[1:] for line in _differences(arms[0], arm)],
    }


def _varies(values: Sequence[object]) -> bool:
    return any(value != values[0] for value in values)


def _settings(arm: Arm) -> dict[str, Any]:
    settings = {key: it for key, it in settings_of(arm[0].config).items() if not _INCIDENTAL.fullmatch(key)}
    seeds = {"seed": [it.config.get("seed") for it in arm]} if len(arm) > 1 else {}
    return settings | seeds | {"evaluated at step": arm[0].step}


def _arms(evaluated: Sequence[Evaluated]) -> list[Arm]:
    """If nothing else differs, it is the seeds that are to be compared."""
    alike = defaultdict(list)
    for it in evaluated:
        alike[json.dumps(_settings([it]) | {"seed": None}, sort_keys=True, default=str)].append(it)
    distinct = all(len({str(it.config.get("seed")) for it in arm}) == len(arm) for arm in alike.values())
    return list(alike.values()) if len(alike) > 1 and distinct else [[it] for it in evaluated]


def _name(arm: Arm) -> str:
    return arm[0].name if len(arm) == 1 else f"{re.sub(r',seed=[0-9]+$', '', arm[0].name)} ({len(arm)} seeds)"


def _differences(first: Arm, second: Arm) -> Iterator[dict[str, Any]]:
    everyone = [*first, *second]
    names = [name for name in first[0].sets if all(name in it.sets for it in everyone)]
    if not names:
        log.warning(f"{_name(first)} and {_name(second)} have no held-out set of the same name.")
    for name in names:
        sets = [it.sets[name] for it in everyone]
        labels = {"run": _name(second), "baseline": _name(first), "set": name}
        metrics = [metric for metric in sets[0].scores if all(metric in it.scores for it in sets)]
        only_part = len(metrics) == 2 and all(it.scores[metrics[0]] == it.scores[metrics[1]] for it in sets)
        for metric in metrics[:1] if only_part else metrics:
            keyed = [it.keyed(metric, all(it.rows for it in sets)) for it in sets]
            shared = [key for key in keyed[0] if all(key in it for it in keyed)]
            if len(shared) < (most := max(map(len, keyed))):
                log.warning(
                    f"Of {most} rows of `{name}`, {len(shared)} have a `{metric}` in both {_name(first)} and "
                    f"{_name(second)}. Only those are compared."
                )
            values = [[it[key] for key in shared] for it in keyed]
            if shared:
                yield labels | {"metric": metric} | paired(values[: len(first)], values[len(first) :])
        for metric in (metric for metric in sets[0].means if all(metric in it.means for it in sets)):
            before, after = (statistics.fmean(it.sets[name].means[metric] for it in arm) for arm in (first, second))
            yield labels | {"metric": metric} | _result(before, after, None, None)


def paired(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> dict[str, Any]:
    """Each is by seed, then by prompt. It is a t interval of 95%, with Satterthwaite's degrees of freedom."""
    before, after = ([statistics.fmean(scores) for scores in zip(*arm, strict=True)] for arm in (first, second))
    differences = [ours - theirs for ours, theirs in zip(after, before, strict=True)]
    count, margin = len(differences), None
    if count > 1:
        # Half a pair at either extreme, as Agresti and Min add. Without it, 4 wins in 100 would count as proof.
        variance = statistics.variance(differences) + max(map(abs, differences)) ** 2 / (count - 1)
        parts = [(variance / count, count - 1)]
        for arm in (arm for arm in (first, second) if len(arm) > 1):
            parts.append((statistics.variance(map(statistics.fmean, arm)) / len(arm), len(arm) - 1))
        total, margin = sum(part for part, _ in parts), 0.0
        if total:
            margin = _student(1 / sum((part / total) ** 2 / freedom for part, freedom in parts)) * math.sqrt(total)
    return _result(statistics.fmean(before), statistics.fmean(after), margin, count)


def _student(freedom: float) -> float:
    """From 5 on, the Cornish-Fisher expansion is within 0.004."""
    z = statistics.NormalDist().inv_cdf(0.975)
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return _T.get(int(freedom + 1e-9)) or sum(term / freedom**power for power, term in enumerate(terms))


def _result(before: float, after: float, margin: float | None, prompts: int | None) -> dict[str, Any]:
    change = after - before
    interval = None if margin is None else [change - margin, change + margin]
    clear = "higher" if change > 0 else "lower"
    verdict = "no interval" if margin is None else clear if abs(change) > margin else "within noise"
    means = {"baseline_mean": before, "mean": after, "difference": change}
    return {"prompts": prompts, **means, "interval": interval, "verdict": verdict}


def as_text(comparison: dict[str, Any]) -> str:
    names = [run["name"] for run in comparison["runs"]]
    lines = ["Settings that differ:" if comparison["settings"] else "No setting differs."]
    for key, values in comparison["settings"].items():
        lines += [f"  {key}", *_aligned([["  ", name, json.dumps(it)] for name, it in zip(names, values, strict=True)])]
    rows = [["", "run", "set", "metric", "prompts", "first", "this", "difference", "95% interval", ""]]
    for it in comparison["differences"]:
        interval = "{:+.3f} to {:+.3f}".format(*it["interval"]) if it["interval"] else ""
        numbers = [f"{it['baseline_mean']:.3f}", f"{it['mean']:.3f}", f"{it['difference']:+.3f}", interval]
        rows.append(["", it["run"], it["set"], it["metric"], str(it["prompts"] or ""), *numbers, it["verdict"]])
    return "\n".join([*lines, "", f"Held out, against {names[0]}:", *(_aligned(rows) if rows[1:] else ["  nothing"])])


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
