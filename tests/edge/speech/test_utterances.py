"""Splitting long clips into utterances."""

import numpy as np
import pytest
import soundfile

from phoneprune_edge.phonetics.alignment import read_alignment, write_alignment
from phoneprune_edge.speech.corpus import read_corpora
from phoneprune_edge.speech.utterances import read_utterances
from phoneprune_runtime import InputError
from phoneprune_runtime.audio.constants import SAMPLE_RATE
from tests.tiny_models import make_aligned_words


def test_long_recording_is_split_together_with_its_alignment(tmp_path, samples):
    soundfile.write(tmp_path / "a.flac", np.resize(samples, 70 * SAMPLE_RATE), SAMPLE_RATE)
    textgrid_path = tmp_path / "a.TextGrid"
    write_alignment(make_aligned_words(140), 70, textgrid_path)
    (clip,) = read_corpora([tmp_path / "a.flac"], ["en"])
    utterances = list(read_utterances(clip))
    assert len(utterances) > 2
    assert sum(utterance.duration_seconds for utterance in utterances) == pytest.approx(70)
    word_starts = {
        round(utterance.start_seconds + word.start, 4)
        for utterance in utterances
        for word in utterance.words
    }
    assert word_starts <= {word.start for word in read_alignment(textgrid_path)}
    assert len(word_starts) > 140 - len(utterances)  # each split may fall inside one word

    write_alignment(make_aligned_words(150), 75, textgrid_path)
    with pytest.raises(InputError, match=r"a\.TextGrid ends at 74\.\d+ s.*remove it"):
        list(read_utterances(clip))
