"""The export's kernels as ONNX functions, which are inlined after the trace. Unlike a trace, they can loop and branch.

ONNX Script compiles these functions from their source, so they can use only its subset of Python. In attention, queries
arrive scaled by `head_size ** -0.5`, and `embedding` is [distances, head_size], from the distance `-max_left` upwards.

Loops use Loop, since OpenVINO cannot read outer values in a Scan. A body has no return annotation, which ONNX Script
would apply to the enclosing function too.
"""

from collections.abc import Iterator
from typing import Any

import onnx_ir
import onnxscript

DOMAIN = onnxscript.values.Opset("dondo", 1)
MAX_BLOCK_QUERIES = 256  # One head's scores for a block then stay in the processor's cache.
MASKED_SCORE = -1e30

op: Any = onnxscript.opset20
contrib_op: Any = onnxscript.values.Opset("com.microsoft", 1)
_types: Any = onnxscript.onnx_types
Floats: Any = _types.FLOAT[...]
Int8s: Any = _types.INT8[...]
Indices: Any = _types.INT64[...]
Index: Any = _types.INT64
Flag: Any = _types.BOOL


@onnxscript.script(DOMAIN, op)
def attend_in_blocks(query: Floats, key: Floats, value: Floats, embedding: Floats, max_left: Indices) -> Floats:
    """Full-context attention, from [batch, heads, frames, head_size] to [batch, frames, heads, head_size].

    Before and after a band of keys around a block of queries, the distance is clamped. The position bias is then the
    query's product with one embedding, which is added to those keys, so only the band needs a gathered bias.
    """
    frame_count = op.Shape(query, start=2, end=3)
    head_size = op.Shape(query, start=3)
    max_index = op.Shape(embedding, end=1) - 1
    block_count = (frame_count + MAX_BLOCK_QUERIES - 1) / MAX_BLOCK_QUERIES
    block_size = (frame_count + block_count - 1) / block_count
    head_shape = op.Concat([-1], frame_count, head_size, axis=0)
    queries = op.Reshape(query, head_shape)
    keys = op.Reshape(key, head_shape)
    values = op.Reshape(value, head_shape)
    left_embedding = op.Gather(embedding, 0)
    right_embedding = op.Gather(embedding, -1)

    @onnxscript.graph()
    def attend_block(block: Index, block_condition: Flag):  # type: ignore[no-untyped-def]  # noqa: ANN202
        first_row = block * block_size
        # Blocks have equal sizes, so the last repeats its final query.
        rows = op.Min(first_row + op.Range(0, op.Squeeze(block_size), 1), frame_count - 1)
        block_queries = op.Gather(queries, rows, axis=1)
        band_start = op.Max(first_row - max_left, [0])
        band_end = op.Min(first_row + block_size + max_index - max_left, frame_count)
        band = op.Range(op.Squeeze(band_start), op.Squeeze(band_end), 1)
        table_indices = op.Clip(band + max_left - op.Unsqueeze(rows, [1]), 0, op.Squeeze(max_index))
        split = op.Concat(band_start, band_end - band_start, frame_count - band_end, axis=0)

        @onnxscript.graph()
        def attend_head(head: Index, condition: Flag):  # type: ignore[no-untyped-def]  # noqa: ANN202
            head_query = op.Gather(block_queries, head)
            left_keys, band_keys, right_keys = op.Split(op.Gather(keys, head), split)
            bias = op.GatherElements(op.Gemm(head_query, embedding, transB=1), table_indices, axis=1)
            scores = op.Concat(
                op.Gemm(head_query, left_keys + left_embedding, transB=1),
                op.Gemm(head_query, band_keys, bias, transB=1),
                op.Gemm(head_query, right_keys + right_embedding, transB=1),
                axis=1,
            )
            return op.Identity(condition), op.MatMul(op.Softmax(scores), op.Gather(values, head))

        heads = op.Loop(op.Squeeze(op.Shape(queries, end=1)), True, body=attend_head)
        return op.Identity(block_condition), heads

    blocks = op.Loop(op.Squeeze(block_count), True, body=attend_block)
    blocks = op.Reshape(blocks, op.Concat(block_count, op.Shape(query, end=2), block_size, head_size, axis=0))
    output_shape = op.Concat([0, -1], op.Shape(query, start=1, end=2), head_size, axis=0)
    return op.Slice(op.Reshape(op.Transpose(blocks, perm=[1, 0, 3, 2, 4]), output_shape), [0], frame_count, [1])


@onnxscript.script(DOMAIN, op)
def _resolve_slots(
    slots: Indices, past_positions: Indices, past_lengths: Indices, ordered_positions: Indices
) -> tuple[Indices, Indices]:
    """If `slots` is [-1], its default, row N reads slot N, whose frames are in chronological order."""
    if op.Gather(slots, 0) < 0:
        row_slots = op.Range(0, op.Size(past_lengths), 1)
        row_positions = op.Expand(ordered_positions, op.Concat(op.Shape(past_lengths), [1], axis=0))
    else:
        row_slots = op.Identity(slots)
        # An adapter layer has a shorter cache, and ignores positions.
        row_positions = op.Slice(past_positions, [0], op.Shape(ordered_positions), [1])
    return row_slots, row_positions


