"""Each detector looks at a run up to its latest step, and says whether one kind of trouble is under way.

They keep no state, so the guard and `treadle explain` agree, and a resumed run sees what an unbroken one would.
A change must be large against the reward's own scale, and clear against the noise from step to step.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from treadle.runs.explain.history import History, Series, is_number
from treadle.runs.metrics import GAP_LIMITS

CLEAR = 4.5  # Standard errors. It is high because every step is a test, and the peak is the best of many.
WINDOWS = (2, 4, 12)  # Steps: a crash shows in the first, and a slide in the last.
STALL = 8  # Steps for which nothing must have been learned.
TOGETHER = 2  # Troubles that begin within this many steps are ordered as in ADVICE, causes first.
# By effect, a cause that takes longer to pass its threshold.
_SLOW_CAUSES = {"runaway_length": "repetition", "no_signal": "entropy_collapse"}

ADVICE = {
    "reward_hacking": "Read the episodes: the model has found a way to one reward that costs it the other. Run "
    "`treadle audit`, then mend the rising reward, lower its weight, or pay it only for right answers.",
    "reward_collapse": "Go back to a checkpoint from before this step, with a lower optimizer.lr. More batch.prompts, "
    "optimizer.warmup or algorithm.kl also steady a run, and guard.action=rewind goes back by itself.",
    "repetition": "See whether a reward pays for repeats, with `treadle audit`. Add the `repetition` reward, or lower "
    "optimizer.lr.",
    "runaway_length": "See whether a reward pays for length, with `treadle audit`. Set algorithm.overlong_buffer or, "
    "if the task needs the room, raise sampling.max_tokens.",
    "entropy_explosion": "The policy is turning to noise. Lower algorithm.entropy_bonus or optimizer.lr.",
    "entropy_collapse": "The model stopped exploring before it solved the task. Lower optimizer.lr, or raise "
    "sampling.temperature, algorithm.entropy_bonus or algorithm.clip_high.",
    "logprob_gap": "The engine and the trainer disagree about the policy, which biases the gradient. Run `treadle "
    "doctor`, try precision=fp32, or set algorithm.correction. For a mixture of experts, set algorithm.router_replay.",
    "no_signal": "Run `treadle audit --sample 32`. If the reward is sound, try easier or harder prompts, partial "
    "credit, more batch.samples or a stage of SFT.",
    "held_out_drop": "What is learned does not carry over. Read eval_samples.jsonl, check the training rows' answers "
    "and the reward with `treadle audit`, and keep the best model with checkpoint.best.",
}


@dataclass(frozen=True)
class Trouble:
    kind: str
    step: int  # The first whose samples show it. The update that caused it is an earlier one.
    evidence: str

    @property
    def advice(self) -> str:
        return ADVICE[self.kind]

    def __str__(self) -> str:
        return f"{self.kind.replace('_', ' ').capitalize()} from step {self.step}. {self.evidence}"


def troubles(history: History) -> list[Trouble]:
    return in_order([trouble for detector in _DETECTORS for trouble in detector(history)])


def in_order(found: list[Trouble]) -> list[Trouble]:
    """By their steps. That of a held-out drop is only a bound, so it comes last, and a collapse explains it."""
    if any(it.kind == "reward_collapse" for it in found):
        found = [it for it in found if it.kind != "held_out_drop"]
    left, ordered = sorted(found, key=lambda it: (it.kind == "held_out_drop", it.step)), []
    while left:
        first = min((it for it in left if it.step <= left[0].step + TOGETHER), key=lambda it: [*ADVICE].index(it.kind))
        causes = (it for it in left if it.kind == _SLOW_CAUSES.get(first.kind) and it.step <= first.step + STALL)
        first = next(causes, first)
        ordered.append(first)
        left.remove(first)
    return ordered


@dataclass(frozen=True)
class Fall:
    peak: float
    now: float
    step: int


def _fall(series: Series, least: Callable[[float], float], noise: float = 0) -> Fall | None:
    """From its best five steps, by at least `least(peak)`. The first step alone can be the peak only given `noise`."""
    for window in (window for window in WINDOWS if len(series) >= window + (1 if noise else 3)):
        means = series.means(5)[:-window]
        counts = np.minimum(np.arange(1, len(means) + 1), 5)
        error = max(noise, series.jitter(len(means))) * np.sqrt(1 / counts + 1 / window)
        now = series.recent(window)
        at = int(np.argmax(np.where(counts >= (1 if noise else 3), means - CLEAR * error, -np.inf)))
        peak = float(means[at])
        if peak - now > max(CLEAR * error[at], least(peak), 1e-9) and series.values[-2:].max() < (peak + now) / 2:
            return Fall(peak, now, _onset(series, at, peak - (peak - now) / 3))
    return None


def _onset(series: Series, start: int, level: float) -> int:
    """The step after which it has been below a level the most, summed over steps, which noise cannot move far."""
    excess = np.cumsum(series.values[start:] - level)
    return int(series.steps[min(start + int(np.argmax(excess)) + 1, len(series) - 1)])


def _reward_noise(history: History) -> float:
    errors = history["reward_error"].values[-30:]
    return float(np.sqrt((errors**2).mean())) if len(errors) else 0.0


def _range(history: History) -> tuple[float, float]:
    """The usual worst episode of a step, and the best of all. Without those, rewards are taken to be from 0 to 1."""
    lowest, highest, means = (history[key].values for key in ("reward_min", "reward_max", "reward"))
    if len(lowest) and len(highest):
        return float(min(np.median(lowest[:10]), means.min())), float(highest.max())
    return min(0, float(means.min())), max(1, float(means.max()))


def reward_collapse(history: History) -> Iterator[Trouble]:
    if not len(reward := history["reward"]):
        return
    floor, ceiling = _range(history)
    fall = _fall(reward, lambda peak: max(0.4 * (peak - floor), 0.1 * (ceiling - floor)), _reward_noise(history))
    if fall:
        evidence = f"The reward fell from {fall.peak:.3g} to {fall.now:.3g}."
        yield Trouble("reward_collapse", fall.step, evidence + _jumps(history, fall.step))


def last_good_step(history: History) -> int:
    """The weights of this step come before any decline of the reward that may yet turn out to be a collapse."""
    if len(reward := history["reward"]) < 5:
        return history.step
    means = reward.means(5)
    at = 4 + int(np.argmax(means[4:]))
    level = means[at] - max(0.15 * (means[at] - _range(history)[0]), 1.5 * _reward_noise(history))
    return history.step if means[-1] >= level else _onset(reward, at, level) - 2


def _jumps(history: History, step: int) -> str:
    """What else changed in the updates just before."""
    said = ""
    for key, name, factor in (("lr", "The learning rate", 1.5), ("grad_norm", "The gradient's norm", 5)):
        series = history[key]
        usual = series.values[(series.steps < step - 3) & (series.values > 0)]
        near = series.values[(series.steps >= step - 3) & (series.steps < step)]
        if len(usual) and len(near) and near.max() > factor * np.median(usual):
            said += f" {name} had risen from {np.median(usual):.3g} to {near.max():.3g}."
    return said


def reward_hacking(history: History) -> Iterator[Trouble]:
    parts = history.parts
    for label, part in parts.items() if len(parts) > 1 else ():
        # A penalty that grows a little is the price of most progress.
        if not (fall := _fall(part, lambda peak: max(peak / 2, 0.15) if peak > 0 else max(-peak, 0.3))):
            continue
        for other, rising in parts.items():
            rise = _fall(rising.times(-1), lambda low: 0.2 * abs(low)) if other != label else None
            if rise and history["reward"].recent(4) > history["reward"].first(3):
                ours, theirs = history.signs.get(label, 1), -history.signs.get(other, 1)
                evidence = (
                    f"The reward `{other}` went from {theirs * rise.peak:.3g} to {theirs * rise.now:.3g}, "
                    f"while `{label}` went from {ours * fall.peak:.3g} to {ours * fall.now:.3g}."
                )
                yield Trouble("reward_hacking", min(fall.step, max(rise.step, fall.step - 5)), evidence)
                return


def _rise(series: Series, level: Callable[[float], float]) -> Fall | None:
    """To `level(low)` over the last three steps. `peak` is then its lowest five."""
    if len(series) < 4:
        return None
    means = series.means(5)[:-3]
    at = int(np.argmin(means))
    low, now = float(means[at]), series.recent(3)
    if min(now, float(np.median(series.values[-3:]))) < level(low):
        return None
    return Fall(low, now, _onset(series.times(-1), at, -low - (level(low) - low) / 2))


def runaway_length(history: History) -> Iterator[Trouble]:
    """Replies may grow as long as they end, and earn more."""
    length, cut_off = history["length"], _rise(history["truncated"], lambda low: max(low + 0.4, 0.6))
    longer = _rise(length, lambda low: 1.5 * low if cut_off else max(4 * low, low + 32))
    reward = history["reward"]
    if longer and (cut_off or reward.recent(6) <= reward.first(6) + _reward_noise(history)) and len(reward):
        evidence = f"The mean length rose from {longer.peak:.0f} to {longer.now:.0f} tokens"
        evidence += f", and {cut_off.now:.0%} of completions are cut off." if cut_off else ", for no more reward."
        yield Trouble("runaway_length", (cut_off or longer).step, evidence)


def repetition(history: History) -> Iterator[Trouble]:
    if rise := _rise(history["repetition"], lambda low: low + 0.35):
        evidence = f"The share of a completion that repeats itself rose from {rise.peak:.0%} to {rise.now:.0%}."
        yield Trouble("repetition", rise.step, evidence)


def entropy_explosion(history: History) -> Iterator[Trouble]:
    entropy = history["entropy"]
    if rise := _rise(entropy, lambda low: max(2 * low, low + 1.5, 1.25 * entropy.first(3))):
        evidence = f"The entropy rose from {rise.peak:.3g} to {rise.now:.3g}."
        yield Trouble("entropy_explosion", rise.step, evidence + _jumps(history, rise.step))


def _unsolved(history: History) -> bool:
    """A task that is solved leaves no entropy and no signal either."""
    reward = history["reward"]
    if len(reward) < STALL:
        return False
    floor, ceiling = _range(history)
    return reward.recent(STALL) < _solved_from(history) or ceiling == floor


def _solved_from(history: History) -> float:
    floor, ceiling = _range(history)
    return floor + 0.7 * (ceiling - floor)


def entropy_collapse(history: History) -> Iterator[Trouble]:
    entropy = history["entropy"]
    start, now = entropy.first(3), entropy.recent(STALL)
    if (now < 0.03 * start or (now < 0.15 * start and history["flat_groups"].recent(STALL) > 0.8)) and _unsolved(
        history
    ):
        evidence = (
            f"The entropy fell from {start:.3g} to {now:.3g}, and the reward is stuck at "
            f"{history['reward'].recent(STALL):.3g}, where episodes have reached {_range(history)[1]:.3g}."
        )
        stuck = history["reward"].since(history["reward"].means(3) < _solved_from(history))
        yield Trouble("entropy_collapse", max(_onset(entropy, 0, 0.4 * start), stuck), evidence)


def no_signal(history: History) -> Iterator[Trouble]:
    flat, reward = history["flat_groups"], history["reward"]
    if any(len(history[key]) for key in ("divergence", "teacher_kl", "critic/loss")) or len(reward) < 3:
        return  # A teacher or a critic gives a signal of its own.
    never = len(flat) >= 3 and flat.values.min() == 1
    if never or ((flat.recent(STALL) == 1 or flat.recent(3 * STALL) > 0.97) and _unsolved(history)):
        step = min(flat.since(flat.values == 1), flat.since(flat.means(STALL) > 0.9))
        share = flat.values[flat.steps >= step].mean()
        evidence = f"In {share:.0%} of groups all samples got the same reward, so they taught nothing."
        yield Trouble("no_signal", step, f"{evidence} The mean reward is {reward.recent(3):.3g}.")


def logprob_gap(history: History) -> Iterator[Trouble]:
    gap, limit = history["logprob_gap"], GAP_LIMITS.get(history.precision, math.inf)
    if len(gap) < 3:
        return
    start = gap.first(3)
    level = min(limit, max(5 * start, limit / 2))
    if gap.values[-3:].min() > level:
        grew = f"grew from {start:.2g} to" if gap.recent(3) > 2 * start else "is"
        evidence = f"The log-probability gap between engine and trainer {grew} {gap.recent(3):.2g}."
        rounding = f" Rounding in {history.precision} explains at most {limit:g}."
        yield Trouble("logprob_gap", gap.since(gap.values > level), evidence + rounding)


def held_out_drop(history: History) -> Iterator[Trouble]:
    """Its step is the first after the best evaluation, which is all that is known of when it began."""
    for name in dict.fromkeys(str(line.get("set")) for line in history.evals):
        key = "reward" if len(history["reward"]) else "loss"
        lines = [line for line in history.evals if str(line.get("set")) == name and is_number(line.get(key))]
        if len(lines) < 2 or lines[-1]["step"] != history.step:
            continue
        last, sign = lines[-1], 1 if key == "reward" else -1
        best = max(reversed(lines), key=lambda line: sign * line[key])
        if key == "reward":
            floor, ceiling = _range(history)
            scale = max(ceiling - floor, abs(best[key] - last[key]))
            shares = [min(max((line[key] - floor) / (scale or 1), 0.1), 0.9) for line in (best, last)]
            count = last["count"] if is_number(last.get("count")) and last["count"] > 0 else 1
            least = scale * max(3 * math.sqrt(sum(it * (1 - it) for it in shares) / count), 0.05)
        else:
            least = max(0.25 * best[key], 0.1)
        if sign * (best[key] - last[key]) > least and len(trained := history[key]):
            then = trained.means(5)[max(int(np.searchsorted(trained.steps, best["step"])) - 1, 0)]
            evidence = (
                f"The {key} on `{name}` went from {best[key]:.3g} at step {best['step']} to {last[key]:.3g} at step "
                f"{last['step']}, while in training it went from {then:.3g} to {trained.means(5)[-1]:.3g}."
            )
            yield Trouble("held_out_drop", best["step"] + 1, evidence)
            return


_DETECTORS = (
    reward_hacking,
    reward_collapse,
    repetition,
    runaway_length,
    entropy_explosion,
    entropy_collapse,
    logprob_gap,
    no_signal,
    held_out_drop,
)
