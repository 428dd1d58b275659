"""The `args` of the rewards that a model gives: `reward_model` and `judge`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from treadle.config.roles import RoleConfig
from treadle.config.section import File, KeyProblem, OneOrMany, Text

JUDGE_KEY = "TREADLE_JUDGE_KEY"


def _api_url(url: str) -> str:
    if not (parts := re.fullmatch(r"(https?://[^\s/@?#]+)(/[^\s?#]*)?", url)):
        raise ValueError(f"should be like https://host/v1. A key goes in {JUDGE_KEY}")
    return parts[1] + ((parts[2] or "").rstrip("/").removesuffix("/chat/completions") or "/v1")


class LearnedRewardConfig(RoleConfig):
    """It is also the section of the role that holds its model."""

    model: File | None = None
    revision: Text | None = None
    trust_remote_code: bool = False
    devices: PositiveInt | None = None  # type: ignore[assignment]  # None shares the engine's.
    template: dict[str, Any] = {}
    reads: Literal["completion", "reply"] = "completion"

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if idle := set(self.changed()) & {"tensor", "expert"}:
            raise KeyProblem(min(idle), "has no effect: a reward's model is whole on each device.")
        return self

    @property
    def local(self) -> bool:
        """Whether the run loads the model."""
        return True

    @property
    def loading(self) -> tuple[object, ...]:
        """Rewards that agree on this share one role."""
        keys = ("model", "revision", "trust_remote_code", "devices", "nodes", "cache_tokens")
        return (type(self), *(getattr(self, key, None) for key in keys))


class RewardModelConfig(LearnedRewardConfig):
    model: File


_ONLY_LOCAL = {"revision", "trust_remote_code", "devices", "nodes", "template", "cache_tokens"}
_ONLY_SERVED = {"key_env", "concurrency", "request"}


class JudgeConfig(LearnedRewardConfig):
    rubric: Text
    url: Annotated[str, AfterValidator(_api_url)] | None = None
    mode: Literal["score", "rank"] = "score"
    scale: PositiveInt = 10
    columns: Annotated[tuple[Text, ...], OneOrMany] = ()
    reads: Literal["completion", "reply"] = "reply"
    max_tokens: PositiveInt = 1024
    cache_tokens: PositiveInt = 32768
    key_env: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] = JUDGE_KEY
    concurrency: PositiveInt = 16
    request: dict[str, Any] = {}

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        changed = set(self.changed())
        if not (self.model or self.url):
            raise KeyProblem("model", "is missing. Name a model to load, or the `url` of an OpenAI-compatible API.")
        if self.url and (idle := changed & _ONLY_LOCAL):
            raise KeyProblem(min(idle), "is for a judge that the run loads, but this one is at a `url`.")
        if not self.url and (idle := changed & _ONLY_SERVED):
            raise KeyProblem(min(idle), "is for a judge at a `url`, but the run loads this one.")
        if fixed := self.request.keys() & {"model", "messages", "n", "stream"}:
            raise KeyProblem(f"request.{min(fixed)}", "cannot be set: Treadle sets it.")
        return self

    @property
    def local(self) -> bool:
        return self.url is None


FREE_ARGS = {"devices", "nodes", "trust_remote_code", "key_env", "concurrency"}  # They may change at a resume.
LEARNED: dict[str, type[LearnedRewardConfig]] = {"reward_model": RewardModelConfig, "judge": JudgeConfig}
