"""Whisper's basic layers as graph fragments, in float or quantized."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from phoneprune_export.arrays import FloatArray
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.dimensions import ModelDimensions
from phoneprune_export.graphs.builder import GraphBuilder
from phoneprune_export.graphs.tables import add_encoder_positions, add_rounded_matrix
from phoneprune_export.graphs.variable_rate import expand_group_wise, expand_per_channel
from phoneprune_export.quantization import (
    QuantizedTensor,
    concatenate_outputs,
    pack_codes,
    quantize_group_wise,
    quantize_per_channel,
    regroup_scales,
)
from phoneprune_export.weight_names import (
    DECODER_POSITIONS,
    get_block_name,
    list_input_projections,
)

# Per-channel quantization has the fastest kernel for many positions at once. Group-wise
# quantization has the fastest for one token at a time, except in WebAssembly.
Precision = Literal["float", "per_channel", "group_wise"]

_STEPS_PER_RMS = 16  # about 5.5 bits a weight, which adds under 0.0001 nats a token on whisper-base


@dataclass(frozen=True)
class GroupWiseInitializers:
    """A group-wise quantized matrix, and the names of its initializers for MatMulNBits."""

    tensor: QuantizedTensor
    codes: str
    scales: str


@dataclass(frozen=True)
class LayerBuilder:
    """Adds the layers of `checkpoint` to `graph`, with matrices in `precision`."""

    graph: GraphBuilder
    checkpoint: Checkpoint
    precision: Precision

    @property
    def dimensions(self) -> ModelDimensions:
        return self.checkpoint.dimensions

    def embed_positions(self, table_name: str, positions: str) -> str:
        """Look up `positions` in the positional embedding `table_name`.

        The encoder's sinusoids need only 8 bits; the decoder's learned embedding needs more.
        """
        graph, table = self.graph, self.checkpoint.weights[table_name]
        with graph.track_size("positions"):
            if self.precision == "float":
                return graph.add_node("Gather", table, positions)
            if table_name != DECODER_POSITIONS:
                codes, scale = add_encoder_positions(graph, table)
                embeddings = graph.add_cast(graph.add_node("Gather", codes, positions), np.float32)
                return graph.add_node("Mul", embeddings, scale)
            if self.checkpoint.has_variable_rate_tensors:
                return graph.add_node("Gather", self.add_float_matrix(table), positions)
            embeddings = graph.add_node("Gather", table.astype(np.float16), positions)
            return graph.add_cast(embeddings, np.float32)

    def add_float_matrix(self, matrix: FloatArray) -> str:
        """Return `matrix` as float32, stored as precisely as the model's other weights warrant."""
        if self.precision == "float":
            return self.graph.add_constant(matrix)
        if self.checkpoint.has_variable_rate_tensors:
            return add_rounded_matrix(self.graph, matrix, _STEPS_PER_RMS)
        return self.graph.add_cast(matrix.astype(np.float16), np.float32)

    def apply_layer_norm(self, hidden: str, name: str) -> str:
        weights = self.checkpoint.weights
        return self.graph.add_node(
            "LayerNormalization", hidden, weights[f"{name}.weight"], weights[f"{name}.bias"]
        )

    def apply_linear(
        self, hidden: str, *names: str, first_scale: float = 1, use_bias: bool = True
    ) -> str:
        """Apply the matrices `names` in one fused product, which concatenates their outputs.

        `first_scale` multiplies the output of the first matrix.
        """
        graph, weights = self.graph, self.checkpoint.weights

        def concatenate_scaled(arrays: list[FloatArray]) -> FloatArray:
            return np.concatenate([arrays[0] * first_scale, *arrays[1:]])

        bias = concatenate_scaled([self._get_bias(name) for name in names]) if use_bias else None
        with graph.track_size(get_block_name(names[0])):
            if self.precision == "float":
                weight = concatenate_scaled([weights[f"{name}.weight"] for name in names])
                return self.apply_matmul(hidden, graph.add_constant(weight.T), None, bias)
            if basis := self.checkpoint.get_basis(names[0]):
                hidden = self.apply_quantized_matmul(hidden, [basis], None)
            first, *others = map(self._quantize_matrix, names)
            first = replace(first, scales=first.scales * first_scale)
            return self.apply_quantized_matmul(hidden, [first, *others], bias)

    def apply_quantized_matmul(
        self, hidden: str, tensors: list[QuantizedTensor], bias: FloatArray | None
    ) -> str:
        """Multiply `hidden` by `tensors` in one product, which concatenates their outputs."""
        if self.precision == "per_channel":
            return self.apply_matmul(hidden, *self.add_per_channel_initializers(*tensors), bias)
        fused = concatenate_outputs(tensors)
        if fused.input_scales is not None and (fused.input_scales != 1).any():
            scales = self.graph.add_constant(fused.input_scales)
            hidden = self.graph.add_node("Mul", hidden, scales)
        return self.apply_group_wise_matmul(hidden, self.add_group_wise_initializers(fused), bias)

    def apply_matmul(
        self, hidden: str, matrix: str, scales: str | None, bias: str | FloatArray | None = None
    ) -> str:
        """Multiply `hidden` by `matrix`: 8-bit codes if `scales` is given, and otherwise float."""
        graph = self.graph
        if scales:
            optional_inputs = [] if bias is None else ["", bias]  # no zero point
            return graph.add_node(
                "com.microsoft.DynamicQuantizeMatMul", hidden, matrix, scales, *optional_inputs
            )
        product = graph.add_node("MatMul", hidden, matrix)
        return product if bias is None else graph.add_node("Add", product, bias)

    def add_per_channel_initializers(self, *tensors: QuantizedTensor) -> tuple[str, str]:
        """Return the int8 codes [inputs, outputs] and the scales [outputs] of fused `tensors`.

        The codes of a variable-rate tensor are requantized, and include its input scales.
        """
        graph = self.graph
        if any(tensor.is_variable_rate for tensor in tensors):
            codes, scales = graph.add_derived_constants(partial(expand_per_channel, tensors))
            return codes, scales
        fused = concatenate_outputs(tensors)
        return graph.add_external_constant(fused.codes.T), graph.add_constant(fused.scales[:, 0])

    def add_group_wise_initializers(self, tensor: QuantizedTensor) -> GroupWiseInitializers:
        """Add `tensor` for MatMulNBits, and return it with the kernel's groups.

        The codes stay exact, so the caller must apply any input scales to the activations.
        """
        graph = self.graph
        if tensor.is_variable_rate:
            codes, scales = graph.add_derived_constants(partial(expand_group_wise, tensor))
            return GroupWiseInitializers(regroup_scales(tensor), codes, scales)
        codes = graph.add_external_constant(pack_codes(tensor))
        scale_type = np.float16 if tensor.bits == 4 else np.float32
        scales = graph.add_constant(tensor.scales.astype(scale_type))
        return GroupWiseInitializers(tensor, codes, scales)

    def apply_group_wise_matmul(
        self, hidden: str, matrix: GroupWiseInitializers, bias: FloatArray | None = None
    ) -> str:
        tensor, scales = matrix.tensor, matrix.scales
        if tensor.bits == 4 and not tensor.is_variable_rate:
            scales = self.graph.add_cast(scales, np.float32)
        optional_inputs = [] if bias is None else ["", "", bias]  # no zero points or group indices
        return self.graph.add_node(
            "com.microsoft.MatMulNBits",
            hidden,
            matrix.codes,
            scales,
            *optional_inputs,
            N=tensor.codes.shape[0],
            K=tensor.codes.shape[1],
            bits=tensor.bits,
            block_size=tensor.group_size,
            accuracy_level=4,  # 8-bit activations
        )

    def project_qkv(self, hidden: str, block: str, query_scale: float = 1) -> str:
        """Return the concatenated queries, keys and values of the self-attention `block`."""
        normalized = self.apply_layer_norm(hidden, f"{block}.norm")
        projections = list_input_projections(block)
        return self.apply_linear(normalized, *projections, first_scale=query_scale)

    def add_block_output(self, hidden: str, activations: str, block: str) -> str:
        """Add the output projection of `activations` to the residual stream `hidden`."""
        return self.graph.add_node("Add", hidden, self.apply_linear(activations, f"{block}.out"))

    def add_block_bias(self, hidden: str, block: str) -> str:
        """Add the output bias of `block`, which is all of a block without heads or neurons."""
        return self.graph.add_node("Add", hidden, self._get_bias(f"{block}.out"))

    def apply_feed_forward(self, hidden: str, block: str) -> str:
        graph = self.graph
        if not self.dimensions.unit_counts[block]:
            return self.add_block_bias(hidden, block)
        normalized = self.apply_layer_norm(hidden, f"{block}.norm")
        projected = self.apply_linear(normalized, f"{block}.up")
        if self.precision != "per_channel":
            return self.add_block_output(hidden, graph.add_node("Gelu", projected), block)
        # tanh is faster, and its error is at most 1/8 of the 8-bit step below. Like the rounding of
        # small tensors, it is left to models whose weights are approximate anyway.
        approximation = "tanh" if self.checkpoint.has_variable_rate_tensors else "none"
        activations = graph.add_node("Gelu", projected, approximate=approximation)
        # The kernel quantizes activations per tensor, and a few positions have large outliers
        # here, so each position is divided by its maximum and multiplied again afterwards.
        maxima = graph.add_node("Max", graph.add_node("ReduceMax", activations, [-1]), 1.0)
        rescaled = graph.add_node("Mul", activations, graph.add_node("Reciprocal", maxima))
        output = self.apply_linear(rescaled, f"{block}.out", use_bias=False)
        hidden = self.add_block_bias(hidden, block)
        return graph.add_node("Add", hidden, graph.add_node("Mul", output, maxima))

    def _get_bias(self, name: str) -> FloatArray:
        if self.precision != "float" and name in self.checkpoint.quantized_tensors:
            return self.checkpoint.quantized_tensors[name].bias
        return self.checkpoint.weights[f"{name}.bias"]

    def _quantize_matrix(self, name: str) -> QuantizedTensor:
        """Return the checkpoint's quantized tensor `name`, or else quantize it to 8 bits."""
        if name in self.checkpoint.quantized_tensors:
            return self.checkpoint.quantized_tensors[name]
        quantize = quantize_per_channel if self.precision == "per_channel" else quantize_group_wise
        return quantize(self.checkpoint.weights[f"{name}.weight"], self._get_bias(name))
