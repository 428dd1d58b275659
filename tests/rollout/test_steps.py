from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests import tiny
from treadle.config.algorithm import AlgorithmConfig
from treadle.config.rollout import BatchConfig, SamplingConfig
from treadle.records import Episode, Group, Position
from treadle.rollout.steps import Draws, Rollout


def rollout(rewards_of, **options):
    """Each group has completions of 6, 8 and 10 tokens, of at most 10."""

    def collect(stream, prompts, samples, sampling):
        turns = [tiny.turn([5], [6] * length) for length in (6, 8, 10)]
        return lambda: [
            Group(draw, None, tuple(Episode((t,), r) for t, r in zip(turns, rewards_of(draw), strict=True)))
            for draw, _ in prompts
        ]

    sections = BatchConfig(prompts=3), SamplingConfig(max_tokens=10), AlgorithmConfig(**options)
    return Rollout(SimpleNamespace(start=collect), Draws(str), *sections)


def test_flat_groups_are_replaced_although_their_lengths_differ():
    steps = rollout(lambda draw: [0, 0, draw % 2], dynamic_sampling=True, overlong_buffer=4)
    sampled = steps.collect(1)
    assert [group.draw for group in sampled.groups] == [1, 3, 5]
    assert sampled.metrics == {"dropped_groups": 3, "sampled_reward": pytest.approx(1 / 6)}
    assert steps.draws.position == Position(6, (1, 3, 5))


def test_redraws_are_bounded_and_flat_groups_fill_the_rest():
    steps = rollout(lambda draw: [0, 0, draw == 4], dynamic_sampling=True, redraws=2)
    assert [group.draw for group in steps.collect(1).groups] == [4, 0, 1]
    assert steps.draws.position.cursor == 3 + 3 + 2


def test_the_overlong_penalty():
    for rewards, expected in [([1, 1, 1], [1, 0.5, 0]), ([None] * 3, [None] * 3)]:
        group = rollout(lambda _, rewards=rewards: rewards, overlong_buffer=4).collect(1).groups[0]
        assert [episode.reward for episode in group.episodes] == expected


def test_prompts_that_were_sampled_ahead_for_a_skipped_step_come_next():
    steps = replace(rollout(lambda _: [0, 0, 1]), staleness=1)
    steps.draws.trained(group.draw for group in steps.collect(1).groups)
    assert [group.draw for group in steps.collect(3).groups] == [3, 4, 5]
    assert steps.draws.position == Position(9, (3, 4, 5, 6, 7, 8))
