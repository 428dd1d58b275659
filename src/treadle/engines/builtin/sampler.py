"""Logits to tokens. A draw depends on its sample's seed and position, and not on what else is in the batch.

It is an exponential race (Gumbel-max) in two rounds: among blocks of ids, then within the winning block. That is exact,
it needs a few hundred random numbers rather than one for each id, and rounding changes it only in a near tie, where a
cumulative sum would shift every boundary. Shapes: B samples, V ids.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from treadle.accelerator.device import precise
from treadle.accelerator.transfers import upload
from treadle.engines.sample import Sample
from treadle.errors import Diverged
from treadle.model.allowed import Allowed
from treadle.records import Request, TopLogprobs

BLOCK = 256
TOP_P_CANDIDATES = 512  # How many ids top-p looks at before it sorts them all.


class SampledTokens(NamedTuple):
    """More tokens for some samples. One whose draft was accepted comes several times, in order."""

    samples: Sequence[Sample]
    tokens: Sequence[int]
    logprobs: Sequence[float]


def draw_for(samples: Sequence[Sample], logits: Tensor) -> SampledTokens:
    """Draw each sample's next tokens, and record the top-k log-probabilities of those that ask for them.

    A sample has a row of logits after its last token, and one after each token of its draft.
    """
    by_row = [sample for sample in samples for _ in range(1 + len(sample.draft))]
    positions = [len(sample.ids) + ahead for sample in samples for ahead in range(1 + len(sample.draft))]
    logits = restricted(logits, [sample.allowed() for sample in by_row])
    tokens, logprobs = draw(logits, [sample.request for sample in by_row], positions)
    for row, sample in enumerate(by_row):
        if sample.request.alternatives:
            sample.alternatives.append(as_pairs(*top_logprobs(logits[row], sample.request)))
    return accepted(samples, tokens, logprobs)


def accepted(samples: Sequence[Sample], tokens: Sequence[int], logprobs: Sequence[float]) -> SampledTokens:
    """Of each sample's rows, those up to the first whose token is not the draft's. Later ones read a wrong token."""
    owners: list[Sample] = []
    rows: list[int] = []
    first = 0
    for sample in samples:
        count = 1
        while count <= len(sample.draft) and tokens[first + count - 1] == sample.draft[count - 1]:
            count += 1
        owners += [sample] * count
        rows += range(first, first + count)
        first += 1 + len(sample.draft)
    return SampledTokens(owners, [tokens[row] for row in rows], [logprobs[row] for row in rows])


def restricted(logits: Tensor, masks: Sequence[bytes | None]) -> Tensor:
    allowed = Allowed.of(masks, logits.device)
    return allowed.restrict(logits) if allowed else logits


def draw(logits: Tensor, requests: Sequence[Request], positions: Sequence[int]) -> tuple[list[int], list[float]]:
    """A token for each row of [B, V] logits, and its log-probability before top-p and top-k."""
    temperatures = [request.temperature for request in requests]
    if any(temperature not in (0, 1) for temperature in temperatures):
        logits = logits / _column([temperature or 1 for temperature in temperatures], np.float32, logits)
    probs = logits.softmax(1)
    if any(temperatures):
        tokens = _race(_truncate(probs, requests), [request.seed for request in requests], positions)
    if not all(temperatures):
        greedy = logits.argmax(1)
        tokens = tokens.where(_column(temperatures, bool, logits)[:, 0], greedy) if any(temperatures) else greedy
    logprobs = probs.gather(1, tokens[:, None])[:, 0].log()  # Truncation has left the chosen ones as they were.
    # One transfer, which is where the host waits for a GPU's pass.
    return checked(torch.stack([precise(tokens), precise(logprobs)]).numpy(force=True))


def checked(drawn: NDArray[np.float64]) -> tuple[list[int], list[float]]:
    """Unpack [2, B] tokens and their log-probabilities, which must be finite."""
    ids, chosen = drawn
    if not np.isfinite(chosen).all():
        raise Diverged
    return ids.astype(int).tolist(), chosen.tolist()


def top_logprobs(logits: Tensor, request: Request) -> tuple[Tensor, Tensor]:
    """The top-k log-probabilities, and their ids."""
    return (logits / (request.temperature or 1)).log_softmax(0).topk(request.alternatives)


def as_pairs(logprobs: Tensor | NDArray[Any], ids: Tensor | NDArray[Any]) -> TopLogprobs:
    return tuple(zip(ids.tolist(), logprobs.tolist(), strict=True))


def _truncate(probs: Tensor, requests: Sequence[Request]) -> Tensor:
    """Zero what is outside the top k, and then outside the top p of what is left. Ties with the last one kept stay."""
    vocabulary = probs.shape[1]
    ks = [min(request.top_k or vocabulary, vocabulary) for request in requests]
    cut = [k < vocabulary or request.top_p < 1 for k, request in zip(ks, requests, strict=True)]
    if not any(cut):
        return probs
    top_k = _column(ks, np.int64, probs)
    top_p = _column([request.top_p for request in requests], np.float32, probs)
    is_cut = _column(cut, bool, probs)
    for width in (min(max(TOP_P_CANDIDATES, *(k % vocabulary for k in ks)), vocabulary), vocabulary):
        top_logprobs = probs.topk(width, dim=1).values
        mass = top_logprobs.cumsum(1)
        wanted = top_p * torch.where(top_k <= width, mass.gather(1, top_k.clamp(max=width) - 1), 1.0)
        if width == vocabulary or (~is_cut | (mass[:, -1:] >= wanted)).all():
            break
    last = torch.minimum((mass < wanted).sum(1, keepdim=True), top_k.clamp(max=width) - 1)
    return probs.masked_fill_(is_cut & (probs < top_logprobs.gather(1, last)), 0)


def _column(values: Sequence[float], dtype: DTypeLike, like: Tensor) -> Tensor:
    return upload(np.array(values, dtype)[:, None], like.device)


def _race(probs: Tensor, seeds: Sequence[int], positions: Sequence[int]) -> Tensor:
    rows, vocabulary = probs.shape
    padding = -vocabulary % BLOCK
    blocks = (F.pad(probs, (0, padding)) if padding else probs).view(rows, -1, BLOCK)
    times = upload(_exponentials(seeds, positions, BLOCK + blocks.shape[1]), probs.device)
    block = (blocks.sum(2) / times[:, BLOCK:]).argmax(1)
    within = (blocks[torch.arange(rows, device=probs.device), block] / times[:, :BLOCK]).argmax(1)
    return block * BLOCK + within


def _exponentials(seeds: Sequence[int], positions: Sequence[int], count: int) -> NDArray[np.float32]:
    """[B, count] positive numbers from a counter-based generator, the same on every device."""
    bits = np.stack(
        [
            np.random.Philox(key=seed % 2**128, counter=[0, position, 0, 0]).random_raw(count)
            for seed, position in zip(seeds, positions, strict=True)
        ]
    )
    return -np.log(((bits >> 12) + 0.5) / 2**52).astype(np.float32)
