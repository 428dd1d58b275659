"""Rewards that were written for other systems, unchanged."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.rewards.test_grader import PROMPT, grade, rewards_of
from treadle import InputError, train

ASKED = [{"role": "user", "content": "q"}]
PLUGIN = """
from swift.infer_engine import RequestConfig
from swift.rewards import ORM, AsyncORM, orms
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
from swift.utils import get_logger

get_logger().info("loaded")

class Same(ORM):
    def __call__(self, texts, solution, **kwargs):
        assert kwargs["messages"][0][-1] == {"role": "assistant", "content": texts[0]}
        assert kwargs["is_truncated"] == [False] * len(texts)
        return [self.args.top * (text == gold) for text, gold in zip(texts, solution)]

class Later(AsyncORM):
    async def __call__(self, completions, **kwargs):
        return [None, len(completions[1])]

class Tips(MultiTurnScheduler): ...

orms["same"], multi_turns["tips"] = Same, Tips
"""


def with_row(**row):
    return replace(PROMPT, row=row)


def test_trl_gets_a_group_with_the_columns_as_the_file_has_them():
    def reward(prompts, completions, answer, trainer_state, log_metric, log_extra, **kwargs):
        assert (prompts, answer, kwargs["Level"]) == (["q"] * 2, ["So\n#### 42"] * 2, [3, 3])
        log_metric("steps", trainer_state.max_steps + trainer_state.global_step)
        log_extra("size", [len(ids) for ids in kwargs["completion_ids"]])
        return [1.0 if completion == "42" else None for completion in completions]

    right, other = grade([reward, lambda: 2], "42", "7", prompt=with_row(prompt="q", answer="So\n#### 42", Level=3))
    assert (right.reward, other.reward) == (3, 2)
    assert list(right.scores.items()) == [("reward", 1), ("lambda", 2), ("reward/steps", 50), ("reward/size", 3)]


@pytest.mark.parametrize(
    ("prompt", "setting", "expected"), [(ASKED, "auto", 1), ("q", "auto", 0), ("q", "messages", 1), (ASKED, "text", 0)]
)
def test_completions_are_messages_when_the_prompt_is(prompt, setting, expected):
    async def reward(completions, **_):
        return [it == [{"role": "assistant", "content": "a"}] for it in completions]

    assert rewards_of(grade([{"name": reward, "completions": setting}], "a", prompt=with_row(prompt=prompt))) == [
        expected
    ]


def test_a_batch_of_the_wrong_length_fails_its_whole_group():
    episodes = grade([lambda completions: [1], lambda: 1], "a", "b")
    assert rewards_of(episodes) == [None, None] and "a list of 2 scores" in episodes[1].failures["lambda"]


def test_verl_gets_its_own_ground_truth_and_its_dicts_become_metrics():
    def one(data_source, solution_str, ground_truth, extra_info):
        return {"score": solution_str in ground_truth["target"], "acc": True, "pred": "text"}

    def many(data_sources, solution_strs, ground_truths, extra_infos):
        return [{"score": len(source + text)} for source, text in zip(data_sources, solution_strs, strict=True)]

    (episode,) = grade(
        [one, many], "a", prompt=with_row(data_source="nq", reward_model={"ground_truth": {"target": "a"}})
    )
    assert episode.scores == {"one": 1, "many": 3, "one/acc": 1}


def test_slime():
    async def one(args, sample, **kwargs):
        assert sample.status == sample.Status.COMPLETED and sample.tokens[: -sample.response_length] == [5]
        return {args.reward_key: args.top * (sample.response == sample.label), "other": sample.metadata["m"]}

    async def many(args, samples):
        return [sample.index for sample in samples]

    rewards = [{"name": one, "key": "acc", "args": {"top": 10}}, many]
    right, wrong = grade(rewards, "42", "7", prompt=with_row(metadata={"m": 4}))
    assert (right.scores, wrong.reward) == ({"one": 10, "many": 6, "one/other": 4}, 7)


def test_an_ms_swift_plugin_loads_without_ms_swift(tmp_path):
    (file := tmp_path / "plugin.py").write_text(PLUGIN)
    rewards = [{"name": f"{file}:same", "args": {"top": 5}}, f"{file}:Later"]
    assert rewards_of(grade(rewards, "42", "777", prompt=with_row(messages=ASKED))) == [5, 3]
    with pytest.raises(InputError, match="Did you mean `same`"):
        grade([f"{file}:sam"])


def test_a_reward_behind_http(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            assert (self.headers["Authorization"], body["label"], body["row"]["level"]) == ("Bearer key", "42", 3)
            self.send_response(307 if body["response"] == "moved" else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body["response"].encode())

    monkeypatch.setenv("TREADLE_REWARD_KEY", "key")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        episodes = grade([f"http://127.0.0.1:{server.server_port}/score"], "0.5", '{"reward": 2}', "moved", "<html>")
        server.shutdown()
    assert rewards_of(episodes) == [0.5, 2, None, None] and "answered 307" in episodes[2].failures["http"]


def test_a_run_records_the_parts_of_a_batch_reward(config):
    def reward(completions, trainer_state, **_):
        return [{"score": len(set(text)), "step": trainer_state.global_step} for text in completions]

    assert [line["rewards/reward/step"] for line in train(config | {"rewards": [reward]}).metrics] == [0, 1, 2]
