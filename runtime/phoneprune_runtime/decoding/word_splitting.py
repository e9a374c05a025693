"""Split decoded bytes into words: at spaces, and with BudouX in languages without spaces."""

import re
from collections.abc import Callable
from functools import cache

from phoneprune_runtime.languages import UNSPACED_LANGUAGES

_BUDOUX_MODELS = {
    "ja": "japanese",
    "zh": "simplified_chinese",
    "yue": "traditional_chinese",
    "th": "thai",
}
_SPACED_WORD = re.compile(r"\s*\S+")
_INVALID_BYTES = re.compile("[\udc80-\udcff]")  # as "surrogateescape" decodes them


def split_words(encoded_text: bytes, language: str) -> tuple[list[str], list[int]]:
    """Return the words, and the byte offsets of their boundaries from 0 to `len(encoded_text)`.

    Each word keeps one space before it, if it has any. Invalid UTF-8 is dropped from the words.
    """
    chunks = _SPACED_WORD.findall(encoded_text.decode(errors="surrogateescape"))
    if language in _BUDOUX_MODELS:
        chunks = [phrase for chunk in chunks for phrase in _load_phrase_parser(language)(chunk)]
    is_spaced_language = language not in UNSPACED_LANGUAGES
    words: list[str] = []
    boundaries = [0]
    offset = 0
    pending = " " if is_spaced_language else ""
    for chunk in chunks:
        offset += len(chunk.encode(errors="surrogateescape"))
        pending += _INVALID_BYTES.sub("", chunk)
        if word := pending.strip():
            has_space = pending[0].isspace() and (is_spaced_language or bool(words))
            words.append(f" {word}" if has_space else word)
            boundaries.append(offset)
            pending = ""
    boundaries[-1] = len(encoded_text)
    return words, boundaries


@cache
def _load_phrase_parser(language: str) -> Callable[[str], list[str]]:
    import budoux

    return getattr(budoux, f"load_default_{_BUDOUX_MODELS[language]}_parser")().parse
