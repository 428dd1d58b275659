"""The schemas of request bodies. A parameter that would be ignored and could matter is refused."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from treadle.chat.messages import normal_message, normal_tool, text_of
from treadle.errors import InputError
from treadle.records import Message
from treadle.system.files import MAX_DEPTH

MAX_CHOICES = 128
MAX_MESSAGES = 4096  # Some templates take time with the square of this.
MAX_VALUES = 100_000  # In a body, apart from its `prompt`.
# Counted in the raw body, these bound what parsing it can cost. JSON inside text may spell a bracket as an escape.
_COUNTED = {"commas": ([b","], 2_100_000), "brackets and colons": ([b"[", b"{", b":", rb"\u005", rb"\u007"], 500_000)}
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
_AT_MOST = f"A request can have {MAX_MESSAGES:,} messages."
Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # An error for each of a million items would take gigabytes.
Stop = Annotated[str, Field(min_length=1, max_length=256)]


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=1, le=2**30)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[Many[Stop], BeforeValidator(lambda it: [it] if isinstance(it, str) else it)] = Field(
        [], max_length=16
    )
    stream: bool = False
    stream_options: dict[str, Any] = {}

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        for name, (marks, limit) in _COUNTED.items():
            if sum(map(raw.count, marks)) > limit:
                raise InputError(f"The body has more {name} than the limit of {limit:,}. {_AT_MOST}")
        try:
            given = from_json(raw)
        except ValueError as error:
            raise InputError(f"The body: Invalid JSON: {error}.") from None
        if isinstance(given, dict):
            _check_size({**given, "prompt": None})
        return cls.model_validate(given)

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_parameters(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {k: v for k, v in given.items() if v is not None and k not in _HARMLESS and v != _NEUTRAL.get(k)}
        if "max_completion_tokens" in kept:
            kept["max_tokens"] = kept.pop("max_completion_tokens")
        others = [key for key in kept if key not in cls.model_fields][1:]  # The first is enough to refuse it.
        return {key: kept[key] for key in kept.keys() - others}

    @field_validator("temperature")
    @classmethod
    def _greedy_when_tiny(cls, temperature: float) -> float:
        return 0 if temperature < 1e-4 else temperature  # Dividing by it would overflow.

    @property
    def alternatives(self) -> int | None:
        """How many top log-probabilities to list for each token. None asks for no log-probabilities at all."""
        raise NotImplementedError


class TextBody(RequestBody):
    prompt: str | Many[StrictInt] | Many[str] | Many[Many[StrictInt]]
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


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Url(BaseModel):
    url: str


class _Image(BaseModel):
    type: Literal["image_url"]
    image_url: _Url


class _Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # A template may read any key, as it can in a data file's messages.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Many[Annotated[_Text | _Image, Field(discriminator="type")]] | None = None
    tool_calls: Many[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    reasoning_content: str | None = None

    def normal(self) -> Message:
        message = self.model_dump()
        if isinstance(self.content, list) and all(isinstance(part, _Text) for part in self.content):
            message["content"] = text_of(message["content"])
        return normal_message(message)


class _Named(BaseModel):
    type: Literal["function"]
    function: _Function


class ChatBody(RequestBody):
    messages: Many[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Many[dict[str, Any]] = []  # As they came, since the template prints them.
    tool_choice: Literal["auto", "none", "required"] | _Named = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else None

    def normal_messages(self) -> list[Message]:
        messages = [message.normal() for message in self.messages]
        _check_size([messages, list(map(normal_tool, self.tools))])  # Again, with the JSON that was inside text.
        return messages

    @model_validator(mode="after")
    def _names_a_tool(self) -> Self:
        names = [_Named.model_validate(tool).function.name for tool in self.tools]
        choice = self.tool_choice
        if (choice == "required" and not names) or (isinstance(choice, _Named) and choice.function.name not in names):
            raise ValueError("tool_choice asks for a tool that is not in tools")
        return self


def _check_size(value: Any) -> None:
    level, count = [value], 0
    for _ in range(MAX_DEPTH):
        containers = [it for it in level if isinstance(it, dict | list)]
        count += sum(map(len, containers))
        if count > MAX_VALUES:
            raise InputError(f"The body holds more than the limit of {MAX_VALUES:,} values. {_AT_MOST}")
        level = [inner for it in containers for inner in (it.values() if isinstance(it, dict) else it)]
        if not level:
            return
    raise InputError(f"The body is nested too deeply. The limit is {MAX_DEPTH}.")
