from hypothesis import given
from hypothesis import strategies as st

from treadle.records import Position
from treadle.rollout.steps import Draws


def resumed(draws):
    (fresh := Draws(str)).seek(draws.position)
    return fresh


def test_draws_that_ran_ahead_of_training_are_made_again():
    draws = Draws(str)
    draws.take(4)
    draws.trained([0, 2])
    assert draws.position == Position(4, (1, 3))
    assert [prompt for _, prompt in resumed(draws).take(6)] == list("134567")


@given(st.lists(st.tuples(st.integers(0, 5), st.randoms(), st.booleans()), max_size=20))
def test_each_draw_is_trained_once_however_a_run_is_broken(rounds):
    draws, held, trained = Draws(str), [], []
    for count, rng, killed in rounds:
        held += [draw for draw, _ in draws.take(count)]
        done = rng.sample(held, rng.randint(0, len(held)))
        draws.trained(done)
        trained, held = trained + done, [draw for draw in held if draw not in done]
        if killed:
            draws, held = resumed(draws), []
    assert sorted([*trained, *draws.position.pending]) == list(range(draws.position.cursor))
