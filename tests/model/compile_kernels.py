"""Compiles the Triton kernels at w2v-BERT 2.0's sizes without a GPU: `python tests/compile_kernels.py 80 90`.

Prints the name and the shared memory in bytes of each kernel that training or inference launches, per architecture.
"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dondo.model.attention_metadata import PackedMetadata, SlotMetadata
from dondo.model.cache import LayerState
from dondo.model.ops import RelativePositions
from dondo.model.ops import triton as triton_ops

POINTER_TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", torch.int64: "*i64"}


def compile_kernel(kernel, grid, *tensors, **constants):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    arguments = dict(zip(kernel.arg_names, tensors, strict=False))
    constants |= {name: None for name, tensor in arguments.items() if tensor is None}
    types = {name: POINTER_TYPES[tensor.dtype] for name, tensor in arguments.items() if tensor is not None}
    types |= {name: "i32" for name in kernel.arg_names if name.islower() and constants.pop(name)}  # Runtime integers.
    signature = {name: types.get(name, "constexpr") for name in kernel.arg_names}
    alignment = {(index,): [["tt.divisibility", 16]] for index, tensor in enumerate(tensors) if tensor is not None}
    source = ASTSource(kernel, signature, constants, alignment)
    for architecture in map(int, sys.argv[1:]):
        compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
        assert compiled.asm["cubin"]
        print(compiled.name, compiled.metadata.shared)


if __name__ == "__main__":
    triton_ops._launch = compile_kernel
    metadata = PackedMetadata.from_lengths([128])
    shapes = [(1, 16, 128, 64), (73, 64), (1, 128, 1024), (1024, 1, 31)]
    query, embedding, frames, weight = (torch.ones(each, dtype=torch.bfloat16, requires_grad=True) for each in shapes)
    triton_ops.attention(query, query, query, RelativePositions(embedding, 64, 8), metadata, 0.0).sum().backward()
    triton_ops.depthwise_conv(frames, weight, metadata).sum().backward()
    streams = SlotMetadata(torch.tensor([9]), slots=torch.tensor([0]), prefix_frames=1, left_frames=127)
    with torch.no_grad():
        positions, storage = RelativePositions(embedding, 64, 8), LayerState(query, query)
        triton_ops.slot_attention(query, query, query, positions, streams, storage)
        for branch in (frames, None):
            triton_ops.add_layer_norm(frames.float(), branch, 0.5, torch.nn.LayerNorm(1024))
