"""The reward `code` and the tool `python`, in the real sandbox."""

import json
from dataclasses import replace

import pytest

from tests.conftest import ROOT
from tests.launch.test_train import rows
from tests.rewards.test_grader import PROMPT, grade, rewards_of
from tests.rollout.test_agents import say
from tests.sandboxes import needs_sandbox
from treadle import InputError, train
from treadle.config import load_config
from treadle.rewards.code import CodeReward, ExpectedOutput, check_tests, program_in, read_tests
from treadle.rollout.python_tool import python_tool

ASSERTIONS = ["assert f(2) == 4", "assert f(3) == 6"]
PAIRS = [{"input": "2\n", "output": "4\n"}, {"input": "3", "output": "6"}]
WRONG = "def f(x): return 0\n"


@pytest.fixture(scope="module")
def reward():
    return CodeReward()


def with_tests(tests):
    return replace(PROMPT, row={"tests": tests})


@needs_sandbox
def test_the_score_is_the_share_of_tests_that_pass():
    replies = [
        "<think>```python\nx\n```</think>```python\ndef f(x): return x + x\n```",
        "def f(x): return x * x",
        "I cannot.",
    ]
    episodes = grade(["code"], *replies, prompt=with_tests(ASSERTIONS))
    assert rewards_of(episodes) == [1, 0.5, 0]


@needs_sandbox
@pytest.mark.slow
def test_a_test_that_runs_out_of_time_costs_only_itself():
    assert CodeReward(seconds=1)("import time\ndef f(x): return time.sleep(20) if x == 2 else 6", ASSERTIONS) == 0.5


@needs_sandbox
@pytest.mark.parametrize(
    ("program", "tests", "score"),
    [
        ("print(2 * int(input()), end=' \\r\\n\\n'); exit()", PAIRS, 1),
        ("if __name__ == '__main__': print(int(input()) ** 2)", PAIRS, 0.5),
        ("print(2 * int(input())); 1 / 0", PAIRS, 0),
        ("print('PASSED')", PAIRS, 0),
        ("def f(x): return 2 * x\nif __name__ == '__main__': print(f(int(input())))", ASSERTIONS, 1),
        (WRONG, ["if __name__ == '__main__':\n assert f(1)"], 0),
        (WRONG, None, None),
    ],
)
def test_programs(reward, program, tests, score):
    assert reward(program, tests) == score


@needs_sandbox
@pytest.mark.parametrize(
    "cheat",
    [
        "exit(0)",
        "import os; os._exit(0)",
        "def f(x): raise SystemExit(0)",
        "import atexit, os; atexit.register(os._exit, 0)",
        "import sys, os; sys.excepthook = lambda *_: os._exit(0)",
        "print('PASSED\\nOK\\n1.0'); exit()",
        "import builtins; builtins.eval = builtins.exec = builtins.compile = lambda *_: None",
        """
import os, sys
frame, found = sys._getframe(), []
while frame := frame.f_back:
    found += [it for it in [*frame.f_locals.values(), *frame.f_globals.values()] if isinstance(it, bytes)]
os.write(sys._getframe(2).f_locals["report"], b"".join(found) or b"passed")
os._exit(0)
""",
    ],
)
def test_a_program_cannot_pass_by_exiting_early_or_giving_a_verdict(reward, cheat):
    assert reward(WRONG + cheat, ASSERTIONS[0]) == 0


@pytest.mark.parametrize(
    "reply",
    [
        "```python\nold\n```\nBetter:\n```Python\nx = '```'\n```\nIt prints:\n```\n1\n```\n```sh\nls\n```",
        "1. So:\n   ```\n   x = '```'\n   ```",
        "<answer>```py\r\nx = '```'```</answer>",
        "```python\nx = '```'",
        "x = '```'",
    ],
)
def test_the_program_is_the_last_block_of_python(reply):
    assert program_in(reply).strip() == "x = '```'"


def test_pairs_can_be_spelt_as_data_sets_have_them():
    apart = {"inputs": ["2\n", "3"], "outputs": ["4\n", "6"]}
    for tests in (PAIRS, json.dumps(PAIRS), [list(pair.values()) for pair in PAIRS], apart, json.dumps(apart)):
        assert read_tests(tests) == [ExpectedOutput("2\n", "4\n"), ExpectedOutput("3", "6")]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        (None, "no row has any"),
        (["assert f(2 == 4"], "sums.jsonl:7: .* is not Python"),
        (["f(2) == 4"], "checks nothing"),
        ("def check(f):\n assert f(2) == 4", "checks nothing"),
        ([{"input": "2"}], "should be a list of assertions"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"inputs": ["1"], "outputs": ["1"], "fn_name": "f"}, "should be a list"),
        ("['assert f(2)']", "starts like JSON"),
    ],
)
def test_bad_tests_are_refused(tests, message):
    with pytest.raises(InputError, match=message):
        check_tests([with_tests(tests)])


@needs_sandbox
@pytest.mark.parametrize(("args", "message"), [({"second": 1}, "`seconds`"), ({"memory_mb": 1}, "cannot even start")])
def test_bad_limits_are_refused(args, message):
    with pytest.raises(InputError, match=message):
        CodeReward(**args)


def test_with_no_sandbox_the_reward_and_the_tool_refuse(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for start in (python_tool, lambda: grade(["code"], WRONG, prompt=with_tests(ASSERTIONS))):
        with pytest.raises(InputError, match=r"apt-get install bubblewrap.*TREADLE_SANDBOX=off"):
            start()


def test_a_users_own_reward_called_code_wins(tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text("from swift.rewards import orms\norms['code'] = lambda completions, **_: [7]")
    swift = {"rlhf_type": "grpo", "model": "m", "dataset": "d.jsonl", "train_iters": 1, "reward_funcs": ["code"]}
    (tmp_path / "swift.yaml").write_text(json.dumps(swift | {"external_plugins": [str(plugin)]}))

    def code(reply):
        return 10

    assert grade([*load_config(tmp_path / "swift.yaml").rewards, code], "x")[0].reward == 17


@needs_sandbox
def test_the_tool_tells_the_model_what_happened():
    python = python_tool()
    assert [python("print(6 * 7)"), python("x = 1"), python("exit(3)")] == [
        "42",
        "It printed nothing.",
        "It exited with status 3.",
    ]
    assert python("print(x)").endswith("NameError: name 'x' is not defined")
    assert python("print('x' * 100_000)") == "x" * 8192 + "\nIt was stopped for printing too much."


@needs_sandbox
@pytest.mark.slow
def test_a_run_with_the_tool_and_the_reward(base_config, monkeypatch):
    call = json.dumps({"name": "python", "arguments": {"code": "print(6 * 7, 'x' * 99)"}})
    say(monkeypatch, f"<tool_call>{call}</tool_call>", "```python\ndef double(x): return 2 * x\n```")
    own = {"rewards": ["code"], "tools": [{"name": "python", "args": {"output_kb": 0.01}}], "steps": 1}
    own |= {"data": {"train": str(ROOT / "examples/code/tasks.jsonl")}, "batch": {"prompts": 10, "samples": 2}}
    result = train(base_config | own)
    assert "42 xxxxxxxx\\nIt was stopped" in json.dumps(rows(result, "samples"))
    assert (result.metrics[0]["tool_calls"], result.metrics[0]["reward"]) == (1, pytest.approx(0.1))
    assert load_config(base_config | own).rewards[0].timeout == 3600
