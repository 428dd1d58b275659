import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from treadle.errors import InputError
from treadle.weight_sync.buckets import Spec, checksum, cut

SHAPES = st.lists(st.lists(st.integers(1, 6), max_size=3).map(tuple), min_size=1, max_size=8)


@given(SHAPES, st.integers(144, 2000), st.sampled_from([torch.float32, torch.bfloat16]))
def test_any_tensors_survive_any_bucket_size(shapes, size, dtype):
    sent = {str(n): torch.randn(shape).to(dtype) for n, shape in enumerate(shapes)}
    received = {name: torch.full_like(tensor, torch.nan) for name, tensor in sent.items()}
    for pieces in cut([Spec(name, tuple(tensor.shape), dtype) for name, tensor in sent.items()], size):
        bucket = torch.empty(size, dtype=torch.uint8)
        for piece in pieces:
            piece.inside(bucket).copy_(piece.of(sent[piece.spec.name]))
        for piece in pieces:
            piece.of(received[piece.spec.name]).copy_(piece.inside(bucket))
    torch.testing.assert_close(received, sent, atol=0, rtol=0)


def test_a_row_larger_than_a_bucket_is_refused():
    with pytest.raises(InputError, match="bucket_mb is too small: one row of w"):
        cut([Spec("w", (2, 100), torch.float32)], 399)


@given(st.integers(1, 30_000), st.integers(0, 7), st.data())
def test_a_checksum_shows_any_flipped_bit_wherever_the_tensor_lies(size, offset, data):
    tensor = torch.randint(256, (size + offset,), dtype=torch.uint8, generator=torch.manual_seed(size))[offset:]
    changed = tensor.clone()
    assert checksum(changed) == checksum(tensor)
    changed[data.draw(st.integers(0, size - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert checksum(changed) != checksum(tensor)


def test_a_checksum_shows_blocks_that_changed_places():
    tensor = torch.randn(2, 2048)
    assert checksum(tensor) != checksum(tensor.flip(0))
