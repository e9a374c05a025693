"""Build the decoder's prompt from the `hotwords` and `prompt` options."""

from collections.abc import Iterable

from phoneprune_runtime.artifact.manifest import Manifest
from phoneprune_runtime.artifact.vocabulary import Vocabulary
from phoneprune_runtime.decoding.options import DecodingOptions
from phoneprune_runtime.errors import InputError

_MAX_PROMPT_CHARACTERS = 4000  # gives more tokens than any model's token budget
_MAX_HOTWORD_CHARACTERS = 200  # bounds the tokenization time of `select_hotwords`


def build_prompt_tokens(
    options: DecodingOptions, manifest: Manifest, vocabulary: Vocabulary
) -> list[int]:
    """Return <|startofprev|>, the hotwords, and as much of the end of the prompt as fits.

    The decoder reads them as the text that precedes each window. Without either, it is empty.
    """
    hotword_tokens = _encode_hotwords(options.hotwords, vocabulary)
    prompt = " ".join(options.prompt[-_MAX_PROMPT_CHARACTERS:].split())
    if not hotword_tokens and not prompt:
        return []
    start_of_prompt = manifest.special_tokens.previous
    if start_of_prompt is None:
        raise InputError(
            "prompt and hotwords need the token <|startofprev|>, which this model lacks"
        )
    token_budget = _get_token_budget(manifest)
    if len(hotword_tokens) > token_budget:
        raise InputError(
            f"hotwords must fit in this model's prompt of {token_budget} tokens, "
            f"got {len(hotword_tokens)}"
        )
    text_tokens = vocabulary.encode(f" {prompt}") if prompt else []
    excess_count = max(len(hotword_tokens) + len(text_tokens) - token_budget, 0)
    return [start_of_prompt, *hotword_tokens, *text_tokens[excess_count:]]


def select_hotwords(
    hotwords: Iterable[str], manifest: Manifest, vocabulary: Vocabulary
) -> list[str]:
    """Return the hotwords that fit in the model's prompt. Earlier ones have priority."""
    if manifest.special_tokens.previous is None:
        return []
    token_budget = _get_token_budget(manifest)
    selected: list[str] = []
    token_count = character_count = 0
    for hotword in hotwords:
        if len(hotword) > _MAX_HOTWORD_CHARACTERS:
            continue
        character_count += len(hotword) + len(", ")
        if character_count > _MAX_PROMPT_CHARACTERS:
            break
        # No token spans a space, so the token counts of the hotwords are additive.
        hotword_token_count = len(vocabulary.encode(f" {hotword},"))
        if token_count + hotword_token_count <= token_budget:
            selected.append(hotword)
            token_count += hotword_token_count
    while len(_encode_hotwords(selected, vocabulary)) > token_budget:
        selected.pop()  # the final period can take one token more than a comma
    return selected


def _get_token_budget(manifest: Manifest) -> int:
    """Return half of the decoder's context less one for <|startofprev|>, as in Whisper."""
    return manifest.max_tokens // 2 - 1


def _encode_hotwords(hotwords: Iterable[str], vocabulary: Vocabulary) -> list[int]:
    """Encode the hotwords as one comma-separated sentence."""
    joined = ", ".join(hotword for hotword in hotwords if hotword.strip())
    text = " ".join(joined.split())
    if not text:
        return []
    return vocabulary.encode(f" {text[:_MAX_PROMPT_CHARACTERS].rstrip('.')}.")