@onnxscript.script(DOMAIN, op)
def attend_with_cache(
    query: Floats,
    key: Floats,
    value: Floats,
    embedding: Floats,
    max_left: Indices,
    past_keys: Floats,
    past_values: Floats,
    past_lengths: Indices,
    slots: Indices,
    past_positions: Indices,
) -> Floats:
    """`attend_in_blocks` for chunks that also attend to the last `past_lengths` frames of their caches.

    Each row reads its own slot of `past_keys` and `past_values`, which are never collated or joined with the chunk.
    """
    cache_size = op.Shape(past_keys, start=2, end=3)
    if cache_size == 0:
        output = attend_in_blocks(query, key, value, embedding, max_left)
    else:
        frame_count = op.Shape(query, start=2, end=3)
        distance_count = op.Shape(embedding, end=1)
        ordered_positions = op.Range(op.Squeeze(-cache_size), op.Squeeze(frame_count), 1)
        split = op.Concat(cache_size, frame_count, axis=0)
        ordered_past_positions, chunk_positions = op.Split(ordered_positions, split)
        offsets = max_left - op.Unsqueeze(chunk_positions, [1])
        masked_score = op.Constant(value_float=MASKED_SCORE)
        row_slots, row_positions = _resolve_slots(slots, past_positions, past_lengths, ordered_past_positions)

        @onnxscript.graph()
        def attend_row(row: Index, condition: Flag):  # type: ignore[no-untyped-def]  # noqa: ANN202
            row_query = op.Gather(query, row)
            slot = op.Gather(row_slots, row)
            positions = op.Gather(row_positions, row)
            scores = op.Concat(
                op.MatMul(row_query, op.Transpose(op.Gather(past_keys, slot), perm=[0, 2, 1])),
                op.MatMul(row_query, op.Transpose(op.Gather(key, row), perm=[0, 2, 1])),
                axis=2,
            )
            # The table has an extra column, which the cache's padding reads.
            table = op.Pad(op.MatMul(row_query, op.Transpose(embedding)), [0, 0, 0, 0, 0, 1], masked_score)
            indices = op.Clip(
                op.Concat(positions, chunk_positions, axis=0) + offsets, 0, op.Squeeze(distance_count - 1)
            )
            indices = op.Where(ordered_positions < -op.Gather(past_lengths, row), distance_count, indices)
            bias = op.GatherElements(table, op.Expand(indices, op.Shape(scores)), axis=2)
            past_weights, chunk_weights = op.Split(op.Softmax(scores + bias), split, axis=2)
            past_output = op.MatMul(past_weights, op.Gather(past_values, slot))
            return op.Identity(condition), past_output + op.MatMul(chunk_weights, op.Gather(value, row))

        rows = op.Loop(op.Size(past_lengths), True, body=attend_row)
        output = op.Transpose(rows, perm=[0, 2, 1, 3])
    return output


@onnxscript.script(DOMAIN, op)
def extend_cache(past: Floats, new: Floats, slots: Indices) -> Floats:
    """`past` followed by `new`. With `slots`, only `new`, which the caller writes to its slots in place."""
    if op.Gather(slots, 0) < 0:  # noqa: SIM108, since ONNX Script has no conditional expression.
        output = op.Concat(past, new, axis=2)
    else:
        output = op.Identity(new)
    return output


@onnxscript.script(DOMAIN, op)
def multiply_int8(inputs: Floats, weight: Int8s, weight_scales: Floats, zero_point: int) -> Floats:
    """`inputs @ (weight * weight_scales)`, with each frame of `inputs` quantized to uint8 at its own scale."""
    one = op.Constant(value_float=1.0)
    offset = op.Constant(value_int=zero_point)
    float_offset = op.Cast(offset, to=onnxscript.FLOAT.dtype)
    uint8_offset = op.Cast(offset, to=onnxscript.UINT8.dtype)
    upper_scales = op.ReduceMax(inputs, [-1]) / (255.0 - float_offset)
    scales = op.Max(upper_scales, op.ReduceMin(inputs, [-1]) / -float_offset) + 1e-14
    quantized_inputs = op.QuantizeLinear(inputs / scales, one, uint8_offset)
    return contrib_op.MatMulIntegerToFloat(quantized_inputs, weight, one, weight_scales, uint8_offset) * scales


def build_functions() -> Iterator[onnx_ir.Function]:
    """Yield a new copy of each function, for a model to inline."""
    for source in (attend_in_blocks, _resolve_slots, attend_with_cache, extend_cache, multiply_int8):
        function = onnx_ir.serde.deserialize_function(source.to_function_proto())
        for node in list(function.all_nodes()):
            if node.op_type == "CastLike":  # ONNX Script adds one to each literal, though all have the right type.
                node.outputs[0].replace_all_uses_with(node.inputs[0])
                node.graph.remove(node, safe=True)
        yield function
