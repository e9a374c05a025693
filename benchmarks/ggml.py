"""Write a checkpoint in whisper.cpp's GGML format, which its Python binding cannot do."""

import re
import struct
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, quants

from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.weight_names import DECODER_POSITIONS, ENCODER_POSITIONS, MEL_FILTERS

_MAGIC = 0x67676D6C
_FILE_TYPES = {"q4_0": 2, "q8_0": 7, "q5_1": 9}
_QUANTIZATION_VERSION = 2000
# Regular expression substitutions, applied in order, from our weight names to whisper.cpp's.
_NAME_SUBSTITUTIONS = {
    r"layers": "blocks",
    r"attention\.norm": "attn_ln",
    r"cross\.norm": "cross_attn_ln",
    r"feed\.norm": "mlp_ln",
    r"attention\.": "attn.",
    r"cross\.": "cross_attn.",
    r"feed\.up": "mlp.0",
    r"feed\.out": "mlp.2",
    r"encoder\.norm": "encoder.ln_post",
    r"decoder\.norm": "decoder.ln",
    r"^embedding": "decoder.token_embedding.weight",
    r"positions": "positional_embedding",
}


def write_ggml(checkpoint: Checkpoint, path: Path, quantization: str) -> None:
    """Write `checkpoint` with its matrices in the format `quantization`, such as `q4_0`."""
    mel_filters = checkpoint.weights[MEL_FILTERS]
    pieces = checkpoint.vocabulary.list_pieces()[: checkpoint.special_tokens.end]
    with path.open("wb") as file:
        file.write(_encode_header(checkpoint, quantization))
        file.write(_pack_integers(*mel_filters.shape) + mel_filters.tobytes())
        file.write(_pack_integers(len(pieces)))
        for piece in pieces:
            file.write(_pack_integers(len(piece)) + piece)
        for name, weight in checkpoint.weights.items():
            if name != MEL_FILTERS and not name.endswith("key.bias"):
                file.write(_encode_tensor(name, weight, quantization))


def _encode_header(checkpoint: Checkpoint, quantization: str) -> bytes:
    dimensions = checkpoint.dimensions
    width = dimensions.model_width
    head_count = width // dimensions.head_size
    encoder_position_count = len(checkpoint.weights[ENCODER_POSITIONS])
    header = [_MAGIC, dimensions.vocabulary_size]
    header += [encoder_position_count, width, head_count, dimensions.encoder_layer_count]
    header += [dimensions.text_position_count, width, head_count, dimensions.decoder_layer_count]
    header += [dimensions.mel_bin_count, _QUANTIZATION_VERSION + _FILE_TYPES[quantization]]
    return _pack_integers(*header)


def _encode_tensor(name: str, weight: np.ndarray, quantization: str) -> bytes:
    if weight.ndim == 1 or name in (ENCODER_POSITIONS, DECODER_POSITIONS):
        tensor_type = GGMLQuantizationType.F32
    elif weight.ndim == 2:
        tensor_type = GGMLQuantizationType[quantization.upper()]
    else:  # a convolution kernel
        tensor_type = GGMLQuantizationType.F16
    if re.search(r"conv\d\.bias", name):
        weight = weight[:, None]
    for pattern, replacement in _NAME_SUBSTITUTIONS.items():
        name = re.sub(pattern, replacement, name)
    header = _pack_integers(weight.ndim, len(name), tensor_type, *reversed(weight.shape))
    return header + name.encode() + quants.quantize(weight, tensor_type).tobytes()


def _pack_integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)
