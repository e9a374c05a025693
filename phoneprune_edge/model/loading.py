"""Loading a model, given as a hub name or a directory, as a `Checkpoint`."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from phoneprune_edge.model.generation_defaults import read_generation_defaults
from phoneprune_edge.model.source_files import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    find_adapter_base,
    guard_loading,
    is_pruned_checkpoint,
    locate_model_directory,
    resolve_base_model,
)
from phoneprune_edge.model.tokenizer import (
    extract_special_tokens,
    extract_vocabulary,
    load_tokenizer,
)
from phoneprune_edge.model.weights import convert_weights, load_transformers_model
from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.checkpoint_storage import load_checkpoint
from phoneprune_runtime.artifact.manifest import is_artifact
from phoneprune_runtime.artifact.vocabulary import SpecialTokens
from phoneprune_runtime.errors import InputError

_logger = logging.getLogger(__name__)


def load_model(model: str) -> Checkpoint:
    """Load a pruned checkpoint, or a Whisper checkpoint or peft adapter by hub name or directory.

    An unpruned model has all its tokenizer's languages, whatever `read_default_languages` returns.
    """
    if is_pruned_checkpoint(model):
        return load_checkpoint(Path(model))
    tokenizer = load_tokenizer(model)
    special_tokens = _apply_default_task(model, extract_special_tokens(model, tokenizer))
    base_model = find_adapter_base(model)
    if base_model and (locate_model_directory(model) / GENERATION_CONFIG).is_file():
        _logger.info(
            f"Using the {GENERATION_CONFIG} of {base_model}, as peft does, and not the adapter's."
        )
    network = load_transformers_model(model, len(tokenizer))
    config, generation_config = network.config, network.generation_config
    weights = convert_weights(network)
    for name, weight in weights.items():
        if not np.isfinite(weight).all():
            raise InputError(f"{model} has NaN or infinite weights in {name}")
    return Checkpoint(
        source=Path(model).resolve().name if Path(model).is_dir() else model,
        weights=weights,
        head_size=config.d_model // config.decoder_attention_heads,
        vocabulary=extract_vocabulary(tokenizer, config.vocab_size),
        special_tokens=special_tokens,
        suppress_tokens=list(generation_config.suppress_tokens or []),
        begin_suppress_tokens=list(generation_config.begin_suppress_tokens or []),
        languages=_list_languages(special_tokens),
        alignment_heads=_read_alignment_heads(model, config),
    )


def read_source_languages(model: str) -> list[str]:
    """Return the languages of the unpruned `model`, without downloading or reading its weights."""
    if is_pruned_checkpoint(model):
        raise InputError(f"{model} is already pruned: use `export` to create its artifact")
    return _list_languages(extract_special_tokens(model, load_tokenizer(model)))


def read_default_languages(model: str) -> list[str]:
    """Return the languages that the configuration of `model` sets, if any. No weights are read."""
    if is_artifact(Path(model)) or is_pruned_checkpoint(model):
        return []
    special_tokens = extract_special_tokens(model, load_tokenizer(model))
    defaults = read_generation_defaults(model, special_tokens)
    for language in defaults.languages:
        if language not in special_tokens.languages:
            raise InputError(
                f"{defaults.file_name} of {model} sets the language {language!r}, which the "
                "model does not support: correct it, or pass --language"
            )
    return list(defaults.languages)


def _list_languages(special_tokens: SpecialTokens) -> list[str]:
    return list(special_tokens.languages) or ["en"]


def _apply_default_task(model: str, special_tokens: SpecialTokens) -> SpecialTokens:
    """If `model` is configured to translate, make that the task of every host."""
    defaults = read_generation_defaults(model, special_tokens)
    if not defaults.is_translation or special_tokens.translate is None:
        return special_tokens
    _logger.info(
        f"Using the task that {defaults.file_name} of {model} sets: translate, into English."
    )
    return replace(special_tokens, transcribe=special_tokens.translate)


def _read_alignment_heads(model: str, config: Any) -> list[list[int]]:
    """Read the JSON file itself: transformers drops the heads if `_from_model_config` is set."""
    alignment_heads = []
    path = locate_model_directory(resolve_base_model(model)) / GENERATION_CONFIG
    if path.is_file():
        layers, heads = range(config.decoder_layers), range(config.decoder_attention_heads)
        with guard_loading(model):
            for layer, head in json.loads(path.read_bytes()).get("alignment_heads") or []:
                # A distilled model often lists heads of its teacher's layers.
                if layer in layers and head in heads:
                    alignment_heads.append([layer, head])
    else:
        _logger.info(
            f"{model} has no {GENERATION_CONFIG}: using the suppressed tokens of {MODEL_CONFIG}."
        )
    if not alignment_heads:
        _logger.warning(
            f"{model} specifies no alignment heads: using the later half of the heads for word "
            "timestamps."
        )
    return alignment_heads
