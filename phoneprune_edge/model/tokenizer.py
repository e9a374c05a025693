"""A transformers tokenizer, and its conversion to `SpecialTokens` and `Vocabulary`."""

import re
from typing import Any

import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from phoneprune_edge.model.source_files import (
    find_adapter_base,
    guard_loading,
    locate_model_directory,
    resolve_base_model,
)
from phoneprune_runtime.artifact.vocabulary import SpecialTokens, Vocabulary
from phoneprune_runtime.errors import InputError

_GPT2_END_OF_TEXT_ID = 50256


def load_tokenizer(model: str) -> Any:
    """Return the `WhisperTokenizer` of `model`, or of its base if it is an adapter without one."""
    directory = locate_model_directory(model)
    if not any((directory / name).is_file() for name in ("tokenizer.json", "vocab.json")):
        if base_model := find_adapter_base(model):
            return load_tokenizer(base_model)
        raise InputError(
            f"{model} has no tokenizer.json (or vocab.json and merges.txt): copy the tokenizer "
            "files from the model that it was fine-tuned from"
        )
    with guard_loading(model):
        return transformers.WhisperTokenizer.from_pretrained(directory)


def extract_special_tokens(model: str, tokenizer: Any) -> SpecialTokens:
    """Return the ids of the special tokens of `tokenizer` that the embedding of `model` covers."""
    config_directory = locate_model_directory(resolve_base_model(model))
    with guard_loading(model):
        vocabulary_size = transformers.WhisperConfig.from_pretrained(config_directory).vocab_size
    ids = {name: token for name, token in tokenizer.get_vocab().items() if token < vocabulary_size}
    for name in ("<|startoftranscript|>", "<|endoftext|>", "<|notimestamps|>"):
        if name not in ids:
            raise InputError(f"{model} has a tokenizer without Whisper's {name} token")
    # English-only vocabularies also list the language tokens, though the model was not trained on
    # them. Their text tokens are GPT-2's, one fewer than in the multilingual vocabulary.
    is_multilingual = ids["<|endoftext|>"] != _GPT2_END_OF_TEXT_ID and "<|transcribe|>" in ids
    language_tokens = {code: ids[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in ids}
    return SpecialTokens(
        start=ids["<|startoftranscript|>"],
        end=ids["<|endoftext|>"],
        no_timestamps=ids["<|notimestamps|>"],
        transcribe=ids["<|transcribe|>"] if is_multilingual else None,
        translate=ids.get("<|translate|>") if is_multilingual else None,
        no_speech=ids.get("<|nospeech|>", ids.get("<|nocaptions|>")),
        previous=ids.get("<|startofprev|>"),
        first_timestamp=ids.get("<|0.00|>") if "<|30.00|>" in ids else None,
        languages=language_tokens if is_multilingual else {},
    )


def extract_vocabulary(tokenizer: Any, vocabulary_size: int) -> Vocabulary:
    """Return the bytes of the first `vocabulary_size` tokens. Special tokens have none."""
    byte_by_character = {character: byte for byte, character in bytes_to_unicode().items()}
    added_tokens = tokenizer.get_added_vocab()
    pieces = [b""] * vocabulary_size
    for string, token in tokenizer.get_vocab().items():
        if token >= vocabulary_size or re.fullmatch(r"<\|.*\|>", string):
            continue
        if string in added_tokens:
            pieces[token] = string.encode()
        else:
            pieces[token] = bytes(byte_by_character[character] for character in string)
    return Vocabulary.from_pieces(pieces)
