import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.tiny import turn
from treadle.algorithms.packing import pack
from treadle.records import Batch
from treadle.system.imports import pickled, pickled_once
from treadle.trainer.client import _for_the_wire

ids = st.lists(st.integers(0, 2), min_size=1, max_size=6)  # Few symbols, so that prefixes collide.
batches = st.lists(st.builds(turn, ids, ids | st.just([])), max_size=12)


def history(packed, index):
    """The tokens that the token at `index` attends to."""
    for branch in packed.branches:
        if index in branch.path[-branch.length :]:
            path = branch.path[: list(branch.path).index(index) + 1]
            assert list(packed.positions[path]) == list(range(len(path)))
            return tuple(packed.tokens[path])
    raise AssertionError("No branch holds this token.")


@given(batches, st.integers(1, 30), st.booleans())
def test_each_sampled_token_is_predicted_once_from_its_own_context(turns, budget, share):
    expected = [(t.context + t.ids[:at], token) for t in turns for at, token in enumerate(t.ids)]
    found = [
        (place, (history(packed, source), target))
        for packed in pack(turns, budget, share)
        for source, target, place in zip(packed.sources, packed.targets, packed.places, strict=True)
    ]
    assert sorted(found) == list(enumerate(expected))


@given(batches, st.integers(1, 30), st.booleans())
def test_only_a_lone_turn_may_pass_the_budget(turns, budget, share):
    for packed in pack(turns, budget, share):
        lengths = [branch.length for branch in packed.branches]
        assert (sum(lengths) if share else max(lengths) * len(lengths)) <= budget or len(lengths) == 1
        own = np.concatenate([branch.path[-branch.length :] for branch in packed.branches])
        assert list(own) == list(range(len(packed.tokens)))
        assert share or all(len(branch.path) == branch.length for branch in packed.branches)


@given(batches, st.integers(1, 30))
def test_an_elastic_budget_is_passed_by_less_than_a_turn(turns, budget):
    for packed in pack(turns, budget, elastic=True):
        assert len(packed.tokens) < budget + max(map(len, packed.paths))


def test_a_prompt_that_is_longer_than_an_elastic_budget_is_computed_once():
    turns = [turn([prompt] * 1000, [sample] * 32) for prompt in (1, 2) for sample in range(3, 11)]
    assert [len(packed.tokens) for packed in pack(turns, 512, elastic=True)] == [1000 + 8 * 31] * 2


@given(batches)
def test_each_distinct_prefix_is_computed_once(turns):
    sequences = [t.context + t.ids[:-1] for t in turns if t.ids]
    prefixes = {sequence[: end + 1] for sequence in sequences for end in range(len(sequence))}
    assert sum(len(packed.tokens) for packed in pack(turns, 10_000)) == len(prefixes)


def test_the_last_token_is_a_target_and_no_input():
    (packed,) = pack([turn([7, 2, 8], [5, 2])], 100)
    assert (list(packed.tokens), list(packed.sources), list(packed.targets)) == ([7, 2, 8, 5], [2, 3], [5, 2])


def test_a_batch_reaches_other_processes_with_its_tokens_and_columns():
    turns = tuple(tiny.tangled_turns())
    sizes = [len(turn.ids) for turn in turns]
    steady = np.repeat(np.float32([0.5, np.nan, -1]), [40, 1, sum(sizes) - 41])
    columns = {"steady": steady, "varied": np.arange(sum(sizes)), "wide": np.ones((sum(sizes), 2)), "none": steady[:0]}
    arrived = pickle.loads(pickled(pickled_once(_for_the_wire(Batch(turns, columns)))))
    assert [(it.context, it.ids) for it in arrived.turns] == [(it.context, it.ids) for it in turns]
    for name, column in columns.items():
        np.testing.assert_array_equal(arrived.columns[name], column, strict=True)
