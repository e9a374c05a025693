"""Normalization of language codes and names."""

import pytest
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from phoneprune_runtime import InputError
from phoneprune_runtime.languages import normalize_language, resolve_candidates


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "English": "en", "eng": "en", " EN_gb": "en", "English (US)": "en", "nb-NO": "no",
        "fil": "tl", "iw": "he", "jv": "jw", "ger": "de", "cmn_hans_cn": "zh", "zh-yue": "yue",
        "한국어": "ko", "<|ja|>": "ja", "Haitian Creole": "ht", "auto": "und", "xx-YY": "xx",
    }.items(),
)  # fmt: skip
def test_names_and_aliases_are_normalized(name, expected):
    assert normalize_language(name) == expected


def test_normalization_matches_transformers():
    expected = TO_LANGUAGE_CODE | {code: code for code in LANGUAGES}
    assert {name: normalize_language(name) for name in expected} == expected


def test_candidates_are_distinct_codes_in_order():
    assert resolve_candidates(("Korean", "en-US", "kor"), ["en", "ko"]) == ["ko", "en"]


@pytest.mark.parametrize("requested", [None, "auto", "", ()])
def test_unspecified_language_gives_no_candidates(requested):
    assert resolve_candidates(requested, ["en"]) == []


@pytest.mark.parametrize(
    ("requested", "message"), [(["en", "German"], "lacks the language 'German'"), (5, "got 5")]
)
def test_unsupported_or_invalid_candidate_is_rejected(requested, message):
    with pytest.raises(InputError, match=message):
        resolve_candidates(requested, ["en"])
