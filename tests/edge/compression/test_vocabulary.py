"""Trimming whisper-tiny's vocabulary."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from phoneprune_edge.compression import vocabulary
from phoneprune_edge.compression.vocabulary import compute_token_frequencies, trim_vocabulary
from phoneprune_edge.model.loading import load_model
from phoneprune_edge.model.tokenizer import load_tokenizer
from phoneprune_edge.speech.bundled_data import read_sample_clips

pytestmark = [pytest.mark.slow, pytest.mark.network]

MODEL = "openai/whisper-tiny"
RARE_NAMES = (
    " Siobhan Nguyen Krzysztof Okonkwo Schwarzenegger Xiaoming Dostoevsky Guadalajara Reykjavik"
    " Tchaikovsky Priyanka François Yamamoto Kubernetes ibuprofen Netanyahu Johannesburg Dvořák"
    " 제갈량 독고탁 鬱陵島 齋藤 髙橋 on 2031-07-19, for $4,096.50"
)


@pytest.fixture(scope="module")
def source():
    return load_model(MODEL)


@pytest.fixture(scope="module")
def trimmed(source):
    texts = {"en": " Put the kettle on.", "ko": " 닭이 숲에 있다", "ja": "雪のニュース"}
    token_ids = {language: source.vocabulary.encode(text) for language, text in texts.items()}
    return trim_vocabulary(source, np.flatnonzero(compute_token_frequencies(source, token_ids)))


def test_encoding_matches_the_source_tokenizer(source):
    sentences = [clip.text for clip in read_sample_clips()]
    text = " ".join([RARE_NAMES, *sentences, " it's  don't\n雪が降る。"])
    expected = load_tokenizer(MODEL).encode(text, add_special_tokens=False)
    assert source.vocabulary.encode(text) == expected


def test_trimming_drops_other_languages_and_keeps_rare_names(source, trimmed):
    def compute_length_ratio(text):
        return len(trimmed.vocabulary.encode(text)) / len(source.vocabulary.encode(text))

    assert len(trimmed.source_token_ids) < 0.82 * source.dimensions.vocabulary_size
    assert len(trimmed.vocabulary.serialized) < 200_000
    assert compute_length_ratio(RARE_NAMES) < 1.06
    assert compute_length_ratio(" 할게요 그렇습니다 ありがとうございます") == 1
    assert compute_length_ratio(" Спасибо, пожалуйста") > 3
    assert compute_length_ratio(" natürlich wszystko") > 2


def test_trimming_renumbers_special_tokens_and_embedding_rows(source, trimmed):
    source_ids = np.array(trimmed.source_token_ids)
    new_tokens, old_tokens = trimmed.special_tokens, source.special_tokens
    sot_sequence = source_ids[new_tokens.build_sot_sequence("ko")].tolist()
    assert sot_sequence == old_tokens.build_sot_sequence("ko")
    assert source_ids[new_tokens.first_timestamp + 1500] == old_tokens.first_timestamp + 1500
    assert source_ids[trimmed.begin_suppress_tokens].tolist() == source.begin_suppress_tokens
    expected_embedding = source.weights["embedding"][source_ids]
    np.testing.assert_array_equal(trimmed.weights["embedding"], expected_embedding)


@given(st.text(max_size=60))
def test_any_text_round_trips_after_trimming(trimmed, text):
    assert trimmed.vocabulary.text(trimmed.vocabulary.encode(text)) == text.strip()


def test_a_latin_script_language_without_a_word_list_keeps_all_latin_tokens(source, monkeypatch):
    monkeypatch.setattr(vocabulary, "_MAX_WORD_COUNT", 100)
    encode = source.vocabulary.encode
    is_kept = np.array(compute_token_frequencies(source, {"sw": encode(" habari")})) > 0
    assert is_kept[encode(" natürlich wszystko")].all()
    assert not is_kept[encode(" 그렇습니다")].any()
