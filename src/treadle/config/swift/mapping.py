"""From ms-swift's keys to ours. Its defaults are filled in, so that the run is the one that it would have made."""

import math
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from treadle.config.swift import recipe
from treadle.config.swift.account import Account, Entry
from treadle.config.yaml_text import Origins
from treadle.system.files import read_text

_DEGREES = {
    "tensor": "tensor_model_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "context": "context_parallel_size",
    "expert": "expert_model_parallel_size",
}
_COLUMNS = {"query": "prompt", "messages": "prompt", "solution": "answer", "response": "response"}
_OF_PAIRS = {"response": "chosen", "rejected_response": "rejected"}
_SCHEDULERS = ("gym_scheduler", "math_tip_trick", "thinking_tips_scheduler")
_ON_POLICY = ("grpo", "gkd", "ppo")
_ALGORITHMS = {name: name for name in (*_ON_POLICY, "sft", "dpo")} | {"simpo": "dpo", "rm": "reward_model"}


def convert(
    values: Mapping[str, Any], origins: Origins, ours: Mapping[str, Any]
) -> tuple[dict[str, Any], Origins, list[Entry]]:
    get = Account(values, origins, ours)
    if (kind := get("rlhf_type")) not in _ALGORITHMS:
        raise get.wrong("rlhf_type", f"is {kind}, but must be one of {', '.join(_ALGORITHMS)}")
    get.put("algorithm.name", _ALGORITHMS[kind])
    for key in ("model", "output_dir", "seed"):
        get.put(key, get(key))
    get.put("precision", {True: "bf16", False: "fp32"}.get(get("bf16")))
    get.put("precision", "fp16" if get("fp16") else None)
    get.put(
        "precision", {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}.get(dtype := get("torch_dtype"), dtype)
    )
    _data(get, kind)
    _images(get)
    _batches(get, kind)
    if kind in _ON_POLICY:
        _sampling(get)
        _episodes(get)
        _teacher(get)
        get.put("algorithm.overlong_filter", get("overlong_filter"))
        get.put("algorithm.router_replay", get("router_replay_mode").replace("disabled", "none"))
    recipe.optimizer(get)
    recipe.algorithm(get, kind)
    _reference(get)
    _placement(get, kind in _ON_POLICY)
    _records(get)
    if kind not in ("grpo", "gkd"):
        _evaluation(get)
    return get.native, get.origins, list(get.entries())


def _data(get: Account, kind: str) -> None:
    sources = get("dataset")
    get.put("data.train", sources[0] if len(sources) == 1 else sources or None)
    get.put("data.seed", get("data_seed"))
    get.put("data.max_prompt_tokens" if kind in _ON_POLICY else "data.max_length", get("max_length"))
    usual = "default" if kind == "sft" else "last_round"
    if (scale := get("loss_scale")) is not None:
        get.rule("loss_scale", "no effect" if scale == usual else "unsupported", "every token of a reply trains alike")
    columns = _COLUMNS | (_OF_PAIRS if kind not in (*_ON_POLICY, "sft") else {})
    get.put("data.template.enable_thinking", get("enable_thinking"))
    for source, target in (get("columns") or {}).items():
        if str(target) in columns:
            get("columns")
            get.put(f"data.columns.{columns[target]}", source)
        else:
            get.rule("columns", "unsupported", f"a column can be renamed only to {', '.join(columns)}")
    system = get("system") or ""
    if not system.endswith(".txt"):
        get.put("data.system", system.replace("\\n", "\n") or None)
    elif Path(system).expanduser().is_file():
        get.put("data.system", read_text(Path(system)))
    elif "data.system" in get.ours:
        get.put("data.system", None)
    else:
        get.rule("system", "unsupported", f"there is no file {system}. Give the text as data.system=...")


def _evaluation(get: Account) -> None:
    get.put("data.eval", get("val_dataset") or None)
    if "eval" not in get.native["data"]:
        get.put("data.holdout", get("split_dataset_ratio") or None)
    if get.native["data"].keys() & {"eval", "holdout"}:
        get.put("eval.every", get("eval_steps") or get.native["checkpoint"]["every"])


