"""Every way to multiply gives the product."""

import contextlib
import random

import pytest
import torch

from treadle.accelerator import matmul

pytestmark = pytest.mark.skipif(not matmul._has_onednn(), reason="this torch has no oneDNN")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("library", matmul.CHOICES)
def test_any_shape_and_layout(library, dtype, packed, monkeypatch):
    monkeypatch.setattr(matmul, "choice", lambda: library)
    rng, generator = random.Random(0), torch.Generator().manual_seed(0)

    def matrix(rows, columns):
        """Of small whole numbers, so that even bf16 is exact."""
        values = torch.randint(-1, 2, (rows + 1, columns + 1), generator=generator).to(dtype)[1:, 1:]
        return rng.choice([values, values.contiguous(), values.T.contiguous().T])

    with matmul.Packed(1 << 20).in_use() if packed else contextlib.nullcontext():
        for _ in range(60):
            rows, width, outputs = (rng.choice([1, 2, 7, 16, 49, 130]) for _ in range(3))
            x, weight = matrix(rows, width), matrix(outputs, width)
            x = rng.choice([x, x[None]])
            assert torch.equal(matmul.product(x, weight).double(), x.double() @ weight.double().T)


@pytest.mark.parametrize(
    ("wins", "choice"), [([True], "onednn"), ([False, True], "mixed"), ([False, False], "default")]
)
def test_onednn_is_chosen_where_it_wins(wins, choice, monkeypatch):
    def beats(challenger, holder):
        assert torch.equal(torch.stack(challenger()), torch.stack(holder()))
        return wins.pop(0)

    monkeypatch.setattr(matmul, "_beats", beats)
    assert matmul._measure() == choice


@pytest.mark.parametrize("library", ["mixed", "onednn"])
def test_packed_copies_stay_within_their_room_and_their_block(library, monkeypatch):
    monkeypatch.setattr(matmul, "choice", lambda: library)
    x, weights = torch.ones(1, 4), [torch.ones(4, 4) for _ in range(3)]

    def first_outputs():
        return [matmul.product(x, weight)[0, 0].item() for weight in weights]

    with matmul.Packed(2 * weights[0].nbytes).in_use():
        assert first_outputs() == [4, 4, 4]
        for weight in weights:
            weight.zero_()
        assert first_outputs() == [4, 4, 0]
    assert first_outputs() == [0, 0, 0]
