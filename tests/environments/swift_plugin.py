"""Written for ms-swift, and knows nothing of Treadle."""

from swift.infer_engine.protocol import RolloutInferRequest
from swift.rewards import ORM, orms
from swift.rollout.gym_env import Env, envs
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns


class Count(Env):
    async def reset(self, config: RolloutInferRequest):
        self.left = self.env_config["turns"]
        return f"{self.left} left", {}, "Count."

    async def step(self, action):
        self.left -= 1
        return f"{self.left} left", sum(map(str.isascii, action[-1]["content"])) / 8, not self.left, {}

    async def close(self):
        pass


class Again(MultiTurnScheduler):
    def check_finished(self, infer_request, response_choice, current_turn):
        return False

    def step(self, infer_request, response_choice, current_turn):
        infer_request.messages.append({"role": "user", "content": f"Again, {infer_request.data_dict['solution']}"})
        return {"infer_request": infer_request, "rollout_infos": {"tokens": len(response_choice.token_ids)}}


class Whole(ORM):
    def __call__(self, completions, rollout_infos, messages, **kwargs):
        assert all(info["tokens"] and len(chat) == 4 for info, chat in zip(rollout_infos, messages, strict=True))
        return [sum(map(str.isascii, text)) / 8 for text in completions]


envs["count"], multi_turns["again"], orms["whole"] = Count, Again, Whole
