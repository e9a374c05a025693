"""Variable-rate checkpoints by round-to-nearest quantization, with random input scales."""

from dataclasses import replace

import numpy as np

from phoneprune_export.quantization import (
    QuantizedTensor,
    compute_grid_exponents,
    compute_grid_scales,
)
from phoneprune_export.weight_names import (
    get_basis_name,
    is_output_projection,
    list_block_matrices,
    runs_on_encoder_frames,
)

NO_BIAS = np.zeros(0, np.float32)


def quantize_variable_rate(weight, bias, input_scales, bits=8, code_rms=3):
    """Quantize `weight` so that the codes of each row have an RMS of about `code_rms`."""
    normalized = weight / input_scales
    rms = np.sqrt((normalized**2).mean(axis=1, keepdims=True))
    scales = compute_grid_scales(np.rint(compute_grid_exponents(rms / code_rms)))
    codes = np.rint(normalized / scales).clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return QuantizedTensor(codes.astype(np.int8), scales, bias, bits, weight.shape[1], input_scales)


def make_variable_rate(checkpoint, low_rank_matrices=(), code_rms=3):
    """Return `checkpoint` with every block matrix variable-rate.

    Its biases differ from the float ones, and its decoder has both 4-bit and 8-bit matrices.
    """
    generator, weights, tensors = np.random.default_rng(0), checkpoint.weights, {}

    def generate_scales(count):
        return compute_grid_scales(generator.integers(-6, 7, count))

    def add_tensor(name, weight, input_scales=None, bits=8):
        bias = weights.get(f"{name}.bias", NO_BIAS) * np.float32(0.5)
        if input_scales is None:
            input_scales = generate_scales(weight.shape[1])
        tensors[name] = quantize_variable_rate(weight, bias, input_scales, bits, code_rms)

    for index, block in enumerate(checkpoint.dimensions.blocks):
        shared_scales = generate_scales(checkpoint.dimensions.model_width)
        for name in list_block_matrices(block):
            weight = weights[f"{name}.weight"]
            if name in low_rank_matrices:
                basis = np.linalg.svd(weight)[2][: min(weight.shape) // 2]
                add_tensor(get_basis_name(name), basis)
                add_tensor(name, weight @ basis.T)
            elif runs_on_encoder_frames(name):
                add_tensor(name, weight)
            else:
                input_scales = None if is_output_projection(name) else shared_scales
                add_tensor(name, weight, input_scales, bits=4 if index % 2 else 8)
    return replace(checkpoint, quantized_tensors=tensors)
