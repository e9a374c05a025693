"""The language and task that a checkpoint's configuration sets, in transformers' precedence."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from phoneprune_edge.model.source_files import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    locate_model_directory,
    resolve_base_model,
)
from phoneprune_runtime.artifact.vocabulary import SpecialTokens
from phoneprune_runtime.errors import InputError, get_first_line
from phoneprune_runtime.languages import parse_languages

_FORCED_IDS_KEY = "forced_decoder_ids"


@dataclass(frozen=True)
class GenerationDefaults:
    languages: tuple[str, ...] = ()  # empty: the language is detected
    is_translation: bool = False
    file_name: str = GENERATION_CONFIG  # the file that sets these defaults


def read_generation_defaults(model: str, special_tokens: SpecialTokens) -> GenerationDefaults:
    """Read the defaults of `model`. As in transformers and peft, an adapter has its base's."""
    base_model = resolve_base_model(model)
    directory = locate_model_directory(base_model)
    try:
        generation_config = _read_optional_json(directory / GENERATION_CONFIG)
        model_config = _read_optional_json(directory / MODEL_CONFIG)
        return _parse_generation_defaults(generation_config, model_config, special_tokens)
    except (InputError, AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"{base_model} cannot be loaded: its {GENERATION_CONFIG} or the {_FORCED_IDS_KEY} of "
            f"its {MODEL_CONFIG} are invalid ({get_first_line(error)})"
        ) from error


def _read_optional_json(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _parse_generation_defaults(
    generation_config: Mapping[str, Any],
    model_config: Mapping[str, Any],
    special_tokens: SpecialTokens,
) -> GenerationDefaults:
    """Follow `WhisperGenerationMixin._retrieve_init_tokens`.

    `language` or `task` overrides all of `forced_decoder_ids`. Those of `model_config`, which
    force English in most stock checkpoints, apply only if `generation_config` has none.
    """
    if not special_tokens.languages:  # an English-only model takes neither token
        return GenerationDefaults()
    language, task = generation_config.get("language"), generation_config.get("task")
    if task not in (None, "transcribe", "translate"):
        raise InputError(f'task must be "transcribe" or "translate", got {task!r}')
    if language is not None or task is not None:
        names = language if isinstance(language, list) else [language]
        codes = parse_languages(str(name) for name in names if name is not None)
        return GenerationDefaults(tuple(codes), is_translation=task == "translate")
    forced_ids, file_name = generation_config.get(_FORCED_IDS_KEY), GENERATION_CONFIG
    if forced_ids is None:
        forced_ids, file_name = model_config.get(_FORCED_IDS_KEY), MODEL_CONFIG
    forced_tokens = dict(forced_ids or [])  # by position; the start token is at 0
    if 1 not in forced_tokens:
        return GenerationDefaults()
    # `get_decoder_prompt_ids(task=...)` without a language puts the task at position 1.
    codes = [code for code, token in special_tokens.languages.items() if token == forced_tokens[1]]
    translate_token = special_tokens.translate
    is_translation = translate_token is not None and translate_token in forced_tokens.values()
    return GenerationDefaults(tuple(codes), is_translation, file_name)
