"""Maps ms-swift's rewards, algorithms and optimizer to Treadle's keys."""

from pathlib import Path
from typing import Any

from treadle.config.swift.account import Account
from treadle.system.files import read_text

# Each is a loss, and how it is averaged.
_LOSSES = {
    "grpo": ("clip", "sequence"),
    "bnpo": ("clip", "token"),
    "dapo": ("clip", "token"),
    "dr_grpo": ("clip", "constant"),
    "cispo": ("cispo", "token"),
    "sapo": ("sapo", "sequence"),
}
_ADVANTAGES = {  # By estimator and scale_rewards.
    ("grpo", "group"): "grpo",
    ("grpo", "none"): "dr_grpo",
    ("rloo", "none"): "rloo",
    ("reinforce_plus_plus", "batch"): "reinforce_pp",
}
_CORRECTIONS = {
    f"{level}_{how}": (how, ours)
    for level, ours in {"token": "token", "sequence": "geometric"}.items()
    for how in ("truncate", "mask")
}


def algorithm(get: Account, kind: str) -> None:
    if kind in ("grpo", "ppo"):
        _rewards(get)
    if kind in ("dpo", "simpo"):
        _dpo(get, kind)
    elif own := {"grpo": _grpo, "gkd": _gkd, "ppo": _ppo}.get(kind):
        own(get)


def _rewards(get: Account) -> None:
    names, models = [str(name) for name in get("reward_funcs")], get("reward_model")
    count = len(names) + len(models) + uses_gym(get)
    weights = get("reward_weights") or [1.0] * count
    files = [str(file) for file in get("external_plugins")]
    if len(weights) != count:
        last = ", with the environment last" * uses_gym(get)
        raise get.wrong(
            "reward_weights", f"has {len(weights)} weights, but there are {count} reward_funcs and models{last}"
        )
    found = []
    for name, weight in zip(names, weights, strict=False):
        if name == "soft_overlong" and weight == 1 and get("soft_cache_length"):
            get.put("algorithm.overlong_buffer", get("soft_cache_length"))
        elif reward := _reward(get, name, files):
            found.append({**reward, "label": name, "weight": _number(get, weight) * reward.get("weight", 1)})
        elif "rewards" not in get.ours:
            get.rule("reward_funcs", "unsupported", f"`{name}` is no built-in here, and is in no external_plugins")
    for model, weight in zip(models, weights[len(names) :], strict=False):
        found.append({"name": "reward_model", "args": {"model": model}, "weight": _number(get, weight)})
    get("reward_funcs")
    get.put("rewards", found)
    if uses_gym(get) and "environment" in get.native:
        get("reward_weights")
        get.put("environment.args.reward_weight", _number(get, weights[-1]))


def uses_gym(get: Account) -> bool:
    """Whether an environment's total is one of the rewards."""
    asked = get.peek("use_gym_env")
    return bool(get.peek("gym_env")) if asked is None else asked


def _number(get: Account, weight: Any) -> float:
    try:
        return float(weight)
    except (TypeError, ValueError):
        raise get.wrong("reward_weights", f"holds {weight!r:.40}, which is not a number") from None


def _reward(get: Account, name: str, files: list[str]) -> dict[str, Any] | None:
    texts = {file: read_text(Path(file)) for file in files if Path(file).expanduser().is_file()}
    owner = next((file for file, text in texts.items() if f"orms['{name}']" in text.replace('"', "'")), None)
    match None if owner else name:
        case "accuracy":
            return {"name": "math"}
        case "format":
            return {"name": "format", "args": {"answer_tags": True}}
        case "react_format":
            return {"name": "regex", "args": {"pattern": r"(?s)^Action:.*Action Input:"}}
        case "repetition":
            return {"name": name, "args": {"n": get("repetition_n_grams")}, "weight": -get("repetition_max_penalty")}
        case "cosine":
            ends = {it: [get(f"cosine_{end}_len_value_{it}") for end in ("min", "max")] for it in ("correct", "wrong")}
            return {"name": name, "args": ends}
    if not files or (not owner and name in ("math", "toolbench", "soft_overlong")):
        return None
    return {"name": f"{owner or files[-1]}:{name}", "args": {"max_completion_length": get("max_completion_length")}}


