import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from treadle import RunError
from treadle.engines.builtin.sampler import _truncate, draw
from treadle.records import Request


def request(seed=0, **options):
    return Request("", (1,), seed, 1, **options)


def test_logprobs_are_at_the_temperature():
    tokens, logprobs = draw(torch.tensor([[1.0, 0.0]]), [request(temperature=0.5, top_k=1)], [0])
    assert (tokens, logprobs) == ([0], [pytest.approx(-0.126928, abs=1e-6)])


def test_top_p_cuts_the_draw_and_not_the_logprob():
    probs = [0.5, 0.3, 0.2]
    requests = [request(seed, top_p=0.75) for seed in range(100)]
    tokens, logprobs = draw(torch.tensor([probs] * 100).log(), requests, [0] * 100)
    assert set(tokens) == {0, 1}
    assert logprobs == pytest.approx([math.log(probs[token]) for token in tokens])


@pytest.mark.parametrize("vary", ["seed", "position"])
def test_draws_follow_the_distribution(vary):
    wanted, count = {3: 0.4, 200: 0.05, 256: 0.25, 300: 0.1, 599: 0.2}, 6000
    probs = torch.zeros(600).index_put_((torch.tensor(list(wanted)),), torch.tensor(list(wanted.values())))
    seeds, positions = (range(count), [0] * count) if vary == "seed" else ([0] * count, range(count))
    seen = Counter(draw(probs.log().repeat(count, 1), [request(seed) for seed in seeds], positions)[0])
    assert set(seen) == set(wanted)
    chi_square = sum((seen[token] - count * p) ** 2 / (count * p) for token, p in wanted.items())
    assert chi_square < 18.5  # Chance would pass this once in a thousand times.


settings = st.tuples(st.sampled_from([None, 1, 7, 700, 5000]), st.sampled_from([1.0, 0.999, 0.9, 0.3, 1e-6]))


@given(st.lists(settings, min_size=1, max_size=4), st.sampled_from([0.1, 4.0]))
def test_the_kept_set_is_transformers_own(rows, spread):
    logits = spread * torch.randn(len(rows), 1500, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    kept = _truncate(logits.softmax(1), [request(top_k=k, top_p=p) for k, p in rows]) > 0
    for row, ours, (k, p) in zip(logits, kept, rows, strict=True):
        theirs = TopPLogitsWarper(p)(None, TopKLogitsWarper(k or 1500)(None, row[None]))
        assert torch.equal(ours, theirs[0].isfinite())


def test_a_draw_does_not_depend_on_its_neighbours():
    logits = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0))
    requests = [request(1), request(2, temperature=0), request(3, top_p=0.5), request(4, temperature=2, top_k=9)]
    together, _ = draw(logits, requests, [5, 6, 7, 8])
    assert together == [draw(logits[[n]], [requests[n]], [5 + n])[0][0] for n in range(4)]
    assert together[1] == logits[1].argmax()


def test_broken_logits_are_an_error_and_not_a_token():
    with pytest.raises(RunError, match="not finite"):
        draw(torch.tensor([[0.0, math.nan]]), [request()], [0])
