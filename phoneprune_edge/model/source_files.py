"""Locating and validating the files of a model given as a hub name or a directory."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import transformers

from phoneprune_edge.common.hub import (
    download_snapshot,
    is_hub_name,
    preserve_progress_bar_settings,
)
from phoneprune_export.checkpoint_storage import CHECKPOINT_FORMAT, MASKS_FILE, TOKENS_FILE
from phoneprune_export.dimensions import ENCODER_POSITION_COUNT
from phoneprune_runtime.artifact.manifest import is_artifact
from phoneprune_runtime.errors import InputError, get_first_line

MODEL_CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_PRUNED_HEADER_PREFIX = re.compile(rb'\W*format"\s*:\s*"phoneprune-edge pruned checkpoint')


def is_pruned_checkpoint(model: str) -> bool:
    """Return whether `model` is the directory of a pruned checkpoint, even a damaged one.

    Training frameworks also write a checkpoint.json, so that file name is not sufficient.
    """
    directory = Path(model)
    if (directory / MASKS_FILE).is_file() and (directory / TOKENS_FILE).is_file():
        return True  # transformers writes neither
    with suppress(OSError), (directory / CHECKPOINT_FORMAT.header_name).open("rb") as header_file:
        return _PRUNED_HEADER_PREFIX.match(header_file.read(200)) is not None
    return False


def locate_model_directory(model: str) -> Path:
    """Return the directory of a Whisper checkpoint or adapter, having validated its config.

    For a hub name, download the configuration and tokenizer files, but not the weights.
    """
    directory = Path(model)
    if is_artifact(directory):
        raise InputError(
            f"{model} is an exported artifact: pass the checkpoint that it was exported from"
        )
    if directory.exists():
        with guard_loading(model):
            _validate_whisper_config(model, directory)
        return directory
    if not is_hub_name(model):
        raise InputError(f"{model} does not exist (a hub name looks like openai/whisper-base)")
    with guard_loading(model):
        _validate_whisper_config(model, download_snapshot(model, MODEL_CONFIG, _ADAPTER_CONFIG))
        return download_snapshot(model, "*.json", "merges.txt")


def find_adapter_base(model: str) -> str | None:
    """Return the base model of the peft adapter `model`, or None if it is not an adapter."""
    config_path = locate_model_directory(model) / _ADAPTER_CONFIG
    if not config_path.is_file():
        return None
    with guard_loading(model):
        config = json.loads(config_path.read_bytes())
        base_model = config.get("base_model_name_or_path") or "an unnamed model"
    try:
        if (locate_model_directory(base_model) / _ADAPTER_CONFIG).is_file():
            raise InputError("it is also an adapter")
    except InputError as error:
        raise InputError(
            f"{model} is an adapter for {base_model}, which cannot be loaded ({error}): "
            f"correct base_model_name_or_path in {_ADAPTER_CONFIG}"
        ) from error
    return base_model


def resolve_base_model(model: str) -> str:
    """Return the model whose configuration applies: an adapter's base, or else `model`."""
    return find_adapter_base(model) or model


@contextmanager
def guard_loading(model: str) -> Iterator[None]:
    """Silence transformers, and convert the many errors of its loaders to `InputError`."""
    try:
        with _silence_transformers():
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{model} cannot be loaded: {get_first_line(error)}") from error


@contextmanager
def _silence_transformers() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    had_progress_bars = transformers.logging.is_progress_bar_enabled()
    with preserve_progress_bar_settings():  # transformers also switches the hub client's bars
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            yield
        finally:
            transformers.logging.set_verbosity(verbosity)
            if had_progress_bars:
                transformers.logging.enable_progress_bar()


def _validate_whisper_config(model: str, directory: Path) -> None:
    if (directory / _ADAPTER_CONFIG).is_file():
        return  # `find_adapter_base` validates its base model
    if not (directory / MODEL_CONFIG).is_file():
        raise InputError(f"{model} is not a Whisper checkpoint: it has no {MODEL_CONFIG}")
    model_type = json.loads((directory / MODEL_CONFIG).read_bytes()).get("model_type")
    if model_type != "whisper":
        raise InputError(f"{model} is not a Whisper checkpoint: its model_type is {model_type!r}")
    config = transformers.WhisperConfig.from_pretrained(directory)
    supported_values = {
        "max_source_positions": ENCODER_POSITION_COUNT,
        "activation_function": "gelu",
        "encoder_attention_heads": config.decoder_attention_heads,
    }
    for name, supported in supported_values.items():
        actual = getattr(config, name)
        if actual != supported:
            raise InputError(f"{model} is not supported: {name} must be {supported}, got {actual}")
