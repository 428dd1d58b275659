"""The keys under `algorithm`, and the combinations of them that make no sense."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from treadle.config.rollout import Code, reference_to
from treadle.config.section import KeyProblem, Section, Share
from treadle.errors import suggest

Fraction = Annotated[float, Field(ge=0, le=1)]
NAMES = {"grpo", "gkd", "ppo", "sft", "dpo", "reward_model"}  # `register_algorithm` adds to them.
PAIRWISE_LOSSES = ("sigmoid", "ipo", "simpo")
OF_PPO = {"gamma", "lam", "value_clip", "whiten", "epochs"}
_OF_GKD = {"beta", "on_policy", "sft_weight", "renormalize"}
_OF_BOTH = {"name", "average", "overlong_filter", "router_replay"}
# Each of these keys is read only if another has one of some values, or is set at all.
_ONLY_WITH: dict[str, tuple[str, tuple[str, ...]]] = {
    **dict.fromkeys(("clip_low", "clip_high", "dual_clip"), ("loss", ("clip", "gspo"))),
    "cap": ("loss", ("cispo",)),
    **dict.fromkeys(("tau_positive", "tau_negative"), ("loss", ("sapo",))),
    **dict.fromkeys(("correction_cap", "correction_level"), ("correction", ("auto", "truncate", "mask"))),
    "margin": ("loss", ("simpo",)),
    "kl_estimator": ("kl", ()),
    "redraws": ("dynamic_sampling", ()),
}


def unknown_name(name: str) -> str:
    return f"is `{name}`. {suggest(name, NAMES)} Name your own as file.py:Class."


class AlgorithmConfig(Section):
    name: Code = "grpo"
    """`grpo`, `ppo`, `gkd`, `sft`, `dpo`, `reward_model`, or your own: `file.py:Class`, a name or the class itself."""
    args: dict[str, Any] = {}
    """Arguments for your own algorithm's constructor."""
    advantage: Literal["grpo", "dr_grpo", "rloo", "reinforce_pp"] = "grpo"
    """How rewards become advantages."""
    credit: Literal["episode", "turn"] = "episode"
    """With `turn`, which `ppo` sets, each turn's advantage comes from the rewards from that turn on."""
    loss: Literal["clip", "gspo", "cispo", "sapo", "sigmoid", "ipo", "simpo"] = "clip"
    """The loss of one token. The last three are `dpo`'s losses of a pair, and its default is `sigmoid`."""
    average: Literal["token", "sequence", "constant"] = "token"
    """How token losses are averaged."""
    clip_low: Share = 0.2
    """The ratio to the old policy is clipped from below at 1 minus this."""
    clip_high: PositiveFloat = 0.2
    """The ratio is clipped from above at 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Where the advantage is negative, the ratio counts as at most this."""
    cap: PositiveFloat = 5.0
    """The most that `cispo` weighs a token by."""
    tau_positive: PositiveFloat = 1.0
    """How sharp `sapo`'s gate is where the advantage is positive."""
    tau_negative: PositiveFloat = 1.05
    """And elsewhere."""
    kl: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the starting model. Without LoRA, that loads a frozen copy."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """How it is estimated from the sampled tokens."""
    entropy_bonus: NonNegativeFloat = 0.0
    """Each token's entropy, times this, is taken off its loss."""
    correction: Literal["auto", "none", "truncate", "mask"] = "auto"
    """Weighs the loss by the trainer's probability over the engine's. `auto` is `truncate` with staleness."""
    correction_cap: PositiveFloat = 2.0
    """Above this, that weight is held (`truncate`) or is 0 (`mask`)."""
    correction_level: Literal["token", "product", "geometric"] = "token"
    """Each token's own weight, or their product or geometric mean over the completion."""
    dynamic_sampling: bool = False
    """Drop flat groups, and draw other prompts in their place."""
    redraws: NonNegativeInt = 3
    """How many times a step may do that. Flat groups fill any places that are left."""
    overlong_buffer: NonNegativeInt = 0
    """Over this many last tokens before `sampling.max_tokens`, a penalty grows from 0 to 1."""
    overlong_filter: bool = False
    """Leave completions that were cut off out of the loss. Their rewards still count in their group."""
    teacher_weight: NonNegativeFloat = 1.0
    """With a teacher, this times its log-ratio to the policy is added to each token's advantage."""
    gamma: Fraction = 1.0
    """The discount from one turn to the next, with `credit: turn`. For `ppo`, from one token to the next."""
    lam: Fraction = 0.95
    """For `ppo`: GAE's lambda. With 1, an advantage is the whole return less the value."""
    value_clip: PositiveFloat | None = 0.2
    """For `ppo`: how far a step's updates may move a value from the old one. `null` turns that off."""
    whiten: bool = True
    """For `ppo`: give the advantages of a step's tokens a mean of 0 and a standard deviation of 1."""
    epochs: PositiveInt = 1
    """For `ppo`: passes over a step's samples, each in `batch.updates` optimizer steps."""
    margin: NonNegativeFloat = 0.5
    """For `simpo`: by how much the chosen reply's reward should lead."""
    beta: NonNegativeFloat = 0.5
    """For `gkd`, from 0, KL(teacher, student), to 1, KL(student, teacher). For `dpo` its scale, by default 0.1."""
    on_policy: Fraction = 1.0
    """For `gkd`: the share of steps whose completions the student samples. The others use the data's responses."""
    sft_weight: NonNegativeFloat = 0.0
    """For `gkd`: the weight of the cross-entropy on those responses. For `dpo`, on the chosen replies."""
    renormalize: bool = False
    """For `gkd`: scale both sides to sum to 1 over `teacher.top_k`, in place of a bucket for all other tokens."""
    router_replay: Literal["none", "r2", "r3"] = "none"
    """Train a mixture of experts on the experts that the trainer's old policy (`r2`) or the engine (`r3`) chose."""

    @model_validator(mode="before")
    @classmethod
    def _as_people_write_it(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(replay := given.get("router_replay"), str):
            return given | {"router_replay": replay.lower()}
        return {"name": given} if isinstance(given, str | type) else given

    @property
    def reference(self) -> str:
        """`name` as text, even when it is a class."""
        return reference_to(self.name)

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        for key in self.changed():
            if self.name == "grpo" and key == "gamma":
                if self.credit != "turn":
                    raise KeyProblem(key, "has no effect on grpo unless algorithm.credit is turn.")
                continue
            if (self.name == "gkd" and key not in _OF_GKD | _OF_BOTH) or (
                self.name == "grpo" and key in {*_OF_GKD, *OF_PPO, "args"}
            ):
                raise KeyProblem(key, f"has no effect on {self.name}, which algorithm.name is.")
            other, values = _ONLY_WITH.get(key, (None, ()))
            if other and not (getattr(self, other) in values if values else getattr(self, other)):
                raise KeyProblem(key, f"has no effect unless algorithm.{other} is {' or '.join(values) or 'set'}.")
        if self.name == "grpo" and self.loss in PAIRWISE_LOSSES:
            raise KeyProblem("loss", f"is {self.loss}, which is for algorithm.name: dpo.")
        if self.name == "gkd" and self.beta > 1:
            raise KeyProblem("beta", f"is {self.beta:g}, but for gkd should be less than or equal to 1.")
        if self.sft_weight and self.on_policy == 1 and self.name != "dpo":
            raise KeyProblem("sft_weight", "is for the data's responses, but with algorithm.on_policy 1 none is used.")
        if self.on_policy == 0 and self.router_replay == "r3":
            raise KeyProblem("router_replay", "is r3, but with algorithm.on_policy 0 no engine chooses experts.")
        return self
