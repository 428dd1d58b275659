"""The loop of an episode that Treadle plays itself: the model speaks, and tools or an environment answer."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import openai

from treadle.records import Message, Played
from treadle.rollout.tools import Tool, Toolbox, as_content
from treadle.rollout.user_calls import are_messages, as_messages, call, numbers_in, scores_of

_MALFORMED = "That tool call could not be read. Write it again, in the format that you were given."


async def next_choice(client: openai.AsyncOpenAI, messages: list[Any], spoke: bool, **options: Any) -> Any:
    """None once the episode has reached a limit. A first prompt that is too long is an error."""
    try:
        return (await client.chat.completions.create(model="policy", messages=messages, **options)).choices[0]
    except openai.BadRequestError as error:
        if error.code == "episode_limit" or (error.code == "context_length_exceeded" and spoke):
            return None
        raise


@dataclass
class Dialogue:
    """With no `step`, the model calls tools until it answers, and the config's rewards grade that answer."""

    messages: list[Message]
    tools: Toolbox
    step: Callable[[str], Any] | None = None
    history: bool = True
    played: Played = field(default_factory=lambda: Played({"agent": None}))

    async def play(self, client: openai.AsyncOpenAI) -> Played:
        options = {"tools": schemas} if (schemas := self.tools.schemas) else {}
        spoke = any(message["role"] == "assistant" for message in self.messages)
        while choice := await next_choice(client, self.messages, spoke, **options):
            spoke = True
            if self.step:
                self.played.turn_rewards.append(0.0)
            if await self._answer(choice):
                break
        return self.played

    async def _answer(self, choice: Any) -> bool:
        """Returns whether the episode has ended."""
        message = choice.message
        if getattr(choice, "malformed_tool_call", False):
            self.messages += [message.model_dump(exclude_none=True), {"role": "user", "content": _MALFORMED}]
            return False
        if message.tool_calls:
            self.messages.append(message.model_dump(exclude_none=True))
            return await self._call_tools(message.tool_calls)
        if not self.step:
            return True
        observation, reward, done, *_ = await call(self.step, message.content)
        self._add(reward, "The reward from an environment's `step` is")
        if self.history:
            self.messages += [{"role": "assistant", "content": message.content}, *as_messages(observation)]
        else:
            self.messages = _opening(self.messages, observation)
        return bool(done)

    async def _call_tools(self, calls: list[Any]) -> bool:
        for asked in calls:
            name = asked.function.name
            result = await self.tools.answer(name, asked.function.arguments, self.played)
            if self.step and isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], bool):
                result, reward, done = result
                self._add(reward, f"The reward from the tool `{name}` is")
                if done:
                    return True
            self.messages.append(
                {"role": "tool", "tool_call_id": asked.id, "name": name, "content": as_content(result)}
            )
        return False

    def _add(self, reward: Any, rule: str) -> None:
        scores, totals = scores_of(reward, rule), self.played.scores
        self.played.turn_rewards[-1] += scores["agent"] or 0
        for name, score in scores.items():
            if score is not None:
                totals[name] = (totals.get(name) or 0) + score


async def play_environment(
    make: Callable[[], Any], history: bool, row: Mapping[str, Any], messages: list[Message], client: openai.AsyncOpenAI
) -> Played:
    environment = await call(make)
    async with contextlib.AsyncExitStack() as stack:
        if hasattr(environment, "close"):
            stack.push_async_callback(call, environment.close)
        first = await call(environment.reset, row)
        if first is not None:
            messages = as_messages(first) if are_messages(first) else _opening(messages, first)
        tools = [it if isinstance(it, Tool) else Tool.of(it) for it in await _optional(environment, "tools") or ()]
        played = await Dialogue(messages, Toolbox(tools), environment.step, history).play(client)
        metrics = await _optional(environment, "metrics") or {}
        if not isinstance(metrics, Mapping):
            raise TypeError(f"An environment's `metrics` returns a dict of numbers, not {metrics!r:.100}.")
        played.metrics = numbers_in(metrics)
    return played


async def _optional(environment: Any, method: str) -> Any:
    found = getattr(environment, method, None)
    if found is not None and not callable(found):  # It may be the class's own affair.
        warnings.warn(f"{type(environment).__name__}.{method} is no method, so Treadle does not read it.", stacklevel=1)
    return await call(found) if callable(found) else None


def _opening(messages: list[Message], observation: Any) -> list[Message]:
    """The observation after the system prompt, unless it brings its own."""
    said = as_messages(observation)
    own = bool(said) and said[0]["role"] == "system"
    return [*(message for message in messages[:1] if message["role"] == "system" and not own), *said]
