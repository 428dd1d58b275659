"""The keys of a rollout: batches, sampling, evaluation, rewards, episodes of several turns and their gateway."""

import ipaddress
import itertools
from collections.abc import Callable, Container, Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from treadle.config.learned import LEARNED, LearnedRewardConfig
from treadle.config.roles import Url
from treadle.config.section import KeyProblem, OneOrMany, Section, Share, Text


class BatchConfig(Section):
    prompts: PositiveInt = 8
    """Prompts a step."""
    samples: PositiveInt = 8
    """Samples a prompt."""
    updates: PositiveInt = 1
    """Optimizer steps a rollout, each on its own part of the samples."""

    @model_validator(mode="after")
    def _enough_samples(self) -> Self:
        if self.updates > (total := self.prompts * self.samples):
            raise KeyProblem("updates", f"is {self.updates}, but a step has only {total} samples to split.")
        return self


class SamplingConfig(Section):
    max_tokens: PositiveInt = 256
    """The longest completion."""
    temperature: NonNegativeFloat = 1.0
    """Divides the logits, in the engine and the trainer alike."""
    top_p: Share = 1.0
    """Sample from the top tokens that together hold this much probability."""
    top_k: PositiveInt | None = None
    """Sample from the top k tokens."""
    stop: Annotated[tuple[Text, ...], OneOrMany] = ()
    """Strings that end a completion. The token that completes one is kept."""
    stop_ids: Annotated[tuple[NonNegativeInt, ...], OneOrMany] = ()
    """Token ids that end a completion, besides the model's own."""


FROM_SAMPLING = set(SamplingConfig.model_fields) - {"temperature"}  # The keys whose defaults `eval` takes from there.


class EvalConfig(SamplingConfig):
    """Sampling keys that are not given, other than the temperature, are taken from `sampling`."""

    every: NonNegativeInt = 0
    """Steps between evaluations. There is always one before the first step and one after the last."""
    samples: PositiveInt = 1
    """Samples a prompt. With several, pass@k is reported."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    generate: bool = False
    """Start an engine for evaluation, although training samples nothing. With `rewards`, `sft` and `dpo` set it."""
    pass_score: float = 1.0
    """For pass@k, a sample passes when the first reward scores it at least this."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.samples > 1 and self.temperature == 0:
            raise KeyProblem("samples", "is above 1, but greedy samples are all the same. Set eval.temperature too.")
        return self


def reference_to(code: str | Callable[..., Any]) -> str:
    """Its name as text, even when it is the function itself."""
    if isinstance(code, str):
        return code
    function = getattr(code, "func", code)  # A partial has no name of its own.
    return f"{function.__module__}:{getattr(function, '__name__', type(function).__name__)}"


Code = Annotated[Text | Callable[..., Any], PlainSerializer(reference_to, when_used="json")]


class CodeConfig(Section):
    name: Code = ""
    """Required with `args`: a built-in, or your own."""
    args: dict[str, Any] = {}
    """For a class's constructor. Of a tool, the arguments that the model neither sees nor sets."""

    @model_validator(mode="after")
    def _named(self) -> Self:
        if not self.name:
            raise KeyProblem("name", "is missing.")
        return self


CodeWithArgs = CodeConfig | Code  # In this order, since `Code` would write out anything as a name.


class EpisodeConfig(Section):
    turns: PositiveInt = 16
    """The most calls to the model in one episode."""
    tokens: PositiveInt | None = None
    """The most tokens sampled in one episode."""
    history: bool = True
    """Whether the model reads an environment's earlier steps, or only the system prompt and the last observation."""
    seconds: PositiveFloat = 300
    """The longest that an episode may take, not counting its waits for the model."""
    concurrency: PositiveInt = 256
    """The most episodes under way at once."""
    workers: PositiveInt = 2
    """Processes that share them."""
    on_failure: float | Literal["skip", "stop"] = "skip"
    """What an exception, a crash or a timeout means: that score, leaving the episode out, or stopping the run."""


