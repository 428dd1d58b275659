"""The classes that ms-swift's multi-turn plug-ins build on, for where ms-swift is not installed."""

import copy
import re
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from treadle.compat import swift
from treadle.errors import InputError, suggest
from treadle.records import Message

Json = dict[str, Any]


@dataclass
class RolloutInferRequest:
    messages: list[Message]
    images: list[Any] = field(default_factory=list)
    tools: list[Any] | None = None
    data_dict: Json = field(default_factory=dict)
    uuid: str | None = None
    chat_template_kwargs: Json = field(default_factory=dict)


class RolloutOutput(SimpleNamespace):
    pass


class Env:
    def __init__(self, env_config: Json) -> None:
        self.env_config = env_config

    async def close(self) -> None:
        pass


class MathAccuracy(swift.ORM):
    def __call__(self, completions: list[str], solution: list[Any], **_: Any) -> list[float]:
        from treadle.rewards.maths import math

        return [math(text, gold) or 0.0 for text, gold in zip(completions, solution, strict=True)]


def remove_response(messages: list[Message]) -> Any:
    return messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None


class MultiTurnScheduler:
    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, *_: Any, **options: Any) -> None:
        self.infer_engine = self.engine = infer_engine
        self.max_turns = max_turns
        self._tokenizer, self._template = options.get("tokenizer"), None

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer or self.infer_engine.tokenizer

    async def on_trajectory_start(self, requests: list[Any]) -> None:
        pass

    async def on_turn_end(self, infer_request: Any, response_choice: Any, current_turn: int) -> Json:
        return {}

    def step(self, infer_request: Any, response_choice: Any, current_turn: int) -> Json:
        raise NotImplementedError(f"{type(self).__name__} needs a `step`, or a `run` of its own.")

    def check_finished(self, infer_request: Any, response_choice: Any, current_turn: int) -> bool:
        return response_choice.finish_reason == "length" or 0 < (self.max_turns or 0) <= current_turn

    @staticmethod
    def _extract_logprobs_from_choice(response_choice: Any) -> list[float]:
        return [token["logprob"] for token in (response_choice.logprobs or {}).get("content", ())]

    async def run(self, infer_request: Any, request_config: Any, **_: Any) -> Any:
        request = infer_request
        await self.on_trajectory_start([request])
        remove_response(request.messages)
        infos: Json = {}
        turn = 0
        while True:
            turn += 1
            response = await self.infer_engine.infer_async(request, request_config)
            choice, messages = response.choices[0], request.messages
            if messages[-1]["role"] == "assistant":
                messages[-1]["content"] = (messages[-1]["content"] or "") + choice.message.content
            else:
                messages.append({"role": "assistant", "content": choice.message.content})
            ended = await self.on_turn_end(request, choice, turn) or {}
            infos |= ended.get("rollout_infos") or {}
            if ended.get("done", self.check_finished(request, choice, turn)) or turn == self.max_turns:
                return RolloutOutput(response=response, messages=messages, rollout_infos=infos | {"num_turns": turn})
            following = self.step(request, choice, turn)
            request = following["infer_request"]
            infos |= following.get("rollout_infos") or {}


class GYMScheduler(MultiTurnScheduler):
    """Its attributes are named as ms-swift's are, because plug-ins use them."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.gym_env_name = options.get("gym_env")
        self._envs: Json = {}
        self._total_rewards: dict[str, float] = {}
        self._step_rewards: dict[str, list[float]] = {}
        self._pending_obs: Json = {}

    def _create_env(self, env_config: Json) -> Any:
        envs = swift.registry("envs")
        if (name := env_config.get("name", self.gym_env_name)) not in envs:
            raise InputError(f"No plug-in registers the environment `{name}`. {suggest(str(name), envs)}")
        return envs[name](env_config)

    async def on_trajectory_start(self, requests: list[Any]) -> None:
        for request in requests:
            env = self._envs[request.uuid] = self._create_env(request.data_dict.get("env_config") or {})
            observation, _, system = await env.reset(request)
            request.messages = [{"role": "system", "content": system}] if system else []
            request.messages.append({"role": "user", "content": observation})
            self._total_rewards[request.uuid], self._step_rewards[request.uuid] = 0.0, []

    async def on_turn_end(self, infer_request: Any, response_choice: Any, current_turn: int) -> Json:
        key = infer_request.uuid
        self._pending_obs[key], reward, done, _ = await self._envs[key].step(copy.deepcopy(infer_request.messages))
        (rewards := self._step_rewards[key]).append(float(reward))
        self._total_rewards[key] += float(reward)
        infos = {"total_reward": self._total_rewards[key], "step_rewards": list(rewards), "gym_done": done}
        return {"done": done, "rollout_infos": infos}

    def step(self, infer_request: Any, response_choice: Any, current_turn: int) -> Json:
        if (observation := self._pending_obs.pop(infer_request.uuid, None)) is not None:
            infer_request.messages.append({"role": "user", "content": observation})
        return {"infer_request": infer_request}

    async def _close_and_remove(self, uuid: str) -> None:
        for table in (self._total_rewards, self._step_rewards, self._pending_obs):
            table.pop(uuid, None)
        if env := self._envs.pop(uuid, None):
            await env.close()


class ThinkingModelTipsScheduler(MultiTurnScheduler):
    """After a wrong answer, the user asks for another."""

    tips_prompt = "That answer is wrong. Check your work carefully, and answer again."

    def check_finished(self, infer_request: Any, response_choice: Any, current_turn: int) -> bool:
        (right,) = MathAccuracy()([infer_request.messages[-1]["content"]], [infer_request.data_dict["solution"]])
        return current_turn > 1 or right == 1 or super().check_finished(infer_request, response_choice, current_turn)

    def step(self, infer_request: Any, response_choice: Any, current_turn: int) -> Json:
        infer_request.messages.append({"role": "user", "content": self.tips_prompt})
        return {"infer_request": infer_request}


class MathTipsScheduler(ThinkingModelTipsScheduler):
    """A wrong answer is taken back, and the model goes on from a doubt that is put in its mouth."""

    tips_prompt = "But wait, I think I made a mistake,"

    def step(self, infer_request: Any, response_choice: Any, current_turn: int) -> Json:
        working = re.split("<answer>|</think>", response_choice.message.content)[0]
        infer_request.messages[-1]["content"] = working + self.tips_prompt
        return {"infer_request": infer_request}


SCHEDULERS = {
    "gym_scheduler": GYMScheduler,
    "math_tip_trick": MathTipsScheduler,
    "thinking_tips_scheduler": ThinkingModelTipsScheduler,
}
_NAMED: list[Any] = [RolloutInferRequest, RolloutOutput, Env, MathAccuracy, remove_response, MultiTurnScheduler]
NAMES = {it.__name__: it for it in (*_NAMED, *SCHEDULERS.values())} | {
    "RolloutScheduler": MultiTurnScheduler,
    "RequestConfig": SimpleNamespace,
    "multi_turns": dict(SCHEDULERS),
}
