"""The order of a mixture's draws, and the curriculum."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.data.mixture import Curriculum, Mixture, interleaved
from treadle.records import Episode, Group, Prompt
from treadle.rollout.steps import Draws


class Numbers(list):
    """In place of a `TrainingSet`. A prompt's line is its row."""

    def __init__(self, name, size):
        super().__init__(Prompt((), [], None, {}, "f", at, source=name) for at in range(size))
        self.get, self.fingerprint = self.__getitem__, f"{name}{size}"


MIXTURE = Mixture([Numbers("a", 20), Numbers("b", 6)], [3, 1])


def played(taken):
    """Even rows are always solved."""
    return [Group(draw, it, (Episode((), 1), Episode((), 1 - it.line % 2))) for draw, it in taken]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6), st.integers(0, 10**9))
def test_every_stretch_has_each_sources_share_and_skips_none_of_its_draws(weights, start):
    places = list(map(interleaved(weights), range(start, start + 40)))
    for source, weight in enumerate(weights):
        numbers = [number for its, number in places if its == source]
        assert numbers == [numbers[0] + n for n in range(len(numbers))]
        assert abs(len(numbers) - 40 * weight / sum(weights)) <= 1 + len(weights) * weight / sum(weights)


def test_each_source_goes_through_epochs_of_its_own():
    curriculum = Curriculum(MIXTURE, seed=0)
    drawn = [curriculum(draw) for draw in range(80)]
    a, b = ([it.line for it in drawn if it.source == name] for name in "ab")
    assert (len(a), len(b)) == (60, 20) and a[:20] != a[20:40] and curriculum.state_dict() == {}
    assert all(sorted(a[n : n + 20]) == [*range(20)] for n in (0, 20, 40)) and sorted(b[6:12]) == [*range(6)]


def test_flat_prompts_are_drawn_less_often_and_the_sources_keep_their_shares():
    draws, counts = Draws(curriculum := Curriculum(MIXTURE, 0, flat_weight=0.2)), Counter()
    for _ in range(500):
        curriculum.observe(groups := played(draws.take(4)))
        counts.update((group.prompt.source, group.flat) for group in groups)
    assert curriculum.metrics() == {"flat_prompts": 0.5} and counts["a", True] + counts["a", False] == 1500
    assert counts["a", True] / counts["a", False] == pytest.approx(0.2, abs=0.04)


@given(st.lists(st.booleans(), min_size=12, max_size=12), st.integers(0, 2))
def test_a_resume_draws_the_same_prompts_with_any_steps_ahead(kills, staleness):
    def run(kills):
        draws, ahead, seen = Draws(curriculum := Curriculum(MIXTURE, 1, 0.3)), [], []
        for killed in kills:
            while len(ahead) <= staleness:
                ahead.append(draws.take(5))
            curriculum.observe(groups := played(ahead.pop(0)))
            draws.trained(group.draw for group in groups)
            seen += groups
            if killed:
                state, position = json.loads(json.dumps(curriculum.state_dict())), draws.position
                draws, ahead = Draws(curriculum := Curriculum(MIXTURE, 1, 0.3)), []
                curriculum.load_state_dict(state), draws.seek(position)
        return seen

    assert run(kills) == run([False] * 12)


def test_what_was_known_of_rows_that_have_changed_is_dropped():
    curriculum = Curriculum(MIXTURE, 0, 0.5)
    curriculum.observe(played(Draws(curriculum).take(40)))
    edited = Curriculum(Mixture([MIXTURE.sets[0], Numbers("b", 2)], [3, 1]), 0, 0.5)
    edited.load_state_dict(curriculum.state_dict())
    assert [len(source["flat"]) for source in edited.state_dict()["sources"]] == [10, 0]
