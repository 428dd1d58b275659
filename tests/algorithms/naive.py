"""Every recipe written out from its definition on stock transformers, one sample at a time, and the real thing."""

import random
from dataclasses import replace

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from tests import tiny
from treadle.algorithms.models import FrozenModel, Models
from treadle.algorithms.registry import make_algorithm
from treadle.config import load_config
from treadle.model.loading import find_model
from treadle.records import Episode, Group, Prompt

TEMPERATURE, MAX_TOKENS, LR = 0.7, 9, 0.02
GRPO = {
    "default": {},
    "dapo": {"clip_low": 0.1, "clip_high": 0.28},
    "filtered": {"overlong_filter": True},
    "dr_grpo": {"advantage": "dr_grpo", "average": "constant", "dual_clip": 1.3},
    "gspo": {"loss": "gspo", "average": "sequence", "clip_low": 0.03, "clip_high": 0.04},
    "cispo": {"loss": "cispo", "cap": 1.2, "advantage": "rloo", "kl": 0.1, "kl_estimator": "k1"},
    "sapo": {"loss": "sapo", "advantage": "reinforce_pp", "kl": 0.1, "kl_estimator": "k2"},
    "entropy": {"entropy_bonus": 0.3, "kl": 0.1, "correction": "truncate", "correction_cap": 1.1},
    "product": {"correction": "mask", "correction_level": "product", "correction_cap": 1.1},
    "geometric": {"correction": "truncate", "correction_level": "geometric", "correction_cap": 1.05},
    "taught": {"teacher_weight": 0.5},
}
GKD = {
    "forward": {"beta": 0},
    "reverse": {"beta": 1, "average": "sequence"},
    "jsd": {"beta": 0.25},
    "top_k": {"beta": 0.25, "top_k": 5},
    "renormalised": {"beta": 1, "top_k": 5, "renormalize": True},
    "sft": {"on_policy": 0, "sft_weight": 0.4},
}
RECIPES = GRPO | {name: {"name": "gkd", **options} for name, options in GKD.items()}


def configure(model, teacher, recipe, *overrides):
    options = dict(RECIPES[recipe] if isinstance(recipe, str) else recipe)
    taught = options.get("name") == "gkd" or "teacher_weight" in options
    config = {
        "model": model,
        "teacher": {"model": teacher, "top_k": options.pop("top_k", None)} if taught else None,
        "data": {"train": "unread"},
        "rewards": ["f1"],
        "algorithm": options,
        "batch": {"updates": 2},
        "sampling": {"temperature": TEMPERATURE, "max_tokens": MAX_TOKENS},
        "optimizer": {"lr": LR, "eps": 1e-2, "max_grad_norm": None},
    }
    return load_config(config, overrides)


def make_groups(config):
    """One is flat, one has an unscored episode, some are cut off, and the engine was a little off."""
    rng, model, groups = random.Random(0), tiny.stock(config.model), []
    for draw, rewards in enumerate([[1, 0, 0.5], [0.7, 0.7, 0.7], [3, None, -1], [0, 1, 2]]):
        prompt = Prompt(tiny.tokens(rng, 5), [], None, {}, "", 0, teacher_ids=tiny.tokens(rng, 8) if draw % 2 else None)
        episodes = []
        for reward in rewards:
            ids = tiny.tokens(rng, rng.randint(1, MAX_TOKENS))
            exact = tiny.stock_logprobs(model, prompt.ids, ids, config.sampling.temperature).tolist()
            logprobs = tuple(value + rng.gauss(0, 0.2) for value in exact) if config.algorithm.on_policy else ()
            reason = "length" if len(ids) > 7 else "stop"
            episodes.append(
                Episode(
                    (
                        replace(
                            tiny.turn(prompt.ids, ids),
                            logprobs=logprobs,
                            versions=(0,) * len(logprobs),
                            finish_reason=reason,
                        ),
                    ),
                    reward,
                )
            )
        groups.append(Group(draw, prompt, tuple(episodes)))
    return groups


def watch(rank):
    """Has a trainer rank remember each update's gradient. Weights would not do: Adam hides a wrong scale."""
    optimizer, step, rank.seen = rank.optimizer, rank.optimizer.step, []

    def remember(*given):
        grads = {name: master.grad for name, master in optimizer.masters.items() if master.grad is not None}
        rank.seen.append({name: g.full_tensor() if isinstance(g, DTensor) else g.clone() for name, g in grads.items()})
        return step(*given)

    optimizer.step = remember
    return rank


def real_step(config, learner, reference, teacher):
    scorers, width = {"reference": reference, "teacher": teacher}, find_model(config.model).config.vocab_size
    frozen = {
        role.name: FrozenModel(role, scorers[role.name], find_model(role.model).config.vocab_size, width)
        for role in config.roles_that("scores")
    }
    models = Models(learner, frozen)
    return make_algorithm(config).step(make_groups(config), models, 1).metrics


