"""Every edit to what a reward does changes its digests, and nothing else does."""

import os
import subprocess
import sys

import pytest

from treadle.system.user_code import UserCode

PROGRAM = """
import abc, dataclasses, enum, functools, json, logging, pathlib, random, re, threading, types
import numpy as np

LIMIT, STEPS = 10, 100
WORDS = {"a", "b", "c", "d"}
WEIGHTS = {word: [0.25, 0.75] for word in WORDS}
PATTERN, TABLE, OPTIONS = re.compile("x+"), np.array([1, 2]), types.SimpleNamespace(scale=7)
UNSTABLE = [threading.Lock(), object(), logging.getLogger("x"), random.Random(), json, pathlib.Path("p")]
UNSTABLE.append(UNSTABLE)

@functools.cache
def helper(text):
    return text in {"yes", "no", "maybe"} or helper(text[1:])

class Mode(enum.Enum):
    STRICT = "strict"

class Base(abc.ABC):
    bonus = 0.5
    @property
    def floor(self):
        return -3

@dataclasses.dataclass(slots=True)
class Judge(Base):
    threshold: float
    mode: Mode = Mode.STRICT
    def __call__(self, completion, rounds=4):
        return len(completion) < LIMIT and helper(completion) and (WEIGHTS, PATTERN, TABLE, OPTIONS.scale, UNSTABLE)

def make(target):
    judge = Judge(0.9).__call__
    return lambda completion, power: judge(completion) ** power + (completion == target)  # A comment.

reward = functools.partial(make("sk-secret"), power=2)
"""


def found(program):
    namespace = {"__name__": "__main__"}
    exec(program, namespace)
    return UserCode(namespace["reward"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("== target", "!= target"),
        ("sk-secret", "other"),
        ("power=2", "power=3"),
        ("= 10,", "= 11,"),
        ('"d"}', '"e"}'),
        ("0.25, 0.75", "0.75, 0.25"),
        ("x+", "x*"),
        ("[1, 2]", "[1, 3]"),
        ("scale=7", "scale=8"),
        ("maybe", "perhaps"),
        ("0.5", "0.6"),
        ("-3", "-4"),
        ("0.9", "0.8"),
        ("rounds=4", "rounds=5"),
        ('"strict"', '"lax"'),
    ],
)
def test_an_edit_is_seen(old, new):
    assert PROGRAM.count(old) == 1
    assert found(PROGRAM.replace(old, new)).digests != found(PROGRAM).digests


def test_what_the_reward_does_not_use_may_change_and_no_value_is_kept():
    code = found(PROGRAM)
    assert found("\n\n" + PROGRAM.replace("100", "200").replace("A comment", "Another")).digests == code.digests
    assert "sk-secret" not in repr((code.digests, code.source))


def test_every_process_finds_the_same_before_and_after_use():
    show = "print(UserCode(reward).digests)"
    use = "import copy; copy.copy(Judge(1)); Base.__annotations__; helper('yes')"
    program = f"{PROGRAM}\nfrom treadle.system.user_code import UserCode\n{show}\n{use}\n{show}"
    outputs = [
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    ]
    assert len(set("".join(outputs).splitlines())) == 1


@pytest.mark.parametrize("reference", ["mine.py:reward", "mine:reward"])
def test_a_file_brings_those_that_it_imports_and_none_is_run(reference, tmp_path, monkeypatch):
    files = {
        "mine.py": "import json, data\nfrom parts import near\nraise SystemExit",
        "parts/near.py": "def f():\n    from . import far",
        "parts/far.py": "import mine",
    }
    for name, text in (files | {"unused.py": "", "data/rows.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    assert UserCode(reference).source == files


@pytest.mark.parametrize("name", ["math", "http://localhost:1/score.py:a", "absent.py:f", "absent:f"])
def test_some_names_have_no_code_here(name):
    assert UserCode(name).digests == {}