def _images(get: Account) -> None:
    pixels = get("max_pixels") or 0
    get.put("data.image.max_pixels", pixels if pixels > 0 else None)
    frozen = {name: get(name) for name in ("freeze_vit", "freeze_aligner")}
    trains = not any(frozen.values())
    if not (trains or all(frozen.values()) or "train.vision" in get.ours):
        thawed = min(frozen, key=frozen.__getitem__)
        get.rule(thawed, "unsupported", "freeze_vit and freeze_aligner must agree: tower and projector train together")
    get.put("train.vision", "train" if trains else None)


def _batches(get: Account, kind: str) -> None:
    """In ms-swift, every size counts completions, and a step is an optimizer step. In Treadle, a step is a rollout."""
    local = ("per_device_train_batch_size", "gradient_accumulation_steps")
    for name in ("global_batch_size", *local, "generation_batch_size", "steps_per_generation", "num_generations"):
        size = get(name)
        if size is not None and size < 1:
            raise get.wrong(name, f"is {size}, but must be at least 1")
    each = get("global_batch_size")
    if accumulation := get(local[1]):
        devices = get.ours.get("train.devices", get("gpus"))
        each = (get(local[0]) or 1) * accumulation * (devices if isinstance(devices, int) and devices else 1)
    samples = get("num_generations") if kind == "grpo" else 1
    total = get("generation_batch_size") or each * (get("steps_per_generation") or 1)
    updates = get("steps_per_generation") or total // each
    if total != each * updates:
        raise get.wrong("generation_batch_size", f"is {total}, but must be global_batch_size x steps_per_generation")
    if total % samples:
        raise get.wrong("num_generations", f"is {samples}, which does not divide a rollout's {total} completions")
    parts = get("num_mini_batches") if kind == "ppo" else updates
    get.put("batch", {"prompts": total // samples, "samples": samples, "updates": parts})
    if kind != "gkd":
        get.rule_if_given("micro_batch_size", "no effect", "micro-batches are sized in tokens, and change no result")
    if kind != "grpo":
        get.rule_if_given("num_generations", "no effect", f"{kind} takes each prompt once")
    if epochs := get("num_train_epochs"):
        get.put("epochs", epochs)
    elif get("train_iters") or get.ours.keys() & {"steps", "epochs"}:
        get.put("steps", math.ceil((get("train_iters") or 1) / updates))
    else:
        raise get.wrong("num_train_epochs", "or train_iters must be set")


def _sampling(get: Account) -> None:
    get.put("sampling.max_tokens", get("max_completion_length"))
    get.put("sampling.temperature", get("temperature"))
    get.put("sampling.top_p", get("top_p"))
    get.put("sampling.top_k", max(get("top_k"), 0) or None)
    get.put("sampling.stop", get("stop_words"))


def _episodes(get: Account) -> None:
    replaced = any(get.ours.get(entry_point) for entry_point in ("agent", "tools", "environment"))
    for name in ("multi_turn_scheduler", "gym_env"):
        if replaced:
            get.rule_if_given(name, "no effect", "an override replaces it")
    scheduler, env, plugins = map(get.peek, ("multi_turn_scheduler", "gym_env", "external_plugins"))
    if replaced:
        get.put("episode.turns", get("max_turns"))
    elif scheduler and scheduler not in _SCHEDULERS and not plugins:
        problem = f"`{scheduler}` is in no external_plugins, and Treadle has only {', '.join(_SCHEDULERS)}"
        get.rule("multi_turn_scheduler", "unsupported", problem)
    elif env and not plugins:
        get.rule("gym_env", "unsupported", f"Treadle has no `{env}`. Name its file in external_plugins")
    elif scheduler or recipe.uses_gym(get):
        get.put("environment.name", "swift")
        get.put("environment.args.plugins", [str(file) for file in get("external_plugins")] or None)
        get.put("environment.args.scheduler", get("multi_turn_scheduler"))
        get.put("environment.args.env", get("gym_env"))
        get.put("environment.args.max_turns", get("max_turns"))
        get.put("environment.args.tokenizer", get.ours.get("model", get.peek("model")))
        get("use_gym_env")
        get.put("environment.args.reward_weight", 0)  # Until the rewards say otherwise.
        get.put("episode.turns", get("max_turns"))


def _teacher(get: Account) -> None:
    if get("gpus", "teacher"):
        _engine(get, "teacher")
        get.put("teacher.model", get("model", "teacher"))
    else:
        get.put("teacher.model", get("teacher_model"))


def _reference(get: Account) -> None:
    algorithm = get.native["algorithm"]
    if algorithm.get("kl") or algorithm.get("loss") in ("sigmoid", "ipo"):
        get.put("scorers.reference.model", get("ref_model"))
        get.put("scorers.reference.devices", get("gpus", "ref") or None)


def _placement(get: Account, samples: bool) -> None:
    devices = _devices(get, "train")
    degrees = {ours: _degree(get, "train", ours, theirs, devices) for ours, theirs in _DEGREES.items()}
    # Either back end computes the same. Only Megatron has pipelines, and only the other trains a vision tower.
    lora, vision = (get.ours.get(f"train.{key}", get.native["train"].get(key)) for key in ("lora", "vision"))
    split_adapters = lora is not None and degrees["tensor"] > 1 and vision != "train"
    split_adapters &= get.native["algorithm"]["name"] != "reward_model"
    get.put("train.backend", "megatron" if degrees["pipeline"] > 1 or split_adapters else "torch")
    get.put("train.activation_checkpointing", get("recompute_granularity") == "full" or None)
    if samples:
        _engine(get, "rollout")
        get.put("rollout.sleep_level", get("sleep_level"))
    pools = get("colocate_groups")
    get.put(
        "colocate",
        [[{"ref": "reference"}.get(str(role), role) for role in it] if isinstance(it, list) else it for it in pools],
    )


def _engine(get: Account, role: str) -> None:
    devices = _devices(get, role)
    serves = get.native["algorithm"]["name"] != "ppo" and get("use_vllm", role)  # Its PPO has no engine.
    engine = get.ours.get("rollout.engine", "vllm" if serves else "builtin")
    engine = get.ours.get(f"{role}.engine", engine)
    get.put(f"{role}.engine", engine)
    if engine == "builtin" and role == "rollout":
        _degree(get, role, "tensor", "vllm_tensor_parallel_size", devices)
    if engine != "builtin":
        tensor = _degree(get, role, "tensor", "vllm_tensor_parallel_size", devices)
        _degree(get, role, "data", "vllm_data_parallel_size", devices and devices // (tensor or 1))
        get.put(f"{role}.memory", get("vllm_gpu_memory_utilization", role))
    if engine == "vllm":  # Treadle sets max_logprobs itself.
        flags = get("vllm_engine_kwargs", role) or {}
        get.put(f"{role}.args", {name: value for name, value in flags.items() if name != "max_logprobs"})


def _devices(get: Account, role: str) -> int | None:
    """Map a role's devices and nodes. Returns the number of devices if an override has changed it."""
    count = get("gpus", role) or 1
    get.put(f"{role}.devices", count)
    changed = get.ours.get(f"{role}.devices", count if get.overridden("gpus", role) else None)
    if not isinstance(changed, int):
        nodes = get("nnodes")
        get.put(f"{role}.nodes", nodes if nodes > 1 else None)
    return changed if isinstance(changed, int) else None


def _degree(get: Account, role: str, ours: str, theirs: str, devices: int | None) -> int:
    """A degree that was chosen for more devices than an override leaves is cut down to them."""
    degree = math.gcd(get(theirs, role), devices or 0)
    get.put(f"{role}.{ours}", degree)
    given = get.ours.get(f"{role}.{ours}")
    return given if isinstance(given, int) else degree


def _records(get: Account) -> None:
    get.put("checkpoint.every", math.ceil(get("save_steps") / get.native["batch"]["updates"]))
    get.put("checkpoint.keep", get("save_total_limit"))
    asked = get("report_to") or ["tensorboard"] * bool(find_spec("tensorboard"))
    get.put("log.to", [name for name in asked if name in ("tensorboard", "wandb")])
