"""Grapheme-to-phoneme conversion (G2P): ARPAbet for English, IPA for Korean and Japanese.

The IPA is a subset of Montreal Forced Aligner's. Other languages use graphemes as phones.
"""

import unicodedata
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import regex

from phoneprune_edge.phonetics.alignment import UNKNOWN_PHONE, Word
from phoneprune_runtime.languages import UNSPACED_LANGUAGES

G2P_LANGUAGES = ("en", "ko", "ja")
_WORD_PATTERN = r"[\p{L}\p{M}\p{N}]+(?:'\p{L}+)*"
_CHARACTER_PATTERN = r"(?=\w)\X"  # replaces words in a language that is written without spaces
_MAX_OPEN_JTALK_CHARACTERS = 1000  # Open JTalk rejects long input

# In Unicode's order of initial, medial and final jamo.
_ONSETS = "k,k͈,n,t,t͈,ɾ,m,p,p͈,sʰ,s͈,,tɕ,tɕ͈,tɕʰ,kʰ,tʰ,pʰ,h"
_VOWELS = "ɐ,ɛ,j ɐ,j ɛ,ʌ,e,j ʌ,j e,o,w ɐ,w ɛ,w e,j o,u,w ʌ,w e,ɥ i,j u,ɨ,ɰ i,i"
_CODAS = "k̚,k̚,k̚,n,n,n,t̚,ɭ,k̚,m,ɭ,ɭ,ɭ,p̚,ɭ,m,p̚,p̚,t̚,t̚,ŋ,t̚,t̚,k̚,t̚,p̚,t̚"
_PHONES_BY_JAMO = {
    chr(first_code_point + index): phones.split()
    for first_code_point, entries in ((0x1100, _ONSETS), (0x1161, _VOWELS), (0x11A8, _CODAS))
    for index, phones in enumerate(entries.split(","))
}
_OPEN_JTALK_TO_IPA = {
    "u": "ɯ", "U": "ɯ̥", "I": "i̥", "A": "a", "E": "e", "O": "o", "N": "ɴ", "cl": "ʔ", "g": "ɡ",
    "sh": "ɕ", "ch": "tɕ", "j": "dʑ", "y": "j", "r": "ɾ", "f": "ɸ", "hy": "ç", "ky": "c", "gy": "ɟ",
    "ny": "ɲ", "my": "mʲ", "ry": "ɾʲ", "by": "bʲ", "py": "pʲ", "ty": "tʲ", "dy": "dʲ", "fy": "ɸʲ",
    "kw": "k", "gw": "ɡ", "unk": UNKNOWN_PHONE,
}  # fmt: skip
_OPEN_JTALK_PAUSES = ("pau", "sp", "sil")


@dataclass(frozen=True)
class Pronunciation:
    word: str
    phones: tuple[str, ...]


def run_g2p(text: str, language: str) -> list[Pronunciation]:
    """Return the words of `text`. An out-of-vocabulary word has the one phone `UNKNOWN_PHONE`."""
    text = unicodedata.normalize("NFKC", text).replace("’", "'")
    if language == "ja":
        pronunciations = []
        for start in range(0, len(text), _MAX_OPEN_JTALK_CHARACTERS):
            pronunciations += _run_japanese_g2p(text[start : start + _MAX_OPEN_JTALK_CHARACTERS])
        return pronunciations
    pattern = _CHARACTER_PATTERN if language in UNSPACED_LANGUAGES else _WORD_PATTERN
    converters = {"en": get_english_phones, "ko": _get_korean_phones}
    get_phones = converters.get(language, _split_graphemes)
    return [
        Pronunciation(word, tuple(get_phones(word) or [UNKNOWN_PHONE]))
        for word in regex.findall(pattern, text.lower())
    ]


def get_english_phones(word: str) -> list[str]:
    """Return the first CMUdict pronunciation of `word`, or [] if it is out of vocabulary."""
    lexicon = _load_cmudict()
    if word in lexicon:
        return lexicon[word][0].split()
    if word.endswith("'s") and (stem_phones := get_english_phones(word[:-2])):
        return [*stem_phones, "Z"]
    return []


def replace_flaps(word: Word) -> Word:
    """Relabel each flap as T or D by the spelling, since English corpora write one for both."""
    stop = "T" if "t" in word.label[1:].lower() else "D"
    phones = (replace(p, label=stop) if p.label in ("ɾ", "ɾʲ") else p for p in word.phones)
    return replace(word, phones=tuple(phones))


def _split_graphemes(word: str) -> list[str]:
    return regex.findall(r"(?=\p{L})\X", word)


@cache
def _load_cmudict() -> Any:
    # The `cmudict` package is GPL. This one ships the same BSD-licensed dictionary.
    from ko_speech_tools.g2p.cmudict import CMUDict

    return CMUDict()


@cache
def _load_korean_g2p() -> Any:
    from ko_speech_tools import G2p

    return G2p()


def _get_korean_phones(word: str) -> list[str]:
    phonetic_spelling = unicodedata.normalize("NFD", _load_korean_g2p()(word))
    return [phone for jamo in phonetic_spelling for phone in _PHONES_BY_JAMO.get(jamo, [])]


def _run_japanese_g2p(text: str) -> list[Pronunciation]:
    import pyopenjtalk

    if not text.strip():
        return []
    morphemes = pyopenjtalk.g2p_mapping(text, predict_nani=False)
    morpheme_phones: list[list[str]] = [[] for _ in morphemes]
    # The list that contains the preceding phone, since gemination crosses morpheme boundaries.
    preceding_phones: list[str] = []
    for morpheme, phones in zip(morphemes, morpheme_phones, strict=True):
        for symbol in morpheme["phonemes"]:
            if symbol in _OPEN_JTALK_PAUSES:
                continue
            phone = _OPEN_JTALK_TO_IPA.get(symbol, symbol)
            if phone[0] == "i" and phones[-1:] == ["h"]:  # palatalization
                phones[-1] = "ç"
            is_obstruent = phone[0] in "ptcksɕçɸhbdɡz" and symbol != "unk"
            if preceding_phones[-1:] == ["ʔ"] and is_obstruent:  # gemination
                preceding_phones.pop()
                phone += "ː"
            if phone in "aiɯeo" and phones[-1:] == [phone]:  # long vowel
                phone = phones.pop() + "ː"
            phones.append(phone)
            preceding_phones = phones
    return [
        Pronunciation(morpheme["surface"], tuple(phones))
        for morpheme, phones in zip(morphemes, morpheme_phones, strict=True)
        if phones
    ]
