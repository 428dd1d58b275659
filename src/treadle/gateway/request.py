"""The one request that every API's body becomes, so that all of them make the same prompt and record it alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.chat.messages import Tools
from treadle.records import Message

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True)
class CompletionRequest:
    """It has `messages` for the chat template, or else `prompts` that are tokenised as they are."""

    messages: Sequence[Message] = ()  # In their normal form.
    prompts: Sequence[str | list[int]] = ()
    continues: bool = False  # The last message is the start of the reply.

    tools: Tools = ()  # As chat completions have them, with any `strict` beside the function's name.
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # The one that is required, if not just any.
    parallel_tool_calls: bool = True
    output_schema: Mapping[str, Any] | None = None  # The JSON schema that the reply must follow.

    effort: Effort | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    max_tokens: int | None = None
    must_fit: bool = True  # Whether a `max_tokens` that the context has no room for is refused, or just lowered.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    n: int = 1
    stop: Sequence[str] = ()
    alternatives: int | None = None  # How many top log-probabilities to list for each token. None lists nothing at all.
