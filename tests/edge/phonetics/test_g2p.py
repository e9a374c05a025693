"""Grapheme-to-phoneme conversion."""

import pytest

from phoneprune_edge.phonetics.g2p import run_g2p


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("en", "Kettle’s zzxq", "K EH1 T AH0 L Z | spn"),
        ("ko", "국물, 같이 3개", "k u ŋ m u ɭ | k ɐ tɕʰ i | sʰ e k ɛ"),
        ("ja", "人、切符、東京です。", "ç i̥ t o | k i pː ɯ | t oː c oː | d e s ɯ̥"),
        ("ru", "Да, 5", "д а | spn"),
    ],
)
def test_text_is_converted_to_phones(language, text, expected):
    words = [" ".join(pronunciation.phones) for pronunciation in run_g2p(text, language)]
    assert " | ".join(words) == expected
