"""ms-swift's `multi_turn_scheduler` and `gym_env` plug-ins. The scheduler's own loop calls the gateway."""

import contextlib
import functools
import json
import uuid
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import openai

from treadle.compat import swift
from treadle.errors import InputError, suggest
from treadle.records import Message, Played
from treadle.rollout.dialogue import next_choice
from treadle.rollout.environments import swift_stand_ins
from treadle.rollout.user_calls import numbers_in, scores_of
from treadle.system.imports import find


class _OutOfRoom(Exception):
    """The episode has reached one of its limits, which the scheduler does not know of."""


@dataclass
class _Trajectory:
    client: openai.AsyncOpenAI
    turns: int = 0
    infos: dict[str, Any] = field(default_factory=dict)
    replies: dict[str, str] = field(default_factory=dict)  # By each completion: it without its reasoning.


_CURRENT: ContextVar[_Trajectory] = ContextVar("trajectory")


@dataclass
class _GatewayEngine:
    model: str | None

    @functools.cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        if not self.model:
            raise InputError("The scheduler uses a tokenizer. Name the model in environment.args.tokenizer.")
        return AutoTokenizer.from_pretrained(self.model)

    def _as_text(self, message: Message) -> Message:
        """A scheduler may put ids in the place of a reply."""
        content = message["content"]
        if isinstance(content, list) and all(isinstance(it, int) for it in content):
            return message | {"content": self.tokenizer.decode(content, skip_special_tokens=True)}
        return message

    async def infer_async(self, request: Any, config: Any = None, **_: Any) -> Any:
        trajectory = _CURRENT.get()
        for name in ("images", "audios", "videos", "tools"):
            if getattr(request, name, None):
                raise InputError(f"The scheduler sets the request's `{name}`, which Treadle does not pass on.")
        messages = [self._as_text(message) for message in request.messages]
        if messages[-1]["role"] == "assistant" and not messages[-1]["content"]:
            messages.pop()
        continues = messages[-1]["role"] == "assistant"
        for at, message in enumerate(messages[: -1 if continues else None]):
            if message["role"] == "assistant" and isinstance(text := message["content"], str):
                messages[at] = message | {"content": trajectory.replies.get(text, text)}
        limits = {key: value for key in ("max_tokens", "stop") if (value := getattr(config, key, None))}
        response = await (_continued if continues else _answered)(trajectory, messages, limits)
        trajectory.turns += 1
        return response


async def _answered(trajectory: _Trajectory, messages: list[Message], limits: dict[str, Any]) -> Any:
    details = {"logprobs": True, "extra_body": {"return_token_ids": True}}
    choice = await next_choice(trajectory.client, messages, trajectory.turns > 0, **details, **limits)
    if choice is None:
        raise _OutOfRoom
    reply = choice.message.content or ""
    reasoning = getattr(choice.message, "reasoning_content", None)
    whole = f"<think>{reasoning}</think>{reply}" if reasoning else reply
    trajectory.replies[whole] = reply
    return swift.response(whole, choice.finish_reason, choice.token_ids, choice.logprobs.model_dump())


async def _continued(trajectory: _Trajectory, messages: list[Message], limits: dict[str, Any]) -> Any:
    """Of the gateway's APIs, only Anthropic's goes on with a reply. It gives no ids."""
    body = {
        "system": "".join(it["content"] for it in messages if it["role"] == "system"),
        "messages": [it for it in messages if it["role"] != "system"],
        "max_tokens": limits.get("max_tokens", 2**30),  # The config's is the limit.
        "stop_sequences": limits.get("stop", []),
    }
    try:
        answer: Any = await trajectory.client.post("/messages", body=body, cast_to=object)
    except openai.BadRequestError as error:
        raise _OutOfRoom if error.code in ("episode_limit", "context_length_exceeded") else error from None
    parts = (f"{it['thinking']}</think>" if it["type"] == "thinking" else it["text"] for it in answer["content"])
    return swift.response("".join(parts), "length" if answer["stop_reason"] == "max_tokens" else "stop", [], None)


class SwiftPlugins:
    def __init__(
        self,
        plugins: str | Sequence[str] = (),
        scheduler: str = "gym_scheduler",
        env: str | None = None,
        max_turns: int | None = None,
        reward_weight: float = 1,
        tokenizer: str | None = None,
    ) -> None:
        swift.stand_in(swift_stand_ins.NAMES)
        self._protocol = import_module("swift.infer_engine.protocol")
        schedulers, envs = import_module("swift.rollout.multi_turn").multi_turns, swift.registry("envs")
        for file in [plugins] if isinstance(plugins, str) else plugins:
            find(f"{file}:__name__")
        for key, name, known in (("scheduler", scheduler, schedulers), ("env", env, envs)):
            if name is not None and name not in known:
                advice = suggest(name, known) if known else "Name its file in args.plugins."
                raise InputError(f"args.{key} is `{name}`, which no plug-in registers. {advice}")
        options = {"gym_env": env} if env else {}
        self._scheduler = schedulers[scheduler](infer_engine=_GatewayEngine(tokenizer), max_turns=max_turns, **options)
        self._weight = float(reward_weight)
        hook = self._scheduler.on_turn_end

        async def on_turn_end(*args: Any, **keywords: Any) -> Any:
            """Keeps the rewards so far, for an episode that runs out of room."""
            ended = await hook(*args, **keywords)
            _CURRENT.get().infos |= (ended or {}).get("rollout_infos") or {}
            return ended

        self._scheduler.on_turn_end = on_turn_end

    async def play(self, row: Mapping[str, Any], messages: list[Message], client: openai.AsyncOpenAI) -> Played:
        _CURRENT.set(trajectory := _Trajectory(client))
        columns = {**({"solution": row["answer"]} if "answer" in row else {}), **row}
        request = self._protocol.RolloutInferRequest(messages=messages, data_dict=columns, uuid=uuid.uuid4().hex)
        async with contextlib.AsyncExitStack() as stack:
            if close := getattr(self._scheduler, "_close_and_remove", None):  # It closes only a game that is over.
                stack.push_async_callback(close, request.uuid)
            stack.enter_context(contextlib.suppress(_OutOfRoom))
            outputs = await self._scheduler.run(request, self._protocol.RequestConfig(n=1, max_tokens=None))
            last = outputs[-1] if isinstance(outputs, list) else outputs
            trajectory.infos |= getattr(last, "rollout_infos", None) or {}
        infos = json.loads(json.dumps(trajectory.infos | {"num_turns": trajectory.turns}, default=str))
        total = scores_of(infos.get("total_reward", 0), "A scheduler's `total_reward` is")["agent"] or 0
        steps = [self._weight * float(it) for it in infos.get("step_rewards") or ()] if self._weight else []
        return Played(
            {"agent": self._weight * total},
            turn_rewards=steps if len(steps) == trajectory.turns else [],
            metrics=numbers_in(infos),
            info=infos,
        )
