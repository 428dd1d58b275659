import itertools
import json
from contextlib import closing

import pytest

from tests import tiny
from treadle import RunError
from treadle.config.rollout import EvalConfig
from treadle.records import Episode, Group
from treadle.runs.display import Display
from treadle.runs.logs import to_json
from treadle.runs.metrics import Health, describe_eval, pass_at

SETTINGS = {"updates": 1, "max_tokens": 256, "rewarded": True, "needs_rewards": True, "needs_contrast": True}
FINE = {"step": 1, "reward": 0.5, "flat_groups": 0.5, "truncated": 0.5, "logprob_gap": 1e-5}
FINE |= {"skipped_updates": 0, "unscored": 0.5, "failures/f1": 0.5}
GROUPS = [Group(0, None, (Episode((), None, {"f1": None}, {"f1": "its traceback"}),))]


@pytest.mark.parametrize("passed", range(6))
@pytest.mark.parametrize("k", [1, 2, 5])
def test_pass_at_k_is_the_mean_over_all_subsets(k, passed):
    subsets = list(itertools.combinations([True] * passed + [False] * (5 - passed), k))
    assert pass_at(k, 5, passed) == pytest.approx(sum(map(any, subsets)) / len(subsets))


def test_a_sample_passes_by_the_first_reward():
    def group(*scores):
        return Group(0, None, tuple(Episode((tiny.turn([1], [2]),), 5, {"a": s, "b": 1}) for s in scores))

    line = describe_eval(0, "x", [group(1, 0.9, None), group(0, 0, 0)], EvalConfig(samples=3, temperature=1))
    assert {key: line[key] for key in line if "@" in key} == pytest.approx(
        {"pass@1": 1 / 6, "pass@2": 1 / 3, "pass@3": 0.5}
    )


@pytest.mark.parametrize(
    ("change", "precision", "advice"),
    [
        ({}, "fp32", None),
        ({"flat_groups": 1}, "fp32", "all groups are flat"),
        ({"truncated": 0.6}, "fp32", "60% of completions were cut off"),
        ({"logprob_gap": 0.02}, "fp32", "logprob_gap is 0.02"),
        ({"logprob_gap": 0.02}, "bf16", None),
        ({"skipped_updates": 1}, "fp32", "not finite"),
    ],
)
def test_advice_is_given_once(change, precision, advice, caplog):
    health = Health(100, precision, **SETTINGS)
    health.check(FINE | change, GROUPS)
    health.check(FINE | change, GROUPS)
    assert [advice in message for message in caplog.messages] == ([True] if advice else [])


@pytest.mark.parametrize("key", ["failures/f1", "unscored", "skipped_updates"])
@pytest.mark.parametrize(("good_steps", "patience"), [(0, 3), (1, 10)])
def test_trouble_that_lasts_stops_the_run(key, good_steps, patience):
    health = Health(100, "fp32", **SETTINGS)
    for line in [FINE] * good_steps + [FINE | {key: 1}] * (patience - 1):
        health.check(line, GROUPS)
    with pytest.raises(RunError):
        health.check(FINE | {key: 1}, GROUPS)


def test_lines_are_strict_json():
    assert json.loads(to_json({"loss": float("nan"), "text": "a\nb"})) == {"loss": None, "text": "a\nb"}


def test_users_text_stays_text_on_the_terminal(capsys):
    with closing(Display()) as display:
        display.say("[/red] :smile: \x1b[2J\r")
    assert capsys.readouterr().err == "[/red] :smile: \\x1b[2J\\r\n"