def _grpo(get: Account) -> None:
    loss, average = _LOSSES.get(get("loss_type"), _LOSSES["grpo"])
    if get("loss_type") not in (None, *_LOSSES):
        get.rule("loss_type", "unsupported", f"the losses here are {', '.join(_LOSSES)}")
    get.put("algorithm.average", average)
    level = get("importance_sampling_level")
    if level == "sequence" and loss == "clip":
        loss = "gspo"
    elif level != "token":
        get.rule("importance_sampling_level", "unsupported", f"there is no {level} form of {loss} here")
    get("loss_type")
    get.put("algorithm.loss", loss)
    if loss == "sapo":
        get.put("algorithm.tau_positive", get("tau_pos"))
        get.put("algorithm.tau_negative", get("tau_neg"))
    else:
        get.put("algorithm.cap" if loss == "cispo" else "algorithm.clip_high", get("epsilon_high") or get("epsilon"))
    if loss in ("clip", "gspo"):
        get.put("algorithm.clip_low", get("epsilon"))
    if (pair := (get("advantage_estimator"), get("scale_rewards"))) not in _ADVANTAGES:
        choices = ", ".join(" with ".join(it) for it in _ADVANTAGES)
        blamed = "scale_rewards" if pair[0] == "grpo" else "advantage_estimator"
        get.rule(blamed, "unsupported", f"the pairs of advantage_estimator and scale_rewards here are {choices}")
    get.put("algorithm.advantage", _ADVANTAGES.get(pair))
    get.put("algorithm.kl", 0.04 if get("beta") is None else get("beta"))
    if (mode := get("rollout_importance_sampling_mode")) in _CORRECTIONS:
        get.put("algorithm.correction", _CORRECTIONS[mode][0])
        get.put("algorithm.correction_level", _CORRECTIONS[mode][1])
        get.put("algorithm.correction_cap", get("rollout_importance_sampling_threshold"))
    elif mode == "none":
        get.put("algorithm.correction", None)
    else:
        get.rule("rollout_importance_sampling_mode", "unsupported", f"the modes here are {', '.join(_CORRECTIONS)}")
    dynamic = get("dynamic_sample")
    get.put("algorithm.dynamic_sampling", dynamic)
    if dynamic:
        get.put("algorithm.redraws", get("max_resample_times"))
    if "teacher" in get.native:
        get.put("algorithm.teacher_weight", get("teacher_kl_coef"))


def _dpo(get: Account, kind: str) -> None:
    loss = "simpo" if kind == "simpo" else get("loss_type") or "sigmoid"
    if kind == "dpo" and loss not in ("sigmoid", "ipo"):
        get.rule("loss_type", "unsupported", "the losses here are sigmoid and ipo")
        loss = "sigmoid"
    get.put("algorithm.loss", loss)
    get.put("algorithm.beta", get("beta") or (2.0 if kind == "simpo" else 0.1))
    get.put("algorithm.sft_weight", get("cpo_alpha" if kind == "simpo" else "rpo_alpha"))
    if kind == "simpo":
        get.put("algorithm.margin", get("simpo_gamma"))


def _ppo(get: Account) -> None:
    """Its critic starts as the reward model, and trains as the policy does."""
    keys = {"kl": "kl_coef", "clip_low": "cliprange", "clip_high": "cliprange", "value_clip": "cliprange_value"}
    for ours, theirs in (keys | {"gamma": "gamma", "lam": "lam", "epochs": "num_ppo_epochs"}).items():
        get.put(f"algorithm.{ours}", get(theirs))
    get.put("critic.model", next(iter(get("reward_model")), None))
    get.put("critic.optimizer", dict(get.native["optimizer"]))
    get.put("critic.lora", get.native.get("train", {}).get("lora"))


def _gkd(get: Account) -> None:
    get.put("algorithm.beta", get("beta"))
    share = get("lmbda")
    get.put("algorithm.on_policy", share)
    if share < 1:
        get.put("algorithm.sft_weight", get("sft_alpha"))
    # In ms-swift, the loss is a mean over the tokens of each micro-batch.
    get.put("algorithm.average", "sequence" if get("micro_batch_size") == 1 else "token")
    top_k = get("gkd_logits_topk") or None
    get.put("teacher.top_k", top_k)
    get.put("algorithm.renormalize", bool(get.ours.get("teacher.top_k", top_k)))


def optimizer(get: Account) -> None:
    if (tuner := get("tuner_type")) not in ("full", "lora"):
        get.rule("tuner_type", "unsupported", "use full or lora")
    get.put("train.lora", None if tuner == "full" else {})
    if tuner != "full":
        get.put("train.lora.rank", get("lora_rank"))
        get.put("train.lora.alpha", get("lora_alpha"))
        get.put("train.lora.targets", get("target_modules") or None)
    default_lr = 1e-5 if tuner == "full" else 1e-4
    peak = default_lr if get("lr") is None else get("lr")
    get.put("optimizer.lr", peak)
    if (style := get("lr_decay_style")) not in ("constant", "linear", "cosine"):
        get.rule("lr_decay_style", "unsupported", "use constant, linear or cosine")
        style = "cosine"
    level = get("min_lr") == peak  # Then it stays level under another optimizer.lr too.
    get.put("optimizer.schedule", "constant" if level else style)
    if not level and style != "constant":
        get.put("optimizer.min_lr", get("min_lr"))
    get.put("optimizer.warmup", get("lr_warmup_fraction"))
    get.put("optimizer.weight_decay", get("weight_decay"))
    get.put("optimizer.betas", [get("adam_beta1"), get("adam_beta2")])
    get.put("optimizer.eps", get("adam_eps"))
    clip = get("clip_grad")
    get.put("optimizer.max_grad_norm", clip)
    get.native["optimizer"]["max_grad_norm"] = clip or None