def assert_equals_naive(config, metrics, gradients):
    losses, expected = zip(*naive_step(config, make_groups(config)), strict=True)
    np.testing.assert_allclose(metrics["loss"], np.mean(losses), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(gradients, list(expected), atol=1e-4, rtol=1e-4)


def naive_advantages(name, groups):
    values = []
    for group in groups:
        rewards = np.array([np.nan if e.reward is None else e.reward for e in group.episodes])
        centred, count = rewards - np.nanmean(rewards), np.isfinite(rewards).sum()
        scale = {"grpo": 1 / (np.nanstd(rewards, ddof=1) + 1e-4), "rloo": count / (count - 1)}.get(name, 1)
        values += list(centred * scale)
    return np.array(values) / (np.nanstd(values, ddof=1) if name == "reinforce_pp" else 1)


def naive_step(config, groups):
    """Nothing is skipped or packed. Yields each update's loss and gradient."""
    o, model, start = config.algorithm, tiny.stock(config.model), tiny.stock(config.model)
    teacher = config.teacher and tiny.stock(config.teacher.model)
    adamw = torch.optim.AdamW(model.parameters(), lr=LR, eps=1e-2, weight_decay=0)
    pairs = [(group.prompt, episode.turns[0]) for group in groups for episode in group.episodes]
    samples = list(zip(pairs, naive_advantages(o.advantage, groups), strict=True))
    for part in (samples[:6], samples[6:]):
        losses = []
        for (prompt, t), advantage in part:
            if (np.isnan(advantage) and o.name == "grpo") or (o.overlong_filter and t.finish_reason == "length"):
                continue
            q, first = (tiny.stock_distributions(m, t.context, t.ids, TEMPERATURE) for m in (model, start))
            p = (
                teacher
                and tiny.stock_distributions(teacher, prompt.teacher_ids or t.context, t.ids, TEMPERATURE).detach()
            )
            loss = naive_gkd(config, p, q, t) if o.name == "gkd" else naive_grpo(o, p, q, first.detach(), t, advantage)
            losses.append(loss)
        total = {
            "token": torch.cat(losses).mean(),
            "sequence": torch.stack([loss.mean() for loss in losses]).mean(),
            "constant": torch.cat(losses).sum() / (len(losses) * MAX_TOKENS),
        }[o.average]
        total.backward()
        yield total.item(), {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
        adamw.step()
        adamw.zero_grad()


def naive_grpo(o, p, q, first, t, advantage):
    at = range(len(t.ids)), list(t.ids)
    now, old = q[at], first[at]
    a = torch.full_like(old, advantage) + (0 if p is None else o.teacher_weight * (p[at] - old))
    r = (now - old).mean().exp().expand_as(now) if o.loss == "gspo" else (now - old).exp()
    loss = -torch.min(r * a, r.clip(1 - o.clip_low, 1 + o.clip_high) * a)
    if o.dual_clip:
        loss = torch.where(a < 0, torch.min(loss, -o.dual_clip * a), loss)
    if o.loss == "cispo":
        loss = -torch.min(r, torch.tensor(o.cap)).detach() * a * now
    if o.loss == "sapo":
        tau = 1.0 if advantage > 0 else 1.05
        loss = -a * 4 / tau * torch.sigmoid(tau * (r - 1))
    if o.correction != "auto":
        rho = old.exp() / torch.tensor(t.logprobs).exp()
        rho = {"token": rho, "product": rho.prod(), "geometric": rho.prod() ** (1 / len(rho))}[o.correction_level]
        loss = loss * (
            rho.clip(max=o.correction_cap) if o.correction == "truncate" else rho * (rho <= o.correction_cap)
        )
    d = now - old  # The reference is the starting model too.
    kl = {"k1": d, "k2": d**2 / 2, "k3": (-d).exp() + d - 1}[o.kl_estimator]
    return loss + o.kl * kl + o.entropy_bonus * (q.exp() * q).sum(1)


def naive_gkd(config, p, q, t):
    o, cross_entropy = config.algorithm, -q[range(len(t.ids)), list(t.ids)]
    p, q = p.double().exp(), q.double().exp()
    if config.teacher.top_k:
        ids = p.topk(config.teacher.top_k).indices
        known = ids < q.shape[1]  # An id that only the teacher has counts with the rest.
        p, q = (side.gather(1, ids * known).where(known, 1e-300) for side in (p, q))
        p, q = (s / s.sum(1, True) if o.renormalize else torch.cat([s, 1 - s.sum(1, True)], 1) for s in (p, q))
    else:  # The teacher's head is cut, or filled up, to the student's width.
        p = torch.nn.functional.pad(p, (0, q.shape[1] - p.shape[1]), value=np.exp(-30))

    def kl(a, b):
        return (a * (a / b).log()).sum(1)

    m = o.beta * p + (1 - o.beta) * q
    loss = {0: kl(p, q), 1: kl(q, p)}.get(o.beta, o.beta * kl(p, m) + (1 - o.beta) * kl(q, m))
    return loss.float() + o.sft_weight * cross_entropy
