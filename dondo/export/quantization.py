"""Dynamic int8 quantization of matmuls, with ONNX Runtime's operators.

ONNX Runtime's own quantizer uses one activation scale per tensor, so an outlier frame costs all others precision and a
stream's output depends on the rest of its batch. Here activations are scaled per frame, and weights per output channel.
"""

import torch
from torch import Tensor, nn

from dondo.export.functions import multiply_int8
from dondo.export.kernels import call_function
from dondo.model.layers import Linear, WindowProjection
from dondo.model.wav2vec2_bert import Wav2Vec2BertForCTC

# On x86 without VNNI, the products of two adjacent weights with uint8 inputs are summed in int16. That cannot saturate
# if each weight and their sum are within 128, of which rounding may take 1.
MAX_PAIR_SUM = 127
SYMMETRIC_ZERO_POINT = 128
# These layers follow an activation function, whose output is at most slightly negative.
POST_ACTIVATION_LAYERS, POST_ACTIVATION_ZERO_POINT = ("output_dense", "pointwise_conv2"), 40
_EPSILON = 1e-12


class Int8Linear(nn.Module):
    def __init__(self, layer: Linear | WindowProjection, zero_point: int) -> None:
        super().__init__()
        weight = layer.weight.detach().flatten(1)
        limits = torch.maximum(weight.abs(), (weight + weight.roll(1, dims=1)).abs()).amax(dim=1)
        weight_scales = limits.clamp(min=_EPSILON) / MAX_PAIR_SUM
        self.quantized_weight = nn.Buffer((weight.T / weight_scales).round().to(torch.int8).contiguous())
        self.weight_scales = nn.Buffer(weight_scales)
        self.bias, self.zero_point = layer.bias, zero_point

    def forward(self, inputs: Tensor) -> Tensor:
        shape = (*inputs.shape[:-1], len(self.weight_scales))
        operands = (inputs, self.quantized_weight, self.weight_scales)
        outputs = call_function(multiply_int8, operands, shape, zero_point=self.zero_point)
        return outputs if self.bias is None else outputs + self.bias


def quantize_model(model: Wav2Vec2BertForCTC) -> None:
    """Quantize in place; the model can then only be exported. The small input projection and heads stay in fp32."""
    encoder = model.wav2vec2_bert
    for module in filter(None, (encoder.encoder, encoder.intermediate_ffn, encoder.adapter)):
        for parent in list(module.modules()):
            for name, layer in parent.named_children():
                # An adapter's residual may be initialized as mean pooling; at that scale its updates round to zero.
                if isinstance(layer, Linear | WindowProjection) and name != "residual_conv":
                    zero_point = POST_ACTIVATION_ZERO_POINT if name in POST_ACTIVATION_LAYERS else SYMMETRIC_ZERO_POINT
                    setattr(parent, name, Int8Linear(layer, zero_point))
