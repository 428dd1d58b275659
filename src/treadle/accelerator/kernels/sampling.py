"""The built-in engine's sampler in one kernel, with a program for each sample. It draws the same tokens from a seed.

An id's mass is its probability divided by the highest probability. Shapes: B samples, V ids.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

CHUNK = 4096  # Ids that a program looks at in one step.


def sample(logits: Tensor, settings: Tensor, counters: Tensor, block: int) -> Tensor:
    """[2, B] in fp64: a token for each row of fp32 logits, and its log-probability before top-p and top-k.

    `settings` is [5, B] int64: the seed's low and high words, top-k, and the fp64 bits of temperature and top-p.
    `counters` says how many tokens each sample has drawn before. The exponential race is among blocks of `block` ids.
    """
    rows, vocabulary = logits.shape
    drawn = logits.new_empty(2, rows, dtype=torch.float64)
    chunk = max(block, min(CHUNK, triton.next_power_of_2(vocabulary)))
    _sample[(rows,)](
        logits.contiguous(), settings, counters, drawn, settings.stride(0), vocabulary, block, chunk, num_warps=16
    )
    return drawn


@triton.jit
def _exponentials(index: tl.tensor, counter: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Exponential variates at `index` of NumPy's Philox stream, which counts from 1 and makes four words at a time."""
    zero = (index * 0).to(tl.uint64)
    a, b, c, d = tl.philox_impl((index // 4 + 1).to(tl.uint64), zero + counter, zero, zero, zero + low, zero + high)
    bits = tl.where(index % 4 < 2, tl.where(index % 4 == 0, a, b), tl.where(index % 4 == 2, c, d))
    return -tl.log(((bits >> 12).to(tl.float64) + 0.5) * 2.0**-52).to(tl.float32)


@triton.jit
def _masses(logits: tl.tensor, ids: tl.tensor, peak: tl.tensor, temperature: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.exp((tl.load(logits + ids, ids < V, float("-inf")) - peak) / temperature)


@triton.jit
def _cutoff(
    logits: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    wanted: tl.tensor,
    BY_MASS: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The highest mass such that the ids with at least that much are `wanted` in number, or in mass.

    Positive floats are in the order of their bits, so each sweep finds three more of those, and nothing is sorted.
    """
    bits = tl.full([], 0, tl.int32)
    for sweep in range(10):
        shift = 27 - 3 * sweep
        pivots = (bits + (tl.arange(0, 8) << shift)).to(tl.float32, bitcast=True)[:, None]
        sums = tl.full([8, CHUNK], 0, tl.float32)
        for start in range(0, V, CHUNK):
            masses = _masses(logits, start + tl.arange(0, CHUNK), peak, temperature, V)[None, :]
            sums += tl.where(masses >= pivots, masses if BY_MASS else 1.0, 0.0)
        bits += tl.max(tl.where(tl.sum(sums, 1) >= wanted, tl.arange(0, 8), 0)) << shift
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _truncation(
    logits: tl.tensor,
    peak: tl.tensor,
    temperature: tl.tensor,
    total: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """The least mass that is inside the top k, and inside the top p of those."""
    least = tl.full([], 0, tl.float32)
    if top_k < V:
        least = _cutoff(logits, peak, temperature, top_k.to(tl.float32), False, V, CHUNK)
        excess = tl.full([CHUNK], 0, tl.float32)
        for start in range(0, V, CHUNK):
            excess += tl.maximum(_masses(logits, start + tl.arange(0, CHUNK), peak, temperature, V) - least, 0.0)
        total = tl.sum(excess) + top_k.to(tl.float32) * least  # Of exactly k ids, however many tie with the last.
    if top_p < 1:
        least = tl.maximum(least, _cutoff(logits, peak, temperature, top_p * total, True, V, CHUNK))
    return tl.minimum(least, 1.0)


@triton.jit(do_not_specialize=["settings", "counters", "stride"])
def _sample(
    all_logits: tl.tensor,
    settings: tl.tensor,
    counters: tl.tensor,
    drawn: tl.tensor,
    stride: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits = all_logits + row.to(tl.int64) * V
    own = settings + row
    lanes = tl.arange(0, CHUNK)
    asked = tl.load(own + 3 * stride).to(tl.float64, bitcast=True).to(tl.float32)
    temperature = tl.where(asked == 0, 1.0, asked)

    highest, holder = tl.full([CHUNK], float("-inf"), tl.float32), tl.full([CHUNK], 0, tl.int32)
    for start in range(0, V, CHUNK):
        values = tl.load(logits + start + lanes, start + lanes < V, float("-inf"))
        holder = tl.where(values > highest, start + lanes, holder)
        highest = tl.where(values > highest, values, highest)
    peak = tl.max(highest)
    token = tl.min(tl.where(highest == peak, holder, V - 1))
    sums = tl.full([CHUNK], 0, tl.float32)
    for start in range(0, V, CHUNK):
        sums += _masses(logits, start + lanes, peak, temperature, V)
    total = tl.sum(sums)

    if asked != 0:
        top_p = tl.load(own + 4 * stride).to(tl.float64, bitcast=True).to(tl.float32)
        least = _truncation(logits, peak, temperature, total, tl.load(own + 2 * stride), top_p, V, CHUNK)
        low, high = tl.load(own).to(tl.uint64, bitcast=True), tl.load(own + stride).to(tl.uint64, bitcast=True)
        counter = tl.load(counters + row).to(tl.uint64)
        within = tl.arange(0, BLOCK)
        leaders, speeds = tl.full([CHUNK // BLOCK], 0, tl.int32), tl.full([CHUNK // BLOCK], 0, tl.float32)
        for start in range(0, V, CHUNK):
            blocks = start // BLOCK + tl.arange(0, CHUNK // BLOCK)
            by_block = _masses(logits, blocks[:, None] * BLOCK + within[None, :], peak, temperature, V)
            kept = tl.sum(tl.where(by_block >= least, by_block, 0.0), 1)
            speed = kept / _exponentials(BLOCK + blocks, counter, low, high)
            leaders = tl.where(speed > speeds, blocks, leaders)
            speeds = tl.where(speed > speeds, speed, speeds)
        first = tl.max(tl.where(speeds == tl.max(speeds), leaders, 0)) * BLOCK
        masses = _masses(logits, first + within, peak, temperature, V)
        final = tl.where(masses >= least, masses, 0.0) / _exponentials(within, counter, low, high)
        # Even broken logits give a real id, since the next pass reads it before the host has seen them.
        token = tl.minimum(first + tl.min(tl.where(final == tl.max(final), within, BLOCK)), V - 1)

    tl.store(drawn + row, token)
    tl.store(drawn + tl.num_programs(0) + row, (tl.load(logits + token) - peak) / temperature - tl.log(total))
