import socket

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.weight_sync.buckets import Spec, WeightSlice
from treadle.weight_sync.delta import CHANGE_BYTES, Baseline, Positions, decode, encode
from treadle.weight_sync.links import BrokenOff, Links

CPU = torch.device("cpu")
SHAPES = st.lists(st.integers(1, 40), max_size=3).map(tuple)
SPECS = st.lists(
    st.tuples(SHAPES, st.sampled_from([torch.bfloat16, torch.float32, torch.uint8])), min_size=1, max_size=5
)


def as_bytes(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def halves(tensor):
    """As two ranks would hold it, by its last axis."""
    if not tensor.ndim:
        return WeightSlice.whole(tensor), WeightSlice(())
    at = tensor.shape[-1] // 2
    offsets = (0,) * (tensor.ndim - 1)
    return tuple(
        WeightSlice(tuple(tensor.shape), (*offsets, start), view)
        for start, view in ((0, tensor[..., :at]), (at, tensor[..., at:]))
    )


@settings(max_examples=40)
@given(SPECS, st.integers(50, 3000), st.sampled_from([0.001, 0.05]))
def test_any_changed_bits_reach_divided_receivers_whose_checksums_add_up(kinds, limit, share):
    torch.manual_seed(limit)
    specs = [Spec(str(n), *kind) for n, kind in enumerate(kinds)]
    ours = {it.name: (100 * torch.rand(it.shape)).to(it.dtype) for it in specs}
    theirs = {name: tensor.clone() for name, tensor in ours.items()}
    ranks = [{name: halves(tensor)[rank] for name, tensor in theirs.items()} for rank in (0, 1)]
    baseline = Baseline(specs, [(name, half) for name, it in ours.items() for half in halves(it)], CPU)
    baseline.reset()
    for data in map(as_bytes, ours.values()):  # Any bits, so NaNs and negative zeros too.
        data ^= (torch.rand(len(data)) < share) * torch.randint(256, data.shape, dtype=torch.uint8)
    delta, positions = baseline.advance(), Positions(specs)
    for changes in baseline.gather(delta, limit, everywhere=False):
        data, layout = encode(changes)
        assert len(data) <= limit * CHANGE_BYTES
        for targets in ranks:
            positions.apply(decode(data, **layout), targets)
    assert all(as_bytes(ours[name]).equal(as_bytes(theirs[name])) for name in ours)
    assert (sum(positions.checksum_of(targets, CPU) for targets in ranks) - delta.checksum) % 2**64 == 0
    assert not any(baseline.advance().counts)


@settings(max_examples=40)
@given(st.integers(0, 63), st.integers(0, 63), st.integers(0, 15))
def test_the_checksum_shows_a_flipped_bit_and_elements_that_changed_places(first, second, bit):
    def checksum(tensor):
        return positions.checksum_of({"w": WeightSlice.whole(tensor.view(8, 8))}, CPU)

    positions, weights = Positions([Spec("w", (8, 8), torch.bfloat16)]), torch.arange(64).bfloat16()
    flipped, swapped = weights.clone(), weights.clone()
    flipped.view(torch.uint8)[2 * first + bit // 8] ^= 1 << bit % 8
    swapped[[first, second]] = weights[[second, first]]
    assert checksum(flipped) != checksum(weights)
    assert (checksum(swapped) == checksum(weights)) == (first == second)


def test_after_dense_changes_everything_is_sent_and_the_next_delta_starts_from_those():
    weights = torch.zeros(300, 1000)
    baseline = Baseline([Spec("w", (300, 1000), torch.bfloat16)], [("w", WeightSlice.whole(weights))], CPU)
    baseline.reset()
    weights += 1
    assert baseline.advance() is None
    weights[299] += 1
    weights[0] += 1e-4  # Less than bf16 can show.
    assert baseline.advance().counts == [1000]


def test_links_admit_only_the_key_and_break_when_an_end_closes():
    listening, reaching = Links(10), Links(10)
    ticket = listening.listen("127.0.0.1", 1)
    with socket.create_connection((ticket.host, ticket.port), 10) as stranger:
        stranger.sendall(bytes(32))
        assert stranger.recv(1) == b""
    reaching.reach(ticket)
    listening.tell({"number": 2**63 - 1})
    assert reaching.hear() == [{"number": 2**63 - 1}]
    reaching.close()
    with pytest.raises(BrokenOff):
        listening.hear()
    listening.close()
