"""Triton device code for relative-position flash attention, the causal depthwise convolution and layer norm.

Activations are contiguous `[frames, heads, head_size]` or `[frames, channels]`, and `Bounds` is
`PackedMetadata.bounds`. `Table[frame, head, distance + MAX_LEFT]` is a query's position bias. Attention is tiled in
three regions: in the band around the diagonal the bias is gathered, and on either side it is constant along a row.
No kernel uses atomics, so the results are deterministic.
"""

# Triton reads parameter annotations as kernel types, so only `tl.constexpr` parameters have one.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from dondo.model.attention_metadata import Bound

BLOCK = tl.constexpr(64)  # Queries and keys in a tile.
LOG2_E = tl.constexpr(1.4426950408889634)
BOUND_COUNT = tl.constexpr(len(Bound))
CLIP_START, CLIP_END, PREFIX_END, KEY_START, KEY_END, QUERY_START, QUERY_END = (tl.constexpr(int(b)) for b in Bound)
# Regions, by the position of the keys relative to the queries.
LEFT, BAND, RIGHT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
# `Stats[head, region, frame]` is the base-2 log-sum-exp of a query, minus its constant bias in that region.
REGION_COUNT = tl.constexpr(3)


@triton.jit
def _load_bound(Bounds, frames, COLUMN: tl.constexpr):
    return tl.load(Bounds + frames * BOUND_COUNT + COLUMN)


@triton.jit
def _get_tile_offsets(frames, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr):
    return (frames[:, None] * HEADS + tl.program_id(1)) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]


@triton.jit
def _get_table_offsets(queries, HEADS: tl.constexpr, TABLE_SIZE: tl.constexpr):
    return (queries * HEADS + tl.program_id(1)) * TABLE_SIZE


@triton.jit
def _get_stat_offsets(frames, REGION: tl.constexpr):
    return (tl.program_id(1) * REGION_COUNT + REGION) * tl.num_programs(0) * BLOCK + frames


@triton.jit
def _gather_bias(table_rows, distance, MAX_LEFT: tl.constexpr, MAX_RIGHT: tl.constexpr):
    """The base-2 position bias."""
    column = tl.minimum(tl.maximum(distance, -MAX_LEFT), MAX_RIGHT) + MAX_LEFT
    return tl.load(table_rows + column).to(tl.float32) * LOG2_E


@triton.jit
def _apply_mask(scores, Bounds, queries, keys):
    """`queries` and `keys` broadcast to the shape of `scores`."""
    in_window = (keys >= _load_bound(Bounds, queries, KEY_START)) & (keys < _load_bound(Bounds, queries, KEY_END))
    is_sink = (keys >= _load_bound(Bounds, queries, CLIP_START)) & (keys < _load_bound(Bounds, queries, PREFIX_END))
    return tl.where(in_window | is_sink, scores, float("-inf"))


@triton.jit
def _apply_dropout(tile, Seed, queries, keys, DROPOUT: tl.constexpr):
    if DROPOUT > 0:
        counter = queries * 65537 + keys  # Wraps around; unique among the frames of one clip.
        tile = tl.where(tl.rand(tl.load(Seed) + tl.program_id(1), counter) >= DROPOUT, tile / (1 - DROPOUT), 0.0)
    return tile


@triton.jit
def _clip_to_region(low, high, start, SIDE: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr):
    """The part of `[low, high)` before, in or after the band that extends BEFORE and AFTER frames around a block."""
    band_low = start - (BEFORE + BLOCK - 1) // BLOCK * BLOCK
    band_high = start + BLOCK + (AFTER + BLOCK - 1) // BLOCK * BLOCK
    if SIDE == LEFT:
        high = band_low
    elif SIDE == BAND:
        low, high = tl.maximum(low, band_low), tl.minimum(high, band_high)
    else:
        low = band_high
    return low, high


