"""The JSON files of a transformers model directory.

They are generated from the checkpoint, not copied from the source model, because trimming the
vocabulary changes the token ids.
"""

from typing import Any

from phoneprune_export.checkpoint import Checkpoint
from phoneprune_export.dimensions import ENCODER_POSITION_COUNT, ModelDimensions
from phoneprune_export.graphs.frontend import FFT_SAMPLES, HOP_SAMPLES, WINDOW_MEL_FRAMES
from phoneprune_export.graphs.suppression import TIMESTAMP_TOKEN_COUNT
from phoneprune_export.targets.common import supports_translation
from phoneprune_runtime.artifact.vocabulary import SpecialTokens
from phoneprune_runtime.audio.constants import SAMPLE_RATE, WINDOW_SAMPLES

JsonObject = dict[str, Any]

# Byte-level BPE represents a printable byte as itself, and the others by code points from U+0100.
_UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
_CODE_POINT_BY_BYTE = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE_BYTES)}
_END_OF_TEXT = "<|endoftext|>"
_TIMESTAMPS_PER_SECOND = 50


def build_transformers_files(checkpoint: Checkpoint) -> dict[str, JsonObject]:
    """Return the content of each configuration and tokenizer file, by file name."""
    special_tokens, token_strings = checkpoint.special_tokens, _list_token_strings(checkpoint)
    token_ids = {
        "decoder_start_token_id": special_tokens.start,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), special_tokens.end),
    }
    return {
        "config.json": _build_model_config(checkpoint.dimensions) | token_ids,
        "generation_config.json": _build_generation_config(checkpoint) | token_ids,
        "preprocessor_config.json": _build_preprocessor_config(checkpoint.dimensions),
        "tokenizer.json": _build_tokenizer(special_tokens, token_strings),
        "tokenizer_config.json": _build_tokenizer_config(special_tokens, token_strings),
    }


def _build_model_config(dimensions: ModelDimensions) -> JsonObject:
    source_head_count = dimensions.model_width // dimensions.head_size
    return {
        "model_type": "whisper",
        "architectures": ["WhisperForConditionalGeneration"],
        "is_encoder_decoder": True,
        "vocab_size": dimensions.vocabulary_size,
        "num_mel_bins": dimensions.mel_bin_count,
        "d_model": dimensions.model_width,
        "encoder_layers": dimensions.encoder_layer_count,
        "decoder_layers": dimensions.decoder_layer_count,
        "encoder_attention_heads": source_head_count,
        "decoder_attention_heads": source_head_count,
        "max_source_positions": ENCODER_POSITION_COUNT,
        "max_target_positions": dimensions.text_position_count,
        "median_filter_width": 7,
        "begin_suppress_tokens": None,  # the default holds ids of the untrimmed vocabulary
        "transformers.js_config": {"dtype": "q8"},
    }


def _build_generation_config(checkpoint: Checkpoint) -> JsonObject:
    special_tokens, languages = checkpoint.special_tokens, checkpoint.languages
    config: JsonObject = {
        "is_multilingual": bool(special_tokens.languages),
        "max_length": checkpoint.dimensions.text_position_count,
        "no_timestamps_token_id": special_tokens.no_timestamps,
        "prev_sot_token_id": special_tokens.previous,
        "max_initial_timestamp_index": 50,
        "return_timestamps": False,
        # The decoder graph applies `suppress_tokens` itself.
        "begin_suppress_tokens": checkpoint.begin_suppress_tokens,
        "alignment_heads": checkpoint.resolve_alignment_heads(),
    }
    if special_tokens.languages:
        config["lang_to_id"] = {f"<|{code}|>": special_tokens.languages[code] for code in languages}
        # Without a task, no task token would follow a detected language.
        config["task"] = "translate" if special_tokens.always_translates else "transcribe"
        config["task_to_id"] = {"transcribe": special_tokens.transcribe}
        if supports_translation(checkpoint):
            config["task_to_id"]["translate"] = special_tokens.translate
        if len(languages) == 1 or "en" not in languages:  # transformers.js defaults to English
            config["language"] = languages[0]
    return config


def _build_preprocessor_config(dimensions: ModelDimensions) -> JsonObject:
    return {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "processor_class": "WhisperProcessor",
        "feature_size": dimensions.mel_bin_count,
        "sampling_rate": SAMPLE_RATE,
        "chunk_length": WINDOW_SAMPLES // SAMPLE_RATE,
        "n_samples": WINDOW_SAMPLES,
        "nb_max_frames": WINDOW_MEL_FRAMES,
        "n_fft": FFT_SAMPLES,
        "hop_length": HOP_SAMPLES,
    }


def _build_tokenizer_config(special_tokens: SpecialTokens, token_strings: list[str]) -> JsonObject:
    control_tokens = token_strings[special_tokens.end + 1 : special_tokens.no_timestamps + 1]
    return {
        "tokenizer_class": "WhisperTokenizer",
        "processor_class": "WhisperProcessor",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), _END_OF_TEXT),
        # Hosts assume that the timestamp tokens start after the last of these.
        "additional_special_tokens": control_tokens,
        "clean_up_tokenization_spaces": False,
    }


def _build_tokenizer(special_tokens: SpecialTokens, token_strings: list[str]) -> JsonObject:
    end = special_tokens.end
    text_token_ids = {string: token for token, string in enumerate(token_strings[:end])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {
                "id": token,
                "content": string,
                "special": token <= special_tokens.no_timestamps,
                **flags,
            }
            for token, string in enumerate(token_strings[end:], end)
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": text_token_ids | {_END_OF_TEXT: end},
            "merges": _list_bpe_merges(text_token_ids),
        },
    }


def _list_bpe_merges(text_token_ids: dict[str, int]) -> list[str]:
    """Return every split of a token into two tokens, ranked by the id of the merged token.

    `Vocabulary` encodes text with the same ranking.
    """
    merges = []
    for string in text_token_ids:
        for split_index in range(1, len(string)):
            left, right = string[:split_index], string[split_index:]
            if left in text_token_ids and right in text_token_ids:
                merges.append(f"{left} {right}")
    return merges


def _list_token_strings(checkpoint: Checkpoint) -> list[str]:
    """Return the string that represents each token in tokenizer.json, by token id."""
    special_names = _get_special_token_names(checkpoint.special_tokens)
    strings = []
    for token, piece in enumerate(checkpoint.vocabulary.list_pieces()):
        if not piece:
            name = special_names.get(token, f"unused{token}")
            strings.append(f"<|{name}|>")
        elif token < checkpoint.special_tokens.end:
            strings.append(piece.decode("latin-1").translate(_CODE_POINT_BY_BYTE))
        else:  # a token that fine-tuning added
            strings.append(piece.decode(errors="replace"))
    return strings


def _get_special_token_names(special_tokens: SpecialTokens) -> dict[int | None, str]:
    names: dict[int | None, str] = {
        special_tokens.end: "endoftext",
        special_tokens.start: "startoftranscript",
        special_tokens.transcribe: "transcribe",
        special_tokens.translate: "translate",
        special_tokens.previous: "startofprev",
        special_tokens.no_speech: "nospeech",
        special_tokens.no_timestamps: "notimestamps",
    }
    names |= {token: language for language, token in special_tokens.languages.items()}
    if special_tokens.first_timestamp is not None:
        for index in range(TIMESTAMP_TOKEN_COUNT):
            names[special_tokens.first_timestamp + index] = f"{index / _TIMESTAMPS_PER_SECOND:.2f}"
    return names
