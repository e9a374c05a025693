"""The pruned checkpoint format: a directory that stores a `Checkpoint`."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.quantization import QuantizedTensor
from phoneprune_runtime.artifact.directories import DirectoryFormat
from phoneprune_runtime.artifact.vocabulary import SpecialTokens, Vocabulary

CHECKPOINT_FORMAT = DirectoryFormat(
    "pruned checkpoint", "checkpoint.json", version=2, older_versions=(1,)
)
MASKS_FILE = "masks.safetensors"
TOKENS_FILE = "tokens.bin"
_WEIGHTS_FILE = "weights.safetensors"
_CODES_FILE = "codes.safetensors"

# The key in checkpoint.json of each `Checkpoint` field that is stored there.
_HEADER_KEYS = {
    "source": "source",
    "head_size": "head_size",
    "special_tokens": "special",
    "suppress_tokens": "suppress",
    "begin_suppress_tokens": "suppress_first",
    "languages": "languages",
    "alignment_heads": "alignment_heads",
    "kept_unit_indices": "units",
    "source_token_ids": "source_tokens",
    "token_merging_fraction": "merged",
    "is_smoothed": "smoothed",
    "quantized_tensors": "rounded",
    "pruning_metadata": "pruning",
}


def save_checkpoint(checkpoint: Checkpoint, directory: Path) -> None:
    """Write `checkpoint` into `directory`, which must exist."""
    packed_masks = {name: np.packbits(mask) for name, mask in checkpoint.masks.items()}
    quantized_arrays: dict[str, NDArray] = {}
    quantization_parameters = {}
    for name, tensor in checkpoint.quantized_tensors.items():
        quantized_arrays[f"{name}.codes"] = tensor.codes
        quantized_arrays[f"{name}.scales"] = tensor.scales
        quantized_arrays[f"{name}.bias"] = tensor.bias
        if tensor.input_scales is not None:
            quantized_arrays[f"{name}.input_scales"] = tensor.input_scales
        quantization_parameters[name] = {"bits": tensor.bits, "block": tensor.group_size}
    _save_arrays(checkpoint.weights, directory / _WEIGHTS_FILE)
    _save_arrays(packed_masks, directory / MASKS_FILE)
    _save_arrays(quantized_arrays, directory / _CODES_FILE)
    (directory / TOKENS_FILE).write_bytes(checkpoint.vocabulary.serialized)

    fields = {name: getattr(checkpoint, name) for name in _HEADER_KEYS}
    fields["special_tokens"] = asdict(checkpoint.special_tokens)
    fields["quantized_tensors"] = quantization_parameters
    header = {_HEADER_KEYS[name]: value for name, value in fields.items()}
    CHECKPOINT_FORMAT.write_header(directory, header)


def load_checkpoint(directory: Path) -> Checkpoint:
    """Read the pruned checkpoint in `directory`. Raise `InputError` if it is damaged."""
    header = CHECKPOINT_FORMAT.read_header(directory)
    fields = {name: header[key] for name, key in _HEADER_KEYS.items() if key in header}
    fields["special_tokens"] = SpecialTokens(**fields["special_tokens"])
    quantized_arrays = load_file(directory / _CODES_FILE)
    fields["quantized_tensors"] = {
        name: QuantizedTensor(
            codes=quantized_arrays[f"{name}.codes"],
            scales=quantized_arrays[f"{name}.scales"],
            bias=quantized_arrays[f"{name}.bias"],
            bits=parameters["bits"],
            group_size=parameters["block"],
            input_scales=quantized_arrays.get(f"{name}.input_scales"),
        )
        for name, parameters in fields["quantized_tensors"].items()
    }
    weights = load_file(directory / _WEIGHTS_FILE)
    masks = {
        name: np.unpackbits(packed, count=weights[name].size).reshape(weights[name].shape) > 0
        for name, packed in load_file(directory / MASKS_FILE).items()
    }
    vocabulary = Vocabulary((directory / TOKENS_FILE).read_bytes())
    return Checkpoint(weights=weights, masks=masks, vocabulary=vocabulary, **fields)


def _save_arrays(arrays: dict[str, NDArray], path: Path) -> None:
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)
