"""Rewards in their real worker processes."""

import asyncio
import functools
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import pytest

from tests import tiny
from tests.processes import alive, descendants
from treadle import InputError, RunError
from treadle.chat.tokenizer import ChatTokenizer
from treadle.config.data import DataConfig
from treadle.config.rollout import RewardConfig
from treadle.records import Episode, Group, Prompt
from treadle.rewards.grader import RewardGrader

TOKENIZER = tiny.make_tokenizer()
PROMPT = Prompt((5,), [{"role": "user", "content": "q"}], "42", {"level": 3, "extra_info": {"k": 1}}, "sums.jsonl", 7)


@contextmanager
def grader_of(*rewards):
    configs = [RewardConfig.model_validate(reward) for reward in rewards]
    before = descendants()
    with closing(RewardGrader(configs, ChatTokenizer(TOKENIZER, DataConfig(train="t")), 8, 50)) as grader:
        grader.start()
        yield grader
    assert descendants() <= before


def grade(rewards, *completions, prompt=PROMPT):
    async def all_at_once(grader):
        turns = [tiny.turn(prompt.ids, [*TOKENIZER(text)["input_ids"], tiny.EOS]) for text in completions]
        episodes = await asyncio.gather(*(grader(prompt, Episode((turn,))) for turn in turns))
        return (await grader.together(Group(3, prompt, tuple(episodes)))).episodes

    with grader_of(*rewards) as grader:
        grader.check([prompt])
        return asyncio.run(all_at_once(grader))


def rewards_of(episodes):
    return [episode.reward for episode in episodes]


def test_built_ins_are_weighted_and_grade_the_reply():
    rewards = ["math", {"name": "format", "weight": 0.5}, {"name": "regex", "args": {"pattern": "1$"}, "weight": -2}]
    right, wrong = grade(rewards, "<think>41</think>42", "<think>42</think>41")
    assert (right.reward, right.scores) == (1.5, {"math": 1, "format": 1, "regex": 0})
    assert wrong.reward == -1.5


def test_a_verl_function_in_a_file_works_as_it_is(tmp_path):
    (tmp_path / "neighbour.py").write_text("BONUS = 0.25")
    (tmp_path / "math.py").write_text(
        "import math\nfrom neighbour import BONUS\n"
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    print('noise')\n"
        "    assert (data_source, extra_info) == ('sums', {'k': 1})\n"
        "    return {'score': math.floor(solution_str == ground_truth) + BONUS, 'pred': 'x'}\n"
    )
    assert rewards_of(grade([f"{tmp_path}/math.py:compute_score"], "42", "7")) == [1.25, 0.25]


def test_any_callable_is_called_by_its_parameter_names():
    async def later(completion_ids, /, *, level, absent=100):
        await asyncio.sleep(0)
        return len(completion_ids) + level + absent

    class Callable:
        def __call__(self, **everything):
            return everything["row"]["level"] == everything["level"] and everything["finish_reason"] == "stop"

    offset = 5
    rewards = [later, Callable(), lambda reply: len(reply) + offset, functools.partial(lambda level: level, level=9)]
    (episode,) = grade([{"name": reward, "workers": 1} for reward in rewards], "ab")
    assert episode.scores == {"later": 106, "Callable": 1, "lambda": 7, "lambda_2": 9}


def test_none_and_nan_are_no_score():
    episodes = grade([lambda reply: {"a": 1, "b": None, "c": float("nan"), "d": 0}[reply]], *"abcd")
    assert rewards_of(episodes) == [1, None, None, 0]
    assert not any(episode.failures for episode in episodes)
    assert rewards_of(grade([lambda: None, lambda: 2], "a")) == [2]


@pytest.mark.parametrize(("on_failure", "expected"), [("skip", None), (-1, 9)])
def test_each_kind_of_failure(on_failure, expected):
    def reward(reply):
        return eval(reply, {"os": os, "sys": sys})

    ways = {"1/0": "ZeroDivisionError", "'1'": "finite number", "1e999": "finite number", "[1]": "finite number"}
    ways |= {"sys.exit(3)": "SystemExit", "os._exit(3)": "exit status 3"}
    *failed, fine = grade([{"name": reward, "on_failure": on_failure, "workers": 1}, lambda: 10], *ways, "1")
    assert rewards_of([*failed, fine]) == [expected] * len(ways) + [11]
    assert all(message in episode.failures["reward"] for episode, message in zip(failed, ways.values(), strict=True))


def test_stop_gives_the_rewards_own_traceback():
    def divide():
        return 1 / 0

    with pytest.raises(RunError, match=r"(?s)sums.jsonl:7.*in divide\n    return 1 / 0.*ZeroDivisionError"):
        grade([{"name": divide, "on_failure": "stop"}], "a")


def test_a_timeout_kills_the_whole_tree_and_the_next_item_scores(tmp_path):
    def reward(reply):
        if reply == "loop":
            child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            (tmp_path / "pids").write_text(f"{os.getpid()} {child.pid}")
            re.match("(a+)+b", "a" * 99)  # Endless, and in C.
        return sum(alive(int(pid)) for pid in (tmp_path / "pids").read_text().split())

    stuck, after = grade([{"name": reward, "workers": 1, "timeout": 1, "on_failure": -1}], "loop", "count")
    assert stuck.reward == -1 and "within 1 seconds" in stuck.failures["reward"]
    assert after.reward == 0


def test_waiting_for_a_worker_does_not_count_towards_the_timeout():
    reward = {"name": lambda: time.sleep(0.2) or 1, "workers": 1, "timeout": 1}
    assert rewards_of(grade([reward], *["a"] * 20)) == [1] * 20


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("maths", "Did you mean `math`?"),
        ("nowhere.py:f", "there is no file nowhere.py"),
        ("nowhere:f", "No module named 'nowhere'"),
        ("mine.py:scor", "mine.py has no `scor`. Did you mean `score`?"),
        ("mine:LIMIT", "is not a function"),
        ("broken.py:f", "broken.py:2 with NameError"),
        ("mine.py:score", "takes `complition`, which is not in its `args`, not a column of sums.jsonl"),
        ("regex", "takes `pattern`"),
        ({"name": "regex", "args": {"pattern": "("}}, "not a regular expression"),
        ({"name": "regex", "args": {"patern": "a"}}, "Did you mean `pattern`?"),
        (lambda lock=threading.Lock(): 1, "cannot be sent to a worker"),  # noqa: B008
    ],
)
def test_a_reward_that_cannot_work_is_refused_at_the_start(reward, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("LIMIT = 1\ndef score(complition): ...")
    (tmp_path / "broken.py").write_text("\nundefined")
    with pytest.raises(InputError) as error:
        grade([reward])
    assert message in str(error.value)


def test_missing_answers_are_refused_or_reported(caplog):
    unanswered = Prompt((5,), [], None, {"gold": 1}, "d.jsonl", 2)
    with grader_of("f1") as grader:
        with pytest.raises(InputError, match=r"d.jsonl: the reward `f1` needs a gold answer.*columns are: gold"):
            grader.check([unanswered])
        grader.check([PROMPT, unanswered])
    assert "1 rows have no gold answer, from line 2" in caplog.text