class GatewayConfig(Section):
    host: Text = "127.0.0.1"
    """The address to listen on. Any but loopback needs a key, in `TREADLE_API_KEY`."""
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """0 picks one. When it is set, a run serves its model even without an agent."""
    url: Url | None = None
    """The address that agents are told to call, if that is not the one listened on."""
    max_context: PositiveInt = 32768
    """The most tokens in a prompt and its completion, where the model's own limit is not lower."""
    max_requests: PositiveInt = 1024
    """Open requests beyond this many, other than those of episodes, get a 429."""
    tool_format: Literal[
        "auto",
        "hermes",
        "qwen_xml",
        "llama3",
        "harmony",
        "glm",
        "mistral",
        "mistral_json",
        "gemma4",
        "deepseek_v3",
        "deepseek_v3_1",
        "deepseek_v4_1",
        "kimi",
    ] = "auto"
    """How the model writes a tool call. `auto` goes by its chat template."""

    @property
    def on_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"


class RewardConfig(Section):
    name: Text | Callable[..., Any]
    """A built-in, `file.py:function` or `module:function`, or a URL. From Python, also the function itself."""
    label: Text | None = None
    """Its name in the metrics, when that should not be the function's."""
    args: dict[str, Any] = {}
    """Fixed arguments for the function, or the settings of a `reward_model` or a `judge`."""
    key: Text | None = None
    """Which entry is the score, when it returns a dict. The default is `score`, or else `reward`."""
    completions: Literal["auto", "text", "messages"] = "auto"
    """What a batch function gets. `auto` is messages if the row's prompt is a list of them, but text for an `ORM`."""
    weight: float = 1.0
    """An episode's reward is the weighted sum of its scores."""
    timeout: PositiveFloat = 30.0
    """Seconds for one call, not counting its wait for a worker. For a judge at a `url`, 300 with its retries.
    For `code`, 3600."""
    workers: PositiveInt = 2
    """Processes that run this reward, each one call at a time."""
    on_failure: float | Literal["skip", "stop"] = "skip"
    """What an exception or a timeout means: that score, leaving the episode out, or stopping the run."""

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, given: Any) -> Any:
        given = {"name": given} if isinstance(given, str) or callable(given) else given
        if isinstance(given, dict) and given.get("name") == "code":
            return {"timeout": 3600, **given}  # Each test has its own limit, and a program that loops must score 0.
        if not (isinstance(given, dict) and _learned_kind(given.get("name"))):
            return given
        if not isinstance(given.get("args"), dict):
            needs = "a `rubric`, and a `model` or a `url`" if given["name"] == "judge" else "a `model`"
            raise KeyProblem("args", f"should have {needs}.")
        return {"timeout": 300, **given} if given["args"].get("url") else given

    @field_validator("args")
    @classmethod
    def _known_args(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if kind := _learned_kind(info.data.get("name")):
            kind.model_validate(args)
        return args

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        learned = self.learned
        if learned and (idle := set(self.changed()) & {"key", "completions", "workers", *["timeout"] * learned.local}):
            raise KeyProblem(
                min(idle), f"has no effect on this `{self.name}`, which is no function in a worker process."
            )
        return self

    @property
    def learned(self) -> LearnedRewardConfig | None:
        """The `args` of a `reward_model` or a `judge`. A user's function of such a name has a colon in its `name`."""
        kind = _learned_kind(self.name)
        return kind.model_validate(self.args) if kind else None

    @field_serializer("name")
    def _name_as_text(self, name: object) -> str:
        return self.reference

    @property
    def reference(self) -> str:
        """`name` as text, even when it is a function."""
        return reference_to(self.name)


def _learned_kind(name: object) -> type[LearnedRewardConfig] | None:
    return LEARNED.get(name) if isinstance(name, str) else None


def labels_of(rewards: Iterable[RewardConfig]) -> list[str]:
    """Each reward's name in the metrics."""
    labels: list[str] = []
    for reward in rewards:
        own = "http" if "://" in reward.reference else reward.reference.rpartition(":")[2].strip("<>")
        labels.append(numbered(reward.label or own, labels))
    return labels


def numbered(name: str, taken: Container[str]) -> str:
    """The name or, if that is taken, the first free one with a number."""
    return next(it for n in itertools.count(1) if (it := name if n == 1 else f"{name}_{n}") not in taken)
