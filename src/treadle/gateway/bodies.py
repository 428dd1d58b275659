"""The schemas of request bodies. A parameter that would be ignored and could matter is refused."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, field_validator, model_validator

from treadle.records import Message

MAX_CHOICES = 128
# Accepted only at the value that changes nothing.
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "echo": False,
    "best_of": 1,
}
_HARMLESS = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
Stop = Annotated[str, Field(min_length=1, max_length=256)]


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=1, le=2**30)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[list[Stop], BeforeValidator(lambda it: [it] if isinstance(it, str) else it)] = Field(
        [], max_length=16
    )
    stream: bool = False
    stream_options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_parameters(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {k: v for k, v in given.items() if v is not None and k not in _HARMLESS and v != _NEUTRAL.get(k)}
        if "max_completion_tokens" in kept:
            kept["max_tokens"] = kept.pop("max_completion_tokens")
        return kept

    @field_validator("temperature")
    @classmethod
    def _greedy_when_tiny(cls, temperature: float) -> float:
        return 0 if temperature < 1e-4 else temperature  # Dividing by it would overflow.

    @property
    def alternatives(self) -> int | None:
        """How many top log-probabilities to list for each token. None asks for no log-probabilities at all."""
        raise NotImplementedError


class TextBody(RequestBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: int | None = Field(None, ge=0, le=20)

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    @model_validator(mode="after")
    def _few_enough(self) -> Self:
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ValueError(f"A request can have at most {MAX_CHOICES} choices")
        return self


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = {}

    def as_object(self) -> Any:
        """Templates want an object, and the API has it as text."""
        try:
            return json.loads(self.arguments or "{}") if isinstance(self.arguments, str) else self.arguments
        except (ValueError, RecursionError):
            return self.arguments


class _Call(BaseModel):
    id: str = ""
    function: _Function


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None

    def plain(self) -> Message:
        message = self.model_dump(exclude_none=True, exclude={"tool_calls"})
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = (
            "".join(part.text for part in self.content) if isinstance(self.content, list) else self.content or ""
        )
        for call in self.tool_calls or ():
            function = {"name": call.function.name, "arguments": call.function.as_object()}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message


class _Named(BaseModel):
    type: Literal["function"]
    function: _Function


class ChatBody(RequestBody):
    messages: list[_Message] = Field(min_length=1)
    tools: list[dict[str, Any]] = []  # As they came, since the template prints them.
    tool_choice: Literal["auto", "none", "required"] | _Named = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    @model_validator(mode="after")
    def _names_a_tool(self) -> Self:
        names = [_Named.model_validate(tool).function.name for tool in self.tools]
        choice = self.tool_choice
        if (choice == "required" and not names) or (isinstance(choice, _Named) and choice.function.name not in names):
            raise ValueError("tool_choice asks for a tool that is not in tools")
        return self
