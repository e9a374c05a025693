"""Loading a transformers model, merging a peft adapter, and converting the weights."""

import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open

from phoneprune_edge.common.hub import download_snapshot
from phoneprune_edge.model.source_files import (
    find_adapter_base,
    guard_loading,
    locate_model_directory,
)
from phoneprune_export.arrays import FloatArray
from phoneprune_export.weight_names import EMBEDDING, MEL_FILTERS, PROJECTION
from phoneprune_runtime.errors import InputError

# From transformers' parameter names to those of `weight_names`; applied in this order.
_NAME_SUBSTITUTIONS = {
    r"^model\.": "",
    r"^decoder\.embed_tokens\.weight": EMBEDDING,
    r"^proj_out\.weight": PROJECTION,
    r"embed_positions\.weight": "positions",
    r"self_attn_layer_norm": "attention.norm",
    r"encoder_attn_layer_norm": "cross.norm",
    r"final_layer_norm": "feed.norm",
    r"layer_norm": "norm",
    r"self_attn": "attention",
    r"encoder_attn": "cross",
    r"q_proj": "query",
    r"k_proj": "key",
    r"v_proj": "value",
    r"out_proj": "out",
    r"fc1": "feed.up",
    r"fc2": "feed.out",
}


def load_transformers_model(model: str, tokenizer_size: int) -> Any:
    """Return `model` as a float32 `WhisperForConditionalGeneration`, with any adapter merged.

    `tokenizer_size` is the size of the embedding if the adapter adds tokens.
    """
    base_model = find_adapter_base(model)
    file_stem = "adapter_model" if base_model else "model"
    directory = locate_model_directory(model)
    if not Path(model).exists():
        patterns = f"{file_stem}.safetensors", f"{file_stem}-*.safetensors"
        directory = download_snapshot(model, *patterns)
    if not any(directory.glob(f"{file_stem}*.safetensors")):
        raise InputError(
            f"{model} has no {file_stem}.safetensors, and pickled weights are not loaded: "
            "save it again with save_pretrained"
        )
    if base_model:
        base_network = load_transformers_model(base_model, tokenizer_size)
        return _merge_adapter(model, directory, base_network, tokenizer_size)
    with guard_loading(model):
        network, loading_info = transformers.WhisperForConditionalGeneration.from_pretrained(
            directory, dtype=torch.float32, use_safetensors=True, output_loading_info=True
        )
    if missing_names := loading_info["missing_keys"]:
        raise InputError(f"{model} lacks Whisper weights, such as {min(missing_names)}")
    return network


def convert_weights(network: Any) -> dict[str, FloatArray]:
    """Return the parameters and mel filters of the transformers model `network`, renamed."""
    weights = {}
    for name, tensor in network.state_dict().items():
        for pattern, replacement in _NAME_SUBSTITUTIONS.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor.numpy()
        # Softmax is invariant to a key projection's bias, but with it every matrix has one.
        if name.endswith("key.weight"):
            weights[name.replace("weight", "bias")] = np.zeros(len(tensor), np.float32)
    if np.array_equal(weights[PROJECTION], weights[EMBEDDING]):
        del weights[PROJECTION]
    feature_extractor = transformers.WhisperFeatureExtractor(network.config.num_mel_bins)
    weights[MEL_FILTERS] = feature_extractor.mel_filters.T.astype(np.float32)
    return weights


def _merge_adapter(model: str, directory: Path, network: Any, tokenizer_size: int) -> Any:
    import peft  # slow to import, and most checkpoints are not adapters

    with guard_loading(model), warnings.catch_warnings(action="ignore"):
        # Otherwise an adapter that matches no layer would silently leave the base model unchanged.
        warnings.filterwarnings("error", ".*missing adapter keys")
        with safe_open(directory / "adapter_model.safetensors", "np") as file:
            has_embedding = any("embed_tokens" in name for name in file.keys())  # noqa: SIM118
        if has_embedding and tokenizer_size > network.config.vocab_size:
            network.resize_token_embeddings(tokenizer_size, mean_resizing=False)
        return peft.PeftModel.from_pretrained(network, directory).merge_and_unload()
