"""ms-swift's keys, how their values are read, and the account of what became of each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from treadle.config.checks import Config
from treadle.config.roles import RolloutConfig, TeacherConfig, TrainConfig
from treadle.config.section import Section
from treadle.config.yaml_text import Key, Origins
from treadle.errors import InputError, suggest

# Those that are mapped, with their defaults there. A value is read as the type of its default, or as the type given.
DEFAULTS: dict[str, Any] = {
    "rlhf_type": "sft",
    "model": str,
    "output_dir": str,
    "seed": 42,
    "bf16": bool,
    "fp16": bool,
    "torch_dtype": str,
    # Data
    "dataset": list,
    "data_seed": 42,
    "columns": dict,
    "system": str,
    "enable_thinking": bool,
    "max_length": int,
    "val_dataset": list,
    "split_dataset_ratio": 0.0,
    "eval_steps": int,
    "loss_scale": str,
    # Images
    "max_pixels": int,
    "freeze_vit": True,
    "freeze_aligner": True,
    # Batches and sampling
    "num_train_epochs": float,
    "train_iters": int,
    "micro_batch_size": 1,
    "global_batch_size": 16,
    "per_device_train_batch_size": int,
    "gradient_accumulation_steps": int,
    "generation_batch_size": int,
    "steps_per_generation": int,
    "num_generations": 8,
    "max_completion_length": 512,
    "temperature": 0.9,
    "top_p": 1.0,
    "top_k": -1,
    "stop_words": list,
    "multi_turn_scheduler": str,
    "gym_env": str,
    "use_gym_env": bool,
    "max_turns": int,
    # Rewards
    "external_plugins": list,
    "reward_funcs": list,
    "reward_weights": list,
    "reward_model": list,
    "cosine_max_len_value_correct": 0.5,
    "cosine_min_len_value_correct": 1.0,
    "cosine_max_len_value_wrong": 0.0,
    "cosine_min_len_value_wrong": -0.5,
    "repetition_n_grams": 3,
    "repetition_max_penalty": -1.0,
    "soft_cache_length": int,
    # Algorithms
    "beta": float,
    "loss_type": str,
    "epsilon": 0.2,
    "epsilon_high": float,
    "tau_pos": 1.0,
    "tau_neg": 1.05,
    "advantage_estimator": "grpo",
    "scale_rewards": "group",
    "importance_sampling_level": "token",
    "rollout_importance_sampling_mode": "none",
    "rollout_importance_sampling_threshold": 2.0,
    "dynamic_sample": False,
    "max_resample_times": 3,
    "overlong_filter": False,
    "router_replay_mode": "disabled",
    "teacher_model": str,
    "teacher_kl_coef": 1.0,
    "gkd_logits_topk": 0,
    "lmbda": 0.5,
    "sft_alpha": 0.0,
    "ref_model": str,
    "rpo_alpha": 0.0,
    "cpo_alpha": 1.0,
    "simpo_gamma": 1.0,
    "kl_coef": 0.05,
    "cliprange": 0.2,
    "cliprange_value": 0.2,
    "gamma": 1.0,
    "lam": 0.95,
    "num_ppo_epochs": 4,
    "num_mini_batches": 1,
    # The optimizer
    "lr": float,
    "min_lr": 0.0,
    "lr_warmup_fraction": 0.0,
    "lr_decay_style": "cosine",
    "weight_decay": 0.1,
    "adam_beta1": 0.9,
    "adam_beta2": 0.95,
    "adam_eps": 1e-8,
    "clip_grad": 1.0,
    "tuner_type": "full",
    "lora_rank": 8,
    "lora_alpha": 32.0,
    "target_modules": list,
    # Placement
    "gpus": 0,
    "nnodes": 1,
    "colocate_groups": list,
    "sleep_level": 1,
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "context_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "recompute_granularity": "selective",
    "use_vllm": True,
    "vllm_tensor_parallel_size": 1,
    "vllm_data_parallel_size": 1,
    "vllm_gpu_memory_utilization": 0.9,
    "vllm_engine_kwargs": dict,
    # Records
    "save_steps": 500,
    "save_total_limit": int,
    "report_to": list,
}

# What its trainers on transformers call some of the keys that those on Megatron have.
SYNONYMS = {
    "learning_rate": "lr",
    "warmup_ratio": "lr_warmup_fraction",
    "lr_scheduler_type": "lr_decay_style",
    "adam_epsilon": "adam_eps",
    "max_grad_norm": "clip_grad",
    "max_steps": "train_iters",
    "train_type": "tuner_type",
}

_IDLE = {
    "the critic has its own optimizer": "vf_coef",
    "a run always writes its model, merged, as safetensors": "merge_lora save_safetensors save_only_model",
    "data is read once, at the start": "dataset_num_proc dataloader_num_workers load_from_cache_file",
    "ms-swift never evaluates on Ray. Set data.eval or data.holdout": "split_dataset_ratio val_dataset eval_steps",
    "hub ids are always Hugging Face's": "use_hf",
    "it changes only speed or memory": "padding_free sequence_parallel attention_backend cross_entropy_loss_fusion "
    "gradient_accumulation_fusion recompute_method recompute_num_layers vllm_enable_prefix_caching vllm_enable_lora "
    "offload_bridge vllm_server_pass_dataset vllm_use_async_engine "
    "vllm_enforce_eager vllm_mode deepspeed attn_impl gradient_checkpointing per_device_eval_batch_size "
    "use_liger_kernel moe_permute_fusion moe_grouped_gemm moe_shared_expert_overlap local_rollout_forward_batch_size",
    "the context is sized from the data": "vllm_max_model_len",
    "what is idle is offloaded where the plan needs its room": "offload_model offload_optimizer offload_teacher_model",
    "checkpoints are always whole, and written in the background": "no_save_optim no_save_rng async_save",
    "the same command always resumes": "finetune",
    "every step is logged, with samples and the engine's gap": "logging_steps log_completions "
    "log_rollout_offpolicy_metrics",
}
IDLE = {key: reason for reason, keys in _IDLE.items() for key in keys.split()}

# Each has one value that is what Treadle does anyway, and a reason why no other will do.
ONLY: dict[str, tuple[Any, str]] = {
    "truncation_strategy": ("delete", "a prompt that is too long is left out, never cut"),
    "lora_dropout": (0, "dropout is always off, so that the trainer's policy is the engine's"),
    "repetition_penalty": (1, "samples always come from the policy that is trained"),
    "kl_in_reward": (False, "the KL term is always in the loss"),
    "num_iterations": (1, "no sample is trained on twice"),
    "async_generate": (False, "use rollout.staleness"),
    "sync_ref_model": (False, "the reference is always the starting model"),
    "seq_kd": (False, "the teacher never generates"),
    "freeze_llm": (False, "the text model always trains"),
    "packing": (False, "rows are always packed, but a batch counts rows and never packs. Raise the batch size instead"),
    "label_smoothing": (0, "dpo's labels are never smoothed"),
    "whiten_rewards": (False, "only advantages are whitened"),
}


ROLES: dict[str, type[Section]] = {
    "train": TrainConfig,
    "rollout": RolloutConfig,
    "teacher": TeacherConfig,
    "ref": Section,
}
Verdict = Literal["mapped", "no effect", "unsupported"]
_LENIENT = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


@dataclass(frozen=True)
class Entry:
    key: str
    verdict: Verdict
    detail: str
    place: str


def is_theirs(key: Key) -> bool:
    """Whether an override names a key of ms-swift's, and so applies before converting. Treadle's apply afterwards."""
    if key[0] in ROLES and len(key) > 1:
        return key[1] not in ROLES[key[0]].model_fields
    return key[0] not in Config.model_fields


def is_their_config(values: Mapping[str, Any]) -> bool:
    """One for SFT has no `rlhf_type`."""
    theirs = values.keys() & {*DEFAULTS, *SYNONYMS} - Config.model_fields.keys()
    ours = values.keys() & {"data", "rewards", "algorithm"}
    return "rlhf_type" in values or ("dataset" in theirs and len(theirs) > 1 and not ours)


def require_support(account: list[Entry]) -> None:
    if refused := [entry for entry in account if entry.verdict == "unsupported"]:
        lines = [f"{it.place and f'{it.place}: '}{it.key} is unsupported: {it.detail}." for it in refused]
        raise InputError("\n".join([*lines, f"To train without a key, add an override such as {refused[0].key}=null."]))


class Account:
    """`ours` are the overrides that will be applied to the result, by their dotted keys."""

    def __init__(self, values: Mapping[str, Any], origins: Origins, ours: Mapping[str, Any]) -> None:
        self.ours = ours
        self.native: dict[str, Any] = {}
        self.origins: Origins = {(): origins[()]} if () in origins else {}
        self._places = origins
        self._given: dict[Key, Any] = {(key,): value for key, value in values.items() if key not in ROLES}
        for role in ROLES:
            block = values.get(role) or {}
            if not isinstance(block, Mapping):
                raise self._error((role,), "should be a mapping of keys")
            self._given |= {(role, key): value for key, value in block.items()}
        self._given = {tuple(map(str, key)): value for key, value in self._given.items() if value is not None}
        self._verdicts: dict[Key, tuple[Verdict, str]] = {}
        self._targets: dict[Key, list[str]] = {}
        self._read: list[Key] = []  # Since the last `put`.

    def __call__(self, name: str, role: str = "train") -> Any:
        """Read a key: the role's own value, else the shared one, else the default. The next `put` is its target."""
        default = DEFAULTS[name]
        kind, default = (default, None) if isinstance(default, type) else (type(default), default)
        if (key := self._find(name, role)) is None:
            return [] if kind is list else default
        self._read.append(key)
        value = self._given[key]
        try:
            return TypeAdapter(kind, config=_LENIENT).validate_python(
                [value] if kind is list and not isinstance(value, list) else value
            )
        except ValidationError as error:
            raise self._error(key, f"is {value!r:.80}, but {error.errors()[0]['msg'].removeprefix('Input ')}") from None

    def peek(self, name: str) -> Any:
        """Read a key, without making the next `put` its target."""
        read = list(self._read)
        value, self._read = self(name), read
        return value

    def put(self, target: str, value: Any) -> None:
        *above, last = path = tuple(target.split("."))
        for key in self._read:
            self._targets.setdefault(key, []).append(target)
            self.origins[path] = f"{self._places.get(key, 'the config')} ({'.'.join(key)})"
        self._read = []
        if value is not None:
            section = self.native
            for name in above:
                section = section.setdefault(name, {})
            section[last] = value

    def rule(self, name: str, verdict: Verdict, detail: str, role: str = "train") -> None:
        key = self._find(name, role) or (name,)
        self._verdicts[key] = (verdict, detail)
        self._read = [other for other in self._read if other != key]

    def rule_if_given(self, name: str, verdict: Verdict, detail: str) -> None:
        if self._find(name, "train"):
            self.rule(name, verdict, detail)

    def wrong(self, name: str, problem: str, role: str = "train") -> InputError:
        return self._error(self._find(name, role) or (name,), problem)

    def overridden(self, name: str, role: str) -> bool:
        return self._places.get(self._find(name, role) or (), "").startswith("the override")

    def entries(self) -> Iterator[Entry]:
        for key in self._given | self._verdicts:
            yield Entry(".".join(key), *self._verdict(key), self._places.get(key, self._places.get((), "")))

    def _verdict(self, key: Key) -> tuple[Verdict, str]:
        name = key[-1]
        if key in self._verdicts:
            return self._verdicts[key]
        if key in self._targets:
            return "mapped", ", ".join(dict.fromkeys(self._targets[key]))
        if name in IDLE or SYNONYMS.get(name, name) in DEFAULTS:
            return "no effect", IDLE.get(name, "nothing in this run reads it there")
        if name in ONLY:
            value, reason = ONLY[name]
            matches = str(self._given[key]).lower() in _spellings(value)
            return "no effect" if matches else "unsupported", reason
        advice = suggest(name, [*DEFAULTS, *IDLE, *ONLY, *Config.model_fields])
        hint = f"{advice} " if advice.endswith("?") else ""
        return "unsupported", f"{hint}Treadle does not know it, and it may change the result"

    def _find(self, name: str, role: str) -> Key | None:
        names = [name, *(other for other, same in SYNONYMS.items() if same == name)]
        return next((key for it in names for key in ((role, it), (it,)) if key in self._given), None)

    def _error(self, key: Key, problem: str) -> InputError:
        place = self._places.get(key, self._places.get(()))
        return InputError(f"{f'{place}: ' if place else ''}{'.'.join(key)} {problem}.")


def _spellings(value: Any) -> set[str]:
    return {str(value).lower(), f"{value}.0"}
