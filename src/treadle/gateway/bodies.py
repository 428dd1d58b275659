"""What the bodies of all the APIs share: limits and sampling. An unknown parameter is refused."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from treadle.chat.messages import normal_message, normal_tool, text_of
from treadle.errors import InputError
from treadle.gateway.request import CompletionRequest
from treadle.records import Message
from treadle.system.files import MAX_DEPTH

MAX_MESSAGES = 4096  # Some templates take time with the square of this.
MAX_VALUES = 100_000  # In a body, apart from its `prompt`.
# Counted in the raw body, these bound what parsing it can cost. JSON inside text may spell a bracket as an escape.
_COUNTED = {"commas": ([b","], 2_100_000), "brackets and colons": ([b"[", b"{", b":", rb"\u005", rb"\u007"], 500_000)}
_AT_MOST = f"A request can have {MAX_MESSAGES:,} messages."
Json = dict[str, Any]
Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # An error for each of a million items would take gigabytes.
Stops = Annotated[
    Many[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=16),
    BeforeValidator(lambda it: [it] if isinstance(it, str) else it),
]


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)
    # Parameters that cannot change the result, and those that are accepted only at the value that does not.
    harmless: ClassVar[set[str]] = {
        *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    }
    neutral: ClassVar[Json] = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0}

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=1, le=2**30)
    seed: int | None = None
    stream: bool = False
    chat_template_kwargs: Json = {}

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

    def request(self) -> CompletionRequest:
        raise NotImplementedError

    def _request(
        self, messages: Sequence[Message] = (), hints: Mapping[str, Any] = {}, **own: Any
    ) -> CompletionRequest:
        """`messages` are as chat completions have them. `hints` are for a chat template that reads them."""
        if len(messages) > MAX_MESSAGES:
            raise InputError(f"{_AT_MOST} Each tool's result counts as one.")
        request = CompletionRequest(
            messages=[normal_message(_with_plain_text(message)) for message in messages],
            template_arguments={k: v for k, v in (dict(hints) | self.chat_template_kwargs).items() if v is not None},
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            **own,
        )
        _check_size([request.messages, list(map(normal_tool, request.tools))])  # Again, with JSON that was inside text.
        names = [tool["function"]["name"] for tool in request.tools]
        if request.tool_choice == "required" and not (names and request.tool_name in (None, *names)):
            raise InputError("tool_choice asks for a tool that is not in tools.")
        return request

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_parameters(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {k: v for k, v in given.items() if v is not None and k not in cls.harmless and v != cls.neutral.get(k)}
        others = [key for key in kept if key not in cls.model_fields][1:]  # The first is enough to refuse it.
        return {key: kept[key] for key in kept.keys() - others}

    @field_validator("temperature")
    @classmethod
    def _greedy_when_tiny(cls, temperature: float) -> float:
        return 0 if temperature < 1e-4 else temperature  # Dividing by it would overflow.


def text_as_part(kind: str) -> BeforeValidator:
    """For content that is a list of parts, or just text."""
    return BeforeValidator(lambda content: [{"type": kind, "text": content}] if isinstance(content, str) else content)


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    """As a chat completion's client writes it, since the template prints it."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _with_plain_text(message: Message) -> Message:
    parts = message.get("content")
    is_text = isinstance(parts, list) and all(part["type"] == "text" for part in parts)
    return message | {"content": text_of(message["content"])} if is_text else message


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
