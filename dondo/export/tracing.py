"""Tracing a module to a self-contained ONNX model."""

import logging
import warnings
from typing import Any

import onnx_ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from torch import nn

from dondo.export.functions import build_functions, op
from dondo.export.kernels import KERNELS
from dondo.export.quantization import quantize_model
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC

DYNAMIC = torch.export.Dim.DYNAMIC

log = logging.getLogger(__name__)


def prepare_model(model: Wav2Vec2BertForCTC, precision: str) -> Wav2Vec2BertForCTC:
    """Install the export's kernels and quantize, in place. The model can then only be traced."""
    model.requires_grad_(False).set_kernels(KERNELS)
    if precision == "int8":
        quantize_model(model)
    log.info("Tracing %d layers, at a few seconds per layer.", model.config.num_hidden_layers)
    return model


def trace_module(
    module: nn.Module,
    example_inputs: tuple[Any, ...],
    dynamic_shapes: tuple[Any, ...],
    input_names: list[str],
    output_names: list[str],
) -> onnx_ir.Model:
    """Trace a module around a model from `prepare_model`. The arguments are as for `torch.onnx.export`."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            module.eval(),
            example_inputs,
            input_names=input_names,
            output_names=output_names,
            dynamic_shapes=dynamic_shapes,
            opset_version=op.version,
            optimize=False,
            verbose=False,
        )
    model = program.model
    # Skip the optimizer's rewrite iterations, which are slow and do not make the graph faster.
    optimizer.fold_constants(model)
    optimizer.optimize(model, num_iterations=0)
    for function in build_functions():
        model.functions[function.identifier()] = function
    passes.InlinePass()(model)
    passes.RemoveUnusedFunctionsPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    # Node metadata contains stack traces with local file paths.
    passes.ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.metadata_props.clear()
    return model
