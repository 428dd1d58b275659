"""Attention over a paged KV cache, in which a page is one token and a block table lists each sequence's slots.

The work comes in tiles. A tile is some consecutive queries and a range of one table row's keys, so the samples of a
group read their prompt in one tile and their own tokens in one each. A tile's keys are split among several programs,
and a last kernel merges each query's parts by their normalisers.

The kernels read the cache's addresses from a tensor. So a CUDA graph of them outlives the cache that it first saw.

Shapes: T queries, H query heads, G heads of keys and values, D their width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.accelerator.kernels import rows_per_program, tanh
from treadle.compat.triton import steps

MOST_SPLITS = 16
SPLIT_KEYS = 128  # A split's keys are a multiple of this.


class Tiles(NamedTuple):
    """A set of tiles for one launch. No query may be in two of them."""

    # [5, tiles] Each one's row of the table, first query, number of queries, first key and end of its keys.
    ranges: Tensor
    most_queries: int
    splits: int


def splits_for(tiles: int, kv_heads: int, longest: int, device: torch.device) -> int:
    """How many programs to split a tile's keys among (split-KV): enough to keep the whole device busy."""
    programs = 16 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8
    return max(1, min(programs // (tiles * kv_heads), MOST_SPLITS, triton.cdiv(longest, SPLIT_KEYS)))


def write_cache(key: Tensor, value: Tensor, addresses: Tensor, slots: Tensor) -> None:
    """[T, G, D] each. `addresses` holds those of one layer's [slots, G, D] keys and values."""
    widths = key[0].numel(), value[0].numel()
    rows = rows_per_program(max(widths))
    _write[(triton.cdiv(len(key), rows),)](
        key.contiguous(), value.contiguous(), addresses, slots, len(key), *widths, rows
    )


def attend(
    query: Tensor,
    value_shape: Sequence[int],
    addresses: Tensor,
    table: Tensor,
    positions: Tensor,
    work: Sequence[Tiles],
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """[T, H, D]. A query sees the keys of its tiles up to its own position. One that is in no tile gives 0."""
    (count, heads, key_width), (kv_heads, value_width) = query.shape, value_shape
    query = query.contiguous()
    parts = sum(tiles.splits for tiles in work)
    first_part = 0
    partials = query.new_empty(count, heads, parts, value_width, dtype=torch.float32)
    normalisers = query.new_full((count, heads, parts), -torch.inf, dtype=torch.float32)
    for ranges, most_queries, splits in work:
        _attend[kv_heads, ranges.shape[1], splits](
            *(query, addresses, table, positions, ranges, partials, normalisers),
            *(table.stride(0), ranges.stride(0), first_part, parts, window or 1 << 30, scale, softcap),
            *(heads, kv_heads, key_width, value_width, SPLIT_KEYS),
            ROWS=_dot_size(most_queries * heads // kv_heads),
            # Two steps' keys and values then take 64 KiB of shared memory at most.
            KEYS=min(64, max(16, (1 << 14) // query.itemsize // _dot_size(max(key_width, value_width)))),
            KEY_COLUMNS=_dot_size(key_width),
            VALUE_COLUMNS=_dot_size(value_width),
        )
        first_part += splits
    output = query.new_empty(count, heads, value_width)
    padded = triton.next_power_of_2(parts)
    rows = rows_per_program(padded * value_width)
    _merge[(triton.cdiv(count * heads, rows),)](
        *(partials, normalisers, sinks, output, count * heads, parts),
        *(heads, value_width, rows, padded, triton.next_power_of_2(value_width)),
    )
    return output


def _dot_size(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


@triton.jit
def _cache_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _copy_rows(
    source: tl.tensor, address: tl.tensor, rows: tl.tensor, slots: tl.tensor, real: tl.tensor, WIDTH: tl.constexpr
) -> None:
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    inside = real[:, None] & (columns < WIDTH)
    values = tl.load(source + rows[:, None] * WIDTH + columns, inside)
    tl.store(_cache_at(address, source) + slots[:, None] * WIDTH + columns, values, inside)


@triton.jit(do_not_specialize=["slots", "count"])
def _write(
    key: tl.tensor,
    value: tl.tensor,
    addresses: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own = tl.load(slots + rows, rows < count).to(tl.int64)
    _copy_rows(key, addresses, rows, own, rows < count, KEY_WIDTH)
    _copy_rows(value, addresses + 1, rows, own, rows < count, VALUE_WIDTH)


@triton.jit(do_not_specialize=["positions", "ranges", "table_stride", "range_stride", "first_part", "parts", "window"])
def _attend(
    query: tl.tensor,
    addresses: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    ranges: tl.tensor,
    partials: tl.tensor,
    normalisers: tl.tensor,
    table_stride: tl.tensor,
    range_stride: tl.tensor,
    first_part: tl.tensor,
    parts: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor | None,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    SPLIT_KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_COLUMNS: tl.constexpr,
    VALUE_COLUMNS: tl.constexpr,
) -> None:
    kv_head, tile, split = tl.program_id(0), ranges + tl.program_id(1), tl.program_id(2)
    count = tl.load(tile + 2 * range_stride)
    if count == 0:
        return
    # The heads that share their keys are more rows of one matmul.
    member = tl.arange(0, ROWS) // (HEADS // KV_HEADS)
    real = member < count
    token = tl.load(tile + range_stride) + member
    row = token * HEADS + kv_head * (HEADS // KV_HEADS) + tl.arange(0, ROWS) % (HEADS // KV_HEADS)
    position = tl.load(positions + token, real, 1 << 30).to(tl.int32)
    start = tl.maximum(tl.load(tile + 3 * range_stride).to(tl.int32), tl.min(position) - window + 1)
    end = tl.load(tile + 4 * range_stride).to(tl.int32)
    span = tl.num_programs(2) * SPLIT_KEYS
    share = (tl.maximum(end - start, 0) + span - 1) // span * SPLIT_KEYS
    start += split * share
    end = tl.minimum(end, start + share)
    if start >= end:
        return

    key_columns, value_columns = tl.arange(0, KEY_COLUMNS)[None, :], tl.arange(0, VALUE_COLUMNS)[None, :]
    queries = tl.load(query + row[:, None] * KEY_WIDTH + key_columns, real[:, None] & (key_columns < KEY_WIDTH), 0.0)
    key_cache, value_cache = _cache_at(addresses, query), _cache_at(addresses + 1, query)
    slots = table + tl.load(tile) * table_stride
    peak = tl.full([ROWS], -1e30, tl.float32)  # Finite, for a row that sees none of these keys.
    total = tl.full([ROWS], 0, tl.float32)
    output = tl.full([ROWS, VALUE_COLUMNS], 0, tl.float32)
    for first in steps(start, end, KEYS):
        at = first + tl.arange(0, KEYS)
        stored = (at < end)[:, None]
        head = (tl.load(slots + at, at < end, 0).to(tl.int64) * KV_HEADS + kv_head)[:, None]
        keys = tl.load(key_cache + head * KEY_WIDTH + key_columns, stored & (key_columns < KEY_WIDTH), 0.0)
        values = tl.load(value_cache + head * VALUE_WIDTH + value_columns, stored & (value_columns < VALUE_WIDTH), 0.0)
        logits = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        if softcap is not None:
            logits = softcap * tanh(logits / softcap)
        distance = position[:, None] - at[None, :]
        logits = tl.where((at < end)[None, :] & (distance >= 0) & (distance < window), logits, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights = tl.exp(logits - new_peak[:, None])
        rescale = tl.exp(peak - new_peak)
        output = tl.dot(weights.to(values.dtype), values, output * rescale[:, None], input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        peak = new_peak

    part, saw = row * parts + first_part + split, real & (total != 0)
    total = tl.where(saw, total, 1.0)
    tl.store(normalisers + part, peak + tl.log(total), saw)
    inside = saw[:, None] & (value_columns < VALUE_WIDTH)
    tl.store(partials + part[:, None] * VALUE_WIDTH + value_columns, output / total[:, None], inside)


@triton.jit(do_not_specialize=["count", "parts"])
def _merge(
    partials: tl.tensor,
    normalisers: tl.tensor,
    sinks: tl.tensor | None,
    output: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    part = row[:, None] * parts + tl.arange(0, PARTS)[None, :]
    logits = tl.load(normalisers + part, (row < count)[:, None] & (tl.arange(0, PARTS) < parts)[None, :], float("-inf"))
    sink = tl.full([ROWS], float("-inf"), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + row % HEADS).to(tl.float32)
    peak = tl.maximum(tl.maximum(tl.max(logits, 1), sink), -1e30)
    weights = tl.exp(logits - peak[:, None])
    total = tl.maximum(tl.sum(weights, 1) + tl.exp(sink - peak), 1e-30)
    written = (logits != float("-inf"))[:, :, None] & (columns < WIDTH)[None, None, :]
    values = tl.load(partials + part[:, :, None] * WIDTH + columns[None, None, :], written, 0.0)
    merged = tl.sum(values * weights[:, :, None], 1) / total[:, None]
    inside = (row < count)[:, None] & (columns < WIDTH)[None, :]
    tl.store(output + row[:, None] * WIDTH + columns[None, :], merged, inside)