@triton.jit
def _get_key_range(Bounds, start, REGION: tl.constexpr, MAX_LEFT: tl.constexpr, MAX_RIGHT: tl.constexpr):
    """The key blocks of a query block: `range(low, high, BLOCK)`, with `gap` added to those from `sink_end` on.

    The gap skips the frames between the attention sinks and the left context of a chunk.
    """
    low = _load_bound(Bounds, start, CLIP_START) // BLOCK * BLOCK
    high = _load_bound(Bounds, start + BLOCK - 1, KEY_END)
    low, high = _clip_to_region(low, high, start, REGION, MAX_LEFT, MAX_RIGHT)
    sink_end = tl.cdiv(_load_bound(Bounds, start, PREFIX_END), BLOCK) * BLOCK
    gap = 0
    if REGION == LEFT:
        gap = tl.maximum(tl.minimum(_load_bound(Bounds, start, KEY_START) // BLOCK * BLOCK, high) - sink_end, 0)
    return low, high - gap, sink_end, gap


@triton.jit
def attention_forward(
    Query, Key, Value, Table, Bounds, Seed, Output, Stats,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, TABLE_SIZE: tl.constexpr, MAX_LEFT: tl.constexpr,
    MAX_RIGHT: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program per query block and head. Writes `Output` and `Stats`."""
    start = tl.program_id(0) * BLOCK
    queries = start + tl.arange(0, BLOCK)
    query = tl.load(Query + _get_tile_offsets(queries, HEADS, HEAD_SIZE))
    table_rows = Table + _get_table_offsets(queries, HEADS, TABLE_SIZE)
    left_bias = tl.load(table_rows).to(tl.float32) * LOG2_E
    right_bias = tl.load(table_rows + MAX_LEFT + MAX_RIGHT).to(tl.float32) * LOG2_E
    # Every query of the block attends to these keys, so tiles inside the range need no mask.
    common_low, common_high = _load_bound(Bounds, start + BLOCK - 1, KEY_START), _load_bound(Bounds, start, KEY_END)
    row_max, row_sum = tl.full([BLOCK], -1e30, tl.float32), tl.zeros([BLOCK], tl.float32)
    output = tl.zeros([BLOCK, HEAD_SIZE], tl.float32)
    for region in tl.static_range(REGION_COUNT):
        low, high, sink_end, gap = _get_key_range(Bounds, start, region, MAX_LEFT, MAX_RIGHT)
        row_bias = left_bias if region == LEFT else right_bias
        for index in range(low, high, BLOCK):
            key_start = index + tl.where(index >= sink_end, gap, 0)
            keys = key_start + tl.arange(0, BLOCK)
            key = tl.load(Key + _get_tile_offsets(keys, HEADS, HEAD_SIZE))
            value = tl.load(Value + _get_tile_offsets(keys, HEADS, HEAD_SIZE))
            scores = tl.dot(query, tl.trans(key), input_precision=PRECISION)
            if (key_start < common_low) | (key_start + BLOCK > common_high):
                scores = _apply_mask(scores, Bounds, queries[:, None], keys[None, :])
            if region == BAND:
                distance = keys[None, :] - queries[:, None]
                scores = scores * (SCALE * LOG2_E) + _gather_bias(table_rows[:, None], distance, MAX_LEFT, MAX_RIGHT)
                new_max = tl.maximum(row_max, tl.max(scores, 1))
                weights = tl.exp2(scores - new_max[:, None])
            else:
                new_max = tl.maximum(row_max, tl.max(scores, 1) * (SCALE * LOG2_E) + row_bias)
                weights = tl.exp2(scores * (SCALE * LOG2_E) - (new_max - row_bias)[:, None])
            correction = tl.exp2(row_max - new_max)
            row_sum, row_max = row_sum * correction + tl.sum(weights, 1), new_max
            weights = _apply_dropout(weights, Seed, queries[:, None], keys[None, :], DROPOUT)
            output = tl.dot(weights.to(value.dtype), value, output * correction[:, None], input_precision=PRECISION)
    tl.store(Output + _get_tile_offsets(queries, HEADS, HEAD_SIZE), (output / row_sum[:, None]).to(query.dtype))
    log_sum_exp = row_max + tl.log2(row_sum)
    tl.store(Stats + _get_stat_offsets(queries, LEFT), log_sum_exp - left_bias)
    tl.store(Stats + _get_stat_offsets(queries, BAND), log_sum_exp)
    tl.store(Stats + _get_stat_offsets(queries, RIGHT), log_sum_exp - right_bias)


@triton.jit
def attention_backward_query(
    Query, Key, Value, Table, Bounds, Seed, Output, Stats, GradOutput, Delta, GradQuery, GradTable,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, TABLE_SIZE: tl.constexpr, MAX_LEFT: tl.constexpr,
    MAX_RIGHT: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program per query block and head. Writes `Delta`, `GradQuery` and the zero-initialised `GradTable`."""
    start = tl.program_id(0) * BLOCK
    queries = start + tl.arange(0, BLOCK)
    tile_offsets = _get_tile_offsets(queries, HEADS, HEAD_SIZE)
    table_offsets = _get_table_offsets(queries, HEADS, TABLE_SIZE)
    query, grad_output = tl.load(Query + tile_offsets), tl.load(GradOutput + tile_offsets)
    delta = tl.sum(grad_output.to(tl.float32) * tl.load(Output + tile_offsets).to(tl.float32), 1)
    tl.store(Delta + tl.program_id(1) * tl.num_programs(0) * BLOCK + queries, delta)
    common_low, common_high = _load_bound(Bounds, start + BLOCK - 1, KEY_START), _load_bound(Bounds, start, KEY_END)
    grad_query = tl.zeros([BLOCK, HEAD_SIZE], tl.float32)
    grad_left, grad_right = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for region in tl.static_range(REGION_COUNT):
        low, high, sink_end, gap = _get_key_range(Bounds, start, region, MAX_LEFT, MAX_RIGHT)
        log_sum_exp = tl.load(Stats + _get_stat_offsets(queries, region))
        for index in range(low, high, BLOCK):
            key_start = index + tl.where(index >= sink_end, gap, 0)
            keys = key_start + tl.arange(0, BLOCK)
            key = tl.load(Key + _get_tile_offsets(keys, HEADS, HEAD_SIZE))
            value = tl.load(Value + _get_tile_offsets(keys, HEADS, HEAD_SIZE))
            scores = tl.dot(query, tl.trans(key), input_precision=PRECISION)
            if (key_start < common_low) | (key_start + BLOCK > common_high):
                scores = _apply_mask(scores, Bounds, queries[:, None], keys[None, :])
            scores = scores * (SCALE * LOG2_E) - log_sum_exp[:, None]
            distance = keys[None, :] - queries[:, None]
            if region == BAND:
                scores += _gather_bias(Table + table_offsets[:, None], distance, MAX_LEFT, MAX_RIGHT)
            grad_weights = tl.dot(grad_output, tl.trans(value), input_precision=PRECISION)
            grad_weights = _apply_dropout(grad_weights, Seed, queries[:, None], keys[None, :], DROPOUT)
            grad_scores = tl.exp2(scores) * (grad_weights - delta[:, None])
            grad_query = tl.dot(grad_scores.to(key.dtype), key, grad_query, input_precision=PRECISION)
            if region == LEFT:
                grad_left += tl.sum(grad_scores, 1)
            elif region == RIGHT:
                grad_right += tl.sum(grad_scores, 1)
            else:
                grad_left += tl.sum(tl.where(distance <= -MAX_LEFT, grad_scores, 0.0), 1)
                grad_right += tl.sum(tl.where(distance >= MAX_RIGHT, grad_scores, 0.0), 1)
                # Each unclamped (query, distance) pair occurs once, so a store replaces an atomic addition.
                is_unclamped = (distance > -MAX_LEFT) & (distance < MAX_RIGHT)
                pointers = GradTable + table_offsets[:, None] + distance + MAX_LEFT
                tl.store(pointers, grad_scores.to(key.dtype), mask=is_unclamped)
    tl.store(GradTable + table_offsets, grad_left.to(query.dtype))
    tl.store(GradTable + table_offsets + MAX_LEFT + MAX_RIGHT, grad_right.to(query.dtype))
    tl.store(GradQuery + tile_offsets, (grad_query * SCALE).to(query.dtype))


@triton.jit
def attention_backward_key_value(
    Query, Key, Value, Table, Bounds, Seed, Stats, GradOutput, Delta, GradKey, GradValue,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, TABLE_SIZE: tl.constexpr, MAX_LEFT: tl.constexpr,
    MAX_RIGHT: tl.constexpr, SCALE: tl.constexpr, DROPOUT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """One program per key block and head. Tiles are [keys, queries], so that no score tile is transposed."""
    start = tl.program_id(0) * BLOCK
    keys = start + tl.arange(0, BLOCK)
    tile_offsets = _get_tile_offsets(keys, HEADS, HEAD_SIZE)
    key, value = tl.load(Key + tile_offsets), tl.load(Value + tile_offsets)
    query_ends = _load_bound(Bounds, keys, QUERY_END)
    first_query, last_query = _load_bound(Bounds, start, QUERY_START) // BLOCK * BLOCK, tl.max(query_ends)
    common_low, common_high = _load_bound(Bounds, start + BLOCK - 1, QUERY_START), tl.min(query_ends)
    grad_key, grad_value = tl.zeros([BLOCK, HEAD_SIZE], tl.float32), tl.zeros([BLOCK, HEAD_SIZE], tl.float32)
    for side in tl.static_range(REGION_COUNT):  # Queries on the left side have these keys in their right region.
        low, high = _clip_to_region(first_query, last_query, start, side, MAX_RIGHT, MAX_LEFT)
        for query_start in range(low, high, BLOCK):
            queries = query_start + tl.arange(0, BLOCK)
            query = tl.load(Query + _get_tile_offsets(queries, HEADS, HEAD_SIZE))
            grad_output = tl.load(GradOutput + _get_tile_offsets(queries, HEADS, HEAD_SIZE))
            log_sum_exp = tl.load(Stats + _get_stat_offsets(queries, 2 - side))
            delta = tl.load(Delta + tl.program_id(1) * tl.num_programs(0) * BLOCK + queries)
            scores = tl.dot(key, tl.trans(query), input_precision=PRECISION)
            if (query_start < common_low) | (query_start + BLOCK > common_high):
                scores = _apply_mask(scores, Bounds, queries[None, :], keys[:, None])
            scores = scores * (SCALE * LOG2_E) - log_sum_exp[None, :]
            if side == BAND:
                table_rows = Table + _get_table_offsets(queries, HEADS, TABLE_SIZE)
                scores += _gather_bias(table_rows[None, :], keys[:, None] - queries[None, :], MAX_LEFT, MAX_RIGHT)
            weights = tl.exp2(scores)
            dropped = _apply_dropout(weights, Seed, queries[None, :], keys[:, None], DROPOUT)
            grad_value = tl.dot(dropped.to(query.dtype), grad_output, grad_value, input_precision=PRECISION)
            grad_weights = tl.dot(value, tl.trans(grad_output), input_precision=PRECISION)
            grad_weights = _apply_dropout(grad_weights, Seed, queries[None, :], keys[:, None], DROPOUT)
            grad_scores = weights * (grad_weights - delta[None, :])
            grad_key = tl.dot(grad_scores.to(query.dtype), query, grad_key, input_precision=PRECISION)
    tl.store(GradKey + tile_offsets, (grad_key * SCALE).to(key.dtype))
    tl.store(GradValue + tile_offsets, grad_value.to(key.dtype))


@triton.jit
def _accumulate_softmax(scores, value, row_max, row_sum, output, PRECISION: tl.constexpr):
    """One step of the online softmax, on base-2 scores."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights, correction = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
    output = tl.dot(weights.to(value.dtype), value, output * correction[:, None], input_precision=PRECISION)
    return new_max, row_sum * correction + tl.sum(weights, 1), output


@triton.jit(do_not_specialize=["frame_count", "cached_count"])
def slot_attention(
    Query, Key, Value, Table, CachedKeys, CachedValues, Slots, CachePositions, Output, frame_count, cached_count,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, TABLE_SIZE: tl.constexpr, MAX_LEFT: tl.constexpr,
    MAX_RIGHT: tl.constexpr, SCALE: tl.constexpr, PRECISION: tl.constexpr, BLOCK_QUERIES: tl.constexpr,
):  # fmt: skip
    """One program per stream, query block and head. It reads the stream's slot in place; see `SlotMetadata`.

    Frame indices past the end are clamped, so that loads need no mask.
    """
    block_count = tl.cdiv(frame_count, BLOCK_QUERIES)
    row = tl.program_id(0) // block_count
    block_frames = tl.program_id(0) % block_count * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
    queries, row_start = tl.minimum(block_frames, frame_count - 1), row * frame_count
    query_offsets = _get_tile_offsets(row_start + queries, HEADS, HEAD_SIZE)
    query = tl.load(Query + query_offsets)
    table_rows = (Table + _get_table_offsets(row_start + queries, HEADS, TABLE_SIZE))[:, None]
    row_max, row_sum = tl.full([BLOCK_QUERIES], -1e30, tl.float32), tl.zeros([BLOCK_QUERIES], tl.float32)
    output = tl.zeros([BLOCK_QUERIES, HEAD_SIZE], tl.float32)
    slot_start = (tl.load(Slots + row) * HEADS + tl.program_id(1)) * cached_count  # int64
    for start in range(0, cached_count, BLOCK):
        entries = start + tl.arange(0, BLOCK)
        positions = tl.load(CachePositions + row * cached_count + entries, mask=entries < cached_count, other=0)
        clamped = slot_start + tl.minimum(entries, cached_count - 1)
        cache_offsets = clamped[:, None] * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]
        scores = tl.dot(query, tl.trans(tl.load(CachedKeys + cache_offsets)), input_precision=PRECISION)
        bias = _gather_bias(table_rows, positions[None, :] - queries[:, None], MAX_LEFT, MAX_RIGHT)
        scores = tl.where(positions[None, :] < 0, scores * (SCALE * LOG2_E) + bias, float("-inf"))
        value = tl.load(CachedValues + cache_offsets)
        row_max, row_sum, output = _accumulate_softmax(scores, value, row_max, row_sum, output, PRECISION)
    for start in range(0, frame_count, BLOCK_QUERIES):
        keys = start + tl.arange(0, BLOCK_QUERIES)
        key_offsets = _get_tile_offsets(row_start + tl.minimum(keys, frame_count - 1), HEADS, HEAD_SIZE)
        chunk_scores = tl.dot(query, tl.trans(tl.load(Key + key_offsets)), input_precision=PRECISION)
        chunk_bias = _gather_bias(table_rows, keys[None, :] - queries[:, None], MAX_LEFT, MAX_RIGHT)
        chunk_scores = chunk_scores * (SCALE * LOG2_E) + chunk_bias
        chunk_scores = tl.where(keys[None, :] < frame_count, chunk_scores, float("-inf"))
        chunk_value = tl.load(Value + key_offsets)
        row_max, row_sum, output = _accumulate_softmax(chunk_scores, chunk_value, row_max, row_sum, output, PRECISION)
    is_query = (block_frames < frame_count)[:, None]
    tl.store(Output + query_offsets, (output / row_sum[:, None]).to(query.dtype), mask=is_query)


@triton.jit(do_not_specialize=["row_count"])
def add_layer_norm(
    Hidden, Branch, Weight, Bias, Total, Output, row_count,
    SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_ROWS: tl.constexpr, SCALE: tl.constexpr, EPS: tl.constexpr,
):  # fmt: skip
    """Writes the layer norm of `Hidden + SCALE * Branch` to `Output`, and that sum to `Total` if there is a branch."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.arange(0, BLOCK_SIZE)[None, :]
    offsets, mask = rows * SIZE + columns, (rows < row_count) & (columns < SIZE)
    total = tl.load(Hidden + offsets, mask=mask, other=0.0).to(tl.float32)
    if Branch is not None:
        total += SCALE * tl.load(Branch + offsets, mask=mask, other=0.0).to(tl.float32)
        tl.store(Total + offsets, total.to(Total.dtype.element_ty), mask=mask)
    centered = tl.where(mask, total - tl.sum(total, 1)[:, None] / SIZE, 0.0)
    normalized = centered * tl.rsqrt(tl.sum(centered * centered, 1) / SIZE + EPS)[:, None]
    weight, bias = tl.load(Weight + columns, mask=columns < SIZE), tl.load(Bias + columns, mask=columns < SIZE)
    tl.store(Output + offsets, (normalized * weight + bias).to(Output.dtype.element_ty), mask=mask)


@triton.jit
def depthwise_conv(
    Inputs, Weight, Bounds, Output,
    CHANNELS: tl.constexpr, KERNEL_SIZE: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_FRAMES: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """`Weight` is [kernel_size, channels]. The transposed convolution computes the gradient of the inputs."""
    frames = tl.program_id(0) * BLOCK_FRAMES + tl.arange(0, BLOCK_FRAMES)
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    offsets = frames[:, None] * CHANNELS + channels[None, :]
    if TRANSPOSED:
        max_lag = _load_bound(Bounds, frames, CLIP_END) - 1 - frames
    else:
        max_lag = frames - _load_bound(Bounds, frames, CLIP_START)
    output = tl.zeros([BLOCK_FRAMES, BLOCK_CHANNELS], tl.float32)
    for lag in range(KERNEL_SIZE):
        shift = lag * (CHANNELS if TRANSPOSED else -CHANNELS)
        inputs = tl.load(Inputs + offsets + shift, mask=(lag <= max_lag)[:, None], other=0.0)
        output += inputs.to(tl.float32) * tl.load(Weight + (KERNEL_SIZE - 1 - lag) * CHANNELS + channels[None, :])
    tl.store(Output + offsets, output.to(Output.dtype.element_ty))


@triton.jit
def depthwise_conv_backward_weight(
    Inputs, GradOutput, Bounds, PartialSums,
    CHANNELS: tl.constexpr, KERNEL_SIZE: tl.constexpr, BLOCK_LAGS: tl.constexpr,
    BLOCK_FRAMES: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
):  # fmt: skip
    """Writes `PartialSums[frame block, kernel_size, channels]`."""
    lags = tl.arange(0, BLOCK_LAGS)[:, None]
    channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    total = tl.zeros([BLOCK_LAGS, BLOCK_CHANNELS], tl.float32)
    for index in tl.range(BLOCK_FRAMES, loop_unroll_factor=4):
        frame = tl.program_id(0) * BLOCK_FRAMES + index
        in_clip = lags <= frame - _load_bound(Bounds, frame, CLIP_START)
        inputs = tl.load(Inputs + (frame - lags) * CHANNELS + channels, mask=in_clip, other=0.0)
        total += inputs.to(tl.float32) * tl.load(GradOutput + frame * CHANNELS + channels).to(tl.float32)
    rows = tl.program_id(0) * KERNEL_SIZE + KERNEL_SIZE - 1 - lags
    tl.store(PartialSums + rows * CHANNELS + channels, total, mask=lags < KERNEL_SIZE)
